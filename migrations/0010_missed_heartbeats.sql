-- A stale heartbeat may only mean that the database was unreachable. So live replicas count the
-- heartbeats that a replica misses while they can write theirs. The count is stored, because in a
-- crash loop no replica lives long enough to keep it.
ALTER TABLE heartbeats
    ADD COLUMN missed_count int NOT NULL DEFAULT 0,
    -- When missed_count was last raised. If seen_at is later, the count starts again.
    ADD COLUMN missed_at timestamptz NOT NULL DEFAULT '-infinity';
