//! The messages that a reader has received and not yet acknowledged.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};

use chrono::{DateTime, Utc};
use uuid::Uuid;

use crate::broker::Position;

const MAX_MESSAGES: usize = 256;
/// Of payloads. The window can exceed it by one message.
const MAX_BYTES: usize = 8 << 20;

/// What the window needs to know about a message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MessageMetadata {
    pub position: Position,
    pub ordering_key: Option<Uuid>,
    pub byte_count: usize,
}

pub struct Window<M> {
    /// Every message in the window, running ones included, in the order of arrival.
    entries: VecDeque<MessageMetadata>,
    byte_count: usize,
    ready: VecDeque<(MessageMetadata, M)>,
    /// For each key that has a message ready or running, the messages behind it.
    waiting: HashMap<Uuid, VecDeque<(MessageMetadata, M)>>,
    /// For each partition, the highest offset and the latest timestamp received.
    received: HashMap<i32, Position>,
}

impl<M> Window<M> {
    pub fn new() -> Self {
        Self {
            entries: VecDeque::new(),
            byte_count: 0,
            ready: VecDeque::new(),
            waiting: HashMap::new(),
            received: HashMap::new(),
        }
    }

    pub fn count_messages(&self) -> usize {
        self.entries.len()
    }

    pub fn has_capacity(&self) -> bool {
        self.entries.len() < MAX_MESSAGES && self.byte_count < MAX_BYTES
    }

    /// Records that the topic has been received up to `position`.
    pub fn advance_to(&mut self, position: Position) {
        let highest = self.received.entry(position.partition).or_insert(position);
        // A later timestamp with a lower offset means that the topic was recreated.
        if position.offset > highest.offset || position.published_at > highest.published_at {
            highest.offset = position.offset;
            highest.published_at = highest.published_at.max(position.published_at);
        }
    }

    pub fn insert(&mut self, metadata: MessageMetadata, message: M) {
        self.advance_to(metadata.position);
        self.entries.push_back(metadata);
        self.byte_count += metadata.byte_count;
        match metadata.ordering_key.map(|key| self.waiting.entry(key)) {
            Some(Entry::Occupied(queue)) => return queue.into_mut().push_back((metadata, message)),
            Some(Entry::Vacant(entry)) => _ = entry.insert(VecDeque::new()),
            None => {}
        }
        self.ready.push_back((metadata, message));
    }

    /// Returns a message whose key has no earlier one in the window.
    pub fn pop_ready(&mut self) -> Option<(MessageMetadata, M)> {
        self.ready.pop_front()
    }

    /// Removes a processed message, and makes the next one of its key ready.
    pub fn remove(&mut self, metadata: MessageMetadata) {
        let index = self.entries.iter().position(|other| *other == metadata);
        self.entries.remove(index.expect("the metadata came from this window"));
        self.byte_count -= metadata.byte_count;
        if let Some(key) = metadata.ordering_key {
            match self.waiting.get_mut(&key).and_then(VecDeque::pop_front) {
                Some(next) => self.ready.push_back(next),
                None => _ = self.waiting.remove(&key),
            }
        }
    }

    /// The position up to which every message of `partition` has been processed.
    pub fn get_processed(&self, partition: i32) -> Position {
        let highest = self.received[&partition];
        let unprocessed =
            self.entries.iter().filter(|metadata| metadata.position.partition == partition);
        let offset =
            unprocessed.map(|metadata| metadata.position.offset - 1).fold(highest.offset, i64::min);
        Position { offset, ..highest }
    }

    pub fn list_processed(&self) -> Vec<Position> {
        self.received.keys().map(|&partition| self.get_processed(partition)).collect()
    }

    pub fn get_oldest_timestamp(&self) -> Option<DateTime<Utc>> {
        self.entries.iter().map(|metadata| metadata.position.published_at).min()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn each_key_runs_in_order_and_the_position_never_passes_an_unprocessed_message() {
        for seed in 0..100 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut window = Window::new();
            let mut offsets = 0..200;
            let mut unprocessed: BTreeSet<i64> = offsets.clone().collect();
            let get_key =
                |offset: i64| (offset % 7 > 0).then(|| Uuid::from_u128(offset as u128 % 3));
            let mut running: Vec<MessageMetadata> = Vec::new();
            while !unprocessed.is_empty() {
                if rng.bool()
                    && let Some(offset) = offsets.next()
                {
                    let position =
                        Position { partition: 0, offset, published_at: DateTime::UNIX_EPOCH };
                    window.insert(
                        MessageMetadata { position, ordering_key: get_key(offset), byte_count: 1 },
                        (),
                    );
                }
                while let Some((metadata, ())) = window.pop_ready() {
                    let mut earlier = unprocessed.range(..metadata.position.offset);
                    let key = metadata.ordering_key;
                    assert!(
                        key.is_none() || !earlier.any(|&other| get_key(other) == key),
                        "seed {seed}"
                    );
                    running.push(metadata);
                }
                if rng.bool() && !running.is_empty() {
                    let metadata = running.swap_remove(rng.usize(..running.len()));
                    window.remove(metadata);
                    unprocessed.remove(&metadata.position.offset);
                    let expected = unprocessed.first().map_or(199, |first| first - 1);
                    assert_eq!(window.get_processed(0).offset, expected, "seed {seed}");
                }
            }
            assert!(window.waiting.is_empty() && window.byte_count == 0);
        }
    }
}
