//! Real servers on loopback, which end when their owner does.

mod daemon;
mod nats;
mod pgbouncer;
mod postgres;
mod proxy;
mod receiver;
mod service;

pub use daemon::{Daemon, free_port};
pub use nats::Nats;
pub use pgbouncer::{PgBouncer, PoolMode};
pub use postgres::Postgres;
pub use proxy::Proxy;
pub use receiver::{Receiver, WEBHOOK_SECRET, serve};
pub use rustix::process::Signal;
pub use service::{AUDIENCE, Exit, HMAC_SECRET, ISSUER, Launch, Service, token};
