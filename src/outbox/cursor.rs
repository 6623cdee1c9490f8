//! Tracks the `seq` values that the scan has not seen, so that it reads each row once.
//!
//! `seq` is not in commit order: a value missing below the highest one seen may belong to an open
//! transaction. Such gaps are scanned again until every transaction that could fill them has ended.
//! A writer locks the table before it takes a `seq`, so `pg_locks` lists those transactions.

use std::ops::Range;

pub struct Cursor {
    /// In ascending order. The last range is unbounded, and the others are gaps.
    unseen: Vec<Range<i64>>,
    barrier: Option<Barrier>,
    /// No open transaction can commit a lower `seq`.
    final_below: i64,
}

/// Once all of `writers` have ended, no `seq` below `end` can be committed any more.
struct Barrier {
    end: i64,
    writers: Vec<String>,
}

impl Cursor {
    pub fn new(first_seq: i64) -> Self {
        Self {
            unseen: vec![Range { start: first_seq, end: i64::MAX }],
            barrier: None,
            final_below: first_seq,
        }
    }

    /// The ranges for the next scan.
    pub fn get_ranges(&self) -> &[Range<i64>] {
        &self.unseen
    }

    pub fn has_gaps(&self) -> bool {
        self.unseen.len() > 1
    }

    /// Takes the transactions that hold a write lock on the table now.
    pub fn record_writers(&mut self, writers: Vec<String>) {
        let is_open = |barrier: &Barrier| barrier.writers.iter().any(|id| writers.contains(id));
        if let Some(passed) = self.barrier.take_if(|barrier| !is_open(barrier)) {
            self.final_below = passed.end;
        }
        let end = self.unseen[self.unseen.len() - 1].start;
        if writers.is_empty() {
            self.final_below = end;
        } else if self.barrier.is_none() {
            self.barrier = Some(Barrier { end, writers });
        }
    }

    /// Takes the ascending `seqs` that a scan of `get_ranges` returned. A truncated scan read
    /// nothing after the last of them.
    pub fn record_scan(&mut self, seqs: &[i64], is_truncated: bool) {
        let scanned_below = seqs.last().filter(|_| is_truncated).map_or(i64::MAX, |last| last + 1);
        let empty_below = self.final_below.min(scanned_below);
        let mut seqs = seqs.iter().copied().peekable();
        let mut unseen = Vec::new();
        for Range { mut start, end } in self.unseen.drain(..) {
            while let Some(seq) = seqs.next_if(|&seq| seq < end) {
                unseen.push(start.max(empty_below)..seq);
                start = seq + 1;
            }
            unseen.push(start.max(empty_below)..end);
        }
        unseen.retain(|range| !range.is_empty());
        self.unseen = unseen;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;

    /// Returns up to `limit` committed values that the cursor has not seen.
    fn scan(cursor: &mut Cursor, committed: &BTreeSet<i64>, limit: usize) -> Vec<i64> {
        let rows = cursor.get_ranges().iter().flat_map(|range| committed.range(range.clone()));
        let seqs: Vec<i64> = rows.copied().take(limit).collect();
        cursor.record_scan(&seqs, seqs.len() == limit);
        seqs
    }

    #[test]
    fn each_committed_seq_is_scanned_once_and_no_gap_outlives_its_writers() {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut cursor = Cursor::new(0);
            let mut open_transactions = BTreeMap::<String, Vec<i64>>::new();
            let mut committed = BTreeSet::new();
            let mut scanned = Vec::new();
            for step in 0..400 {
                let transaction = rng.choice(open_transactions.keys().cloned());
                match (rng.u8(..7), transaction) {
                    (0, _) => _ = open_transactions.insert(step.to_string(), Vec::new()),
                    (1..=3, Some(id)) => open_transactions.entry(id).or_default().push(step),
                    (4, Some(id)) => {
                        let seqs = open_transactions.remove(&id).unwrap();
                        committed.extend(if rng.u8(..4) == 0 { Vec::new() } else { seqs });
                    }
                    (5, _) => cursor.record_writers(open_transactions.keys().cloned().collect()),
                    _ => scanned.extend(scan(&mut cursor, &committed, rng.usize(1..6))),
                }
            }
            for _ in 0..2 {
                cursor.record_writers(Vec::new());
                scanned.extend(scan(&mut cursor, &committed, usize::MAX));
            }
            scanned.sort();
            assert_eq!(scanned, Vec::from_iter(committed), "seed {seed}");
            assert!(!cursor.has_gaps(), "seed {seed}");
        }
    }
}
