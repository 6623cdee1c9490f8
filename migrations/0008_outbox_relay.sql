-- The relay's state and statements. `src/outbox/mod.rs` describes the design.
--
-- The statements are functions in order to pin their plans: with statistics taken while the table
-- was empty, each poll would read the whole of a later backlog.

-- An interrupted CREATE INDEX CONCURRENTLY leaves an invalid index.
DO $$ BEGIN
    IF NOT (SELECT indisvalid FROM pg_index WHERE indexrelid = 'outbox_by_key'::regclass) THEN
        REINDEX INDEX outbox_by_key;
    END IF;
END $$;

-- Keys whose oldest event has failed or is parked. The scan skips their events.
CREATE TABLE outbox_deferred_keys (
    topic           text COLLATE "C" NOT NULL,
    key             text COLLATE "C" NOT NULL,
    -- The key has no event with a lower `seq`.
    next_seq        bigint NOT NULL,
    -- NULL while the oldest event is parked.
    retry_at        timestamptz,
    -- The last failure; NULL once the key is delivering again.
    error           text,
    -- How long the key has been failing while other events of its topic were delivered.
    failing_seconds double precision NOT NULL,
    -- Whether all of those failures were a webhook's 400.
    is_bad_request  boolean NOT NULL,
    PRIMARY KEY (key, topic)
) WITH (vacuum_truncate = false);

CREATE INDEX outbox_deferred_keys_retry_at ON outbox_deferred_keys (retry_at)
    WHERE retry_at IS NOT NULL;
CREATE INDEX outbox_deferred_keys_new ON outbox_deferred_keys (retry_at) WHERE failing_seconds = 0;

-- One row: where the next holder of the lease starts.
CREATE TABLE outbox_checkpoint (
    only_row      boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    -- The `outbox_epoch()` in which `first_seq` is valid.
    epoch         text NOT NULL,
    -- Each event with a lower `seq` is deleted, or belongs to a deferred key.
    first_seq     bigint NOT NULL,
    -- The last pause that the receiver asked for. Its start is stored too, or setting the clock back
    -- would resume a pause that has ended.
    paused_during tstzrange,
    pause_reason  text
);

INSERT INTO outbox_checkpoint (epoch, first_seq) VALUES ('', 0);

-- Changes whenever `seq` values may be issued again: another server, a restart, a restored table.
CREATE FUNCTION outbox_epoch() RETURNS text LANGUAGE sql STABLE AS $$
    SELECT extract(epoch FROM pg_postmaster_start_time())::text
        || '/' || pg_relation_filenode('outbox_seq_seq')::text
$$;

-- The next value of the sequence; NULL for a role that could not repair it.
CREATE FUNCTION outbox_next_seq() RETURNS bigint LANGUAGE plpgsql STABLE AS $$ BEGIN
    IF has_sequence_privilege('outbox_seq_seq', 'SELECT')
        AND has_sequence_privilege('outbox_seq_seq', 'UPDATE') THEN
        RETURN (SELECT last_value + is_called::integer FROM outbox_seq_seq);
    END IF;
    RETURN NULL;
END $$;

-- Whether a scan that has passed every `seq` below `next_seq`, in `epoch`, may continue from there.
-- `setval` can move the sequence back within an epoch.
CREATE FUNCTION outbox_position_is_valid(epoch text, next_seq bigint) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT epoch = outbox_epoch() AND (next_seq <= outbox_next_seq()) IS NOT FALSE
$$;

-- Moves the sequence past the stored events, if it was set back or not copied with them.
CREATE FUNCTION outbox_repair_sequence() RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off
AS $$
DECLARE
    max_seq bigint := (SELECT max(seq) FROM outbox WHERE seq >= (SELECT outbox_next_seq()));
BEGIN
    IF max_seq IS NOT NULL THEN
        PERFORM setval('outbox_seq_seq', max_seq);
        UPDATE outbox_deferred_keys SET next_seq = 0;
    END IF;
END $$;

CREATE FUNCTION outbox_first_seq() RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN outbox_position_is_valid(epoch, first_seq) THEN first_seq ELSE 0 END
    FROM outbox_checkpoint
$$;

-- The oldest events of one key. With `key = $2` in place of the two comparisons, Postgres could
-- walk the primary key through the events of all other keys.
CREATE FUNCTION outbox_key_events(topic text, key text, first_seq bigint, max_events bigint)
RETURNS SETOF outbox LANGUAGE sql STABLE AS $$
    SELECT * FROM outbox o
    WHERE o.topic = $1 AND (o.key, o.seq) >= ($2, $3) AND o.key <= $2
    ORDER BY o.key, o.seq LIMIT $4
$$;

-- What `outbox_scan` and `outbox_load` return. A row that the scan skips has only `seq`.
CREATE TYPE outbox_event AS (
    seq bigint, id uuid, topic text, key text, type text, data json, traceparent text,
    created_at timestamptz, is_parked boolean,
    -- True in the last row if a limit ended the call.
    is_truncated boolean
);

-- The events in the given ranges of `seq`, oldest first. STABLE makes all ranges use one snapshot,
-- which the order of each key depends on. It raises OB001 if the position is not valid.
CREATE FUNCTION outbox_scan(
    epoch text, range_starts bigint[], range_ends bigint[], skipped_topics text[],
    skipped_keys text[], max_rows integer, max_events integer, max_bytes bigint
) RETURNS SETOF outbox_event
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    event outbox_event;
    skipped outbox_event;
BEGIN
    IF NOT outbox_position_is_valid(epoch, range_starts[cardinality(range_starts)]) THEN
        RAISE 'the outbox sequence may have been reset' USING ERRCODE = 'OB001';
    END IF;
    FOR range_index IN 1..cardinality(range_starts) LOOP
        FOR event IN
            SELECT o.seq,
                   CASE WHEN (o.topic, o.key) NOT IN (SELECT * FROM unnest(skipped_topics, skipped_keys))
                         AND (SELECT true FROM outbox_deferred_keys d
                              WHERE d.key = o.key AND d.topic = o.topic) IS NULL
                        THEN o.id END,
                   o.topic, o.key, o.type, o.data, o.traceparent, o.created_at,
                   o.parked_at IS NOT NULL, false
            FROM outbox o
            WHERE o.seq >= range_starts[range_index] AND o.seq < range_ends[range_index]
            ORDER BY o.seq
        LOOP
            max_rows := max_rows - 1;
            IF event.id IS NULL THEN
                skipped.seq := event.seq;
                event := skipped;
            ELSE
                max_events := max_events - 1;
                max_bytes := max_bytes - octet_length(event.data::text);
            END IF;
            event.is_truncated := least(max_rows, max_events, max_bytes) <= 0;
            RETURN NEXT event;
            IF event.is_truncated THEN
                RETURN;
            END IF;
        END LOOP;
    END LOOP;
END $$;

-- The oldest events of each given key, key after key, until they hold `max_bytes`. It raises
-- OB001 in another epoch.
CREATE FUNCTION outbox_load(
    epoch text, topics text[], keys text[], first_seqs bigint[], max_key_events bigint[],
    max_key_bytes bigint, max_bytes bigint
) RETURNS SETOF outbox_event
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    event outbox_event;
    key_bytes bigint;
BEGIN
    IF epoch <> outbox_epoch() THEN
        RAISE 'the outbox sequence may have been reset' USING ERRCODE = 'OB001';
    END IF;
    FOR i IN 1..cardinality(keys) LOOP
        key_bytes := 0;
        FOR event IN
            SELECT o.seq, o.id, o.topic, o.key, o.type, o.data, o.traceparent, o.created_at,
                   o.parked_at IS NOT NULL, false
            FROM outbox_key_events(topics[i], keys[i], first_seqs[i], max_key_events[i]) o
        LOOP
            key_bytes := key_bytes + octet_length(event.data::text);
            event.is_truncated := key_bytes >= max_bytes;
            RETURN NEXT event;
            IF event.is_truncated THEN
                RETURN;
            END IF;
            EXIT WHEN key_bytes >= max_key_bytes;
        END LOOP;
        max_bytes := max_bytes - key_bytes;
    END LOOP;
END $$;

-- Deletes acknowledged events. `seq` only locates a row: a promoted standby or a restored backup
-- issues the same values again, so `id` must match too.
CREATE FUNCTION outbox_delete(seqs bigint[], ids uuid[]) RETURNS void
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$ BEGIN
    DELETE FROM outbox WHERE seq = ANY (seqs) AND (id IN (SELECT unnest(ids))) IS TRUE;
END $$;

-- Deferred keys that are due. A `retry_at` beyond `max_delay` means that the clock was set back.
-- With `newest_first`, keys that have only just begun to fail come first. A key can be
-- returned twice.
CREATE FUNCTION outbox_due_keys(max_keys bigint, max_delay interval, newest_first boolean)
RETURNS SETOF outbox_deferred_keys
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$ BEGIN
    RETURN QUERY
    (SELECT * FROM outbox_deferred_keys WHERE newest_first AND failing_seconds = 0 AND retry_at <= now()
     ORDER BY retry_at DESC LIMIT max_keys)
    UNION ALL
    (SELECT * FROM outbox_deferred_keys WHERE retry_at <= now() ORDER BY retry_at LIMIT max_keys)
    UNION ALL
    (SELECT * FROM outbox_deferred_keys WHERE retry_at > now() + max_delay ORDER BY retry_at LIMIT max_keys);
END $$;

-- Stores the new state of deferred keys, and removes those that have no events left. It raises
-- OB001 unless the caller still holds the lease: a former holder could remove a key whose newest
-- event the current holder's scan has just skipped.
CREATE FUNCTION outbox_update_keys(lease_expires_at timestamptz, epoch text, updates json)
RETURNS void
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    u record;
    oldest record;
BEGIN
    PERFORM FROM leases WHERE name = 'outbox' AND expires_at = lease_expires_at FOR SHARE;
    IF NOT FOUND OR epoch <> outbox_epoch() THEN
        RAISE 'the outbox lease or the server has changed' USING ERRCODE = 'OB001';
    END IF;
    FOR u IN SELECT * FROM json_to_recordset(updates) AS (
        topic text, key text, next_seq bigint, error text, failing_seconds float8,
        is_bad_request boolean, delay_seconds float8, parked_id uuid
    ) LOOP
        IF u.parked_id IS NOT NULL THEN
            UPDATE outbox SET parked_at = now(), error = u.error
            WHERE seq = u.next_seq AND id = u.parked_id;
        END IF;
        -- The lock serializes this with an operator's retry or discard, whose trigger resumes the key.
        SELECT seq, parked_at INTO oldest FROM outbox
        WHERE seq = (SELECT seq FROM outbox_key_events(u.topic, u.key, u.next_seq, 1)) FOR SHARE;
        IF NOT FOUND AND NOT EXISTS (SELECT FROM outbox_key_events(u.topic, u.key, u.next_seq, 1)) THEN
            DELETE FROM outbox_deferred_keys WHERE key = u.key AND topic = u.topic;
            CONTINUE;
        END IF;
        INSERT INTO outbox_deferred_keys VALUES (
            u.topic, u.key, u.next_seq,
            CASE WHEN oldest.parked_at IS NOT NULL THEN NULL
                 WHEN u.error IS NULL THEN '-infinity'
                 ELSE now() + make_interval(secs => u.delay_seconds) END,
            u.error, u.failing_seconds, u.is_bad_request
        )
        ON CONFLICT (key, topic) DO UPDATE SET
            next_seq = excluded.next_seq, retry_at = excluded.retry_at, error = excluded.error,
            failing_seconds = excluded.failing_seconds, is_bad_request = excluded.is_bad_request;
    END LOOP;
END $$;

-- Makes a key due when its parked event is retried or deleted, whatever program does that.
CREATE FUNCTION outbox_resume_key() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF TG_OP = 'TRUNCATE' THEN
        DELETE FROM outbox_deferred_keys;
    ELSE
        UPDATE outbox_deferred_keys SET retry_at = '-infinity', error = NULL, failing_seconds = 0
        WHERE key = OLD.key AND topic = OLD.topic;
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER outbox_unparked AFTER UPDATE OF parked_at OR DELETE ON outbox
    FOR EACH ROW WHEN (OLD.parked_at IS NOT NULL) EXECUTE FUNCTION outbox_resume_key();
CREATE TRIGGER outbox_truncated AFTER TRUNCATE ON outbox EXECUTE FUNCTION outbox_resume_key();

-- Counts up to `max_events` events. It starts at the checkpoint, so that it does not read the
-- deleted rows that a long transaction keeps from being vacuumed.
CREATE FUNCTION outbox_count(max_events bigint) RETURNS bigint
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    first_seq bigint := outbox_first_seq();
    event_count bigint;
BEGIN
    SELECT count(*) INTO event_count
    FROM (SELECT FROM outbox WHERE seq >= first_seq ORDER BY seq LIMIT max_events) scanned;
    -- Usually there are none, and a shutdown then does not wait for this query to be planned.
    IF EXISTS (SELECT FROM outbox_deferred_keys) THEN
        SELECT event_count + count(*) INTO event_count FROM (
            SELECT FROM outbox_deferred_keys d, outbox_key_events(d.topic, d.key, d.next_seq, max_events) o
            WHERE o.seq < first_seq LIMIT max_events - event_count
        ) deferred;
    END IF;
    RETURN event_count;
END $$;

-- When the oldest event was written, leaving out parked events and those behind them.
CREATE FUNCTION outbox_oldest_created_at() RETURNS timestamptz
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    first_seq bigint := outbox_first_seq();
BEGIN
    RETURN least((
        SELECT created_at FROM outbox
        WHERE seq >= first_seq
          AND (topic, key) NOT IN (SELECT topic, key FROM outbox WHERE parked_at IS NOT NULL)
        ORDER BY seq LIMIT 1
    ), (
        SELECT o.created_at
        FROM (SELECT * FROM outbox_deferred_keys WHERE retry_at IS NOT NULL ORDER BY next_seq) d,
             outbox_key_events(d.topic, d.key, d.next_seq, 1) o
        ORDER BY d.next_seq LIMIT 1
    ));
END $$;
