-- Makes 1% of the payments fail once or twice, which tests the consumer's order across retries.

-- A failed attempt rolls back, so attempts are counted in sequences, which are not transactional.
-- Payments that fail at the same time rarely share one of the 256.
DO $$ BEGIN
    FOR counter_index IN 0..255 LOOP
        EXECUTE format('CREATE SEQUENCE attempt_count_%s', counter_index);
    END LOOP;
END $$;

CREATE FUNCTION fail_transiently() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    hash bigint := abs(hashtextextended(OLD.idempotency_key || '/' || OLD.version, :seed));
    counter_index integer := hash / 100 % 256;
    attempts_per_success integer := 2 + counter_index % 2;
BEGIN
    IF hash % 100 = 0 THEN
        IF nextval('attempt_count_' || counter_index) % attempts_per_success <> 0 THEN
            RAISE 'injected transient failure for order % at version %', OLD.id, OLD.version;
        END IF;
    END IF;
    RETURN NEW;
END $$;

CREATE TRIGGER fail_transiently BEFORE UPDATE ON orders
    FOR EACH ROW EXECUTE FUNCTION fail_transiently();
