-- The logs are written in the service's transactions, so after a failover they contain exactly the
-- commits of the surviving timeline.

CREATE TABLE enqueued_events (serial bigserial, id uuid PRIMARY KEY, key text NOT NULL);

CREATE FUNCTION log_enqueued_event() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO enqueued_events (id, key) VALUES (NEW.id, NEW.key) ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;

CREATE TRIGGER log_enqueued_event AFTER INSERT ON outbox
    FOR EACH ROW EXECUTE FUNCTION log_enqueued_event();

CREATE TABLE applied_payments (serial bigserial, id uuid NOT NULL);

CREATE FUNCTION log_applied_payment() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO applied_payments (id) VALUES (NEW.id);
    RETURN NULL;
END $$;

CREATE TRIGGER log_applied_payment AFTER INSERT ON inbox
    FOR EACH ROW EXECUTE FUNCTION log_applied_payment();

-- The payment handler ignores a paid order, which would hide a payment that is applied twice. With
-- the status fixed at `placed`, every application increments the version and enqueues an event.
CREATE FUNCTION keep_status_placed() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    NEW.status = 'placed';
    RETURN NEW;
END $$;

CREATE TRIGGER keep_status_placed BEFORE UPDATE ON orders
    FOR EACH ROW EXECUTE FUNCTION keep_status_placed();
