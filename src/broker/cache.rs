//! Shares the result of a broker lookup among concurrent deliveries.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::anyhow;
use tokio::time::Instant;

/// A failed lookup is repeated after this time at the latest.
const MAX_ERROR_AGE: Duration = Duration::from_millis(500);

pub struct LookupCache<T> {
    /// Each entry is locked during its lookup, so that a backlog makes one request.
    entries: Mutex<HashMap<String, SharedEntry<T>>>,
}

type SharedEntry<T> = Arc<tokio::sync::Mutex<Option<Entry<T>>>>;

struct Entry<T> {
    started: Instant,
    finished: Instant,
    result: Result<T, String>,
}

impl<T: Copy> LookupCache<T> {
    pub fn new() -> Self {
        Self { entries: Mutex::default() }
    }

    /// Returns the result of a `lookup` for `name` that started at most `max_age` before this call.
    pub async fn get_or_look_up<F: Future<Output = anyhow::Result<T>>>(
        &self,
        name: &str,
        max_age: Duration,
        lookup: impl FnOnce() -> F,
    ) -> anyhow::Result<T> {
        let called = Instant::now();
        let entry = {
            let mut entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
            entries.entry(name.to_owned()).or_default().clone()
        };
        let mut entry = entry.lock().await;
        entry.take_if(|entry| match entry.result {
            Ok(_) => entry.started + max_age < called,
            Err(_) => entry.finished + MAX_ERROR_AGE < called,
        });
        let entry = match &mut *entry {
            Some(entry) => entry,
            empty => {
                let started = Instant::now();
                // Boxed, so that this rare path does not enlarge every delivery's task.
                let result = Box::pin(lookup()).await.map_err(|error| format!("{error:#}"));
                empty.insert(Entry { started, finished: Instant::now(), result })
            }
        };
        entry.result.clone().map_err(|error| anyhow!(error))
    }
}
