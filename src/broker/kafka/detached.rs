//! Dropping a librdkafka client blocks, without a limit if a consumer cannot reach its group.

use std::ops::Deref;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::health::Health;

const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

/// Drops a client on a thread of its own, also when the future that owns it is cancelled.
pub struct Detached<C: Send + 'static> {
    /// `None` only during `drop`.
    client: Option<C>,
    /// Cancelled when the client has been dropped.
    closed_token: CancellationToken,
}

impl<C: Send + 'static> Detached<C> {
    pub fn new(client: C) -> Self {
        Self { client: Some(client), closed_token: CancellationToken::new() }
    }

    /// Drops the client, and waits briefly for that unless the brokers are down.
    pub async fn close(self, health: &Health) {
        let closed_token = self.closed_token.clone();
        drop(self);
        if !health.is_down() {
            _ = tokio::time::timeout(CLOSE_TIMEOUT, closed_token.cancelled()).await;
        }
    }
}

impl<C: Send + 'static> Deref for Detached<C> {
    type Target = C;

    fn deref(&self) -> &C {
        self.client.as_ref().expect("present until dropped")
    }
}

impl<C: Send + 'static> Drop for Detached<C> {
    fn drop(&mut self) {
        let client = self.client.take();
        let closed_token = self.closed_token.clone();
        std::thread::spawn(move || {
            drop(client);
            closed_token.cancel();
        });
    }
}
