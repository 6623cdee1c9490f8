//! Compatibility with release 0.1.0, tested with its real binary: the current binary reads the rows
//! that 0.1.0 stored, and 0.1.0 runs on the current schema during a rollout and after a rollback.

mod environment;
mod incoming;
mod outgoing;
mod release;
mod webhook;
