-- Work that one replica does at a time: the outbox relay, and the reader of each NATS topic.
ALTER TABLE outbox_lease RENAME TO leases;
ALTER TABLE leases DROP COLUMN only_row, ADD COLUMN name text PRIMARY KEY DEFAULT 'outbox';
ALTER TABLE leases ALTER COLUMN name DROP DEFAULT;

-- A 0.1.0 binary takes the same lease through this view, during a rollout or after a rollback.
CREATE VIEW outbox_lease AS SELECT holder, expires_at FROM leases WHERE name = 'outbox';
