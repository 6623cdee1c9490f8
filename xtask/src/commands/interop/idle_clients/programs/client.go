// Go's clients. ../client_pool.rs describes the protocol on stdin and stdout.
package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"runtime"
	"strings"
	"sync"
)

func createClient(library string) *http.Client {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	if library == "go-http2" {
		transport.Protocols = new(http.Protocols)
		transport.Protocols.SetUnencryptedHTTP2(true)
	}
	return &http.Client{Transport: transport}
}

func sendRequest(client *http.Client, url, authorization, body string) (int, error) {
	request, err := http.NewRequest(http.MethodPost, url, strings.NewReader(body))
	if err != nil {
		return 0, err
	}
	request.Header.Set("Authorization", authorization)
	request.Header.Set("Content-Type", "application/json")
	response, err := client.Do(request)
	if err != nil {
		return 0, err
	}
	defer response.Body.Close()
	_, err = io.Copy(io.Discard, response.Body)
	return response.StatusCode, err
}

func findRootCause(err error) error {
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	return err
}

func main() {
	library, url, authorization, body := os.Args[1], os.Args[2], os.Args[3], os.Args[4]
	clients := map[string]*http.Client{}
	var requests sync.WaitGroup
	fmt.Println(strings.TrimPrefix(runtime.Version(), "go"))
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		client := clients[lines.Text()]
		if client == nil {
			client = createClient(library)
			clients[lines.Text()] = client
		}
		requests.Go(func() {
			if status, err := sendRequest(client, url, authorization, body); err != nil {
				fmt.Println(findRootCause(err))
			} else {
				fmt.Println(status)
			}
		})
	}
	requests.Wait()
}
