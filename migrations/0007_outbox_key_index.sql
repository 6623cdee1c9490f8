-- no-transaction
-- Finds the events of one key. CONCURRENTLY, because a large backlog would otherwise block writes.
CREATE INDEX CONCURRENTLY IF NOT EXISTS outbox_by_key ON outbox (topic, key, seq);
