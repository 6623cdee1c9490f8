//! Selects the one replica that does a piece of work.
//!
//! A lease is a row with an expiry, because a session lock would outlive a frozen or partitioned
//! holder. Two replicas can briefly both act as the holder, so the work must be correct without it.

use std::time::Duration;

use chrono::{DateTime, Utc};
use sqlx::PgPool;
use tokio::time::Instant;
use uuid::Uuid;

/// How long a dead holder keeps the other replicas waiting.
const LEASE_DURATION: Duration = Duration::from_secs(6);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);
/// How often a replica without the lease tries to acquire it.
pub const STANDBY_INTERVAL: Duration = Duration::from_millis(200);

pub struct Lease {
    pool: PgPool,
    name: String,
    holder: Uuid,
    /// As stored by the last acquisition or renewal; `None` while another replica holds the lease.
    expires_at: Option<DateTime<Utc>>,
    next_renewal: Instant,
}

impl Lease {
    pub fn new(pool: PgPool, name: String) -> Self {
        Self { pool, name, holder: Uuid::now_v7(), expires_at: None, next_renewal: Instant::now() }
    }

    /// Acquires the lease, or renews it if that is due. Returns `None` if another replica holds it.
    ///
    /// The result is the stored expiry, which each renewal changes. A statement that checks it has
    /// no effect if it reaches Postgres after a takeover or a later renewal.
    pub async fn acquire_or_renew(&mut self) -> sqlx::Result<Option<DateTime<Utc>>> {
        let now = Instant::now();
        if self.is_held() && now < self.next_renewal {
            return Ok(self.expires_at);
        }
        // An expiry further ahead than any holder can set means that the clock was set back.
        let expires_at = sqlx::query_scalar!(
            "WITH created AS (
                 INSERT INTO leases (name, holder, expires_at)
                 VALUES ($1, $2, clock_timestamp() + $3) ON CONFLICT DO NOTHING RETURNING expires_at
             ), updated AS (
                 UPDATE leases SET holder = $2, expires_at = clock_timestamp() + $3
                 WHERE name = $1 AND (
                     holder = $2 OR expires_at < clock_timestamp()
                     OR expires_at > clock_timestamp() + $3 + '1 second'
                 )
                 RETURNING expires_at
             )
             SELECT expires_at FROM created UNION ALL SELECT expires_at FROM updated",
            self.name,
            self.holder,
            LEASE_DURATION as _,
        );
        let expires_at = expires_at.fetch_optional(&self.pool).await?.flatten();
        self.set_expiry(expires_at);
        self.next_renewal = now + RENEWAL_INTERVAL;
        Ok(expires_at)
    }

    /// Whether the last `acquire_or_renew` succeeded.
    pub fn is_held(&self) -> bool {
        self.expires_at.is_some()
    }

    /// Makes the next `acquire_or_renew` query Postgres.
    pub fn require_renewal(&mut self) {
        self.next_renewal = Instant::now();
    }

    /// Lets another replica acquire the lease at once.
    pub async fn release(&mut self) -> sqlx::Result<()> {
        self.set_expiry(None);
        sqlx::query!(
            "UPDATE leases SET holder = NULL, expires_at = '-infinity'
             WHERE name = $1 AND holder = $2",
            self.name,
            self.holder,
        )
        .execute(&self.pool)
        .await?;
        Ok(())
    }

    fn set_expiry(&mut self, expires_at: Option<DateTime<Utc>>) {
        let held = expires_at.is_some();
        if held != self.is_held() {
            let change = if held { "acquired" } else { "released" };
            tracing::info!(lease = self.name, held, "lease {change}");
        }
        self.expires_at = expires_at;
    }
}
