-- Several subscriptions, and order across retries. `src/inbox/mod.rs` describes the design.

-- Messages that were acknowledged at the broker without being applied. `retry_at` gives the state:
-- NULL is parked, 'infinity' waits behind an earlier message of its key, and any other is deferred.
ALTER TABLE inbox_failures RENAME TO inbox_messages;
ALTER TABLE inbox_messages
    -- The order of arrival.
    ADD COLUMN seq bigint GENERATED ALWAYS AS IDENTITY,
    -- The name given to `Inbox::subscribe`; empty for the default subscription.
    ADD COLUMN subscription text COLLATE "C" NOT NULL DEFAULT '',
    -- Empty if the payload has not been parsed, or is not a CloudEvent.
    ADD COLUMN event_type text COLLATE "C" NOT NULL DEFAULT '',
    -- A digest of the subscription, `source` and `subject`; NULL without a subject.
    ADD COLUMN ordering_key uuid,
    -- True while no replica with a handler for `event_type` has seen the message.
    ADD COLUMN is_unhandled boolean NOT NULL DEFAULT false,
    -- The sum of its retry delays, which a step of the clock does not change.
    ADD COLUMN failing_seconds double precision NOT NULL DEFAULT 0;

CREATE INDEX inbox_messages_due ON inbox_messages (subscription, event_type, retry_at)
    WHERE retry_at IS NOT NULL;
CREATE INDEX inbox_messages_by_key ON inbox_messages (ordering_key, event_type, seq)
    WHERE retry_at IS NOT NULL AND ordering_key IS NOT NULL;
CREATE INDEX inbox_messages_waiting ON inbox_messages (ordering_key, seq)
    WHERE retry_at = 'infinity';

-- A 0.1.0 binary reads and writes through this view, which hides other subscriptions from it.
CREATE VIEW inbox_failures AS
    SELECT id, payload, error, first_failed_at, retry_at FROM inbox_messages WHERE subscription = '';

-- How far each topic has been processed, whatever the consumer group is called.
CREATE TABLE inbox_positions (
    subscription text NOT NULL,
    topic        text NOT NULL,
    -- A Kafka partition, or -1 for a NATS stream.
    partition    integer NOT NULL,
    -- Each message up to this offset or stream sequence has been applied, ignored or stored.
    last_offset  bigint NOT NULL,
    -- The latest broker timestamp among them. It tells a recreated topic from the original.
    published_at timestamptz NOT NULL,
    PRIMARY KEY (subscription, topic, partition)
);

-- Whether the stored message `id`, or a new one, must wait for an earlier message of its key.
-- Parked messages, and those whose type is not in `handled_types`, hold back nothing.
CREATE FUNCTION inbox_must_wait(id uuid, ordering_key uuid, handled_types text[]) RETURNS boolean
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    earliest_seq bigint;
BEGIN
    SELECT min(earliest.seq) INTO earliest_seq FROM unnest(handled_types) AS handled (event_type), LATERAL (
        SELECT m.seq FROM inbox_messages m
        WHERE m.ordering_key = $2 AND m.event_type = handled.event_type AND m.retry_at IS NOT NULL
        ORDER BY m.seq LIMIT 1
    ) earliest;
    IF earliest_seq IS NULL THEN
        RETURN false;
    END IF;
    RETURN NOT EXISTS (SELECT FROM inbox_messages m WHERE m.id = $1 AND m.seq <= earliest_seq);
END $$;

-- Stores a new message, or updates a stored one if `payload` is NULL. A NULL `delay` parks it.
-- It raises IB001 if the server is not the one that started at `server_started_at`.
CREATE FUNCTION inbox_store(
    server_started_at timestamptz, message_id uuid, subscription text, event_type text,
    ordering_key uuid, handled_types text[], payload bytea, error text, delay interval,
    failing_seconds float8
) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off
AS $$
#variable_conflict use_variable
DECLARE
    is_unhandled boolean := event_type <> ALL (handled_types);
    retry_at timestamptz := now() + delay;
BEGIN
    IF server_started_at <> pg_postmaster_start_time() THEN
        RAISE 'Postgres has restarted or failed over' USING ERRCODE = 'IB001';
    END IF;
    -- `inbox_release_next` takes this lock too, so no message waits for one that has just left.
    PERFORM pg_advisory_xact_lock(hashtext('inbox'), hashtext(ordering_key::text));
    IF retry_at IS NOT NULL AND NOT is_unhandled
        AND inbox_must_wait(message_id, ordering_key, handled_types) THEN
        retry_at := 'infinity';
    END IF;
    IF payload IS NULL THEN
        UPDATE inbox_messages m SET
            event_type = event_type, ordering_key = ordering_key, is_unhandled = is_unhandled,
            error = error, retry_at = retry_at, failing_seconds = failing_seconds
        WHERE m.id = message_id;
    ELSIF NOT EXISTS (SELECT FROM inbox_messages m WHERE m.id = message_id) THEN
        INSERT INTO inbox_messages (
            id, subscription, event_type, ordering_key, is_unhandled, payload, error, retry_at,
            failing_seconds
        ) VALUES (
            message_id, subscription, event_type, ordering_key, is_unhandled, payload, error,
            retry_at, failing_seconds
        ) ON CONFLICT DO NOTHING;
    END IF;
END $$;

-- Makes the next message of a key due when one is applied or parked, whatever program does that.
CREATE FUNCTION inbox_release_next() RETURNS trigger
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off
AS $$ BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('inbox'), hashtext(OLD.ordering_key::text));
    UPDATE inbox_messages SET retry_at = now(), first_failed_at = now() WHERE id = (
        SELECT id FROM inbox_messages
        WHERE ordering_key = OLD.ordering_key AND retry_at = 'infinity' ORDER BY seq LIMIT 1
    );
    RETURN NULL;
END $$;

CREATE TRIGGER inbox_message_deleted AFTER DELETE ON inbox_messages FOR EACH ROW
    WHEN (OLD.ordering_key IS NOT NULL AND OLD.retry_at IS NOT NULL)
    EXECUTE FUNCTION inbox_release_next();
CREATE TRIGGER inbox_message_parked AFTER UPDATE OF retry_at ON inbox_messages FOR EACH ROW
    WHEN (OLD.ordering_key IS NOT NULL AND OLD.retry_at IS NOT NULL AND NEW.retry_at IS NULL)
    EXECUTE FUNCTION inbox_release_next();
