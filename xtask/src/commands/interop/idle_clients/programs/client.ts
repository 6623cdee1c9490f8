// Node's clients. ../client_pool.rs describes the protocol on stdin and stdout.
import http from "node:http";
import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import { Agent, fetch } from "undici";

type SendRequest = () => Promise<number | undefined>;

const [library, url, authorization, body] = process.argv.slice(2);
const headers = { authorization, "content-type": "application/json" };

function createHttpClient(options: http.AgentOptions): SendRequest {
  const agent = new http.Agent(options);
  return () =>
    new Promise((resolve, reject) => {
      const request = http.request(url, { method: "POST", headers, agent }, (response) => {
        response.on("error", reject).on("end", () => resolve(response.statusCode)).resume();
      });
      request.on("error", reject).end(body);
    });
}

function createFetchClient(): SendRequest {
  const dispatcher = new Agent();
  return async () => {
    const response = await fetch(url, { method: "POST", headers, body, dispatcher });
    await response.arrayBuffer();
    return response.status;
  };
}

const factories: Record<string, () => SendRequest> = {
  // The options of `http.globalAgent`.
  "node-default-agent": () => createHttpClient({ keepAlive: true, timeout: 5000 }),
  "node-keep-alive-agent": () => createHttpClient({ keepAlive: true }),
  undici: createFetchClient,
};
const clients: SendRequest[] = [];

const undiciVersion: string = createRequire(import.meta.url)("undici/package.json").version;
console.log(library === "undici" ? undiciVersion : process.versions.node);
for await (const line of createInterface({ input: process.stdin })) {
  const sendRequest = (clients[Number(line)] ??= factories[library]());
  sendRequest().then(
    (status) => console.log(String(status)),
    (error) => console.log((error.cause ?? error).code ?? error.name),
  );
}
