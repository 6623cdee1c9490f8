//! The client libraries that are measured, and which of them must lose no request.

use super::toolchains::Language::{self, Go, Java, Python, Rust, TypeScript};

pub struct Library {
    /// Selects the library in the client program of `language`.
    pub name: &'static str,
    pub language: Language,
    /// False if the library honors `Keep-Alive: timeout` or HTTP/2's GOAWAY.
    pub can_lose_requests: bool,
}

pub const LIBRARIES: &[Library] = &[
    Library { name: "node-default-agent", language: TypeScript, can_lose_requests: false },
    // Node applies the header only if it is shorter than the agent's `timeout`, which is 0 here.
    Library { name: "node-keep-alive-agent", language: TypeScript, can_lose_requests: true },
    Library { name: "undici", language: TypeScript, can_lose_requests: false },
    Library { name: "go-http1", language: Go, can_lose_requests: true },
    Library { name: "go-http2", language: Go, can_lose_requests: false },
    Library { name: "jdk", language: Java, can_lose_requests: true },
    Library { name: "apache", language: Java, can_lose_requests: false },
    Library { name: "okhttp", language: Java, can_lose_requests: true },
    Library { name: "requests", language: Python, can_lose_requests: true },
    Library { name: "httpx", language: Python, can_lose_requests: true },
    Library { name: "aiohttp", language: Python, can_lose_requests: true },
    Library { name: "reqwest", language: Rust, can_lose_requests: true },
];
