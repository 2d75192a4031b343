-- The calls behind Writer. They trust their arguments, which Record has checked. Every argument is
-- text or bytea: each driver sends those cheaply, and no application's codec reinterprets them.

-- Comes before a statement draws from queue_seq. Claims rely on the transaction having its id by then.
CREATE OR REPLACE FUNCTION prepare_to_draw() RETURNS boolean
LANGUAGE sql RETURN require_sound_sequence() AND pg_current_xact_id() IS NOT NULL
    AND (coalesce(pg_sequence_last_value('seen_seq'), 0) <= coalesce(pg_sequence_last_value('queue_seq'), 0)
         OR advance_sequence(false) IS NOT NULL);

CREATE OR REPLACE FUNCTION next_seq() RETURNS bigint
LANGUAGE sql RETURN CASE WHEN prepare_to_draw() THEN nextval('queue_seq') END;

CREATE OR REPLACE FUNCTION record_size(payload bytea, headers text) RETURNS integer
LANGUAGE sql IMMUTABLE RETURN octet_length(payload) + coalesce(octet_length(headers), 0);

-- A timestamp, or '+' and seconds from now. Most records have no times. Plain SQL would be inlined
-- and set up by every write, while a STRICT function is not even called.
CREATE OR REPLACE FUNCTION given_time(spelled text) RETURNS timestamptz LANGUAGE plpgsql STRICT AS $$
BEGIN
    IF starts_with(spelled, '+') THEN
        RETURN clock_timestamp() + make_interval(secs => substr(spelled, 2)::float8);
    END IF;
    RETURN spelled::timestamptz;
END $$;

-- A time that has passed means now.
CREATE OR REPLACE FUNCTION due_time(deliver_at text) RETURNS timestamptz LANGUAGE plpgsql STRICT AS $$
BEGIN
    RETURN greatest(given_time(deliver_at), clock_timestamp());
END $$;

-- A session keeps only 32 regular expressions compiled, and compiling one costs more than a write.
-- So LIKE decides wherever it can. A snapshot from before an upgrade may show no patterns for LIKE.
CREATE OR REPLACE FUNCTION takes_topic(s subscription, topic text) RETURNS boolean LANGUAGE sql STABLE
RETURN s.pattern IS NULL OR topic LIKE ANY (s.exact_likes)
    OR (topic LIKE ANY (s.rough_likes)) IS NOT FALSE AND topic ~ s.pattern;

-- The subscription of a record that none takes. Until one has had the id 0 that is 0, so the
-- first subscription to take every topic gains all such records just by taking that id.
CREATE OR REPLACE FUNCTION unrouted() RETURNS SETOF integer LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT -count(*)::integer FROM (
        SELECT s.id FROM subscription s UNION ALL SELECT r.id FROM removed_subscription r) used
    WHERE used.id = 0;
END;

-- Those of a batch that went into log, given how many did.
CREATE OR REPLACE FUNCTION logged(records incoming[], how_many integer) RETURNS incoming[]
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    records := ARRAY(SELECT r FROM unnest(records) r
                     WHERE r.seq = (SELECT l.seq FROM log l WHERE l.id = r.id));
    IF cardinality(records) <> how_many THEN
        RAISE insufficient_privilege USING MESSAGE = 'A row-level security policy hides records '
            'that this role has just written. Let it select them from log.';
    END IF;
    RETURN records;
END $$;

-- The one way in: a row in log, and a delivery for each subscription that takes the topic.
-- Returns how many of the records had a new id. RETURNING would need the right to read payloads.
CREATE OR REPLACE FUNCTION store(records incoming[]) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    written_at timestamptz := clock_timestamp();
    written integer;
BEGIN
    INSERT INTO log (created_at, seq, id, topic, tenant, key, content_type, headers, payload,
                     deliver_at, expires_at)
    SELECT written_at, r.* FROM unnest(records) r ON CONFLICT DO NOTHING;
    GET DIAGNOSTICS written = ROW_COUNT;
    IF written = 0 THEN
        RETURN 0;
    ELSIF written < cardinality(records) THEN
        records := logged(records, written);
    END IF;
    INSERT INTO queue (subscription, seq, turn, id, topic, tenant, key_hash, size, due, ready_at,
                       expires_at, state)
    -- Not in FROM, where it would be inlined, and set up by every write.
    SELECT coalesce(s.id, (SELECT unrouted())), r.seq, r.seq, r.id, r.topic,
           coalesce(r.tenant, ''), key_hash(r.key), record_size(r.payload, r.headers::text), r.due,
           coalesce(r.due, written_at),
           least(r.expires_at, coalesce(r.due, written_at) + s.give_up_after),
           CASE WHEN r.due IS NULL THEN 'fresh'::delivery_state ELSE 'due' END
    FROM unnest(records) r LEFT JOIN subscription s ON takes_topic(s, r.topic);
    -- An expression costs less than PERFORM, which starts the executor.
    RETURN CASE WHEN wake() IS NOT NULL THEN written END;
END $$;

-- PL/pgSQL keeps its plans, and so runs the sequence's guard once, for callers that prepare nothing.
CREATE OR REPLACE FUNCTION write_one(
    id text, topic text, tenant text, key text, content_type text, headers text, payload bytea,
    deliver_at text, expires_at text, at_home boolean = require_home()
) RETURNS integer
LANGUAGE plpgsql SET search_path FROM CURRENT SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN store(ARRAY[ROW(
        next_seq(), id::uuid, topic, tenant, key, content_type, headers::json, payload,
        due_time(deliver_at), given_time(expires_at)
    )::incoming]);
END $$;

-- Each text holds a column of the batch, in which '' stands for NULL. So does a whole column.
CREATE OR REPLACE FUNCTION write_batch(
    ids text, separator text, topics text, tenants text, keys text, content_types text,
    header_sets text, schedule text, expiries text, starts text, lengths text, payloads bytea,
    at_home boolean = require_home()
) RETURNS integer
LANGUAGE plpgsql SET search_path FROM CURRENT SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    prepared boolean := prepare_to_draw();
BEGIN
    RETURN store(ARRAY(
        SELECT ROW(nextval('queue_seq'), id, topic, tenant, key, content_type, headers::json,
                   substr(payloads, start, length), due_time(due), given_time(expiry))::incoming
        FROM (SELECT unnest(ids::uuid[]) AS id,
                     unnest(string_to_array(topics COLLATE "C", separator)) AS topic,
                     unnest(string_to_array(tenants COLLATE "C", separator, '')) AS tenant,
                     unnest(string_to_array(keys COLLATE "C", separator, '')) AS key,
                     unnest(string_to_array(content_types COLLATE "C", separator)) AS content_type,
                     unnest(string_to_array(header_sets COLLATE "C", separator, '')) AS headers,
                     unnest(string_to_array(schedule COLLATE "C", separator, '')) AS due,
                     unnest(string_to_array(expiries COLLATE "C", separator, '')) AS expiry,
                     unnest(starts::integer[]) AS start,
                     unnest(lengths::integer[]) AS length) unpacked));
END $$;
