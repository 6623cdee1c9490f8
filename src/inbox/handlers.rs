//! The handlers of one subscription.

use std::collections::HashMap;

use futures_util::future::BoxFuture;

use super::{Event, Transaction};

/// Any `async fn(&mut Transaction, &Event) -> anyhow::Result<()>`.
pub trait Handler<'a>:
    Fn(&'a mut Transaction, &'a Event) -> Self::Future + Send + Sync + 'static
{
    type Future: Future<Output = anyhow::Result<()>> + Send + 'a;
}

impl<'a, H, F> Handler<'a> for H
where
    H: Fn(&'a mut Transaction, &'a Event) -> F + Send + Sync + 'static,
    F: Future<Output = anyhow::Result<()>> + Send + 'a,
{
    type Future = F;
}

/// Any `async fn(&mut Transaction, &Event, S) -> anyhow::Result<()>`.
pub trait StatefulHandler<'a, S>:
    Fn(&'a mut Transaction, &'a Event, S) -> Self::Future + Send + Sync + 'static
{
    type Future: Future<Output = anyhow::Result<()>> + Send + 'a;
}

impl<'a, S, H, F> StatefulHandler<'a, S> for H
where
    H: Fn(&'a mut Transaction, &'a Event, S) -> F + Send + Sync + 'static,
    F: Future<Output = anyhow::Result<()>> + Send + 'a,
{
    type Future = F;
}

pub(super) type BoxedHandler = Box<
    dyn for<'a> Fn(&'a mut Transaction, &'a Event) -> BoxFuture<'a, anyhow::Result<()>>
        + Send
        + Sync,
>;

/// What one subscription does with each event type.
#[derive(Default)]
pub struct Handlers {
    pub(super) by_type: HashMap<&'static str, BoxedHandler>,
    pub(super) ignored_prefixes: Vec<&'static str>,
}

impl Handlers {
    pub fn new() -> Self {
        Self::default()
    }

    /// Handles events of one type.
    pub fn on(self, event_type: &'static str, handler: impl for<'a> Handler<'a>) -> Self {
        self.insert(
            event_type,
            Box::new(move |transaction, event| Box::pin(handler(transaction, event))),
        )
    }

    /// Like [`on`](Self::on), and passes a clone of `state` to each call.
    pub fn on_with_state<S: Clone + Send + Sync + 'static>(
        self,
        event_type: &'static str,
        state: S,
        handler: impl for<'a> StatefulHandler<'a, S>,
    ) -> Self {
        self.insert(
            event_type,
            Box::new(move |transaction, event| {
                Box::pin(handler(transaction, event, state.clone()))
            }),
        )
    }

    /// Acknowledges, without applying them, the types that start with `prefix` and have no handler.
    pub fn ignore(mut self, prefix: &'static str) -> Self {
        self.ignored_prefixes.push(prefix);
        self
    }

    fn insert(mut self, event_type: &'static str, handler: BoxedHandler) -> Self {
        assert!(
            self.by_type.insert(event_type, handler).is_none(),
            "{event_type} has two handlers"
        );
        self
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_type.is_empty()
    }

    pub(super) fn has_ignored_prefix(&self, event_type: &str) -> bool {
        self.ignored_prefixes.iter().any(|prefix| event_type.starts_with(prefix))
    }
}
