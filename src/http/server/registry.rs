//! The open connections, and their limits in number and memory.
//!
//! Refusing new connections at a limit would let whoever came first lock everyone else out. So the
//! server evicts instead: from the owner that holds the most, the connections that hold the most
//! for the longest without progress.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::atomic::{AtomicIsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

use super::Limits;
use super::activity::{Activity, State};
use crate::shutdown::Shutdown;

/// Unauthenticated connections count as one owner, with this many times their usage.
const ANONYMOUS_WEIGHT: usize = 8;
/// Owners that hold less than the memory budget divided by this are treated alike.
const MEMORY_ALLOWANCE_DIVISOR: usize = 64;
/// A new connection, which is unauthenticated, displaces no owner that has this many or fewer.
const CONNECTION_ALLOWANCE: usize = 7;
/// One scan frees the limit divided by this, so that scans are rare.
const EVICTION_BATCH_DIVISOR: usize = 64;
/// A connection is evicted for a new one only after this long without progress.
const MIN_IDLE_TIME: Duration = Duration::from_secs(1);
/// The delay before the next scan, after one that found no connection to evict.
const RESCAN_DELAY: Duration = Duration::from_millis(100);

pub struct Registry {
    pub limits: Limits,
    pub shutdown: Shutdown,
    /// Locked before any connection's state, never after.
    connections: Mutex<Connections>,
    memory_bytes: AtomicIsize,
    connection_gauge: metrics::Gauge,
}

struct Connections {
    by_id: HashMap<u64, Arc<Activity>>,
    last_id: u64,
    next_scan: Instant,
}

struct Candidate {
    activity: Arc<Activity>,
    owner: Option<u64>,
    usage: usize,
    stall_time: Duration,
    /// Whether no handler is running, and the usage multiplied by the stall time.
    waste: (bool, u128),
    /// By how much this and the owner's less wasteful connections exceed its allowance, weighted.
    excess: usize,
}

impl Registry {
    pub fn new(limits: Limits, shutdown: Shutdown) -> Self {
        let connections =
            Connections { by_id: HashMap::new(), last_id: 0, next_scan: Instant::now() };
        Self {
            limits,
            shutdown,
            connections: Mutex::new(connections),
            memory_bytes: AtomicIsize::new(0),
            connection_gauge: metrics::gauge!("http_server_connections"),
        }
    }

    /// Returns `None` if the server is full, and has no connection to evict.
    pub fn admit_connection(self: &Arc<Self>) -> Option<Arc<Activity>> {
        let mut connections = self.lock_connections();
        if connections.by_id.len() >= self.limits.connections {
            self.evict_idle_connections(&mut connections);
        }
        if connections.by_id.len() >= self.limits.connections {
            metrics::counter!("http_server_refused_total", "limit" => "connections").increment(1);
            return None;
        }
        connections.last_id += 1;
        let activity = Arc::new(Activity::new(connections.last_id, self.clone()));
        connections.by_id.insert(activity.id, activity.clone());
        self.connection_gauge.increment(1);
        drop(connections);
        activity.update(|state| state.is_registered = true);
        Some(activity)
    }

    pub fn remove_connection(&self, activity: &Activity) {
        self.unregister(&mut self.lock_connections(), activity);
    }

    /// Evicts before it returns, so that a burst cannot overshoot the budget.
    pub fn adjust_memory(&self, byte_count: isize) {
        if byte_count == 0 {
            return;
        }
        let limit = self.limits.memory_bytes.cast_signed();
        let total = self.memory_bytes.fetch_add(byte_count, Ordering::Relaxed) + byte_count;
        if byte_count < 0 || total <= limit {
            return;
        }
        let mut connections = self.lock_connections();
        let get_total = || self.memory_bytes.load(Ordering::Relaxed);
        // Another thread may have evicted while this one waited for the lock.
        if get_total() > limit {
            let target = limit - limit / EVICTION_BATCH_DIVISOR.cast_signed();
            let allowance = self.limits.memory_bytes / MEMORY_ALLOWANCE_DIVISOR;
            let candidates = rank_candidates(&connections, State::estimate_memory, |_| allowance);
            let victims = candidates.into_iter().take_while(|_| get_total() > target);
            self.evict(&mut connections, victims, "memory");
        }
    }

    fn evict_idle_connections(&self, connections: &mut Connections) {
        if Instant::now() < connections.next_scan {
            return;
        }
        let get_allowance = |owner: Option<u64>| owner.map_or(0, |_| CONNECTION_ALLOWANCE);
        let victims = rank_candidates(connections, |_| 1, get_allowance)
            .into_iter()
            .filter(|candidate| candidate.excess > 0 && candidate.stall_time >= MIN_IDLE_TIME)
            .take(self.limits.connections.div_ceil(EVICTION_BATCH_DIVISOR));
        if self.evict(connections, victims, "connections") == 0 {
            connections.next_scan = Instant::now() + RESCAN_DELAY;
            let limit = self.limits.connections;
            tracing::error!(limit, "refusing connections: at the limit, and none can be evicted");
        }
    }

    fn evict(
        &self,
        connections: &mut Connections,
        victims: impl Iterator<Item = Candidate>,
        limit: &'static str,
    ) -> u64 {
        let mut evicted_count = 0;
        for Candidate { activity, .. } in victims {
            self.unregister(connections, &activity);
            activity.evicted.notify_one();
            evicted_count += 1;
        }
        if evicted_count > 0 {
            metrics::counter!("http_server_evicted_total", "limit" => limit)
                .increment(evicted_count);
            tracing::warn!(parent: None, limit, evicted_count, "connections evicted");
        }
        evicted_count
    }

    fn unregister(&self, connections: &mut Connections, activity: &Activity) {
        if connections.by_id.remove(&activity.id).is_some() {
            self.connection_gauge.decrement(1);
        }
        let mut state = activity.state();
        self.memory_bytes.fetch_sub(state.estimate_memory().cast_signed(), Ordering::Relaxed);
        state.is_registered = false;
    }

    fn lock_connections(&self) -> MutexGuard<'_, Connections> {
        self.connections.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Returns the connections in the order in which to evict them.
fn rank_candidates(
    connections: &Connections,
    get_usage: fn(&State) -> usize,
    get_allowance: impl Fn(Option<u64>) -> usize,
) -> Vec<Candidate> {
    let now = Instant::now();
    let mut candidates = Vec::with_capacity(connections.by_id.len());
    for activity in connections.by_id.values() {
        let state = activity.state();
        // The handler of an upgraded connection owns it.
        if state.is_upgraded {
            continue;
        }
        let (owner, usage) = (state.owner, get_usage(&state));
        // Without an owner, a request in progress may be only a slow body.
        let is_working = owner.is_some() && state.request_count > 0 && !state.is_sending();
        let stall_time = now - state.last_progress;
        // The added time makes size count among fresh connections too, which protects a new one
        // that has yet to authenticate.
        let waste = (!is_working, (stall_time + MIN_IDLE_TIME).as_micros() * usage as u128);
        let activity = activity.clone();
        candidates.push(Candidate { activity, owner, usage, stall_time, waste, excess: 0 });
    }
    candidates.sort_unstable_by_key(|candidate| candidate.waste);

    let mut usage_by_owner = HashMap::<_, usize>::new();
    for candidate in &mut candidates {
        let total = usage_by_owner.entry(candidate.owner).or_default();
        *total += candidate.usage;
        let weight = if candidate.owner.is_some() { 1 } else { ANONYMOUS_WEIGHT };
        candidate.excess = total.saturating_sub(get_allowance(candidate.owner)) * weight;
    }
    candidates.sort_unstable_by_key(|candidate| Reverse((candidate.excess, candidate.waste)));
    candidates
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_registry(connections: usize, memory_bytes: usize) -> Arc<Registry> {
        let limits = Limits { connections, memory_bytes, ..Limits::default() };
        Arc::new(Registry::new(limits, Shutdown::new(&Default::default()).unwrap()))
    }

    fn open_connection(registry: &Arc<Registry>, owner: Option<u64>) -> Arc<Activity> {
        let activity = registry.admit_connection().unwrap();
        activity.state().owner = owner;
        activity
    }

    #[tokio::test(start_paused = true)]
    async fn memory_stays_in_budget_and_a_small_owner_is_never_evicted() {
        const LIMIT: usize = 8 << 20;
        let mut rng = fastrand::Rng::with_seed(6);
        let registry = build_registry(usize::MAX, LIMIT);
        let small_owner = open_connection(&registry, Some(0));
        let (mut activities, mut charges) = (Vec::new(), Vec::new());
        for _ in 0..5_000 {
            tokio::time::advance(Duration::from_millis(1)).await;
            let activity = open_connection(&registry, rng.bool().then(|| rng.u64(1..4)));
            charges.push(activity.charge_memory(rng.usize(..500_000)));
            activities.push(activity);
            if rng.bool() {
                drop(charges.swap_remove(rng.usize(..charges.len())));
            }
            assert!(registry.memory_bytes.load(Ordering::Relaxed) <= LIMIT.cast_signed());
        }
        assert!(small_owner.state().is_registered);
        activities.iter().chain([&small_owner]).for_each(|a| registry.remove_connection(a));
        drop(charges);
        assert_eq!(registry.memory_bytes.load(Ordering::Relaxed), 0);
    }

    #[tokio::test(start_paused = true)]
    async fn burst_of_large_anonymous_connections_spares_a_new_small_one() {
        let registry = build_registry(usize::MAX, 8 << 20);
        let unauthenticated = open_connection(&registry, None);
        let mut charges = Vec::new();
        for _ in 0..50 {
            tokio::time::advance(Duration::from_millis(10)).await;
            charges.push(open_connection(&registry, None).charge_memory(1 << 20));
        }
        assert!(unauthenticated.state().is_registered);
    }

    #[tokio::test(start_paused = true)]
    async fn among_many_small_owners_the_longest_idle_is_evicted_and_never_the_new_one() {
        let registry = build_registry(usize::MAX, 8 << 20);
        let mut activities = Vec::new();
        for owner in 0..700 {
            tokio::time::advance(Duration::from_millis(10)).await;
            activities.push(open_connection(&registry, Some(owner)));
        }
        let is_open: Vec<_> = activities.iter().map(|a| a.state().is_registered).collect();
        assert!(!is_open[0] && is_open[699] && is_open.is_sorted());
    }

    #[tokio::test(start_paused = true)]
    async fn active_connections_do_not_shield_idle_ones() {
        let registry = build_registry(16, usize::MAX >> 1);
        (0..10).for_each(|_| drop(open_connection(&registry, Some(1))));
        tokio::time::advance(MIN_IDLE_TIME).await;
        (0..7).for_each(|_| drop(open_connection(&registry, None)));
        assert_eq!(registry.lock_connections().by_id.len(), 16);
    }

    #[tokio::test(start_paused = true)]
    async fn new_connection_evicts_only_from_anonymous_or_large_owners() {
        for (owner_count, is_admitted) in [(1, true), (16, false)] {
            let registry = build_registry(16, usize::MAX >> 1);
            (0..16).for_each(|index| drop(open_connection(&registry, Some(index % owner_count))));
            assert!(registry.admit_connection().is_none());
            tokio::time::advance(MIN_IDLE_TIME).await;
            assert_eq!(registry.admit_connection().is_some(), is_admitted);
        }
    }
}
