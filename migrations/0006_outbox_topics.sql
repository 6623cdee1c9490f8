-- The name given to `enqueue_to`; empty for the default topic.
ALTER TABLE outbox ADD COLUMN topic text COLLATE "C" NOT NULL DEFAULT '';

-- Only a 0.1.0 binary calls this. It publishes to the default topic alone, so the function hides
-- the events of other topics from it.
CREATE OR REPLACE FUNCTION outbox_next(busy_keys text[], max_events integer, max_bytes bigint)
RETURNS TABLE (
    seq bigint, id uuid, key text, type text, data json, traceparent text, created_at timestamptz
)
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$ BEGIN
    RETURN QUERY
    SELECT e.seq, e.id, e.key, e.type, e.data, e.traceparent, e.created_at
    FROM (
        SELECT o.*, sum(octet_length(o.data::text)) OVER earlier AS bytes_before
        FROM outbox o
        WHERE length(o.topic) = 0
          AND o.key NOT IN (SELECT unnest(busy_keys))
          AND o.key NOT IN (
              SELECT p.key FROM outbox p WHERE p.parked_at IS NOT NULL AND length(p.topic) = 0
          )
        WINDOW earlier AS (ORDER BY o.seq ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
        ORDER BY o.seq
        LIMIT max_events
    ) e
    WHERE coalesce(e.bytes_before, 0) < max_bytes
    ORDER BY e.seq;
END $$;
