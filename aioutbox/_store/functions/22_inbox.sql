-- A retention is in seconds, and Infinity keeps all.

-- Forgets up to `most` (NULL: all) of a consumer's ids that are older than its longest retention.
CREATE OR REPLACE FUNCTION inbox_prune(
    consumer_name text, retention float8, most integer, at_home boolean = require_home()
) RETURNS integer
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    longest float8 := greatest(
        retention, (SELECT max(r.seconds) FROM inbox_retention r WHERE r.consumer = consumer_name));
    pruned integer;
BEGIN
    IF longest = 'Infinity' THEN
        RETURN 0;
    END IF;
    DELETE FROM inbox WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM inbox
        WHERE consumer = consumer_name AND accepted_at < now() - make_interval(secs => longest)
        ORDER BY accepted_at LIMIT most
        FOR UPDATE SKIP LOCKED
    ));
    GET DIAGNOSTICS pruned = ROW_COUNT;
    RETURN pruned;
END $$;

CREATE OR REPLACE FUNCTION inbox_shorten(
    consumer_name text, retention float8, at_home boolean = require_home()
) RETURNS integer
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    UPDATE inbox_retention SET seconds = retention
    WHERE consumer = consumer_name AND seconds > retention;
    RETURN inbox_prune(consumer_name, retention, NULL);
END $$;

-- Returns 1 for a new id and 0 for a repeat. A racing transaction waits here for the first one's
-- end. It also prunes up to `most` ids.
CREATE OR REPLACE FUNCTION inbox_accept(
    consumer_name text, record_id text, retention float8, most integer,
    at_home boolean = require_home()
) RETURNS integer
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    accepted integer;
BEGIN
    INSERT INTO inbox (consumer, id) VALUES (consumer_name, record_id::uuid) ON CONFLICT DO NOTHING;
    GET DIAGNOSTICS accepted = ROW_COUNT;
    IF NOT EXISTS (
        SELECT FROM inbox_retention WHERE consumer = consumer_name AND seconds >= retention
    ) THEN
        INSERT INTO inbox_retention (consumer, seconds) VALUES (consumer_name, retention);
    END IF;
    -- At stricter levels, two transactions that prune would abort each other.
    IF most > 0 AND current_setting('transaction_isolation') = 'read committed' THEN
        PERFORM inbox_prune(consumer_name, retention, most);
    END IF;
    RETURN accepted;
END $$;
