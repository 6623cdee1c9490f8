//! Server-sent events that are limited in number and end in time for a shutdown.

use std::sync::Arc;

use axum::http::header::CONNECTION;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};

use super::budget::Budget;
use super::{Caller, Problem, Settings, get_caller_key};
use crate::shutdown::Shutdown;

#[derive(Clone)]
pub struct Streams {
    slots: Arc<Budget>,
    shutdown: Shutdown,
}

impl Streams {
    pub fn new(settings: &Settings, shutdown: &Shutdown) -> Self {
        let slots = Budget::new("streams", settings.max_streams as usize);
        Self { slots, shutdown: shutdown.clone() }
    }

    /// Sends `events` until the service leaves or the caller's token expires. The response then
    /// ends cleanly, and the client reconnects.
    pub fn respond(
        &self,
        caller: &Caller,
        events: impl Stream<Item = Result<Event, axum::Error>> + Send + 'static,
    ) -> Result<Response, Problem> {
        let slot = self.slots.try_acquire(get_caller_key(Some(caller)), 1)?;
        let (shutdown, token_life) = (self.shutdown.clone(), caller.expires_in());
        let end = async move {
            _ = tokio::time::timeout(token_life, shutdown.time_to_go()).await;
            drop(slot);
        };
        let events = Sse::new(events.take_until(end)).keep_alive(KeepAlive::default());
        // A client that reconnected over this connection would reach the same, leaving replica.
        Ok(([(CONNECTION, "close")], events).into_response())
    }
}
