"""Python's clients. ../client_pool.rs describes the protocol on stdin and stdout."""

import asyncio
import logging
import ssl
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import aiohttp
import httpx
import requests

type SendRequest = Callable[[], Awaitable[int]]

LIBRARY, URL, AUTHORIZATION, BODY = sys.argv[1:]
HEADERS = {"Authorization": AUTHORIZATION, "Content-Type": "application/json"}
# Shared, because httpx otherwise loads the root certificates once for each client.
SSL_CONTEXT = ssl.create_default_context()
MAX_THREADS = 64


def create_requests_client() -> SendRequest:
    session = requests.Session()
    return lambda: asyncio.to_thread(lambda: session.post(URL, BODY, headers=HEADERS).status_code)


def create_httpx_client() -> SendRequest:
    client = httpx.Client(headers=HEADERS, verify=SSL_CONTEXT)
    return lambda: asyncio.to_thread(lambda: client.post(URL, content=BODY).status_code)


def create_aiohttp_client() -> SendRequest:
    session = aiohttp.ClientSession(headers=HEADERS)

    async def send_request() -> int:
        async with session.post(URL, data=BODY) as response:
            await response.read()
            return response.status

    return send_request


async def print_outcome(send_request: SendRequest) -> None:
    try:
        print(await send_request())
    except Exception as error:
        print(type(error).__name__)


async def main() -> None:
    # aiohttp logs an error for each session that is still open at exit.
    logging.disable()
    create_client = {
        "requests": create_requests_client,
        "httpx": create_httpx_client,
        "aiohttp": create_aiohttp_client,
    }[LIBRARY]
    clients: dict[str, SendRequest] = {}
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(MAX_THREADS))
    print(version(LIBRARY))
    async with asyncio.TaskGroup() as tasks:
        while index := await asyncio.to_thread(sys.stdin.readline):
            if index not in clients:
                clients[index] = create_client()
            tasks.create_task(print_outcome(clients[index]))


asyncio.run(main())
