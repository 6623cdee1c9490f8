//! {% capture file %}Tests of the built binary, on real sockets, signals, Postgres and brokers. A module a topic.
#![expect(clippy::disallowed_methods, reason = "those rules are for the service")]

mod auth;
mod brokers;
mod connections;
mod database;
mod database_url;
mod drill;
mod failover;
mod fairness;
mod grpc;
mod harness;
mod history;
mod http;
mod http2;
#[cfg(any(feature = "nats", feature = "kafka"))]
mod inbox;
mod isolation;
mod manifests;
mod monitoring;
#[cfg(feature = "nats")]
mod nats_streams;
mod orders;
mod outbox;
mod peer;
mod sessions;
mod settings;
mod shutdown;
mod triggers;
mod webhooks;
//~{% endcapture %}{{ file | remove: example_tests | remove: "//~" -}}
