//! The keys that the relay has in memory, and the limits that keep that memory bounded.

use std::collections::{HashMap, VecDeque};

use super::deferred::RetryState;
use super::store::{Key, LoadRequest};

/// Keys from the scan. Deferred keys have their own limits, so they never take these slots.
pub const MAX_IN_FLIGHT_KEYS: usize = 1024;
const MAX_IN_FLIGHT_BYTES: usize = 16 << 20;
pub const MAX_DEFERRED_KEYS: usize = 256;
const MAX_DEFERRED_BYTES: usize = 4 << 20;
/// One key holds at most this much at a time, or one event, and loads the rest afterwards.
pub const MAX_KEY_BYTES: usize = 64 << 10;
pub const MAX_KEY_EVENTS: usize = 256;
/// What one scan or load reads, or one event if that is larger.
const MAX_READ_BYTES: usize = 1 << 20;

/// A key stays active until its acknowledged rows are deleted, or they would be sent again.
pub struct ActiveKey {
    /// The key has no undeleted event with a lower `seq`.
    pub next_seq: i64,
    /// Whether the scan has passed events of the key that are not in memory.
    pub has_unloaded_events: bool,
    /// Set if the key has a row in `outbox_deferred_keys`.
    pub retry_state: Option<RetryState>,
    byte_count: usize,
}

impl ActiveKey {
    pub fn is_failing(&self) -> bool {
        self.retry_state.as_ref().is_some_and(|state| state.error.is_some())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Scan,
    Deferred,
}

#[derive(Default)]
struct Usage {
    key_count: usize,
    byte_count: usize,
    /// Keys that wait for `outbox_load`, first come first served.
    load_queue: VecDeque<Key>,
}

#[derive(Default)]
pub struct ActiveKeys {
    keys: HashMap<Key, ActiveKey>,
    /// Indexed by `Origin`.
    usage: [Usage; 2],
}

fn get_origin(active: &ActiveKey) -> Origin {
    if active.retry_state.is_some() { Origin::Deferred } else { Origin::Scan }
}

impl ActiveKeys {
    pub fn get_mut(&mut self, key: &Key) -> Option<&mut ActiveKey> {
        self.keys.get_mut(key)
    }

    pub fn insert(&mut self, key: Key, next_seq: i64, retry_state: Option<RetryState>) {
        let active = ActiveKey { next_seq, has_unloaded_events: false, retry_state, byte_count: 0 };
        self.usage[get_origin(&active) as usize].key_count += 1;
        self.keys.insert(key, active);
    }

    pub fn remove(&mut self, key: &Key) {
        if let Some(active) = self.keys.remove(key) {
            let usage = &mut self.usage[get_origin(&active) as usize];
            usage.key_count -= 1;
            usage.byte_count -= active.byte_count;
        }
    }

    /// Records the size of the events that `key` holds in memory.
    pub fn set_byte_count(&mut self, key: &Key, byte_count: usize) {
        if let Some(active) = self.keys.get_mut(key) {
            let usage = &mut self.usage[get_origin(active) as usize];
            usage.byte_count = usage.byte_count - active.byte_count + byte_count;
            active.byte_count = byte_count;
        }
    }

    pub fn count_free_slots(&self, origin: Origin) -> usize {
        let limit = if origin == Origin::Scan { MAX_IN_FLIGHT_KEYS } else { MAX_DEFERRED_KEYS };
        limit.saturating_sub(self.usage[origin as usize].key_count)
    }

    /// How many bytes the next read for `origin` may return.
    pub fn get_read_budget(&self, origin: Origin) -> usize {
        let limit = if origin == Origin::Scan { MAX_IN_FLIGHT_BYTES } else { MAX_DEFERRED_BYTES };
        limit.saturating_sub(self.usage[origin as usize].byte_count).min(MAX_READ_BYTES)
    }

    pub fn queue_load(&mut self, key: Key) {
        self.set_byte_count(&key, 0);
        self.usage[get_origin(&self.keys[&key]) as usize].load_queue.push_back(key);
    }

    /// Describes the queued loads without dequeuing them, since the query may fail.
    pub fn list_loads(&self, origin: Origin) -> Vec<LoadRequest> {
        let to_request = |key: &Key| {
            let active = &self.keys[key];
            let max_events = if active.is_failing() { 1 } else { MAX_KEY_EVENTS };
            LoadRequest { key: key.clone(), first_seq: active.next_seq, max_events }
        };
        self.usage[origin as usize].load_queue.iter().map(to_request).collect()
    }

    pub fn dequeue_load(&mut self, origin: Origin) -> Option<Key> {
        self.usage[origin as usize].load_queue.pop_front()
    }

    /// The keys whose events the scan need not return, because a load will.
    pub fn list_skipped(&self) -> Vec<&Key> {
        let skipped = self.keys.iter().filter(|(_, active)| active.has_unloaded_events);
        skipped.map(|(key, _)| key).collect()
    }

    /// The lowest `seq` that only this relay's memory accounts for.
    pub fn get_min_scanned_seq(&self) -> Option<i64> {
        let scanned = self.keys.values().filter(|active| get_origin(active) == Origin::Scan);
        scanned.map(|active| active.next_seq).min()
    }
}
