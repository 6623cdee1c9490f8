//! Tests of the repository as a template, as something to copy from, and as something to install.
//! Generated projects do not get them.

mod adopting;
mod generating;
mod running;
#[cfg(feature = "nats")]
mod upgrading;
mod workshop;
