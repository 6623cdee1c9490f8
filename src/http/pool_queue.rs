//! Keeps one route or caller from filling the database pool's queue.
//!
//! The pool serves in order of arrival, so a flood of lists would make every write wait behind it
//! and time out. While the pool is saturated, each route may have only a few handlers that have not
//! got a connection yet, and one caller only some of those. The others wait here, where they delay
//! nobody else. A route that has succeeded and never used the pool does not wait.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use axum::extract::{MatchedPath, Request, State};
use axum::middleware::Next;
use axum::response::Response;
use sqlx::PgPool;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::TaskTracker;

use super::{Problem, get_caller_key};
use crate::db;

/// The limits stay on until the pool has had a free connection at every check for this long.
const SATURATION_HOLD_TIME: Duration = Duration::from_millis(200);
const CALLER_WAITERS_PER_CONNECTION: usize = 1;
const ROUTE_WAITERS_PER_CONNECTION: usize = 2;
/// A smaller pool gets the limits of this size, which leave enough handlers to share a batch.
const MIN_POOL_SIZE: u32 = 7;

pub struct PoolQueue {
    pool: PgPool,
    /// `None` if the last check found the pool saturated.
    unsaturated_since: Mutex<Option<Instant>>,
    /// Counts the requests that wait here. New ones do not overtake them.
    waiters: TaskTracker,
    hasher: RandomState,
    /// Whether a route's handler has ever acquired a connection. Absent until it does or succeeds.
    uses_pool_by_route: Mutex<HashMap<u64, bool>>,
    semaphores: Mutex<HashMap<u64, Weak<Semaphore>>>,
}

impl PoolQueue {
    pub fn new(pool: PgPool) -> Self {
        Self {
            pool,
            unsaturated_since: Mutex::new(Instant::now().checked_sub(SATURATION_HOLD_TIME)),
            waiters: TaskTracker::new(),
            hasher: RandomState::new(),
            uses_pool_by_route: Mutex::default(),
            semaphores: Mutex::default(),
        }
    }

    fn is_saturated(&self) -> bool {
        let mut since = lock(&self.unsaturated_since);
        if self.pool.num_idle() == 0 && self.pool.size() >= self.get_pool_size() {
            *since = None;
            return true;
        }
        since.get_or_insert_with(Instant::now).elapsed() < SATURATION_HOLD_TIME
    }

    fn get_pool_size(&self) -> u32 {
        self.pool.options().get_max_connections()
    }

    async fn wait_for_permits(
        &self,
        route_key: u64,
        caller_key: u64,
    ) -> sqlx::Result<[Option<OwnedSemaphorePermit>; 2]> {
        let _waiting = self.waiters.token();
        let acquire_permits = async {
            let caller = self
                .acquire_permit((route_key, Some(caller_key)), CALLER_WAITERS_PER_CONNECTION)
                .await;
            [caller, self.acquire_permit((route_key, None), ROUTE_WAITERS_PER_CONNECTION).await]
        };
        let result = timeout(self.pool.options().get_acquire_timeout(), acquire_permits).await;
        result.map_err(|_| sqlx::Error::PoolTimedOut)
    }

    /// Returns `None` if the saturation ends first.
    async fn acquire_permit(
        &self,
        key: (u64, Option<u64>),
        per_connection: usize,
    ) -> Option<OwnedSemaphorePermit> {
        // Only the first in line checks the pool. On a busy runtime a connection can look idle for
        // long, and all would otherwise enter the pool's queue at once.
        let _first_in_line = self.get_semaphore((key, "line"), 1).acquire_owned().await;
        let permit_count = per_connection * self.get_pool_size().max(MIN_POOL_SIZE) as usize;
        let wait_until_unsaturated = async {
            while self.is_saturated() {
                sleep(SATURATION_HOLD_TIME / 4).await;
            }
        };
        tokio::select! {
            biased;
            permit = self.get_semaphore(key, permit_count).acquire_owned() => permit.ok(),
            () = wait_until_unsaturated => None,
        }
    }

    fn get_semaphore(&self, key: impl Hash, permit_count: usize) -> Arc<Semaphore> {
        let mut semaphores = lock(&self.semaphores);
        if semaphores.len() == semaphores.capacity() {
            semaphores.retain(|_, semaphore| semaphore.strong_count() > 0);
        }
        let entry = semaphores.entry(self.hasher.hash_one(key)).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let semaphore = Arc::new(Semaphore::new(permit_count));
            *entry = Arc::downgrade(&semaphore);
            semaphore
        })
    }
}

pub async fn wait_for_turn(
    State(queue): State<Arc<PoolQueue>>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let path = request.extensions().get::<MatchedPath>().map(MatchedPath::as_str);
    // Not the method itself, of which clients can invent any number.
    let route_key = queue.hasher.hash_one((request.method().is_safe(), path));
    let uses_pool = lock(&queue.uses_pool_by_route).get(&route_key).copied();
    let mut permits = None;
    if uses_pool != Some(false) && (queue.is_saturated() || !queue.waiters.is_empty()) {
        let caller_key = get_caller_key(request.extensions().get());
        permits = Some(queue.wait_for_permits(route_key, caller_key).await?);
    }
    if uses_pool == Some(true) && permits.is_none() {
        return Ok(next.run(request).await);
    }

    let acquired = Arc::new(Notify::new());
    let on_acquire = async {
        acquired.notified().await;
        lock(&queue.uses_pool_by_route).insert(route_key, true);
        drop(permits);
        std::future::pending().await
    };
    let response = tokio::select! {
        biased;
        never = on_acquire => never,
        response = db::CONNECTION_ACQUIRED.scope(acquired.clone(), next.run(request)) => response,
    };
    if uses_pool.is_none() && response.status().is_success() {
        lock(&queue.uses_pool_by_route).entry(route_key).or_insert(false);
    }
    Ok(response)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
