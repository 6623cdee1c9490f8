//! {% capture file %}Start reading at [`app`], which wires everything, and then [`shutdown`].

pub mod app;
pub mod broker;
pub mod cli;
pub mod config;
pub mod db;
pub mod http;
pub mod inbox;
mod orders;
pub mod outbox;
pub mod queue;
pub mod secret;
pub mod shutdown;
pub mod telemetry;
//~{% endcapture %}{{ file | replace: "mod orders", resource_module | remove: "//~" -}}
