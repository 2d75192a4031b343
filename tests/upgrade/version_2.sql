-- How release 0.2.0 gets from the tables of version 1 to its own, without comments. Never edit it.
DO $$
DECLARE
    locks text[] := ARRAY[
        'LOCK log',
        'ALTER SEQUENCE queue_seq OWNER TO '
            || (SELECT c.relowner::regrole FROM pg_class c WHERE c.oid = 'log'::regclass),
        'LOCK queue', 'LOCK done', 'LOCK topic', 'LOCK relay'];
    usual_wait text := current_setting('lock_timeout');
    give_up_at timestamptz := clock_timestamp() + interval '10 s';
    wanted text;
BEGIN
    LOOP
        BEGIN
            FOREACH wanted IN ARRAY locks LOOP
                EXECUTE wanted;
                SET LOCAL lock_timeout = '20ms';
            END LOOP;
            EXIT;
        EXCEPTION WHEN lock_not_available THEN
            IF wanted = locks[1] OR clock_timestamp() > give_up_at THEN
                RAISE;
            END IF;
            locks := wanted || array_remove(locks, wanted);
        END;
    END LOOP;
    PERFORM set_config('lock_timeout', usual_wait, true);
END $$;
DO $$
BEGIN
    IF to_regprocedure('schema_version()') IS NULL THEN
        RETURN;
    END IF;
    DROP FUNCTION IF EXISTS
        write(text, json, text, jsonb, uuid, text, timestamptz),
        write(text, jsonb, text, jsonb, uuid, text, timestamptz),
        write(text, text, text, jsonb, uuid, text, timestamptz),
        write(text, bytea, text, jsonb, uuid, text, timestamptz),
        write_one(text, text, text, text, text, bytea, text),
        write_batch(text, text, text, text, text, text, text, text, text, bytea),
        unpack(text, text, text, text, text, text, text, text, bytea),
        inbox_accept(text, text, float8, integer),
        inbox_prune(text, float8, integer),
        require_read_committed(),
        unpark(bigint[], integer[]),
        remove(bigint[], bigint, bigint[]),
        lowest_fresh(jsonb, pg_snapshot),
        advance_bookmark(jsonb),
        is_free(bigint, bigint, timestamptz, bigint, bigint, bigint[]),
        is_set_aside(timestamptz, timestamptz, bigint[], bigint),
        share_of(integer, jsonb, bigint),
        lock_held(text, integer, timestamptz, integer, bigint),
        lock_probe(text, timestamptz),
        lock_probes(bigint, integer, timestamptz),
        lock_released(bigint, integer, text[], timestamptz),
        look_ahead(bigint, bigint, integer),
        age_slow_rows(bigint, bigint, bigint, bigint, bigint[]),
        find_blockers(tid[], bigint, bigint[], bigint, bigint),
        find_set_aside(tid[], bigint, text[]),
        park(tid[], tid[], bigint[], bigint[], boolean[]),
        claim(bigint, bigint, bigint[], integer, bigint, float8, text[], integer, boolean, text),
        next_change(bigint, bigint),
        settle(bigint, bigint[], bigint[], text, text),
        judge_topic(bigint, text, text, text),
        renew(bigint, bigint[], bigint[], float8),
        status_of(queue_state, timestamptz),
        replay(uuid[]),
        set_paused(text, boolean),
        seq_of(uuid, bigint),
        topic_condition(text),
        set_status(text, uuid[], text),
        find_in_queue(jsonb, bigint, integer, integer),
        find_in_log(jsonb, timestamptz, bigint, integer, integer),
        backlog(boolean, integer, integer),
        failure_groups(integer, integer),
        throughput(float8, integer);
END $$;
ALTER TABLE log
    ADD tenant text,
    ADD deliver_at timestamptz,
    ADD expires_at timestamptz,
    ADD erased boolean NOT NULL DEFAULT false,
    ADD replays bigint[],
    ADD tried boolean NOT NULL DEFAULT false;
CREATE FUNCTION escaped_unless_utf8(value text) RETURNS text
LANGUAGE plpgsql STRICT AS $$
BEGIN
    PERFORM convert_to(value, 'UTF8');
    RETURN value;
EXCEPTION WHEN character_not_in_repertoire OR untranslatable_character THEN
    RETURN encode(convert_to(value, getdatabaseencoding()), 'escape');
END $$;
DO $$
BEGIN
    IF getdatabaseencoding() = 'UTF8' THEN
        RETURN;
    END IF;
    WITH mended AS (
        UPDATE log l
        SET topic = escaped_unless_utf8(l.topic), key = escaped_unless_utf8(l.key),
            content_type = escaped_unless_utf8(l.content_type),
            headers = CASE WHEN escaped_unless_utf8(l.headers::text) <> l.headers::text
                THEN json_build_object('escaped', escaped_unless_utf8(l.headers::text))
                ELSE l.headers END
        FROM queue q
        WHERE q.id = l.id
          AND escaped_unless_utf8(concat_ws(' ', l.topic, l.content_type, l.key, l.headers))
              <> concat_ws(' ', l.topic, l.content_type, l.key, l.headers)
        RETURNING q.seq, l.topic
    )
    UPDATE queue q
    SET topic = m.topic, state = 'failed', failed_at = now(),
        last_error = 'Its text was not valid as UTF-8, and has been escaped.'
    FROM mended m WHERE q.seq = m.seq;
    ALTER TABLE log ADD CONSTRAINT text_has_utf8_form CHECK (convert_to(
        topic || ' ' || content_type || ' ' || coalesce(key, '') || ' '
            || coalesce(tenant, '') || ' ' || coalesce(headers::text, ''), 'UTF8') IS NOT NULL) NOT VALID;
END $$;
DROP FUNCTION escaped_unless_utf8(text);
ALTER SEQUENCE queue_seq OWNED BY log.seq;
ALTER TABLE log ALTER seq SET DEFAULT nextval('queue_seq');
UPDATE log l SET deliver_at = q.ready_at FROM queue q
WHERE q.id = l.id AND q.state = 'due' AND q.ready_at > now();
CREATE INDEX IF NOT EXISTS log_key ON log (hashtextextended(key COLLATE "C", 0), created_at)
    WHERE key IS NOT NULL;
CREATE INDEX log_tenant ON log (hashtextextended(tenant COLLATE "C", 0), created_at)
    WHERE tenant IS NOT NULL;
CREATE TABLE setting (
    only_row  boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    retention float8 CHECK (retention >= 0)
);
ALTER TABLE boot ADD began_at timestamptz NOT NULL DEFAULT now();
CREATE UNLOGGED TABLE installed AS SELECT now() AS at;
CREATE TYPE delivery_state AS ENUM (
    'fresh',   -- as written. No row ever returns to this state.
    'ready',   -- claimable again: given back, unparked, replayed, or its time has come
    'due',     -- waits for a time: scheduled or retrying
    'behind',  -- parked behind an earlier row of its key
    'failed'
);
DROP INDEX queue_due, queue_key, queue_topic;
ALTER TABLE queue
    DROP CONSTRAINT queue_pkey,
    DROP relay, DROP leased_at, DROP lease_until, DROP run,
    ALTER state DROP DEFAULT,
    ADD subscription integer NOT NULL DEFAULT 0,
    ADD tenant text COLLATE "C" NOT NULL DEFAULT '',
    ADD turn bigint,
    ADD replay integer NOT NULL DEFAULT 0,
    ADD expires_at timestamptz,
    ADD tried boolean NOT NULL DEFAULT false,
    ADD timeouts smallint NOT NULL DEFAULT 0,
    ADD deaths smallint NOT NULL DEFAULT 0;
ALTER TABLE queue
    ALTER state TYPE delivery_state USING replace(state::text, 'held', 'ready')::delivery_state,
    ALTER topic TYPE text COLLATE "C",
    ALTER due TYPE timestamptz USING CASE state WHEN 'due' THEN due END,
    ALTER turn TYPE bigint USING seq,
    ALTER tried TYPE boolean USING claim IS NOT NULL OR attempts > 0
        OR state <> 'fresh' AND ready_at <= now(),
    ALTER claim TYPE bigint USING NULL;
UPDATE queue q SET replay = l.replay FROM log l WHERE l.id = q.id AND l.replay > 0;
ALTER TABLE queue
    ALTER turn SET NOT NULL, ALTER subscription DROP DEFAULT, ALTER state SET DEFAULT 'fresh',
    ADD PRIMARY KEY (subscription, seq);
DROP TYPE queue_state;
CREATE INDEX queue_line ON queue (subscription, state, topic, tenant, turn) WHERE topic IS NOT NULL;
CREATE INDEX queue_key ON queue (key_hash, subscription, state, seq) WHERE key_hash IS NOT NULL;
CREATE INDEX queue_again ON queue (subscription, due, turn) WHERE state IN ('ready', 'due');
CREATE INDEX queue_expiry ON queue (subscription, expires_at) WHERE expires_at IS NOT NULL;
CREATE TABLE claim (
    token        bigint PRIMARY KEY,
    relay        bigint NOT NULL,
    subscription integer NOT NULL,
    seqs         bigint[] NOT NULL
);
ALTER TABLE claim ALTER seqs SET STORAGE EXTERNAL;
DELETE FROM relay;
ALTER TABLE relay
    ADD subscription integer NOT NULL,
    ADD boot text NOT NULL,
    ADD on_trial bigint;
CREATE TYPE outcome AS ENUM
    ('delivered', 'skipped', 'cancelled', 'expired', 'discarded', 'erased');
ALTER TABLE done
    ADD subscription integer NOT NULL DEFAULT 0,
    ADD outcome outcome NOT NULL DEFAULT 'delivered',
    ADD reason text,
    ADD block bigint,
    ADD tried boolean NOT NULL DEFAULT true,
    ADD last bigint NOT NULL DEFAULT 9223372036854775807,
    DROP CONSTRAINT done_pkey, ADD PRIMARY KEY (at, first, subscription);
CREATE INDEX done_block ON done (block, first, last) WHERE block IS NOT NULL;
CREATE TABLE pause (
    subscription integer NOT NULL DEFAULT -1,
    topic        text COLLATE "C" NOT NULL DEFAULT '',
    tenant       text COLLATE "C" NOT NULL DEFAULT '',
    paused_at    timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (topic, tenant, subscription)
);
INSERT INTO pause (topic, paused_at) SELECT name, paused_at FROM topic WHERE paused_at IS NOT NULL;
DROP TABLE topic;
CREATE TABLE rest (
    subscription integer NOT NULL,
    topic        text COLLATE "C" NOT NULL,
    tenant       text COLLATE "C" NOT NULL,
    until        timestamptz NOT NULL,
    turn         bigint,
    PRIMARY KEY (subscription, topic, tenant)
);
CREATE INDEX rest_turn ON rest (subscription, turn);
CREATE TABLE trouble (
    subscription integer NOT NULL,
    topic        text COLLATE "C" NOT NULL,
    tenant       text COLLATE "C" NOT NULL,
    relay        bigint NOT NULL,
    kind         text NOT NULL,
    since        timestamptz NOT NULL DEFAULT now(),
    error        text NOT NULL,
    PRIMARY KEY (topic, tenant, subscription, relay)
);
CREATE TABLE recheck (
    subscription integer NOT NULL,
    key_hash     bigint NOT NULL,
    id           uuid PRIMARY KEY DEFAULT gen_random_uuid()
);
CREATE TYPE flow_line AS (
    topic text COLLATE "C", tenant text COLLATE "C", state delivery_state,
    first bigint, last bigint, quota integer
);
CREATE TYPE claim_request AS (
    subscription integer, pattern text, relay bigint, boot text, patience text,
    epoch integer, since bigint, open_ids xid8[], open_since bigint[], floor bigint, many bigint,
    token bigint, live bigint[], finished bigint[], full_keys bigint[],
    lines flow_line[], newest flow_line[], quota_of_new integer,
    rows integer, followers integer, batch integer, bytes bigint,
    last_seq bigint, due_by timestamptz
);
CREATE TYPE incoming AS (
    seq bigint, id uuid, topic text, tenant text, key text, content_type text, headers json,
    payload bytea, due timestamptz, expires_at timestamptz
);
CREATE TABLE subscription (
    id      integer PRIMARY KEY,
    name    text NOT NULL UNIQUE,
    topics  text[],
    pattern text,
    give_up_after interval,
    filling boolean NOT NULL DEFAULT false,
    created_at timestamptz NOT NULL DEFAULT now(),
    epoch   integer NOT NULL DEFAULT 0,
    routed  boolean NOT NULL DEFAULT false,
    retention float8,
    fill_since timestamptz
);
DO $$
BEGIN
    IF to_regprocedure('schema_version()') IS NOT NULL THEN
        INSERT INTO subscription (id, name) VALUES (0, 'default');
    END IF;
END $$;
CREATE TABLE removed_subscription (
    id         integer PRIMARY KEY,
    name       text NOT NULL,
    removed_at timestamptz NOT NULL DEFAULT now()
);
CREATE TABLE forgotten (
    subscription integer PRIMARY KEY,
    until        timestamptz NOT NULL
);
CREATE TABLE inbox_retention (
    consumer text NOT NULL,
    seconds  float8 NOT NULL,
    token    uuid NOT NULL DEFAULT gen_random_uuid(),
    PRIMARY KEY (consumer, token)
);
GRANT SELECT ON subscription, removed_subscription, installed TO PUBLIC;
GRANT SELECT (began_at) ON boot TO PUBLIC;
DO $$
DECLARE
    command text;
BEGIN
    FOR command IN
        SELECT 'GRANT ' || rule.gets || ' TO '
            || CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END
        FROM pg_class c, aclexplode(coalesce(c.relacl, acldefault('r', c.relowner))) a, LATERAL (
            VALUES
            ('queue', 'SELECT', 'SELECT ON claim, pause, rest, trouble, recheck'),
            ('queue', 'UPDATE',
                'INSERT, UPDATE, DELETE ON claim, pause, rest, trouble, recheck, subscription'),
            ('queue', 'UPDATE', 'UPDATE (replays) ON log'),
            ('queue', 'UPDATE', 'USAGE ON SEQUENCE queue_seq'),
            ('done', 'SELECT', 'SELECT ON setting'),
            ('done', 'DELETE', 'INSERT, UPDATE ON setting'),
            ('done', 'DELETE', 'SELECT, INSERT, UPDATE, DELETE ON removed_subscription, forgotten'),
            ('log', 'DELETE', 'UPDATE (tried) ON log'),
            ('inbox', a.privilege_type, a.privilege_type || ' ON inbox_retention')
        ) AS rule (old_table, had, gets)
        WHERE c.relnamespace = (SELECT l.relnamespace FROM pg_class l WHERE l.oid = 'log'::regclass)
          AND c.relname = rule.old_table AND a.privilege_type = rule.had
    LOOP
        EXECUTE command;
    END LOOP;
END $$;

-- The functions.
CREATE OR REPLACE FUNCTION require_home(own regclass = 'queue') RETURNS boolean
LANGUAGE plpgsql IMMUTABLE SET search_path FROM CURRENT AS $$
BEGIN
    IF own = to_regclass('queue') THEN
        RETURN true;
    END IF;
    RAISE 'The outbox''s schema was renamed to %. Run `aioutbox migrate` on it, or start an Outbox '
        'with migrate=True.',
        (SELECT c.relnamespace::regnamespace FROM pg_class c WHERE c.oid = own)
    USING ERRCODE = 'AO003';
END $$;
CREATE OR REPLACE FUNCTION oldest_served() RETURNS integer LANGUAGE sql STABLE RETURN 2;
CREATE OR REPLACE FUNCTION admit(
    release integer, oldest integer = oldest_served(), at_home boolean = require_home()
) RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF release < oldest THEN
        RAISE 'The outbox''s schema no longer serves this release. Upgrade aioutbox.'
        USING ERRCODE = 'AO002';
    END IF;
    RETURN true;
END $$;
CREATE OR REPLACE PROCEDURE pin_plans(entry_points text[], writing boolean)
LANGUAGE plpgsql AS $$
DECLARE
    entry_point text;
BEGIN
    FOREACH entry_point IN ARRAY entry_points LOOP
        EXECUTE 'ALTER FUNCTION ' || entry_point || $all$
            SET search_path FROM CURRENT SET row_security = off
            SET plan_cache_mode = force_generic_plan
            SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
            SET enable_indexscan = on SET enable_tidscan = on SET enable_nestloop = on
            SET enable_incremental_sort = on SET enable_hashagg = on
            SET jit = off SET max_parallel_workers_per_gather = 0
            SET work_mem = '64MB' SET extra_float_digits = 1
        $all$ || CASE WHEN writing THEN $writing$
            SET enable_hashjoin = off SET enable_mergejoin = off SET enable_memoize = off
            SET lock_timeout = '3s'
        $writing$ ELSE '' END;
    END LOOP;
END $$;
DO $$
BEGIN
    EXECUTE 'CREATE OR REPLACE FUNCTION gate() RETURNS integer LANGUAGE sql STABLE RETURN '
        || (hashtext(current_schema) & 2147483647);
END $$;
CREATE OR REPLACE FUNCTION channel() RETURNS text
LANGUAGE sql STABLE RETURN 'aioutbox_' || gate()::text;
CREATE OR REPLACE FUNCTION wake() RETURNS boolean
LANGUAGE sql RETURN pg_try_advisory_xact_lock_shared(1634299765, gate())
    OR pg_notify(channel(), '') IS NULL;
CREATE OR REPLACE FUNCTION key_hash(key text) RETURNS bigint
LANGUAGE sql IMMUTABLE RETURN hashtextextended(key COLLATE "C", 0);
CREATE OR REPLACE FUNCTION subscription_ids() RETURNS integer[] LANGUAGE sql STABLE
RETURN ARRAY(SELECT s.id FROM subscription s UNION SELECT r.id FROM removed_subscription r
             UNION VALUES (0), (-1));
CREATE OR REPLACE FUNCTION seq_overrun() RETURNS bigint
LANGUAGE sql SECURITY DEFINER SET enable_seqscan = off SET jit = off
BEGIN ATOMIC
    SELECT greatest(
        (SELECT max((SELECT q.seq FROM queue q WHERE q.subscription = sub AND q.seq > s.drawn
                     ORDER BY q.seq DESC LIMIT 1)) FROM unnest(subscription_ids()) sub),
        (SELECT CASE WHEN l.seq > s.drawn THEN l.seq END FROM log l
         ORDER BY l.created_at DESC LIMIT 1))
    FROM (SELECT last_value - (NOT is_called)::integer AS drawn FROM queue_seq) s;
END;
CREATE OR REPLACE FUNCTION advance_sequence(unless_served boolean) RETURNS boolean
LANGUAGE sql SECURITY DEFINER
BEGIN ATOMIC
    SELECT CASE
        WHEN unless_served AND EXISTS (SELECT FROM boot) THEN false
        WHEN seq_overrun() IS NULL THEN false
        WHEN pg_advisory_xact_lock(1634299767, gate()) IS NOT NULL
        THEN setval('queue_seq', seq_overrun() + 1000000000) IS NOT NULL
    END;
END;
DO $$
DECLARE
    owner regrole := (SELECT c.relowner FROM pg_class c WHERE c.oid = 'log'::regclass);
BEGIN
    EXECUTE 'ALTER FUNCTION seq_overrun OWNER TO ' || owner;
    EXECUTE 'ALTER FUNCTION advance_sequence OWNER TO ' || owner;
END $$;
CREATE OR REPLACE FUNCTION sequence_problem(sequence regclass = 'queue_seq') RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (
        SELECT format('The sequence %s would put records out of order. Run '
                      '`ALTER SEQUENCE %1$s CACHE 1 INCREMENT 1 NO CYCLE`.', sequence)
        FROM pg_sequence s
        WHERE s.seqrelid = sequence AND (s.seqcache > 1 OR s.seqincrement < 0 OR s.seqcycle));
END $$;
CREATE OR REPLACE FUNCTION require_sound_sequence(at_home boolean = require_home()) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE SET search_path FROM CURRENT AS $$
DECLARE
    problem text := sequence_problem();
BEGIN
    IF problem IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = problem;
    END IF;
    RETURN advance_sequence(current_setting('transaction_isolation') = 'serializable') IS NOT NULL;
END $$;
CREATE OR REPLACE FUNCTION next_seq() RETURNS bigint
LANGUAGE sql RETURN CASE
    WHEN require_sound_sequence() AND pg_current_xact_id() IS NOT NULL THEN nextval('queue_seq')
END;
CREATE OR REPLACE FUNCTION record_size(payload bytea, headers text) RETURNS integer
LANGUAGE sql IMMUTABLE RETURN octet_length(payload) + coalesce(octet_length(headers), 0);
CREATE OR REPLACE FUNCTION given_time(spelled text) RETURNS timestamptz
LANGUAGE sql RETURN CASE
    WHEN starts_with(spelled, '+')
    THEN clock_timestamp() + make_interval(secs => substr(spelled, 2)::float8)
    ELSE spelled::timestamptz
END;
CREATE OR REPLACE FUNCTION due_time(deliver_at text) RETURNS timestamptz
LANGUAGE sql RETURN CASE
    WHEN deliver_at IS NOT NULL THEN greatest(given_time(deliver_at), clock_timestamp())
END;
CREATE OR REPLACE FUNCTION unrouted() RETURNS SETOF integer LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT -count(*)::integer FROM (
        SELECT s.id FROM subscription s UNION ALL SELECT r.id FROM removed_subscription r) used
    WHERE used.id = 0;
END;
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
    SELECT coalesce(s.id, (SELECT unrouted())), r.seq, r.seq, r.id, r.topic,
           coalesce(r.tenant, ''), key_hash(r.key), record_size(r.payload, r.headers::text), r.due,
           coalesce(r.due, written_at),
           least(r.expires_at, coalesce(r.due, written_at) + s.give_up_after),
           CASE WHEN r.due IS NULL THEN 'fresh'::delivery_state ELSE 'due' END
    FROM unnest(records) r LEFT JOIN subscription s ON s.pattern IS NULL OR r.topic ~ s.pattern;
    RETURN CASE WHEN wake() IS NOT NULL THEN written END;
END $$;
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
CREATE OR REPLACE FUNCTION write_batch(
    ids text, separator text, topics text, tenants text, keys text, content_types text,
    header_sets text, schedule text, expiries text, starts text, lengths text, payloads bytea,
    at_home boolean = require_home()
) RETURNS integer
LANGUAGE plpgsql SET search_path FROM CURRENT SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN store(ARRAY(
        SELECT ROW(next_seq(), id, topic, tenant, key, content_type, headers::json,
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
CREATE OR REPLACE FUNCTION time_ordered_id() RETURNS uuid
LANGUAGE sql RETURN (
    lpad(to_hex((extract(epoch FROM clock_timestamp()) * 1000)::bigint), 12, '0')
    || '7' || substr(gen_random_uuid()::text, 16)
)::uuid;
CREATE OR REPLACE FUNCTION text_problem(name text, value text, most integer) RETURNS text
LANGUAGE sql STABLE RETURN CASE
    WHEN value = '' THEN format('The %s is empty. Pass at least one character.', name)
    WHEN octet_length(value) > most
    THEN format('The %s is over the limit of %s bytes. Shorten it.', name, most)
END;
CREATE OR REPLACE FUNCTION time_problem(name text, value timestamptz) RETURNS text
LANGUAGE sql STABLE RETURN CASE
    WHEN value NOT BETWEEN now() - interval '100 years' AND now() + interval '100 years'
    THEN format('%s is more than 100 years away. Pass a nearer time.', name)
END;
CREATE OR REPLACE FUNCTION headers_problem(headers jsonb) RETURNS text
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    IF jsonb_typeof(headers) <> 'object' THEN
        RETURN 'The headers are not a JSON object. Pass an object whose values are strings.';
    END IF;
    RETURN (
        SELECT CASE
            WHEN bool_or(key = '')
            THEN 'The name of a header is empty. Pass at least one character.'
            WHEN bool_or(jsonb_typeof(value) <> 'string')
            THEN 'The value of a header is not a string. Cast it to text.'
            WHEN sum(octet_length(key) + octet_length(value #>> '{}')) > 65536
            THEN 'The headers are over the limit of 64 KiB. Move the bulk into the payload.'
        END
        FROM jsonb_each(headers)
    );
END $$;
CREATE OR REPLACE FUNCTION write_checked(
    topic text, payload bytea, key text, headers jsonb, id uuid, content_type text,
    deliver_at timestamptz, tenant text, expires_at timestamptz, replace boolean,
    at_home boolean = require_home()
) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    given_headers jsonb := nullif(nullif(headers, 'null'), '{}');
    due text := to_jsonb(deliver_at) #>> '{}';
    expiry text := to_jsonb(expires_at) #>> '{}';
    problem text := coalesce(
        text_problem('topic', coalesce(topic, ''), 255),
        text_problem('tenant', tenant, 255),
        text_problem('key', key, 1024),
        text_problem('content_type', content_type, 255),
        CASE WHEN given_headers IS NOT NULL THEN headers_problem(given_headers) END,
        CASE
            WHEN payload IS NULL THEN 'The payload is NULL. Pass a value, which may be empty.'
            WHEN octet_length(payload) > 16 * 1024 * 1024
            THEN 'The payload is over the limit of 16 MiB. Store it elsewhere and send a reference.'
            WHEN replace AND id IS NULL THEN 'replace needs the id of the record. Pass id.'
            WHEN deliver_at IS NOT NULL AND key IS NOT NULL
            THEN 'deliver_at cannot be combined with a key: it would stall the key or break its '
                'order. Drop one of the two.'
        END,
        time_problem('deliver_at', deliver_at),
        time_problem('expires_at', expires_at)
    );
BEGIN
    IF problem IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = problem;
    END IF;
    content_type := coalesce(content_type, 'application/octet-stream');
    RETURN 1 = CASE WHEN replace
        THEN replace_one(id::text, topic, tenant, key, content_type, given_headers::text, payload,
                         due, expiry)
        ELSE write_one(coalesce(id, time_ordered_id())::text, topic, tenant, key, content_type,
                       given_headers::text, payload, due, expiry)
    END;
END $$;
CREATE OR REPLACE FUNCTION write(
    topic text, payload bytea, key text = NULL, headers jsonb = NULL, id uuid = NULL,
    content_type text = NULL, deliver_at timestamptz = NULL, tenant text = NULL,
    expires_at timestamptz = NULL, replace boolean = false
) RETURNS boolean
LANGUAGE sql RETURN write_checked(
    topic, payload, key, headers, id, content_type, deliver_at, tenant, expires_at, replace);
CREATE OR REPLACE FUNCTION write(
    topic text, payload text, key text = NULL, headers jsonb = NULL, id uuid = NULL,
    content_type text = NULL, deliver_at timestamptz = NULL, tenant text = NULL,
    expires_at timestamptz = NULL, replace boolean = false
) RETURNS boolean
LANGUAGE sql RETURN write(topic, convert_to(payload, 'UTF8'), key, headers, id,
    coalesce(content_type, 'text/plain; charset=utf-8'), deliver_at, tenant, expires_at, replace);
CREATE OR REPLACE FUNCTION write(
    topic text, payload jsonb, key text = NULL, headers jsonb = NULL, id uuid = NULL,
    content_type text = NULL, deliver_at timestamptz = NULL, tenant text = NULL,
    expires_at timestamptz = NULL, replace boolean = false
) RETURNS boolean
LANGUAGE sql RETURN write(topic, payload::text, key, headers, id,
    coalesce(content_type, 'application/json'), deliver_at, tenant, expires_at, replace);
CREATE OR REPLACE FUNCTION write(
    topic text, payload json, key text = NULL, headers jsonb = NULL, id uuid = NULL,
    content_type text = NULL, deliver_at timestamptz = NULL, tenant text = NULL,
    expires_at timestamptz = NULL, replace boolean = false
) RETURNS boolean
LANGUAGE sql RETURN write(topic, payload::text, key, headers, id,
    coalesce(content_type, 'application/json'), deliver_at, tenant, expires_at, replace);
CREATE OR REPLACE FUNCTION inbox_prune(
    consumer_name text, retention float8, most integer, at_home boolean = require_home()
) RETURNS integer
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    longest float8 := greatest(
        retention, (SELECT max(r.seconds) FROM inbox_retention r WHERE r.consumer = consumer_name));
    pruned integer;
BEGIN
    IF retention IS NULL OR longest = 'Infinity' THEN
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
    IF retention IS NULL THEN
        RETURN accepted;
    END IF;
    IF NOT EXISTS (
        SELECT FROM inbox_retention WHERE consumer = consumer_name AND seconds >= retention
    ) THEN
        INSERT INTO inbox_retention (consumer, seconds) VALUES (consumer_name, retention);
    END IF;
    IF most > 0 AND current_setting('transaction_isolation') = 'read committed' THEN
        PERFORM inbox_prune(consumer_name, retention, most);
    END IF;
    RETURN accepted;
END $$;
CREATE OR REPLACE FUNCTION steady_since() RETURNS SETOF timestamptz LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT least((SELECT max(i.at) FROM installed i), (SELECT b.began_at FROM boot b), now());
END;
CREATE OR REPLACE FUNCTION lock_unsent(record_id uuid, OUT its_seq bigint, OUT tids tid[])
LANGUAGE plpgsql AS $$
DECLARE
    too_late boolean;
    tried boolean;
    known boolean;
BEGIN
    LOOP
        SELECT l.seq, l.tried OR l.erased OR l.replay > 0 INTO its_seq, too_late
        FROM log l WHERE l.id = record_id FOR UPDATE;
        EXIT WHEN FOUND OR NOT EXISTS (SELECT FROM log l WHERE l.id = record_id);
    END LOOP;
    IF its_seq IS NULL THEN
        RETURN;
    END IF;
    SELECT array_agg(r.tid), count(*) > 0, too_late OR bool_or(r.tried) IS TRUE
    INTO tids, known, too_late FROM (
        SELECT q.ctid AS tid,
               q.claim IS NOT NULL OR q.tried
                   OR q.ready_at < (SELECT * FROM steady_since()) AS tried
        FROM queue q
        WHERE NOT too_late AND q.subscription = ANY (subscription_ids())
          AND q.seq BETWEEN its_seq AND its_seq AND q.id = record_id
        ORDER BY q.subscription, q.seq FOR UPDATE) r;
    FOR tried IN
        WITH entry AS MATERIALIZED (
            SELECT d.at, d.first, d.subscription FROM done d
            WHERE NOT too_late AND d.block = block_of(its_seq)
              AND its_seq = ANY (d.seqs) AND record_id = ANY (d.ids))
        SELECT (SELECT d.tried FROM done d
                WHERE (d.at, d.first, d.subscription) = (e.at, e.first, e.subscription)
                FOR KEY SHARE SKIP LOCKED)
        FROM entry e
    LOOP
        IF tried IS NULL THEN
            RAISE SQLSTATE 'AO021';
        END IF;
        known := true;
        too_late := too_late OR tried;
    END LOOP;
    IF too_late OR NOT known THEN
        RAISE SQLSTATE 'AO020';
    END IF;
END $$;
CREATE OR REPLACE FUNCTION withdraw(
    record_id uuid, forget boolean, at_home boolean = require_home()
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    its_seq bigint;
    tids tid[];
BEGIN
    LOOP
        BEGIN
            SELECT * INTO its_seq, tids FROM lock_unsent(record_id);
            EXIT;
        EXCEPTION
            WHEN SQLSTATE 'AO020' THEN RETURN false;
            WHEN SQLSTATE 'AO021' THEN PERFORM pg_sleep(0.005);
        END;
    END LOOP;
    IF its_seq IS NULL THEN
        RETURN NULL;
    END IF;
    WITH gone AS (
        DELETE FROM queue q WHERE q.ctid = ANY (tids) RETURNING q.subscription, q.key_hash
    ), noted AS (
        INSERT INTO done (subscription, outcome, tried, block, first, last, count, ids, seqs)
        SELECT g.subscription, 'cancelled', false, block_of(its_seq), its_seq, its_seq, 1,
               ARRAY[record_id], ARRAY[its_seq]
        FROM gone g WHERE NOT forget
    )
    INSERT INTO recheck (subscription, key_hash)
    SELECT g.subscription, g.key_hash FROM gone g
    WHERE g.key_hash IS NOT NULL AND g.subscription IN (SELECT s.id FROM subscription s);
    IF FOUND THEN
        PERFORM wake();
    END IF;
    IF forget THEN
        DELETE FROM log l WHERE l.id = record_id;
    END IF;
    RETURN true;
END $$;
CREATE OR REPLACE FUNCTION cancel(id uuid) RETURNS boolean
LANGUAGE sql RETURN withdraw(id, false) IS TRUE;
CREATE OR REPLACE FUNCTION replace_one(
    id text, topic text, tenant text, key text, content_type text, headers text, payload bytea,
    deliver_at text, expires_at text, at_home boolean = require_home()
) RETURNS integer LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    WHILE withdraw(id::uuid, true) IS NOT FALSE LOOP
        IF write_one(id, topic, tenant, key, content_type, headers, payload, deliver_at,
                     expires_at) = 1 THEN
            RETURN 1;
        END IF;
    END LOOP;
    RETURN 0;
END $$;
CALL pin_plans('{withdraw}', writing => false);
CREATE OR REPLACE FUNCTION require_read_committed() RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE 'aioutbox needs READ COMMITTED here' USING ERRCODE = 'AO001';
    END IF;
    RETURN true;
END $$;
CREATE OR REPLACE FUNCTION begin_relay_work() RETURNS boolean LANGUAGE sql
RETURN require_read_committed() AND set_config('synchronous_commit', 'off', true) IS NOT NULL;
CREATE OR REPLACE FUNCTION wake_relays() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE WHEN EXISTS (SELECT FROM pg_listening_channels())
                THEN pg_notify(channel(), '') IS NULL ELSE wake() END;
END $$;
CREATE OR REPLACE FUNCTION incarnation() RETURNS SETOF text LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT b.token::text || b.tableoid::text || extract(epoch FROM pg_postmaster_start_time())::text
    FROM boot b;
END;
CREATE OR REPLACE FUNCTION last_drawn() RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    drawn bigint := pg_sequence_last_value('queue_seq');
BEGIN
    IF drawn IS NULL THEN
        drawn := (SELECT s.last_value - 1 FROM queue_seq s);
    END IF;
    RETURN drawn;
END $$;
CREATE OR REPLACE FUNCTION pauses_of(sub integer, its_topic text, its_tenant text)
RETURNS SETOF pause LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT * FROM pause p
    WHERE p.topic IN ('', its_topic) AND p.tenant IN ('', its_tenant) AND p.subscription IN (-1, sub);
END;
CREATE OR REPLACE FUNCTION block_of(seq bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE RETURN seq / 1024;
CREATE OR REPLACE FUNCTION place_of(sub integer, its_seq bigint, last bigint = NULL)
RETURNS SETOF tid LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT q.ctid FROM queue q
    WHERE q.subscription = sub AND q.seq BETWEEN its_seq AND coalesce(last, its_seq)
    ORDER BY q.seq;
END;
CREATE OR REPLACE FUNCTION places_of(sub integer, seqs bigint[]) RETURNS SETOF tid
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT tid FROM unnest(seqs) seq, place_of(sub, seq) tid;
END;
CREATE OR REPLACE FUNCTION key_rows(sub integer, key bigint, its_state delivery_state)
RETURNS TABLE (tid tid, seq bigint, claim bigint, topic text, tenant text) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT q.ctid, q.seq, q.claim, q.topic, q.tenant FROM queue q
    WHERE q.key_hash = key AND q.subscription = sub AND q.state BETWEEN its_state AND its_state
    ORDER BY q.state, q.seq;
END;
CREATE OR REPLACE FUNCTION rows_from(sub integer, first_state delivery_state)
RETURNS SETOF delivery_state LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT q.state FROM queue q WHERE q.subscription = sub AND q.state >= first_state
      AND q.topic <> ''
    ORDER BY q.state LIMIT 1;
END;
CREATE OR REPLACE FUNCTION first_of_key(sub integer, key bigint, floor bigint) RETURNS SETOF bigint
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT min((SELECT r.seq FROM key_rows(sub, key, s.state) r
                WHERE r.seq >= CASE s.state WHEN 'fresh' THEN floor ELSE 0 END LIMIT 1))
    FROM unnest('{fresh,ready,due,behind,failed}'::delivery_state[]) s(state);
END;
CREATE OR REPLACE FUNCTION unpark(sub integer, keys bigint[], floor bigint, removed bigint[] = NULL)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    firsts bigint[];
    unparked boolean;
BEGIN
    SELECT array_agg(k.key), array_agg((SELECT * FROM first_of_key(sub, k.key, floor)))
    INTO keys, firsts
    FROM (SELECT g.key, max(g.seq) AS gone FROM unnest(keys, removed) g(key, seq) GROUP BY 1) k
    WHERE (SELECT cardinality(keys) < 50 OR 'behind' IN (SELECT * FROM rows_from(sub, 'behind')))
      AND (SELECT (r.claim IS NOT NULL AND r.seq > k.gone) IS NOT TRUE
           FROM key_rows(sub, k.key, 'behind') r LIMIT 1);
    IF keys IS NULL THEN
        RETURN NULL;
    END IF;
    WITH made_ready AS (
        UPDATE queue q SET state = 'ready', turn = next_seq()
        WHERE q.ctid = ANY (ARRAY(
            SELECT f.ctid FROM queue f
            WHERE f.ctid = ANY (ARRAY(SELECT * FROM places_of(sub, firsts)))
              AND f.state::text = 'behind' AND f.claim IS NULL
            FOR NO KEY UPDATE SKIP LOCKED))
        RETURNING q.key_hash
    ), pinned AS (
        SELECT f.key_hash FROM queue f
        WHERE f.ctid = ANY (ARRAY(SELECT * FROM places_of(sub, firsts)))
          AND (f.state::text <> 'behind' OR f.claim IS NOT NULL)
        FOR KEY SHARE SKIP LOCKED
    ), postponed AS (
        INSERT INTO recheck (subscription, key_hash)
        SELECT sub, unnest(keys)
        EXCEPT SELECT sub, key_hash FROM made_ready EXCEPT SELECT sub, key_hash FROM pinned
        RETURNING key_hash
    )
    SELECT CASE WHEN EXISTS (SELECT FROM made_ready) THEN true
                WHEN EXISTS (SELECT FROM postponed) THEN false END INTO unparked;
    RETURN unparked;
END $$;
CREATE OR REPLACE FUNCTION remove(
    sub integer, seqs bigint[], claims bigint[], how outcome, floor bigint, reason text = NULL,
    lasts bigint[] = NULL
) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    removed integer;
    keys bigint[];
    keyed bigint[];
BEGIN
    WITH gone AS (
        DELETE FROM queue q
        USING unnest(seqs, lasts, claims) named(seq, last, claim),
              place_of(sub, named.seq, named.last) tid
        WHERE q.ctid = tid AND q.claim IS NOT DISTINCT FROM named.claim
        RETURNING q.id, q.seq, q.key_hash,
                  CASE WHEN how <> 'delivered' THEN coalesce(reason, q.last_error) END AS why,
                  (how <> 'expired' AND q.claim IS NOT NULL) OR q.tried
                      OR q.ready_at < (SELECT * FROM steady_since()) AS tried
    ), noted AS (
        INSERT INTO done (subscription, outcome, block, reason, tried, first, last, count, ids, seqs)
        SELECT sub, how, block_of(g.seq), g.why, g.tried, min(g.seq), max(g.seq), count(*),
               array_agg(g.id), array_agg(g.seq)
        FROM gone g GROUP BY 3, 4, 5
    )
    SELECT count(*), array_agg(g.key_hash) FILTER (WHERE g.key_hash IS NOT NULL),
           array_agg(g.seq) FILTER (WHERE g.key_hash IS NOT NULL)
    INTO removed, keys, keyed FROM gone g;
    IF keys IS NOT NULL AND unpark(sub, keys, floor, keyed) IS NOT NULL THEN
        PERFORM wake_relays();
    END IF;
    RETURN removed;
END $$;
CREATE OR REPLACE FUNCTION lowest_of_ended(ids xid8[], lowest bigint[], seen pg_snapshot)
RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    IF ids = '{}' THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT min(t.lowest) FROM unnest(ids, lowest) t(id, lowest)
            WHERE pg_visible_in_snapshot(t.id, seen));
END $$;
CREATE OR REPLACE FUNCTION lines_of_new_rows(sub integer, since bigint) RETURNS SETOF flow_line
LANGUAGE sql STABLE
BEGIN ATOMIC
    (SELECT q.topic, q.tenant, q.state, q.turn, NULL::bigint, NULL::integer FROM queue q
     WHERE q.subscription = sub AND q.seq >= since AND q.state::text = 'fresh' AND q.claim IS NULL
     ORDER BY q.seq)
    UNION ALL
    (SELECT q.topic, q.tenant, q.state, q.turn, NULL, NULL FROM queue q
     WHERE q.subscription = sub AND q.state IN ('ready', 'due') AND q.due IS NULL
       AND q.turn >= since AND q.claim IS NULL
     ORDER BY q.due, q.turn);
END;
CREATE OR REPLACE FUNCTION lines_by_stepping(sub integer, since bigint) RETURNS flow_line[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE step AS (
            SELECT s AS state, '' COLLATE "C" AS topic, '' COLLATE "C" AS tenant, NULL::bigint AS turn
            FROM unnest('{fresh,ready}'::delivery_state[]) s
            UNION ALL
            SELECT step.state, next.* FROM step, LATERAL (
                SELECT q.topic, q.tenant, q.turn FROM queue q
                WHERE q.subscription = sub AND q.state = step.state
                  AND (q.topic, q.tenant) > (step.topic, step.tenant) AND q.topic <> ''
                  AND q.turn >= since AND q.claim IS NULL
                ORDER BY q.topic, q.tenant, q.turn LIMIT 1) next
        )
        SELECT ROW(topic, tenant, state, turn, NULL, NULL)::flow_line FROM step WHERE turn IS NOT NULL);
END $$;
CREATE OR REPLACE FUNCTION past_expired(sub integer, INOUT lines flow_line[], OUT more boolean)
LANGUAGE plpgsql AS $$
DECLARE
    most integer := 1 + 20000 / cardinality(lines);
BEGIN
    SELECT coalesce(array_agg(ROW(l.topic, l.tenant, l.state, f.turn, l.last, l.quota)::flow_line), '{}'),
           bool_or(f.expired) IS TRUE
    INTO lines, more FROM unnest(lines) l, LATERAL (
        SELECT r.turn, r.expired FROM (
            SELECT q.turn, q.expires_at <= now() AS expired,
                   row_number() OVER (ORDER BY q.turn ROWS UNBOUNDED PRECEDING) AS place
            FROM queue q
            WHERE q.subscription = sub AND q.state = l.state AND q.topic = l.topic
              AND q.tenant = l.tenant AND q.turn >= l.first AND q.claim IS NULL) r
        WHERE r.expired IS NOT TRUE OR r.place > most LIMIT 1) f;
END $$;
CREATE OR REPLACE FUNCTION lock_newest(sub integer, lines flow_line[], last_seq bigint)
RETURNS tid[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT array_agg(r.tid) FROM unnest(lines) l, LATERAL (
            SELECT q.ctid AS tid FROM queue q
            WHERE q.subscription = sub AND q.state = l.state AND q.topic = l.topic
              AND q.tenant = l.tenant AND q.turn BETWEEN l.first AND l.last AND q.claim IS NULL
              AND q.seq + 0 <= last_seq
            ORDER BY q.turn DESC LIMIT 1 FOR UPDATE SKIP LOCKED) r
        WHERE NOT EXISTS (SELECT FROM pauses_of(sub, l.topic, l.tenant)));
END $$;
CREATE OR REPLACE FUNCTION unrouted_rows(sub integer, its_pattern text, since bigint)
RETURNS TABLE (subscription integer, seq bigint) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT q.subscription, q.seq FROM queue q
    WHERE q.subscription = (SELECT * FROM unrouted()) AND q.seq >= since
      AND (its_pattern IS NULL OR q.topic ~ its_pattern)
    ORDER BY q.seq;
END;
CREATE OR REPLACE FUNCTION next_due(sub integer) RETURNS SETOF timestamptz LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT q.due FROM queue q
    WHERE q.subscription = sub AND q.state IN ('ready', 'due') AND q.due IS NOT NULL
    ORDER BY q.due LIMIT 1;
END;
CREATE OR REPLACE FUNCTION promote(sub integer, due_by timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE queue q SET state = 'ready', due = NULL, turn = come.turn
    FROM (SELECT d.tid, next_seq() AS turn FROM (
            SELECT ctid AS tid FROM queue
            WHERE subscription = sub AND state IN ('ready', 'due') AND due <= due_by
            ORDER BY due, turn LIMIT 1000 FOR NO KEY UPDATE SKIP LOCKED) d) come
    WHERE q.ctid = come.tid;
    RETURN FOUND;
END $$;
CREATE OR REPLACE FUNCTION first_fresh(sub integer, floor bigint, most bigint) RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    RETURN least(most, (
        SELECT q.seq FROM queue q
        WHERE q.subscription = sub AND q.seq >= floor AND q.state::text = 'fresh'
        ORDER BY q.seq LIMIT 1));
END $$;
CREATE OR REPLACE FUNCTION lift_floor(admitted boolean, sub integer, floor bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    began boolean := begin_relay_work();
    lowest queue;
BEGIN
    SELECT * INTO lowest FROM queue q
    WHERE q.subscription = sub AND q.seq >= floor AND q.state::text = 'fresh' AND q.claim IS NULL
    ORDER BY q.seq LIMIT 1;
    IF NOT EXISTS (SELECT FROM pauses_of(sub, lowest.topic, lowest.tenant)) AND NOT EXISTS (
        SELECT FROM trouble t
        WHERE (t.topic, t.tenant, t.subscription) = (lowest.topic, lowest.tenant, sub)
    ) THEN
        RETURN false;
    END IF;
    UPDATE queue q SET state = 'ready', turn = still.turn
    FROM (SELECT s.tid, next_seq() AS turn FROM (
            SELECT ctid AS tid FROM queue
            WHERE subscription = sub AND state = 'fresh' AND topic = lowest.topic
              AND tenant = lowest.tenant AND turn >= lowest.turn AND claim IS NULL
            ORDER BY turn LIMIT 10000 FOR NO KEY UPDATE SKIP LOCKED) s) still
    WHERE q.ctid = still.tid;
    RETURN FOUND AND wake_relays() IS NOT NULL;
END $$;
CALL pin_plans('{lift_floor}', writing => true);
CREATE OR REPLACE FUNCTION keys_with_rows_from(sub integer, locked tid[], first_state delivery_state)
RETURNS TABLE (key_hash bigint, seq bigint) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT k.* FROM (
        SELECT c.key_hash, min(c.seq) FROM queue c WHERE c.ctid = ANY (locked) GROUP BY 1) k
    WHERE (SELECT cardinality(locked) < 50 OR EXISTS (SELECT FROM rows_from(sub, first_state)))
      AND (SELECT true FROM queue q
           WHERE q.key_hash = k.key_hash AND q.subscription = sub AND q.state >= first_state
           ORDER BY q.state, q.seq LIMIT 1);
END;
CREATE OR REPLACE FUNCTION lock_followers(ask claim_request, locked tid[])
RETURNS tid[] LANGUAGE plpgsql AS $$
DECLARE
    sub integer := ask.subscription;
    room integer := ask.batch - cardinality(locked);
    keys bigint[];
    seqs bigint[];
BEGIN
    SELECT array_agg(k.key_hash), array_agg(k.seq) INTO keys, seqs
    FROM keys_with_rows_from(sub, locked, 'behind') k
    WHERE (SELECT true FROM key_rows(sub, k.key_hash, 'behind') r WHERE r.seq > k.seq LIMIT 1);
    IF keys IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN ARRAY(
        SELECT f.tid FROM unnest(keys, seqs) k(key, seq), LATERAL (
            SELECT q.ctid AS tid, q.seq, q.topic, q.tenant FROM queue q
            WHERE q.key_hash = k.key AND q.subscription = sub
              AND q.state BETWEEN 'behind' AND 'behind' AND q.seq > k.seq AND q.claim IS NULL
            ORDER BY q.state, q.seq
            LIMIT greatest(1, least(room, greatest(ask.followers, 32 * cardinality(keys)))
                              / cardinality(keys))
            FOR UPDATE SKIP LOCKED) f
        WHERE f.seq <= ask.last_seq AND (f.topic ~ ask.pattern) IS NOT FALSE
          AND ((SELECT true FROM pause LIMIT 1) IS NULL
               OR NOT EXISTS (SELECT FROM pauses_of(sub, f.topic, f.tenant)))
        LIMIT room);
END $$;
CREATE OR REPLACE FUNCTION find_blockers(
    sub integer, locked tid[], live bigint[], floor bigint, last bigint
) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    near boolean := last - floor < 8 * cardinality(locked);
BEGIN
    RETURN (
        SELECT jsonb_object_agg(f.key_hash, f.first) FROM (
            SELECT b.key_hash, min(ARRAY[b.seq, b.in_line::integer]) AS first FROM (
                (SELECT q.key_hash, q.seq, q.claim IS NULL AS in_line FROM queue q
                 WHERE near AND q.subscription = sub AND q.seq BETWEEN floor AND last
                   AND q.state::text = 'fresh' AND q.key_hash IS NOT NULL
                   AND (q.claim = ANY (live)) IS NOT TRUE AND q.ctid NOT IN (SELECT unnest(locked))
                 ORDER BY q.seq)
                UNION ALL
                SELECT k.key_hash, r.seq, r.claim IS NULL AND k.state <= 'ready' FROM (
                    SELECT DISTINCT c.key_hash, 'fresh'::delivery_state AS state FROM queue c
                    WHERE NOT near AND c.ctid = ANY (locked)
                    UNION ALL
                    SELECT u.key_hash, unnest('{ready,due,behind,failed}'::delivery_state[])
                    FROM keys_with_rows_from(sub, locked, 'ready') u) k,
                LATERAL (
                    SELECT r.seq, r.claim FROM key_rows(sub, k.key_hash, k.state) r
                    WHERE r.seq BETWEEN CASE k.state WHEN 'fresh' THEN floor ELSE 0 END AND last
                      AND (r.claim = ANY (live)) IS NOT TRUE AND r.tid NOT IN (SELECT unnest(locked))
                    LIMIT 1) r) b
            GROUP BY 1) f);
END $$;
CREATE OR REPLACE FUNCTION park(admitted boolean, sub integer, seqs bigint[], floor bigint)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    began boolean := begin_relay_work();
    parked bigint[];
    postponed bigint[];
BEGIN
    WITH blocked AS (
        SELECT q.ctid AS tid, q.key_hash, q.seq FROM queue q
        WHERE q.ctid = ANY (ARRAY(SELECT * FROM places_of(sub, seqs)))
          AND num_nonnulls(q.key_hash) = 1 AND q.state::text IN ('fresh', 'ready') AND q.claim IS NULL
        FOR NO KEY UPDATE SKIP LOCKED
    ), moved AS (
        UPDATE queue q SET state = 'behind'
        WHERE q.ctid = ANY (ARRAY(
            SELECT b.tid FROM blocked b
            UNION ALL
            SELECT f.tid FROM (SELECT key_hash, max(seq) AS last FROM blocked GROUP BY 1) k, LATERAL (
                SELECT n.ctid AS tid FROM queue n
                WHERE n.key_hash = k.key_hash AND n.subscription = sub
                  AND n.state BETWEEN 'fresh' AND 'fresh' AND n.seq > k.last AND n.claim IS NULL
                ORDER BY n.state, n.seq
                LIMIT (SELECT 1000 / count(DISTINCT key_hash) FROM blocked)
                FOR NO KEY UPDATE SKIP LOCKED) f))
        RETURNING q.key_hash
    )
    SELECT array_agg(DISTINCT m.key_hash) INTO parked FROM moved m;
    WITH taken AS (
        DELETE FROM recheck r WHERE r.id = ANY (ARRAY(
            SELECT id FROM recheck WHERE subscription = sub ORDER BY id LIMIT 1000
            FOR UPDATE SKIP LOCKED))
        RETURNING r.key_hash
    )
    SELECT array_agg(t.key_hash) INTO postponed FROM taken t;
    IF unpark(sub, parked || postponed, floor) THEN
        RETURN wake_relays() IS NOT NULL;
    END IF;
    RETURN parked IS NOT NULL;
END $$;
CALL pin_plans('{park}', writing => true);
CREATE OR REPLACE FUNCTION within_budget(locked tid[], budget bigint) RETURNS tid[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT t.tid FROM (
            SELECT f.tid, sum(f.size) OVER (ORDER BY f.later, f.in_flow, f.tid) - f.size AS before
            FROM (
                SELECT q.ctid AS tid, q.size, q.seq > min(q.seq) OVER () AS later,
                       sum(q.size + 1) OVER (
                           PARTITION BY q.topic, q.tenant ORDER BY q.seq + 0) AS in_flow
                FROM queue q WHERE q.ctid = ANY (locked)) f) t
        WHERE t.before < budget);
END $$;
CREATE OR REPLACE FUNCTION claim(admitted boolean, request text, done bigint[])
RETURNS TABLE (
    seq bigint, claim bigint, topic text, tenant text, key_hash bigint, payload bytea, size integer,
    fresh boolean, attempts integer, timeouts smallint, deaths smallint, age float8,
    failing_for float8, expires_in float8, id bytea, key text, headers text, content_type text,
    created_at float8, replay integer, report text
) LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    ask claim_request := json_populate_record(NULL::claim_request, request::json);
    sub integer := ask.subscription;
    began boolean := begin_relay_work()
        AND set_config('tcp_user_timeout', ask.patience, true) IS NOT NULL;
    top bigint := last_drawn();
    own_id xid8 := pg_current_xact_id();
    seen pg_snapshot := pg_current_snapshot();
    since bigint := least(ask.since, lowest_of_ended(ask.open_ids, ask.open_since, seen));
    floor bigint := least(ask.floor, since);
    moment float8 := date_part('epoch', now());
    outbox record;
    settled integer := 0;
    may_find_more boolean := false;
    stepped flow_line[];
    lines flow_line[];
    locked tid[];
    bytes bigint;
    last_keyed bigint;
    must_adopt boolean;
    followers tid[];
    blockers jsonb;
    blocked bigint[];
    early json;
    rests json;
BEGIN
    SELECT (SELECT * FROM incarnation()) AS boot, s.epoch, s.pattern, s.filling,
           (SELECT true FROM pause LIMIT 1) AS has_pauses,
           (SELECT true FROM rest r WHERE r.subscription = sub AND r.turn >= since
            ORDER BY r.turn LIMIT 1) AS has_rests,
           (SELECT * FROM next_due(sub)) AS due,
           (SELECT q.expires_at FROM queue q WHERE q.subscription = sub AND q.expires_at IS NOT NULL
            ORDER BY q.expires_at LIMIT 1) AS expiry
    INTO outbox FROM subscription s WHERE s.id = sub;
    IF outbox.boot IS DISTINCT FROM ask.boot OR ask.boot IS NULL OR top + 1 < ask.since THEN
        RAISE 'PostgreSQL has restarted or failed over, or the outbox was changed.' USING ERRCODE = 'AO010';
    END IF;
    IF done <> '{}' THEN
        settled := acknowledge(sub, done, ask.finished, floor);
    END IF;
    IF outbox.due <= coalesce(ask.due_by, now()) THEN
        may_find_more := promote(sub, coalesce(ask.due_by, now()));
        outbox.due := (SELECT * FROM next_due(sub));
    END IF;
    IF outbox.has_rests THEN
        rests := (SELECT json_agg(json_build_array(
                      r.topic, r.tenant, date_part('epoch', r.until - clock_timestamp())))
                  FROM rest r WHERE r.subscription = sub AND r.turn >= since AND r.until > now());
    END IF;
    IF outbox.epoch IS DISTINCT FROM ask.epoch THEN
        stepped := lines_by_stepping(sub, 0);
    ELSIF top - since > ask.many THEN
        stepped := lines_by_stepping(sub, since);
    END IF;
    lines := ARRAY(
        SELECT ROW(l.topic, l.tenant, l.state, min(l.first), max(l.last),
                   coalesce(max(l.quota), ask.quota_of_new))::flow_line
        FROM (SELECT * FROM unnest(ask.lines || stepped)
              UNION ALL
              SELECT * FROM lines_of_new_rows(sub, since) WHERE stepped IS NULL) l
        GROUP BY l.topic, l.tenant, l.state HAVING min(l.first) IS NOT NULL);
    IF outbox.has_pauses OR ask.pattern IS NOT NULL THEN
        lines := ARRAY(SELECT l FROM unnest(lines) l
                       WHERE (l.topic ~ ask.pattern) IS NOT FALSE
                         AND NOT EXISTS (SELECT FROM pauses_of(sub, l.topic, l.tenant)));
    END IF;
    IF lines <> '{}' AND outbox.expiry <= now() THEN
        SELECT p.lines, may_find_more OR p.more INTO lines, may_find_more FROM past_expired(sub, lines) p;
    END IF;
    IF lines <> '{}' AND NOT outbox.filling THEN
        SELECT array_agg(c.tid), sum(c.size), max(c.seq) FILTER (WHERE c.key_hash IS NOT NULL)
        INTO locked, bytes, last_keyed FROM (
            SELECT r.* FROM unnest(lines) l, LATERAL (
                SELECT q.ctid AS tid, q.seq, q.size, q.key_hash FROM queue q
                WHERE q.subscription = sub AND q.state = l.state AND q.topic = l.topic
                  AND q.tenant = l.tenant AND q.claim IS NULL AND q.seq + 0 <= ask.last_seq
                  AND q.turn BETWEEN l.first AND coalesce(l.last, 9223372036854775807)
                ORDER BY q.turn LIMIT l.quota FOR UPDATE SKIP LOCKED) r
            LIMIT ask.rows) c;
    END IF;
    IF ask.newest <> '{}' AND NOT outbox.filling THEN
        locked := locked || lock_newest(sub, ask.newest, ask.last_seq);
        bytes := NULL;
        last_keyed := CASE WHEN locked IS NOT NULL THEN last_drawn() END;
    END IF;
    since := least(since, lowest_of_ended(ask.open_ids, ask.open_since, pg_current_snapshot()));
    must_adopt := EXISTS (SELECT FROM unrouted_rows(
        sub, outbox.pattern, CASE WHEN outbox.epoch = ask.epoch THEN since ELSE 0 END));
    IF must_adopt THEN
        locked := NULL;
        last_keyed := NULL;
    END IF;
    IF last_keyed IS NOT NULL THEN
        floor := first_fresh(sub, least(floor, since), top + 1);
        followers := lock_followers(ask, locked);
        IF followers <> '{}' THEN
            locked := locked || followers;
            SELECT sum(q.size), max(q.seq) INTO bytes, last_keyed FROM queue q
            WHERE q.ctid = ANY (locked);
        END IF;
    END IF;
    IF locked IS NOT NULL AND (bytes <= ask.bytes) IS NOT TRUE THEN
        locked := within_budget(locked, ask.bytes);
    END IF;
    IF last_keyed IS NOT NULL THEN
        blockers := find_blockers(sub, locked, ask.live, floor, last_keyed);
    END IF;
    IF last_keyed IS NOT NULL AND ask.full_keys <> '{}' THEN
        blockers := coalesce(blockers, '{}') || (
            SELECT coalesce(jsonb_object_agg(k.key, ARRAY[first, 0]), '{}') FROM (
                SELECT q.key_hash FROM queue q WHERE q.ctid = ANY (locked)
                INTERSECT SELECT unnest(ask.full_keys)) k(key), first_of_key(sub, k.key, floor) first);
    END IF;
    IF blockers <> '{}' THEN
        SELECT array_agg(c.tid) FILTER (WHERE c.verdict IS NULL),
               array_agg(c.seq) FILTER (WHERE c.verdict = 'blocked' AND c.state <> 'behind'),
               json_agg(json_build_array(c.topic, c.tenant, c.seq))
                   FILTER (WHERE c.verdict = 'early' AND c.state <> 'behind')
        INTO locked, blocked, early FROM (
            SELECT q.ctid AS tid, q.seq, q.state, q.topic, q.tenant, CASE
                WHEN q.state <> 'fresh' AND q.key_hash IN (SELECT unnest(ask.full_keys)) THEN 'blocked'
                WHEN q.seq > (blockers -> q.key_hash::text -> 0)::bigint
                THEN CASE blockers -> q.key_hash::text ->> 1 WHEN '1' THEN 'early' ELSE 'blocked' END
            END AS verdict
            FROM queue q WHERE q.ctid = ANY (locked) OFFSET 0) c;
    END IF;
    IF locked IS NOT NULL THEN
        RETURN QUERY
        WITH leased AS (
            UPDATE queue q SET claim = ask.token WHERE q.ctid = ANY (locked)
            RETURNING q.seq, q.id, q.topic, q.tenant, q.key_hash, q.size, q.state, q.attempts,
                      q.timeouts, q.deaths, q.replay, q.ready_at, q.first_failed_at, q.expires_at
        ), noted AS (
            INSERT INTO claim (token, relay, subscription, seqs)
            VALUES (ask.token, ask.relay, sub, ARRAY(SELECT q.seq FROM leased q))
        )
        SELECT q.seq, ask.token, q.topic, q.tenant, q.key_hash, l.payload, q.size,
               q.state = 'fresh', q.attempts, q.timeouts, q.deaths,
               moment - date_part('epoch', q.ready_at),
               moment - date_part('epoch', q.first_failed_at),
               date_part('epoch', q.expires_at) - moment, uuid_send(q.id), l.key,
               l.headers::text, l.content_type, date_part('epoch', l.created_at), q.replay,
               NULL::text
        FROM leased q LEFT JOIN LATERAL (SELECT * FROM log WHERE log.id = q.id OFFSET 0) l ON true;
    END IF;
    SELECT json_build_object(
        'lines', json_agg(json_build_array(n.topic, n.tenant, n.state, n.first)),
        'blocked', blocked, 'early', early,
        'recheck', (SELECT true FROM recheck r WHERE r.subscription = sub LIMIT 1),
        'rests', rests, 'settled', settled,
        'must_adopt', must_adopt, 'expires_in', date_part('epoch', outbox.expiry) - moment,
        'may_find_more', may_find_more, 'due_in', date_part('epoch', outbox.due - clock_timestamp()),
        'bookmark', json_build_object(
            'epoch', outbox.epoch, 'top', top, 'floor', floor, 'own_id', own_id, 'snapshot', seen))
    INTO report FROM (
        SELECT l.topic, l.tenant, l.state, CASE l.quota WHEN 0 THEN l.first ELSE (
            SELECT q.turn FROM queue q
            WHERE q.subscription = sub AND q.state = l.state AND q.topic = l.topic
              AND q.tenant = l.tenant AND q.claim IS NULL AND q.seq + 0 <= ask.last_seq
              AND q.turn >= l.first
            ORDER BY q.turn LIMIT 1) END AS first
        FROM unnest(lines) l OFFSET 0) n
    WHERE n.first IS NOT NULL;
    RETURN NEXT;
END $$;
CALL pin_plans('{claim}', writing => true);
CREATE OR REPLACE FUNCTION adopt(admitted boolean, sub integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    began boolean := begin_relay_work();
    locked boolean := lock_subscriptions();
    its subscription := (SELECT s FROM subscription s WHERE s.id = sub);
BEGIN
    IF its.id IS NULL THEN
        RETURN false;
    END IF;
    UPDATE queue q
    SET (subscription, expires_at) = (
            SELECT s.id, least(q.expires_at, greatest(q.ready_at, now()) + s.give_up_after)
            FROM subscription s WHERE s.pattern IS NULL OR q.topic ~ s.pattern
            ORDER BY s.id LIMIT 1),
        turn = taken.turn, state = CASE q.state WHEN 'fresh' THEN 'ready' ELSE q.state END
    FROM (SELECT r.tid, next_seq() AS turn FROM (
            SELECT ctid AS tid FROM queue
            WHERE subscription = (SELECT * FROM unrouted())
              AND (its.pattern IS NULL OR topic ~ its.pattern)
            ORDER BY seq LIMIT 5000 FOR UPDATE SKIP LOCKED) r) taken
    WHERE q.ctid = taken.tid;
    RETURN FOUND AND wake_relays() IS NOT NULL;
END $$;
CALL pin_plans('{adopt}', writing => true);
CREATE OR REPLACE FUNCTION acknowledge(sub integer, done bigint[], finished bigint[], floor bigint)
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    removed integer := remove(sub, done[1:1], done[3:3], 'delivered', floor, lasts => done[2:2]);
BEGIN
    DELETE FROM claim c WHERE c.token = ANY (finished);
    RETURN removed;
END $$;
CREATE OR REPLACE FUNCTION give_back(sub integer, returned json, floor bigint) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    seqs bigint[];
    keys bigint[];
BEGIN
    WITH back AS MATERIALIZED (
        SELECT r.*, CASE r.state WHEN 'ready' THEN next_seq() END AS turn
        FROM json_to_recordset(returned) r(
            seq bigint, claim bigint, state delivery_state, wait float8, firm boolean,
            tried boolean, charged boolean, timed_out boolean, error text)
    ), changed AS (
        UPDATE queue q
        SET claim = NULL, state = b.state, turn = coalesce(b.turn, q.turn), due_is_firm = b.firm,
            due = CASE b.state WHEN 'due' THEN now() + make_interval(secs => b.wait) END,
            tried = q.tried OR b.tried,
            attempts = q.attempts + (b.charged AND q.attempts < 2147483646)::integer,
            timeouts = least(q.timeouts + b.timed_out::integer, 100),
            deaths = CASE WHEN b.error IS NULL THEN q.deaths ELSE 0 END,
            first_failed_at = coalesce(
                q.first_failed_at, CASE WHEN b.charged OR b.firm THEN now() END),
            failed_at = CASE WHEN b.error IS NULL THEN q.failed_at ELSE now() END,
            last_error = coalesce(b.error, q.last_error)
        FROM back b, place_of(sub, b.seq) tid WHERE q.ctid = tid AND q.claim = b.claim
        RETURNING q.seq, q.key_hash, q.state
    )
    SELECT array_agg(c.seq), array_agg(c.key_hash) FILTER (WHERE c.state = 'behind')
    INTO seqs, keys FROM changed c;
    PERFORM unpark(sub, keys, floor), wake_relays();
    RETURN seqs;
END $$;
CREATE OR REPLACE FUNCTION expire(admitted boolean, sub integer, floor bigint) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    began boolean := begin_relay_work();
BEGIN
    RETURN remove(sub, ARRAY(
        SELECT q.seq FROM queue q
        WHERE q.subscription = sub AND q.expires_at <= now() AND q.claim IS NULL
        ORDER BY q.expires_at LIMIT 2000 FOR UPDATE SKIP LOCKED), NULL, 'expired', floor);
END $$;
CREATE OR REPLACE FUNCTION note_flows(sub integer, me bigint, notes json) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    note record;
BEGIN
    FOR note IN
        SELECT * FROM json_to_recordset(notes) n(
            topic text, tenant text, kind text, error text, rest float8, recovered boolean)
    LOOP
        IF note.kind IS NULL THEN
            DELETE FROM trouble t
            WHERE (t.topic, t.tenant, t.subscription, t.relay) = (note.topic, note.tenant, sub, me);
        ELSE
            INSERT INTO trouble (subscription, topic, tenant, relay, kind, error)
            VALUES (sub, note.topic, note.tenant, me, note.kind, note.error)
            ON CONFLICT (topic, tenant, subscription, relay)
            DO UPDATE SET kind = excluded.kind, error = excluded.error;
        END IF;
        IF note.rest > 0 THEN
            INSERT INTO rest AS r (subscription, topic, tenant, until, turn)
            VALUES (sub, note.topic, note.tenant, now() + make_interval(secs => note.rest), next_seq())
            ON CONFLICT (subscription, topic, tenant)
            DO UPDATE SET until = greatest(r.until, excluded.until), turn = excluded.turn;
        END IF;
        IF note.recovered THEN
            UPDATE queue q SET due = now() WHERE q.ctid = ANY (ARRAY(
                SELECT r.ctid FROM queue r
                WHERE r.subscription = sub AND r.state BETWEEN 'due' AND 'due'
                  AND r.topic = note.topic AND r.tenant = note.tenant
                  AND r.attempts > 0 AND NOT r.due_is_firm
                ORDER BY r.state, r.topic, r.tenant, r.turn
                LIMIT 20000 FOR NO KEY UPDATE SKIP LOCKED));
        END IF;
    END LOOP;
    PERFORM wake_relays();
END $$;
CREATE OR REPLACE FUNCTION settle(
    admitted boolean, sub integer, me bigint, known_boot text, floor bigint,
    done bigint[], finished bigint[], returned text, dropped text, notes text
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    began boolean := begin_relay_work();
    given_back bigint[];
    acknowledged integer;
BEGIN
    IF (known_boot = (SELECT * FROM incarnation())) IS NOT TRUE THEN
        finished := '{}';
    END IF;
    IF returned <> '[]' THEN
        given_back := give_back(sub, returned::json, floor);
    END IF;
    IF dropped <> '[]' THEN
        PERFORM remove(sub, array_agg(d.seq), array_agg(d.claim), d.outcome, floor, d.reason)
        FROM json_to_recordset(dropped::json) d(seq bigint, claim bigint, outcome outcome, reason text)
        GROUP BY d.outcome, d.reason;
    END IF;
    acknowledged := acknowledge(sub, done, finished, floor);
    IF notes <> '[]' THEN
        PERFORM note_flows(sub, me, notes::json);
    END IF;
    RETURN json_build_object('acknowledged', acknowledged, 'given_back', given_back);
END $$;
CREATE OR REPLACE FUNCTION book_rate(admitted boolean, sub integer, seconds float8) RETURNS float8
LANGUAGE plpgsql AS $$
DECLARE
    began boolean := begin_relay_work();
    span interval := make_interval(secs => seconds);
    ends timestamptz;
BEGIN
    INSERT INTO rest AS r (subscription, topic, tenant, until)
    VALUES (sub, '', '', clock_timestamp() + span)
    ON CONFLICT (subscription, topic, tenant)
    DO UPDATE SET until = greatest(r.until, clock_timestamp()) + span
    RETURNING r.until INTO ends;
    RETURN date_part('epoch', ends - span - clock_timestamp());
END $$;
CALL pin_plans('{settle, expire, book_rate}', writing => true);
CREATE OR REPLACE FUNCTION live_claims() RETURNS SETOF claim LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT c.* FROM claim c
    WHERE (SELECT r.expires_at > clock_timestamp() FROM relay r WHERE r.id = c.relay);
END;
CREATE OR REPLACE FUNCTION release(lost claim, died boolean, on_trial bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    WITH freed AS MATERIALIZED (
        SELECT f.*, next_seq() AS turn, CASE
            WHEN f.deaths >= 7 THEN 'failed' WHEN died AND f.deaths IN (2, 3) THEN 'due' ELSE 'ready'
        END::delivery_state AS state
        FROM (SELECT q.ctid AS tid, q.deaths + (
                     died AND (q.deaths < 4 OR q.seq IS NOT DISTINCT FROM on_trial))::integer AS deaths
              FROM queue q
              WHERE q.ctid = ANY (ARRAY(SELECT * FROM places_of(lost.subscription, lost.seqs)))
                AND q.claim = lost.token
              ORDER BY q.seq + 0 FOR NO KEY UPDATE SKIP LOCKED) f
    )
    UPDATE queue q
    SET claim = NULL, state = f.state, turn = f.turn, deaths = f.deaths, tried = true,
        due = CASE f.state WHEN 'due' THEN now() + random() * interval '1 s' END,
        failed_at = CASE f.state WHEN 'failed' THEN now() ELSE q.failed_at END,
        last_error = CASE f.state WHEN 'failed'
            THEN 'The relay''s process died three times while it published only this record'
            ELSE q.last_error END
    FROM freed f WHERE q.ctid = f.tid;
    PERFORM wake_relays();
    RETURN NOT EXISTS (
        SELECT FROM places_of(lost.subscription, lost.seqs) tid, queue q
        WHERE q.ctid = tid AND q.claim = lost.token);
END $$;
CREATE OR REPLACE FUNCTION reap(me bigint, keep bigint[], next_token bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    current_boot text := (SELECT * FROM incarnation());
    orphan record;
    remain boolean := false;
BEGIN
    FOR orphan IN
        SELECT c AS claim, r.on_trial,
               coalesce(r.expires_at <= now() AND r.boot = current_boot, false) AS died
        FROM claim c LEFT JOIN relay r ON r.id = c.relay
        WHERE CASE c.relay WHEN me THEN c.token < next_token AND c.token <> ALL (keep)
                   ELSE (r.expires_at > now() AND r.boot = current_boot) IS NOT TRUE END
        ORDER BY c.token
    LOOP
        PERFORM FROM claim c WHERE c.token = (orphan.claim).token FOR UPDATE SKIP LOCKED;
        IF FOUND AND release(orphan.claim, orphan.died, orphan.on_trial) THEN
            DELETE FROM claim c WHERE c.token = (orphan.claim).token;
        ELSE
            remain := true;
        END IF;
    END LOOP;
    RETURN remain;
END $$;
CREATE OR REPLACE FUNCTION heartbeat(admitted boolean, beat text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    began boolean := begin_relay_work();
    me record;
    sub integer;
    orphans boolean;
BEGIN
    SELECT * INTO me FROM json_to_record(beat::json) b(
        id bigint, name text, subscription text, wakeups text, lease float8, on_trial bigint,
        keep bigint[], next_token bigint);
    PERFORM advance_sequence(false);
    sub := subscription_of_relay(me.id, me.subscription);
    IF NOT EXISTS (SELECT FROM boot) THEN
        INSERT INTO boot DEFAULT VALUES ON CONFLICT DO NOTHING;
    END IF;
    INSERT INTO relay (id, name, subscription, boot, seen_at, expires_at, wakeups, on_trial)
    SELECT me.id, me.name, sub, i, now(), now() + make_interval(secs => me.lease), me.wakeups,
           me.on_trial
    FROM incarnation() i
    ON CONFLICT (id) DO UPDATE
    SET subscription = excluded.subscription, boot = excluded.boot, seen_at = excluded.seen_at,
        expires_at = excluded.expires_at, wakeups = excluded.wakeups, on_trial = excluded.on_trial;
    orphans := reap(me.id, me.keep, me.next_token);
    WITH forgotten AS (
        DELETE FROM relay r WHERE r.id = ANY (ARRAY(
            SELECT id FROM relay WHERE expires_at < now() - interval '1 hour' FOR UPDATE SKIP LOCKED))
        RETURNING r.id
    )
    DELETE FROM trouble t
    WHERE EXISTS (SELECT FROM forgotten) AND t.relay = ANY (ARRAY(SELECT id FROM forgotten));
    DELETE FROM rest r WHERE r.ctid = ANY (ARRAY(
        SELECT ctid FROM rest WHERE subscription = sub AND until < now() - interval '1 minute'
        FOR UPDATE SKIP LOCKED));
    RETURN (
        SELECT json_build_object(
            'subscription', sub, 'boot', (SELECT * FROM incarnation()), 'orphans', orphans,
            'top', last_drawn(), 'now', now(),
            'peers', count(*) FILTER (WHERE r.subscription = sub AND r.wakeups <> 'drain'),
            'next_expiry', date_part('epoch', min(r.expires_at) - clock_timestamp()))
        FROM relay r WHERE r.id <> me.id AND r.expires_at > now());
END $$;
CREATE OR REPLACE FUNCTION leave(admitted boolean, me bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM begin_relay_work();
    DELETE FROM relay r WHERE r.id = me;
    DELETE FROM trouble t WHERE t.relay = me;
    PERFORM reap(me, '{}', 9223372036854775807), pg_notify(channel(), 'poll');
END $$;
CALL pin_plans('{heartbeat, leave}', writing => true);
CREATE OR REPLACE FUNCTION status_of(state delivery_state, claim bigint, live bigint[]) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN state IS NULL THEN 'done' WHEN state = 'failed' THEN 'failed'
            WHEN claim = ANY (live) THEN 'progress' ELSE 'pending' END;
CREATE OR REPLACE FUNCTION subscriptions_meant(sub integer) RETURNS integer[] LANGUAGE sql STABLE
RETURN CASE WHEN sub IS NULL THEN subscription_ids() ELSE ARRAY[sub] END;
CREATE OR REPLACE FUNCTION rows_at(subs integer[], seqs bigint[]) RETURNS SETOF queue
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT q.* FROM unnest(subs) s(sub), unnest(seqs) p(place), LATERAL (
        SELECT * FROM queue WHERE subscription = s.sub AND seq BETWEEN p.place AND p.place
        ORDER BY seq) q;
END;
CREATE OR REPLACE FUNCTION deliveries_of(record_id uuid, seqs bigint[]) RETURNS SETOF queue
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT q.* FROM (SELECT (SELECT subscription_ids()) AS subs OFFSET 0) s, rows_at(s.subs, seqs) q
    WHERE q.id = record_id;
END;
CREATE OR REPLACE FUNCTION seqs_of(record_id uuid) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT l.seq || l.replays FROM log l WHERE l.id = record_id),
        ARRAY(SELECT f.seq FROM (
                  SELECT q.id, q.seq FROM queue q
                  WHERE q.subscription = ANY (subscription_ids()) AND q.state = 'failed'
                    AND q.topic <> '' LIMIT 20000) f
              WHERE f.id = record_id));
END $$;
CREATE OR REPLACE FUNCTION keep_pruning_away() RETURNS void
LANGUAGE sql RETURN pg_advisory_xact_lock_shared(1634299768, gate());
CREATE OR REPLACE FUNCTION standings(record_ids uuid[])
RETURNS TABLE (
    id uuid, subscription integer, seq bigint, outcome outcome, done_at timestamptz, reason text
) LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
DECLARE
    existing integer[] := ARRAY(SELECT s.id FROM subscription s);
BEGIN
    RETURN QUERY
    WITH named AS MATERIALIZED (
        SELECT asked.id, l.seq, l.skipped, l.created_at,
               CASE WHEN l.id IS NULL THEN seqs_of(asked.id) ELSE l.seq || l.replays END AS seqs
        FROM unnest(record_ids) asked(id)
        LEFT JOIN LATERAL (SELECT * FROM log WHERE log.id = asked.id OFFSET 0) l ON true
    ), known AS MATERIALIZED (
        SELECT q.id, q.subscription, q.seq, NULL::outcome, NULL::timestamptz AS at, NULL AS reason
        FROM named n, LATERAL (SELECT * FROM deliveries_of(n.id, n.seqs) OFFSET 0) q
        UNION ALL
        SELECT * FROM (
            SELECT unnest(d.ids) AS id, d.subscription, unnest(d.seqs) AS seq,
                   d.outcome, d.at, d.reason
            FROM (SELECT block_of(s) AS block, min(s) AS low, max(s) AS high
                  FROM named n, unnest(n.seqs) s GROUP BY 1) b, LATERAL (
                SELECT * FROM done WHERE block = b.block AND first <= b.high AND last >= b.low
                ORDER BY first) d) e
        WHERE ((e.id, e.seq) IN (SELECT n.id, unnest(n.seqs) FROM named n)) IS TRUE
    ), latest AS (
        SELECT DISTINCT ON (k.id, k.subscription) k.*,
               k.outcome IS NULL OR k.subscription = ANY (existing) AS current
        FROM (SELECT * FROM known
              UNION ALL
              SELECT n.id, 0, n.seq,
                     CASE WHEN n.skipped THEN 'skipped' ELSE 'delivered' END::outcome,
                     NULL, NULL
              FROM named n
              WHERE n.created_at < (SELECT s.created_at FROM subscription s WHERE s.id = 0)
                 OR n.seq IS NOT NULL AND n.id NOT IN (SELECT id FROM known)) k
        ORDER BY k.id, k.subscription, k.outcome IS NOT NULL, k.at DESC NULLS LAST
    )
    SELECT s.id, s.subscription, s.seq, s.outcome, s.at, s.reason
    FROM (SELECT *, bool_or(current) OVER (PARTITION BY id) AS any_current FROM latest) s
    WHERE s.current OR NOT s.any_current;
END $$;
CREATE OR REPLACE FUNCTION may_replay(erased boolean, expires_at timestamptz, in_bulk boolean)
RETURNS boolean LANGUAGE sql STABLE
RETURN NOT erased AND (in_bulk AND expires_at <= now()) IS NOT TRUE;
CREATE OR REPLACE FUNCTION replay(ids uuid[], sub integer, outcomes outcome[]) RETURNS uuid[]
LANGUAGE plpgsql AS $$
DECLARE
    removed integer[] := ARRAY(SELECT r.id FROM removed_subscription r);
    replayed uuid[];
BEGIN
    WITH ended AS (
        SELECT s.id, array_agg(s.subscription) FILTER (
                   WHERE outcomes IS NULL OR s.outcome = ANY (outcomes)) AS subs
        FROM standings(ids) s WHERE sub IS NULL OR s.subscription = sub
        GROUP BY s.id HAVING bool_and(s.outcome IS NOT NULL)
    ), placed AS MATERIALIZED (
        SELECT d.id, d.takers, next_seq() AS seq FROM (
            SELECT l.id, t.takers
            FROM ended e, LATERAL (SELECT * FROM log WHERE log.id = e.id OFFSET 0) l, LATERAL (
                SELECT array_agg(s.id) FILTER (
                           WHERE s.pattern IS NULL OR l.topic ~ s.pattern) AS fit,
                       array_agg(s.id) FILTER (WHERE s.id = ANY (e.subs)) AS had
                FROM subscription s) s, LATERAL (
                SELECT CASE WHEN s.had IS NULL AND NOT e.subs && removed
                            THEN coalesce(s.fit, ARRAY(SELECT * FROM unrouted()))
                            ELSE ARRAY(SELECT h FROM unnest(s.had) h WHERE h = ANY (s.fit))
                       END AS takers) t
            WHERE e.subs IS NOT NULL AND t.takers <> '{}'
              AND may_replay(l.erased, l.expires_at, outcomes IS NOT NULL)
            ORDER BY l.created_at, l.seq) d
    ), again AS (
        UPDATE log l SET replays = l.replays || p.seq, replay = l.replay + 1
        FROM placed p WHERE l.id = p.id
        RETURNING p.seq, p.takers, l.id, l.topic, l.tenant, key_hash(l.key), l.replay, l.expires_at,
                  record_size(l.payload, l.headers::text) AS size,
                  greatest(now(), CASE WHEN outcomes IS NOT NULL THEN l.deliver_at END) AS ready_at
    ), queued AS (
        INSERT INTO queue (subscription, seq, turn, id, topic, tenant, key_hash, size, replay,
                           ready_at, due, state, expires_at)
        SELECT taker, a.seq, a.seq, a.id, a.topic, coalesce(a.tenant, ''), a.key_hash, a.size,
               a.replay, a.ready_at, nullif(a.ready_at, now()),
               CASE WHEN a.ready_at > now() THEN 'due'::delivery_state ELSE 'fresh' END,
               least(CASE WHEN a.expires_at > now() THEN a.expires_at END,
                     (SELECT a.ready_at + s.give_up_after FROM subscription s WHERE s.id = taker))
        FROM again a, unnest(a.takers) taker
        RETURNING id
    )
    SELECT array_agg(q.id) INTO replayed FROM queued q;
    RETURN replayed;
END $$;
CREATE OR REPLACE FUNCTION set_status(
    verb text, ids uuid[], expected text, sub integer = NULL, outcomes outcome[] = NULL,
    error text = NULL, OUT deliveries integer, OUT records integer
) LANGUAGE plpgsql AS $$
DECLARE
    subs integer[] := subscriptions_meant(sub);
    locked tid[];
    live bigint[];
    changed uuid[];
BEGIN
    PERFORM require_read_committed(), keep_pruning_away();
    SET LOCAL lock_timeout = '500ms';
    PERFORM FROM log l WHERE l.id = ANY (ids) ORDER BY l.id FOR UPDATE;
    locked := ARRAY(
        SELECT q.ctid FROM (
            SELECT DISTINCT s AS subscription, place AS seq, i AS id
            FROM unnest(ids) i, unnest(seqs_of(i)) place, unnest(subs) s ORDER BY 1, 2) w, LATERAL (
            SELECT ctid FROM queue
            WHERE subscription = w.subscription AND seq BETWEEN w.seq AND w.seq AND id = w.id
            ORDER BY seq FOR UPDATE) q);
    live := ARRAY(SELECT c.token FROM live_claims() c);
    locked := ARRAY(
        SELECT q.ctid FROM queue q, status_of(q.state, q.claim, live) status
        WHERE q.ctid = ANY (locked) AND status <> 'progress' AND status = coalesce(expected, status)
          AND error_fits(q.last_error, error));
    CASE verb
    WHEN 'skip' THEN
        changed := ARRAY(SELECT q.id FROM queue q WHERE q.ctid = ANY (locked));
        PERFORM remove(s.subscription, s.seqs, s.claims, 'skipped', 0)
        FROM (SELECT q.subscription, array_agg(q.seq) AS seqs, array_agg(q.claim) AS claims
              FROM queue q WHERE q.ctid = ANY (locked) GROUP BY 1) s;
    WHEN 'fail' THEN
        WITH updated AS (
            UPDATE queue q
            SET state = 'failed', claim = NULL, due = NULL, failed_at = now(),
                tried = q.tried OR q.claim IS NOT NULL,
                last_error = coalesce(q.last_error, 'Failed by an operator')
            WHERE q.ctid = ANY (locked) AND q.state::text <> 'failed'
            RETURNING q.id
        )
        SELECT array_agg(u.id) INTO changed FROM updated u;
    WHEN 'requeue' THEN
        WITH updated AS (
            UPDATE queue q
            SET state = 'due', due = greatest(now(), q.ready_at), deaths = 0,
                attempts = CASE q.state WHEN 'failed' THEN 0 ELSE q.attempts END,
                first_failed_at = CASE WHEN q.state <> 'failed' THEN q.first_failed_at END
            WHERE q.ctid = ANY (locked)
              AND (q.state::text = 'failed' OR q.state::text = 'due' AND q.attempts > 0)
            RETURNING q.id
        )
        SELECT array_agg(u.id) INTO changed FROM updated u;
        IF coalesce(expected, 'done') = 'done' THEN
            changed := changed || replay(ids, sub, outcomes);
        END IF;
    END CASE;
    PERFORM wake();
    SELECT count(*), count(DISTINCT c) INTO deliveries, records FROM unnest(changed) c;
END $$;
CREATE OR REPLACE FUNCTION set_paused(sub integer, its_topic text, its_tenant text, paused boolean)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM require_read_committed();
    IF paused THEN
        INSERT INTO pause (subscription, topic, tenant) VALUES (sub, its_topic, its_tenant)
        ON CONFLICT DO NOTHING;
        RETURN FOUND;
    END IF;
    DELETE FROM pause p WHERE (p.topic, p.tenant, p.subscription) = (its_topic, its_tenant, sub);
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    UPDATE subscription s SET epoch = s.epoch + 1 WHERE sub IN (-1, s.id);
    RETURN wake() IS NOT NULL;
END $$;
CALL pin_plans('{set_status, set_paused}', writing => true);
CREATE OR REPLACE FUNCTION prune(retention_seconds float8) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    ids uuid[];
    seqs bigint[];
    subs integer[];
    were_tried boolean[];
    pruned integer;
BEGIN
    PERFORM require_read_committed(), pg_advisory_xact_lock(1634299768, gate());
    PERFORM abandon();
    IF EXISTS (SELECT FROM subscription s WHERE s.filling) THEN
        RETURN NULL;
    END IF;
    WITH expired AS (
        DELETE FROM done d WHERE d.ctid = ANY (ARRAY(
            SELECT f.tid FROM (
                SELECT o.ctid AS tid, sum(o.count) OVER (ORDER BY o.at ROWS UNBOUNDED PRECEDING)
                                      - o.count AS before
                FROM (SELECT ctid, at, count FROM done
                      WHERE at < now() - make_interval(secs => retention_seconds)
                      ORDER BY at LIMIT 1000 FOR UPDATE SKIP LOCKED) o) f
            WHERE f.before < 1000))
        RETURNING d.subscription, d.tried, d.ids, d.seqs
    )
    SELECT array_agg(u.id), array_agg(u.seq), array_agg(e.subscription), array_agg(e.tried)
    INTO ids, seqs, subs, were_tried FROM expired e, unnest(e.ids, e.seqs) u(id, seq);
    IF ids IS NULL THEN
        RETURN NULL;
    END IF;
    WITH named AS MATERIALIZED (
        SELECT l.ctid AS tid, l.id, l.seq || l.replays AS seqs, l.created_at, u.sub,
               u.tried AND NOT l.tried AS newly_tried
        FROM unnest(ids, seqs, subs, were_tried) u(id, seq, sub, tried), log l
        WHERE l.id = u.id AND u.seq = ANY (l.seq || l.replays)
    ), remaining AS MATERIALIZED (
        SELECT unnest(d.ids) AS id, d.tried FROM done d WHERE d.block = ANY (ARRAY(
            SELECT DISTINCT block_of(s) FROM named, unnest(named.seqs) s))
    ), judged AS MATERIALIZED (
        SELECT n.*, n.id IN (SELECT r.id FROM remaining r)
            OR (SELECT true FROM deliveries_of(n.id, n.seqs) LIMIT 1) IS NOT NULL AS spared
        FROM named n
    ), marked AS (
        UPDATE log l SET tried = true WHERE l.ctid = ANY (ARRAY(
            SELECT j.tid FROM judged j
            WHERE j.spared AND j.newly_tried
              AND j.id NOT IN (SELECT r.id FROM remaining r WHERE r.tried)))
    ), noted AS (
        INSERT INTO forgotten AS f (subscription, until)
        SELECT j.sub, max(j.created_at) FROM judged j WHERE j.spared GROUP BY 1
        ON CONFLICT (subscription) DO UPDATE SET until = greatest(f.until, excluded.until)
    )
    DELETE FROM log l WHERE l.ctid = ANY (ARRAY(SELECT j.tid FROM judged j WHERE NOT j.spared));
    GET DIAGNOSTICS pruned = ROW_COUNT;
    RETURN pruned;
END $$;
CREATE OR REPLACE FUNCTION store_retention(its_name text, seconds float8) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    locked boolean := lock_subscriptions();
BEGIN
    IF EXISTS (SELECT FROM subscription s
               WHERE s.name = its_name AND s.retention IS DISTINCT FROM seconds) THEN
        UPDATE subscription s SET retention = seconds WHERE s.name = its_name;
    END IF;
    seconds := greatest(seconds, (SELECT max(s.retention) FROM subscription s));
    IF seconds IS DISTINCT FROM (SELECT s.retention FROM setting s) THEN
        INSERT INTO setting (retention) VALUES (seconds)
        ON CONFLICT (only_row) DO UPDATE SET retention = excluded.retention;
    END IF;
END $$;
CALL pin_plans('{prune, store_retention}', writing => true);
CREATE OR REPLACE FUNCTION erase(wanted uuid[]) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    locked uuid[];
    subs integer[];
    its_seqs bigint[];
    tids tid[];
    live bigint[];
    remaining uuid[];
    finished uuid[];
    erased_count integer;
BEGIN
    PERFORM require_read_committed(), keep_pruning_away();
    IF EXISTS (SELECT FROM relay r WHERE r.expires_at > clock_timestamp()
                                     AND r.boot IS DISTINCT FROM (SELECT * FROM incarnation())) THEN
        RETURN json_build_object('erased', 0, 'remaining', wanted);
    END IF;
    locked := ARRAY(SELECT l.id FROM log l WHERE l.id = ANY (wanted) FOR UPDATE SKIP LOCKED);
    locked := locked || ARRAY(
        SELECT w FROM unnest(wanted) w WHERE (SELECT true FROM log l WHERE l.id = w) IS NULL);
    subs := subscription_ids();
    its_seqs := ARRAY(SELECT unnest(seqs_of(i)) FROM unnest(locked) i);
    tids := ARRAY(
        SELECT q.ctid FROM rows_at(subs, its_seqs) r, LATERAL (
            SELECT ctid FROM queue
            WHERE subscription = r.subscription AND seq BETWEEN r.seq AND r.seq
            ORDER BY seq FOR UPDATE SKIP LOCKED) q
        WHERE (r.id IN (SELECT unnest(locked))) IS TRUE);
    live := ARRAY(SELECT c.token FROM live_claims() c);
    PERFORM remove(q.subscription + 0, array_agg(q.seq), array_agg(q.claim), 'erased', 0), wake()
    FROM queue q WHERE q.ctid = ANY (tids) AND (q.claim = ANY (live)) IS NOT TRUE
    GROUP BY q.subscription + 0;
    finished := ARRAY(SELECT unnest(locked) EXCEPT SELECT r.id FROM rows_at(subs, its_seqs) r);
    remaining := ARRAY(SELECT unnest(wanted) EXCEPT SELECT unnest(finished));
    UPDATE done d SET reason = NULL
    WHERE d.block = ANY (ARRAY(SELECT DISTINCT block_of(s) FROM unnest(its_seqs) s))
      AND d.reason IS NOT NULL
      AND (SELECT true FROM unnest(d.ids) i WHERE i IN (SELECT unnest(finished)) LIMIT 1);
    WITH emptied AS (
        UPDATE log l SET erased = true, payload = '', headers = NULL, key = NULL
        WHERE l.id = ANY (finished) AND NOT l.erased
        RETURNING l.topic, coalesce(l.tenant, '') AS tenant
    ), untold AS (
        UPDATE trouble t SET error = 'The error was erased with a record.'
        FROM (SELECT DISTINCT * FROM emptied) e
        WHERE t.topic = e.topic COLLATE "C" AND t.tenant = e.tenant COLLATE "C"
    )
    SELECT count(*) INTO erased_count FROM emptied;
    RETURN json_build_object('erased', erased_count, 'remaining', remaining);
END $$;
CALL pin_plans('{erase}', writing => true);
CREATE OR REPLACE FUNCTION lock_subscriptions() RETURNS boolean LANGUAGE sql
RETURN require_read_committed() AND pg_advisory_xact_lock(1634299775, gate()) IS NOT NULL;
CREATE OR REPLACE FUNCTION topics_and_pattern(patterns jsonb, OUT topics text[], OUT pattern text)
LANGUAGE plpgsql AS $$
BEGIN
    SELECT array_agg(p.key ORDER BY p.key COLLATE "C"),
           string_agg(p.value, '|' ORDER BY p.key COLLATE "C")
    INTO topics, pattern FROM jsonb_each_text(patterns) p WHERE NOT patterns ? '*';
END $$;
CREATE OR REPLACE FUNCTION store_topics(sub integer, its_topics text[], its_pattern text)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM regexp_match('', its_pattern);
    UPDATE subscription s SET topics = its_topics, pattern = its_pattern, epoch = s.epoch + 1
    WHERE s.id = sub AND s.topics IS DISTINCT FROM its_topics;
    PERFORM wake();
EXCEPTION WHEN invalid_regular_expression THEN
    RAISE 'The topics are too many or too complex for PostgreSQL. Use fewer, wider patterns.'
    USING ERRCODE = 'AO012';
END $$;
CREATE OR REPLACE FUNCTION create_subscription(its_name text, patterns jsonb) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    given record := topics_and_pattern(patterns);
    twin text := (SELECT min(s.name) FROM subscription s WHERE lower(s.name) = lower(its_name));
    sub integer := coalesce(
        1 + greatest((SELECT max(s.id) FROM subscription s),
                     (SELECT max(r.id) FROM removed_subscription r)),
        (given.topics IS NOT NULL)::integer);
BEGIN
    IF twin IS NOT NULL THEN
        RAISE 'The subscription % differs from % only in letter case. Spell it alike, or choose '
            'another name.', quote_literal(its_name), quote_literal(twin) USING ERRCODE = 'AO012';
    END IF;
    INSERT INTO subscription (id, name) VALUES (sub, its_name);
    PERFORM store_topics(sub, given.topics, given.pattern);
    RETURN sub;
END $$;
CREATE OR REPLACE FUNCTION join_subscription(admitted boolean, wanted text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    locked boolean := lock_subscriptions();
    me record;
    its subscription;
    added record;
    others text;
BEGIN
    SELECT *, make_interval(secs => w.give_up_after) AS patience INTO me
    FROM json_to_record(wanted::json) w(
        name text, patterns jsonb, give_up_after float8, routed boolean, is_application boolean);
    IF NOT EXISTS (SELECT FROM subscription s WHERE s.name = me.name) THEN
        others := (SELECT string_agg(s.name, ', ' ORDER BY s.name) FROM subscription s);
        IF others IS NOT NULL AND NOT me.is_application THEN
            RAISE 'There is no subscription %, and the command creates none beside others. Pass '
                '--subscription with one of: %.', quote_literal(me.name), others
            USING ERRCODE = 'AO012';
        END IF;
        PERFORM create_subscription(me.name, me.patterns);
    END IF;
    SELECT * INTO its FROM subscription s WHERE s.name = me.name;
    IF me.is_application AND its.topics IS NOT NULL AND me.patterns - its.topics <> '{}' THEN
        added := topics_and_pattern(me.patterns - its.topics);
        PERFORM store_topics(
            its.id, CASE WHEN added.topics IS NOT NULL THEN its.topics || added.topics END,
            its.pattern || '|' || added.pattern);
    END IF;
    IF NOT me.is_application THEN
        me.routed := me.routed OR its.routed;
        me.patience := its.give_up_after;
    END IF;
    IF (its.routed, its.give_up_after) IS DISTINCT FROM (me.routed, me.patience) THEN
        UPDATE subscription s SET routed = me.routed, give_up_after = me.patience
        WHERE s.id = its.id;
    END IF;
    RETURN (SELECT json_build_object('topics', s.topics, 'filling', s.filling)
            FROM subscription s WHERE s.id = its.id);
END $$;
CREATE OR REPLACE FUNCTION subscription_of_relay(me bigint, its_name text) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    sub integer := (SELECT s.id FROM subscription s WHERE s.name = its_name);
BEGIN
    IF EXISTS (SELECT FROM removed_subscription g
               WHERE g.id = (SELECT r.subscription FROM relay r WHERE r.id = me)
                  OR sub IS NULL AND g.name = its_name) THEN
        RAISE 'The subscription was removed.' USING ERRCODE = 'AO013';
    ELSIF sub IS NULL THEN
        RAISE 'The database does not know this outbox yet.' USING ERRCODE = 'AO014';
    END IF;
    RETURN sub;
END $$;
CREATE OR REPLACE FUNCTION fill_wanted(sub integer) RETURNS text LANGUAGE sql STABLE
RETURN (SELECT json_build_object('id', s.id, 'pattern', s.pattern, 'since', s.fill_since)::text
        FROM subscription s WHERE s.id = sub);
CREATE OR REPLACE FUNCTION subscribe(its_name text, patterns text, since timestamptz) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    locked boolean := lock_subscriptions();
    given record := topics_and_pattern(patterns::jsonb);
    sub integer := coalesce((SELECT s.id FROM subscription s WHERE s.name = its_name),
                            create_subscription(its_name, patterns::jsonb));
BEGIN
    IF since IS NOT NULL THEN
        PERFORM keep_pruning_away();
        UPDATE subscription s SET filling = true, fill_since = least(s.fill_since, since)
        WHERE s.id = sub;
    END IF;
    PERFORM store_topics(sub, given.topics, given.pattern);
    RETURN fill_wanted(sub);
END $$;
CREATE OR REPLACE FUNCTION unsubscribe(its_name text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    locked boolean := lock_subscriptions();
    sub integer;
BEGIN
    DELETE FROM subscription s WHERE s.name = its_name RETURNING s.id INTO sub;
    IF sub IS NULL THEN
        RETURN false;
    END IF;
    INSERT INTO removed_subscription (id, name) VALUES (sub, its_name);
    DELETE FROM pause p WHERE p.subscription = sub;
    DELETE FROM rest r WHERE r.subscription = sub;
    DELETE FROM trouble t WHERE t.subscription = sub;
    DELETE FROM forgotten f WHERE f.subscription = sub;
    RETURN pg_notify(channel(), '') IS NOT NULL;
END $$;
CREATE OR REPLACE FUNCTION abandon() RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    began boolean := require_read_committed();
    ended integer;
BEGIN
    WITH gone AS (
        DELETE FROM queue q WHERE q.ctid = ANY (ARRAY(
            SELECT b.tid FROM removed_subscription r, LATERAL (
                SELECT ctid AS tid FROM queue WHERE subscription = r.id
                ORDER BY seq LIMIT 10000 FOR UPDATE SKIP LOCKED) b))
        RETURNING q.subscription, q.id, q.seq,
                  q.claim IS NOT NULL OR q.tried
                      OR q.ready_at < (SELECT * FROM steady_since()) AS tried
    ), noted AS (
        INSERT INTO done (subscription, outcome, block, tried, reason, first, count, ids, seqs)
        SELECT g.subscription, 'discarded', block_of(g.seq), g.tried,
               'Its subscription was removed',
               min(g.seq), count(*), array_agg(g.id), array_agg(g.seq)
        FROM gone g GROUP BY 1, 3, 4
    )
    SELECT count(*) INTO ended FROM gone;
    RETURN ended;
END $$;
CREATE OR REPLACE FUNCTION live_relays(sub integer) RETURNS bigint LANGUAGE sql STABLE
RETURN (SELECT count(*) FROM relay r WHERE r.subscription = sub AND r.expires_at > now());
CREATE OR REPLACE FUNCTION list_subscriptions() RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(json_build_object(
            'name', s.name, 'topics', s.topics, 'created_at', s.created_at, 'filling', s.filling,
            'give_up_after', date_part('epoch', s.give_up_after),
            'relays', live_relays(s.id)
        ) ORDER BY s.name), '[]') FROM subscription s);
END $$;
CALL pin_plans('{join_subscription, subscribe, unsubscribe, abandon}', writing => true);
CALL pin_plans('{list_subscriptions}', writing => false);
CREATE OR REPLACE FUNCTION possible_writers() RETURNS TABLE (transaction text, pid integer)
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    SELECT DISTINCT l.virtualtransaction, l.pid
    FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid)
    WHERE l.pid IS DISTINCT FROM pg_backend_pid() AND CASE l.locktype
        WHEN 'virtualxid' THEN a.datname = current_database() AND a.backend_xmin IS NOT NULL
            AND a.usesysid IS NOT NULL
        WHEN 'relation' THEN l.relation = 'log'::regclass AND l.mode = 'RowExclusiveLock'
            AND l.database = (SELECT d.oid FROM pg_database d WHERE d.datname = current_database())
    END;
END $$;
CREATE OR REPLACE FUNCTION new_to(sub integer, wanted uuid[]) RETURNS uuid[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH found AS MATERIALIZED (
            SELECT l.id, l.seq || l.replays AS seqs FROM log l
            WHERE l.id = ANY (wanted) AND NOT l.erased AND (l.expires_at <= now()) IS NOT TRUE
        ), ended AS MATERIALIZED (
            SELECT u.id, u.seq FROM done d, unnest(d.ids, d.seqs) u(id, seq)
            WHERE d.block = ANY (ARRAY(SELECT DISTINCT block_of(s)
                                       FROM found, unnest(found.seqs) s))
              AND (d.subscription = sub OR d.outcome = 'cancelled')
        )
        SELECT f.id FROM found f
        WHERE (SELECT true FROM deliveries_of(f.id, f.seqs) q
               WHERE q.subscription + 0 IN (sub, (SELECT * FROM unrouted())) LIMIT 1) IS NULL
        EXCEPT
        SELECT f.id FROM found f, unnest(f.seqs) s
        WHERE ((f.id, s) IN (SELECT * FROM ended)) IS TRUE);
END $$;
CREATE OR REPLACE FUNCTION fill(
    sub integer, its_pattern text, since timestamptz, until timestamptz, reach integer,
    OUT added integer, OUT next timestamptz, OUT locked boolean
) LANGUAGE plpgsql AS $$
DECLARE
    its subscription;
    wanted uuid[];
    ids uuid[];
BEGIN
    PERFORM lock_subscriptions(), keep_pruning_away();
    SELECT * INTO its FROM subscription s WHERE s.id = sub AND s.filling;
    IF NOT FOUND THEN
        SELECT 0, false INTO added, locked;
        RETURN;
    END IF;
    since := greatest(
        since, CASE sub WHEN 0 THEN its.created_at END,
        (SELECT f.until + interval '1 microsecond' FROM forgotten f WHERE f.subscription = sub));
    next := (SELECT l.created_at + interval '1 microsecond' FROM log l
             WHERE l.created_at >= since AND l.created_at < until
             ORDER BY l.created_at OFFSET reach LIMIT 1);
    wanted := new_to(sub, ARRAY(
        SELECT l.id FROM log l
        WHERE l.created_at >= since AND l.created_at < coalesce(next, until)
          AND (its_pattern IS NULL OR l.topic ~ its_pattern)));
    WITH touched AS (
        UPDATE log l SET tried = l.tried WHERE l.ctid = ANY (ARRAY(
            SELECT ctid FROM log WHERE id = ANY (wanted) FOR UPDATE SKIP LOCKED))
        RETURNING l.id
    )
    SELECT coalesce(array_agg(t.id), '{}') INTO ids FROM touched t;
    locked := cardinality(ids) < cardinality(wanted);
    ids := new_to(sub, ids);
    INSERT INTO queue (subscription, seq, turn, id, topic, tenant, key_hash, size, ready_at, due,
                       state, expires_at)
    SELECT sub, l.seq, l.seq, l.id, l.topic, coalesce(l.tenant, ''), key_hash(l.key),
           record_size(l.payload, l.headers::text), ready_at, nullif(ready_at, now()),
           CASE WHEN ready_at > now() THEN 'due'::delivery_state ELSE 'ready' END,
           least(l.expires_at, ready_at + its.give_up_after)
    FROM log l, greatest(l.deliver_at, now()) ready_at WHERE l.id = ANY (ids);
    GET DIAGNOSTICS added = ROW_COUNT;
END $$;
CREATE OR REPLACE FUNCTION end_fill(sub integer, its_pattern text, since timestamptz) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM lock_subscriptions();
    UPDATE subscription s SET filling = false, fill_since = NULL, epoch = s.epoch + 1
    WHERE s.id = sub AND s.pattern IS NOT DISTINCT FROM its_pattern AND s.fill_since = since;
    PERFORM wake();
    RETURN fill_wanted(sub);
END $$;
CALL pin_plans('{fill, end_fill}', writing => true);
CALL pin_plans('{possible_writers}', writing => false);
CREATE OR REPLACE FUNCTION error_shape(error text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN regexp_replace(
    coalesce(error, '') COLLATE "C",
    '[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}'
    '|[0-9a-f]{12,}|[0-9]+([,.][0-9]+)+|[0-9]{7,}',
    '#', 'g');
CREATE OR REPLACE FUNCTION short_hash(value text) RETURNS text
LANGUAGE sql STABLE RETURN left(encode(sha256(convert_to(value, 'UTF8')), 'hex'), 8);
CREATE OR REPLACE FUNCTION error_code(error text) RETURNS text
LANGUAGE sql STABLE RETURN short_hash(error_shape(error));
CREATE OR REPLACE FUNCTION family_code(error text) RETURNS text LANGUAGE sql STABLE
RETURN short_hash('~' || regexp_replace(
    regexp_replace(error_shape(error), '(\m(?:error|errno|code|status)\W{1,4})(?=[0-9])',
                   E'\\1~', 'gi'),
    '([^0-9~]|^)[0-9]{4,}', E'\\1#', 'g'));
CREATE OR REPLACE FUNCTION error_fits(error text, wanted text) RETURNS boolean LANGUAGE sql STABLE
RETURN wanted IS NULL OR error IS NOT NULL AND (
    error_code(error) IN (lower(wanted), error_code(wanted)) OR family_code(error) = lower(wanted));
CREATE OR REPLACE FUNCTION topic_fits(topic text, wanted text, pattern text) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN wanted IS NULL OR topic = wanted OR (topic ~ pattern) IS TRUE;
CREATE OR REPLACE FUNCTION topics_in(sub integer, its_state delivery_state) RETURNS SETOF text
LANGUAGE sql STABLE
BEGIN ATOMIC
    WITH RECURSIVE step AS (
        SELECT '' COLLATE "C" AS topic
        UNION ALL
        SELECT next.topic FROM step, LATERAL (
            SELECT q.topic FROM queue q
            WHERE q.subscription = sub AND q.state = its_state AND q.topic > step.topic
            ORDER BY q.topic LIMIT 1) next
    )
    SELECT topic FROM step WHERE topic <> '';
END;
CREATE OR REPLACE FUNCTION line_rows(
    sub integer, its_state delivery_state, its_topic text, its_tenant text
) RETURNS TABLE (tid tid, seq bigint, turn bigint, attempts integer) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT q.ctid, q.seq, q.turn, q.attempts FROM queue q
    WHERE q.subscription = sub AND q.state = its_state AND q.topic = its_topic
      AND q.tenant = its_tenant
    ORDER BY q.turn;
END;
CREATE OR REPLACE FUNCTION few_candidates(filter jsonb, subs integer[], most integer)
RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    its_key bigint := key_hash(filter ->> 'key');
    its_tenant text := filter ->> 'tenant';
    its_topic text := CASE WHEN filter ->> 'pattern' IS NULL THEN filter ->> 'topic' END;
    states delivery_state[] := CASE filter ->> 'status'
        WHEN 'failed' THEN '{failed}' ELSE enum_range(NULL::delivery_state) END;
    few bigint[];
BEGIN
    IF filter ->> 'status' = 'progress' THEN
        RETURN ARRAY(SELECT unnest(c.seqs) FROM live_claims() c WHERE c.subscription = ANY (subs));
    ELSIF its_key IS NOT NULL THEN
        few := ARRAY(SELECT r.seq FROM unnest(subs) sub, unnest(states) state,
                     LATERAL (SELECT * FROM key_rows(sub, its_key, state) LIMIT most + 1) r
                     LIMIT most + 1);
    ELSIF its_tenant IS NOT NULL THEN
        few := ARRAY(SELECT r.seq FROM unnest(subs) sub, unnest(states) state,
                     topics_in(sub, state) topic,
                     LATERAL (SELECT * FROM line_rows(sub, state, topic, its_tenant)
                              LIMIT most + 1) r
                     LIMIT most + 1);
    ELSIF its_topic IS NOT NULL OR states = '{failed}' THEN
        few := ARRAY(SELECT r.seq FROM unnest(subs) sub, unnest(states) its_state, LATERAL (
                         SELECT q.seq FROM queue q
                         WHERE q.subscription = sub AND q.state = its_state AND q.topic <> ''
                           AND q.topic >= coalesce(its_topic, '')
                           AND q.topic <= coalesce(its_topic, (
                               SELECT z.topic FROM queue z
                               WHERE z.subscription = sub AND z.state = its_state AND z.topic <> ''
                               ORDER BY z.topic DESC LIMIT 1))
                         ORDER BY q.topic LIMIT most + 1) r
                     LIMIT most + 1);
    END IF;
    RETURN CASE WHEN cardinality(few) <= most THEN few END;
END $$;
CREATE OR REPLACE FUNCTION find_in_queue(
    filter jsonb, backwards boolean, after_seq bigint, reach integer, want integer,
    OUT ids uuid[], OUT last_seq bigint
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    its_status text := filter ->> 'status';
    its_topic text := filter ->> 'topic';
    its_pattern text := filter ->> 'pattern';
    its_tenant text := filter ->> 'tenant';
    its_key text := filter ->> 'key';
    its_error text := filter ->> 'error';
    since timestamptz := filter ->> 'since';
    until timestamptz := filter ->> 'until';
    as_of timestamptz := filter ->> 'as_of';
    subs integer[] := ARRAY(
        SELECT sub FROM unnest(subscriptions_meant((filter ->> 'subscription')::integer)) sub
        WHERE (SELECT true FROM queue q WHERE q.subscription = sub ORDER BY q.seq DESC LIMIT 1));
    live bigint[] := ARRAY(SELECT c.token FROM live_claims() c);
    few bigint[] := few_candidates(filter, subs, reach);
    low bigint := coalesce(CASE WHEN NOT backwards THEN after_seq + 1 END, 0);
    high bigint := coalesce(CASE WHEN backwards THEN after_seq - 1 END, 9223372036854775807);
    seqs bigint[];
BEGIN
    IF few IS NOT NULL THEN
        few := ARRAY(SELECT DISTINCT s FROM unnest(few) s WHERE s BETWEEN low AND high);
    ELSIF backwards THEN
        last_seq := (SELECT max((SELECT q.seq FROM queue q
                                 WHERE q.subscription = sub AND q.seq <= high
                                 ORDER BY q.seq DESC OFFSET reach LIMIT 1)) FROM unnest(subs) sub);
        low := coalesce(last_seq, low);
    ELSE
        last_seq := (SELECT min((SELECT q.seq FROM queue q
                                 WHERE q.subscription = sub AND q.seq >= low
                                 ORDER BY q.seq OFFSET reach LIMIT 1)) FROM unnest(subs) sub);
        high := coalesce(last_seq, high);
    END IF;
    SELECT coalesce(array_agg(m.id), '{}'), array_agg(m.seq) INTO ids, seqs FROM (
        SELECT q.id, q.seq FROM (
            SELECT * FROM rows_at(subs, few)
            UNION ALL
            SELECT r.* FROM unnest(subs) sub, LATERAL (
                SELECT * FROM queue WHERE subscription = sub AND seq BETWEEN low AND high
                ORDER BY seq) r
            WHERE few IS NULL
        ) q
        WHERE (its_status IS NULL OR status_of(q.state, q.claim, live) = its_status)
          AND (its_tenant IS NULL OR q.tenant = its_tenant)
          AND topic_fits(q.topic, its_topic, its_pattern)
          AND (its_key IS NULL OR q.key_hash = (SELECT key_hash(its_key)))
          AND error_fits(q.last_error, its_error)
          AND (as_of IS NULL OR CASE q.state WHEN 'failed' THEN q.failed_at > as_of
               ELSE (SELECT l.created_at > as_of FROM log l WHERE l.id = q.id) END IS NOT TRUE)
          AND (num_nonnulls(its_key, since, until) = 0 OR (
               SELECT (its_key IS NULL OR l.key = its_key)
                      AND coalesce(l.created_at >= since, true)
                      AND coalesce(l.created_at < until, true)
               FROM log l WHERE l.id = q.id))
          AND (cardinality(subs) = 1 OR (
               SELECT true FROM log l, deliveries_of(l.id, l.seq || l.replays) o
               WHERE l.id = q.id AND l.replays IS NOT NULL AND o.seq < q.seq
                 AND (its_status IS NULL OR status_of(o.state, o.claim, live) = its_status)
                 AND error_fits(o.last_error, its_error)
                 AND (o.state = 'failed' AND o.failed_at > as_of) IS NOT TRUE
               LIMIT 1) IS NULL)
        GROUP BY q.seq, q.id
        ORDER BY CASE WHEN backwards THEN -q.seq ELSE q.seq END LIMIT want + 1) m;
    IF cardinality(ids) > want THEN
        ids := ids[:want];
        last_seq := seqs[want];
    END IF;
END $$;
CREATE OR REPLACE FUNCTION having_delivery(ids uuid[], filter jsonb) RETURNS SETOF uuid
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT s.id FROM standings(ids) s
    WHERE coalesce(s.subscription = (filter ->> 'subscription')::integer, true)
      AND (filter ->> 'status' IS NULL OR s.outcome IS NOT NULL)
      AND (filter ->> 'outcomes' IS NULL OR filter -> 'outcomes' ? s.outcome::text
           OR filter -> 'outcomes' ? 'erased' AND (SELECT l.erased FROM log l WHERE l.id = s.id));
END;
CREATE OR REPLACE FUNCTION find_in_log(
    filter jsonb, backwards boolean, after_time timestamptz, after_seq bigint, reach integer,
    want integer, OUT ids uuid[], OUT last_time timestamptz, OUT last_seq bigint
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    since timestamptz := greatest(
        (filter ->> 'since')::timestamptz,
        CASE WHEN NOT backwards THEN after_time END, '-infinity');
    until timestamptz := least(
        (filter ->> 'until')::timestamptz, (filter ->> 'as_of')::timestamptz,
        CASE WHEN backwards THEN after_time + interval '1 microsecond' END, 'infinity');
    indexed text := CASE WHEN filter ->> 'key' IS NOT NULL THEN 'key'
                         WHEN filter ->> 'tenant' IS NOT NULL THEN 'tenant' END;
    way text := CASE WHEN backwards THEN ' DESC' ELSE '' END;
    by_delivery boolean := num_nonnulls(filter ->> 'subscription', filter ->> 'outcomes') > 0;
    most integer := CASE WHEN by_delivery THEN greatest(want + 1, reach / 5) ELSE want + 1 END;
    times timestamptz[];
    seqs bigint[];
    fits boolean[];
    goes_on boolean;
    places integer[];
    last integer;
BEGIN
    EXECUTE format($search$
        SELECT array_agg(id), array_agg(created_at), array_agg(seq), array_agg(fits),
               count(*) = $7 OR bool_or(is_last) FROM (
            SELECT * FROM (
                SELECT l.id, l.created_at, l.seq,
                       row_number() OVER (ROWS UNBOUNDED PRECEDING) = $6 AS is_last,
                       l.fits AND ($8 ->> 'status' IS NULL OR $8 ->> 'subscription' IS NOT NULL OR (
                           SELECT true FROM deliveries_of(l.id, l.seq || l.replays)
                           LIMIT 1) IS NULL)
                       AS fits
                FROM (SELECT id, created_at, seq, replays,
                             topic_fits(topic, $8 ->> 'topic', $8 ->> 'pattern')
                             AND ($8 ->> 'tenant' IS NULL OR tenant = $8 ->> 'tenant')
                             AND ($8 ->> 'key' IS NULL OR key = $8 ->> 'key')
                             AND ($8 ->> 'to_replay' IS DISTINCT FROM 'true'
                                  OR may_replay(erased, expires_at, true)) AS fits
                      FROM log
                      WHERE %s created_at >= $1 AND created_at < $2
                        AND (created_at IS DISTINCT FROM $3 OR seq %s $4)
                      ORDER BY %s created_at %4$s, seq %4$s LIMIT $6) l
                OFFSET 0) l
            WHERE l.fits OR l.is_last LIMIT $7) m
        $search$,
        indexed || ' IS NOT NULL AND key_hash(' || indexed || ') BETWEEN $5 AND $5 AND',
        CASE WHEN backwards THEN '<' ELSE '>' END, 'key_hash(' || indexed || ')' || way || ',', way)
    INTO ids, times, seqs, fits, goes_on
    USING since, until, after_time, after_seq, key_hash(filter ->> indexed),
          reach + 1, most, filter;
    places := ARRAY(
        SELECT f.place FROM unnest(ids, fits) WITH ORDINALITY f(id, fits, place)
        WHERE f.fits AND (NOT by_delivery OR f.id IN (SELECT having_delivery(ids, filter))));
    last := CASE WHEN cardinality(places) > want THEN places[want]
                 WHEN goes_on THEN cardinality(ids) END;
    ids := ARRAY(SELECT ids[place] FROM unnest(places[:want]) place);
    last_time := times[last];
    last_seq := seqs[last];
END $$;
CREATE OR REPLACE FUNCTION find_records(
    filter text, after text, reach integer, want integer, OUT ids uuid[], OUT next text
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    wanted jsonb := filter::jsonb;
    backwards boolean := (wanted ->> 'newest_first')::boolean IS TRUE;
    after_seq bigint := split_part(after, '.', 2);
    after_time timestamptz :=
        timestamptz 'epoch' + split_part(after, '.', 1)::bigint * interval '1 microsecond';
BEGIN
    IF wanted ->> 'status' <> 'done' OR wanted ->> 'error' IS NOT NULL THEN
        SELECT f.ids, '0.' || f.last_seq INTO ids, next
        FROM find_in_queue(wanted, backwards, after_seq, reach, want) f;
    ELSE
        SELECT f.ids, (extract(epoch FROM f.last_time) * 1000000)::bigint || '.' || f.last_seq
        INTO ids, next FROM find_in_log(wanted, backwards, after_time, after_seq, reach, want) f;
    END IF;
END $$;
CREATE OR REPLACE FUNCTION look_up_name(field text, name text, most_names integer) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    known boolean;
BEGIN
    IF field = 'topic' THEN
        known := EXISTS (
            SELECT FROM unnest(subscription_ids()) sub, unnest(enum_range(NULL::delivery_state)) s
            WHERE (SELECT true FROM queue q
                   WHERE q.subscription = sub AND q.state = s AND q.topic = name
                   ORDER BY q.tenant LIMIT 1)
        ) OR EXISTS (SELECT FROM (SELECT topic FROM log ORDER BY created_at DESC LIMIT 10000) l
                     WHERE l.topic = name);
    ELSE
        known := (find_in_log(
            jsonb_build_object(field, name), true, NULL, NULL, 100, 1)).ids <> '{}';
    END IF;
    RETURN json_build_object('known', known, 'names', CASE WHEN NOT known THEN ARRAY(
        SELECT n FROM (
            SELECT CASE field WHEN 'topic' THEN l.topic WHEN 'tenant' THEN l.tenant END COLLATE "C"
            FROM (SELECT topic, tenant FROM log ORDER BY created_at DESC LIMIT 10000) l
            UNION
            (SELECT t FROM unnest(subscription_ids()) sub,
                           unnest(enum_range(NULL::delivery_state)) s, topics_in(sub, s) t
             WHERE field = 'topic' LIMIT most_names)) names(n)
        WHERE n IS NOT NULL LIMIT most_names) ELSE '{}' END);
END $$;
CALL pin_plans('{find_records, look_up_name}', writing => false);
CREATE OR REPLACE FUNCTION name_of(sub integer) RETURNS text LANGUAGE sql STABLE
RETURN coalesce((SELECT s.name FROM subscription s WHERE s.id = sub),
                (SELECT r.name FROM removed_subscription r WHERE r.id = sub),
                CASE WHEN sub = 0 AND NOT EXISTS (SELECT FROM subscription) THEN 'default' END);
CREATE OR REPLACE FUNCTION any_is_named() RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM subscription s WHERE s.name <> 'default');
CREATE OR REPLACE FUNCTION troubled_flows()
RETURNS TABLE (
    subscription integer, topic text, tenant text, kind text, since timestamptz, error text
) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT f.subscription, f.topic, f.tenant, f.kind, f.since, f.error FROM (
        SELECT t.subscription, t.topic, t.tenant, min(t.since) AS since, count(*) AS reports,
               min(t.kind COLLATE "C") AS kind,
               (array_agg(t.error ORDER BY t.kind COLLATE "C", t.since))[1] AS error
        FROM trouble t
        WHERE t.relay = ANY (ARRAY(SELECT r.id FROM relay r WHERE r.expires_at > now()))
        GROUP BY t.topic, t.tenant, t.subscription) f
    WHERE (SELECT true FROM unnest('{due,ready,fresh}'::delivery_state[]) s, LATERAL (
               SELECT * FROM line_rows(f.subscription, s, f.topic, f.tenant) LIMIT 20) r
           WHERE f.kind = 'throttled' OR f.kind <> 'unrouted' AND r.attempts > 1
              OR f.reports >= live_relays(f.subscription)
           LIMIT 1);
END;
CREATE OR REPLACE FUNCTION describe_pause(p pause) RETURNS json LANGUAGE sql STABLE
RETURN json_build_object(
    'subscription', CASE WHEN p.subscription >= 0 THEN name_of(p.subscription) END,
    'topic', nullif(p.topic, ''), 'tenant', nullif(p.tenant, ''), 'paused_at', p.paused_at);
CREATE OR REPLACE FUNCTION flow_condition(sub integer, its_topic text, its_tenant text) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT json_build_object(
            'pause', (SELECT describe_pause(p) FROM pauses_of(sub, its_topic, its_tenant) p
                      ORDER BY p.paused_at LIMIT 1),
            'relays', live_relays(sub),
            'filling', EXISTS (SELECT FROM subscription s WHERE s.id = sub AND s.filling),
            'rest_until', (SELECT r.until FROM rest r WHERE r.until > now()
                           AND (r.subscription, r.topic, r.tenant) = (sub, its_topic, its_tenant)),
            'trouble', t.kind, 'since', t.since, 'error', t.error)
        FROM (SELECT) one LEFT JOIN troubled_flows() t
          ON t.subscription = sub AND t.topic = its_topic AND t.tenant = its_tenant);
END $$;
CREATE OR REPLACE FUNCTION describe_records(ids uuid[]) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    live bigint[] := ARRAY(SELECT c.token FROM live_claims() c);
    named boolean := any_is_named();
BEGIN
    RETURN (
        SELECT coalesce(json_agg(json_build_object(
            'id', d.id, 'topic', coalesce(l.topic, d.topic), 'tenant', l.tenant, 'key', l.key,
            'content_type', coalesce(l.content_type, ''),
            'size', coalesce(octet_length(l.payload), 0),
            'created_at', coalesce(l.created_at, d.ready_at), 'replay', coalesce(l.replay, 0),
            'erased', l.erased IS TRUE, 'named', named, 'deliveries', d.deliveries
        ) ORDER BY array_position(ids, d.id)), '[]')
        FROM (SELECT s.id, min(q.topic) COLLATE "default" AS topic, min(q.ready_at) AS ready_at,
                     json_agg(json_build_object(
                         'subscription', name_of(s.subscription),
                         'status', status_of(q.state, q.claim, live), 'attempts', q.attempts,
                         'last_error', q.last_error, 'failed_at', q.failed_at,
                         'due_at', CASE WHEN q.state = 'due' AND q.due > now() THEN q.due END,
                         'expires_at', q.expires_at, 'done_at', s.done_at, 'outcome', s.outcome,
                         'reason', s.reason) ORDER BY s.subscription) AS deliveries
              FROM standings(ids) s LEFT JOIN LATERAL (
                  SELECT * FROM rows_at(ARRAY[s.subscription], ARRAY[s.seq])
                  WHERE s.outcome IS NULL OFFSET 0) q ON true
              GROUP BY s.id) d
        LEFT JOIN LATERAL (SELECT * FROM log WHERE log.id = d.id OFFSET 0) l ON true);
END $$;
CREATE OR REPLACE FUNCTION record_situation(record_id uuid, most_ahead integer) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    described json := describe_records(ARRAY[record_id]) -> 0;
    seqs bigint[] := seqs_of(record_id);
BEGIN
    IF described IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN json_build_object('record', described, 'now', now(), 'waits', ARRAY(
        SELECT json_build_object(
            'subscription', name_of(its.subscription), 'deaths', its.deaths,
            'scheduled', its.ready_at > now(),
            'lease_until', holder.expires_at, 'holder', holder.name,
            'ahead', (SELECT count(*) FROM (
                SELECT FROM line_rows(its.subscription, its.state, its.topic, its.tenant) r
                WHERE r.turn < its.turn AND its.state IN ('fresh', 'ready') LIMIT most_ahead) e),
            'blocker', (SELECT q.id FROM first_of_key(its.subscription, its.key_hash, 0) first,
                                         rows_at(ARRAY[its.subscription], ARRAY[first]) q
                        WHERE q.seq < its.seq),
            'flow', flow_condition(its.subscription, its.topic, its.tenant))
        FROM deliveries_of(record_id, seqs) its LEFT JOIN LATERAL (
            SELECT r.* FROM live_claims() c, relay r WHERE c.token = its.claim AND r.id = c.relay
        ) holder ON true));
END $$;
CALL pin_plans('{describe_records, record_situation}', writing => false);
CREATE OR REPLACE FUNCTION telling_rows(subs integer[]) RETURNS tid[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    states delivery_state[] := enum_range(NULL::delivery_state);
BEGIN
    RETURN ARRAY(
        SELECT r.ctid FROM unnest(subs) sub, LATERAL (
            SELECT q.ctid FROM queue q WHERE q.subscription = sub ORDER BY q.seq LIMIT 1000) r
        UNION
        SELECT r.ctid FROM unnest('{due,failed}'::delivery_state[]) s, LATERAL (
            SELECT q.ctid FROM unnest(subs) sub, LATERAL (
                SELECT ctid FROM queue WHERE subscription = sub AND state = s AND topic <> ''
                ORDER BY topic LIMIT 5000) q
            LIMIT 5000) r
        UNION
        SELECT r.ctid FROM unnest(subs) sub, unnest(states) s,
        LATERAL (SELECT * FROM topics_in(sub, s) LIMIT 200) t(topic), LATERAL (
            SELECT q.ctid FROM queue q
            WHERE q.subscription = sub AND q.state = s AND q.topic = t.topic
            ORDER BY q.tenant, q.turn LIMIT 20) r
        UNION
        SELECT r.tid FROM (SELECT DISTINCT topic, tenant, subscription FROM trouble
                           WHERE tenant <> '' AND subscription = ANY (subs) LIMIT 200) t,
        unnest(states) s,
        LATERAL (SELECT * FROM line_rows(t.subscription, s, t.topic, t.tenant) LIMIT 20) r
        UNION
        (SELECT tid FROM live_claims() c, places_of(c.subscription, c.seqs) tid
         WHERE c.subscription = ANY (subs) LIMIT 2000));
END $$;
CREATE OR REPLACE FUNCTION plan_sample(
    subs integer[], exact boolean, OUT counted tid[], OUT pages bigint, OUT stride integer
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    pages := pg_relation_size('queue') / current_setting('block_size')::bigint;
    counted := ARRAY(SELECT q.ctid FROM unnest(subs) sub, LATERAL (
                         SELECT ctid FROM queue WHERE subscription = sub ORDER BY seq LIMIT 10001) q
                     LIMIT 10001);
    IF cardinality(counted) <= 10000 THEN
        stride := 0;
    ELSIF exact OR pages <= 1000 THEN
        counted := '{}';
        stride := 1;
    ELSE
        counted := telling_rows(subs);
        stride := pages / 500;
    END IF;
END $$;
CREATE OR REPLACE FUNCTION sample(counted tid[], pages bigint, stride integer)
RETURNS TABLE (
    subscription integer, topic text, tenant text, state delivery_state, claim bigint,
    key_hash bigint, attempts integer, ready_at timestamptz, weight integer
) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT q.subscription, q.topic, q.tenant, q.state, q.claim, q.key_hash, q.attempts, q.ready_at,
           1
    FROM queue q WHERE q.ctid = ANY (counted)
    UNION ALL
    SELECT q.subscription, q.topic, q.tenant, q.state, q.claim, q.key_hash, q.attempts, q.ready_at,
           stride
    FROM (SELECT run + abs(hashint8(run) % stride) AS page
          FROM generate_series(0, pages, nullif(stride, 0)) run) p,
    LATERAL (SELECT ctid AS tid, * FROM queue
             WHERE ctid > format('(%s,0)', p.page)::tid AND ctid < format('(%s,0)', p.page + 1)::tid
             OFFSET 0) q
    WHERE q.tid NOT IN (SELECT unnest(counted));
END;
CREATE OR REPLACE FUNCTION lately_delivered()
RETURNS TABLE (subscription integer, topic text, at timestamptz) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT d.subscription, (SELECT l.topic FROM log l WHERE l.id = d.id), max(d.at)
    FROM (SELECT subscription, at, outcome, ids[1] AS id FROM done ORDER BY at DESC LIMIT 1000) d
    WHERE d.outcome = 'delivered' GROUP BY 1, 2;
END;
CREATE OR REPLACE FUNCTION describe_blocked_key(sub integer, key bigint, estimate bigint)
RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    line integer := (SELECT count(*) FROM (
        SELECT FROM queue q WHERE q.key_hash = key AND q.subscription = sub
        ORDER BY q.state, q.seq LIMIT 200) l);
BEGIN
    RETURN (
        SELECT json_build_object(
            'subscription', name_of(sub), 'blocker', describe_records(ARRAY[q.id]) -> 0,
            'waiting', CASE WHEN line < 200 THEN line - 1 ELSE greatest(estimate, 199) END,
            'flow', flow_condition(sub, q.topic, q.tenant))
        FROM first_of_key(sub, key, 0) first, rows_at(ARRAY[sub], ARRAY[first]) q);
END $$;
CREATE OR REPLACE FUNCTION health(
    sub integer, exact boolean, most_topics integer, most_others integer
) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    subs integer[] := subscriptions_meant(sub);
    live bigint[] := ARRAY(SELECT c.token FROM live_claims() c);
    has_pauses boolean := EXISTS (SELECT FROM pause);
    counted tid[];
    pages bigint;
    stride integer;
BEGIN
    SELECT * INTO counted, pages, stride FROM plan_sample(subs, exact);
    RETURN (
        WITH seen AS MATERIALIZED (
            SELECT q.subscription, q.topic COLLATE "C", q.tenant COLLATE "C",
                   CASE WHEN q.state IN ('behind', 'failed') OR q.attempts > 0
                        THEN q.key_hash END AS key_hash,
                   sum(q.weight) FILTER (WHERE status = 'pending') AS pending,
                   sum(q.weight) FILTER (WHERE status = 'progress') AS progress,
                   sum(q.weight) FILTER (WHERE status = 'failed') AS failed,
                   sum(q.weight) FILTER (
                       WHERE status = 'pending' AND q.ready_at > now()) AS scheduled,
                   min(q.ready_at) FILTER (
                       WHERE status <> 'failed' AND q.ready_at <= now()) AS oldest,
                   min(q.ready_at) FILTER (
                       WHERE q.state NOT IN ('behind', 'failed')
                         AND q.ready_at <= now()) AS oldest_free,
                   min(q.ready_at) FILTER (
                       WHERE q.state NOT IN ('behind', 'failed') AND q.ready_at <= now()
                         AND (q.tenant = '' OR q.attempts = 0)) AS oldest_unexcused,
                   sum(q.weight) AS count, bool_or(q.attempts > 0) AS retrying
            FROM (SELECT s.*, status_of(s.state, s.claim, live) AS status
                  FROM sample(counted, pages, stride) s WHERE s.subscription = ANY (subs)) q
            GROUP BY 1, 2, 3, 4
        ), troubles AS MATERIALIZED (
            SELECT t.subscription, t.topic COLLATE "C", t.tenant COLLATE "C",
                   t.kind, t.since, t.error
            FROM troubled_flows() t
            WHERE t.subscription = ANY (subs)
              AND NOT (has_pauses
                       AND EXISTS (SELECT FROM pauses_of(t.subscription, t.topic, t.tenant)))
        ), outages AS MATERIALIZED (
            SELECT t.subscription, t.topic FROM (
                SELECT subscription, topic, (array_agg(since ORDER BY since DESC))[2] AS since,
                       NULL::timestamptz AS delivered_at
                FROM troubles WHERE tenant <> '' GROUP BY 1, 2
                UNION ALL
                SELECT d.subscription, d.topic, NULL, d.at FROM lately_delivered() d
                WHERE (SELECT count(*) > 1 FROM troubles)) t
            GROUP BY 1, 2 HAVING max(t.since) > coalesce(max(t.delivered_at), '-infinity')
            UNION
            SELECT t.subscription, t.topic FROM troubles t WHERE t.subscription IN (
                SELECT f.subscription FROM (SELECT subscription, min(since) AS since FROM troubles
                                            WHERE tenant <> '' GROUP BY subscription, tenant) f
                GROUP BY 1 HAVING (array_agg(f.since ORDER BY f.since DESC))[2] > coalesce(
                    (SELECT max(d.at) FROM lately_delivered() d
                     WHERE d.subscription = f.subscription), '-infinity'))
        ), flows AS MATERIALIZED (
            SELECT f.*, f.kind IS NOT NULL AND (
                       f.tenant = '' OR f.kind = 'unrouted'
                       OR (f.subscription, f.topic) IN (SELECT * FROM outages)) AS whole_topic,
                   CASE WHEN has_pauses THEN ARRAY(
                       SELECT p FROM pauses_of(f.subscription, f.topic, f.tenant) p)
                   ELSE '{}' END AS pauses
            FROM (SELECT subscription, topic, tenant, coalesce(sum(pending), 0) AS pending,
                         coalesce(sum(progress), 0) AS progress, coalesce(sum(failed), 0) AS failed,
                         coalesce(sum(scheduled), 0) AS scheduled, min(oldest) AS oldest,
                         min(oldest_free) AS oldest_free, min(oldest_unexcused) AS oldest_unexcused,
                         min(kind) AS kind, min(since) AS since, min(error) AS error
                  FROM (SELECT subscription, topic, tenant, pending, progress, failed, scheduled,
                               oldest, oldest_free, oldest_unexcused, NULL AS kind,
                               NULL::timestamptz AS since, NULL AS error
                        FROM seen
                        UNION ALL
                        SELECT subscription, topic, tenant, 0, 0, 0, 0, NULL, NULL, NULL, kind,
                               since, error
                        FROM troubles
                        UNION ALL
                        (SELECT s.id, p.topic, '', 0, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL
                         FROM pause p, (SELECT id, pattern FROM subscription UNION ALL
                                        SELECT 0, NULL
                                        WHERE NOT EXISTS (SELECT FROM subscription)) s
                         WHERE p.topic <> '' AND p.tenant = '' AND p.subscription IN (-1, s.id)
                           AND s.id = ANY (subs) AND (s.pattern IS NULL OR p.topic ~ s.pattern)
                         ORDER BY p.paused_at LIMIT most_topics)) u
                  GROUP BY 1, 2, 3) f
        ), totals AS MATERIALIZED (
            SELECT CASE grouping(f.subscription, f.topic, f.tenant) WHEN 7 THEN 'all'
                        WHEN 3 THEN 'subscription' WHEN 1 THEN 'topic' ELSE 'tenant' END AS level,
                   f.subscription AS sub, f.topic, f.tenant, sum(f.pending)::bigint AS pending,
                   sum(f.progress)::bigint AS progress, sum(f.failed)::bigint AS failed,
                   sum(f.scheduled)::bigint AS scheduled,
                   extract(epoch FROM now() - min(f.oldest)) AS oldest_pending_age,
                   extract(epoch FROM now() - min(CASE
                       WHEN f.pauses <> '{}' THEN NULL WHEN f.whole_topic THEN f.oldest_free
                       WHEN f.kind IS NULL THEN f.oldest_unexcused END)) AS lateness,
                   count(f.kind) FILTER (WHERE f.tenant <> '') AS troubled_tenants,
                   bool_or(f.pauses <> '{}') AS has_pause,
                   min(ARRAY[f.kind, to_json(f.since) #>> '{}', f.error])
                       FILTER (WHERE f.kind IS NOT NULL) AS any_trouble,
                   min(ARRAY[f.kind, to_json(f.since) #>> '{}', f.error])
                       FILTER (WHERE f.whole_topic) AS topic_trouble
            FROM flows f
            GROUP BY GROUPING SETS ((), (f.subscription), (f.subscription, f.topic),
                                    (f.subscription, f.tenant))
        )
        SELECT json_build_object(
            'estimated', stride > 1, 'named', any_is_named(), 'now', now(),
            'totals', ARRAY(
                SELECT to_jsonb(t) || jsonb_build_object(
                    'subscription', name_of(t.sub),
                    'paused_at', (SELECT min(p.paused_at) FROM pauses_of(
                        t.sub, coalesce(t.topic, ''), coalesce(t.tenant, '')) p))
                FROM ((SELECT * FROM totals WHERE level IN ('all', 'subscription'))
                      UNION ALL
                      (SELECT * FROM totals WHERE level = 'topic'
                       ORDER BY topic_trouble IS NULL, has_pause DESC, failed DESC,
                                pending + progress DESC, topic, sub LIMIT most_topics)
                      UNION ALL
                      (SELECT * FROM totals WHERE level = 'tenant' AND tenant <> ''
                       ORDER BY any_trouble IS NULL, has_pause DESC, failed DESC,
                                pending + progress DESC, tenant, sub LIMIT most_others)) t),
            'subscriptions', ARRAY(
                SELECT json_build_object(
                    'name', s.name, 'filling', s.filling, 'relays', live_relays(s.id),
                    'paused_at', (SELECT min(p.paused_at) FROM pauses_of(s.id, '', '') p))
                FROM subscription s WHERE s.id = ANY (subs) ORDER BY s.id),
            'troubles', ARRAY(
                SELECT json_build_object(
                    'subscription', name_of(f.subscription), 'topic', f.topic,
                    'tenant', CASE WHEN count(*) = 1 THEN nullif(min(f.tenant), '') END,
                    'tenants', count(nullif(f.tenant, '')), 'whole_topic', f.whole_topic,
                    'kind', min(f.kind), 'since', min(f.since),
                    'error', (array_agg(f.error ORDER BY f.kind, f.since))[1],
                    'waiting', sum(f.pending + f.progress - f.scheduled)::bigint)
                FROM flows f WHERE f.kind IS NOT NULL
                GROUP BY f.subscription, f.topic, f.whole_topic
                ORDER BY f.whole_topic DESC, min(f.kind), sum(f.pending) DESC, f.topic
                LIMIT most_topics),
            'pauses', ARRAY(
                SELECT json_build_object('pause', describe_pause(w.pause),
                                         'waiting', sum(w.count)::bigint)
                FROM (SELECT unnest(f.pauses) AS pause, f.pending - f.scheduled AS count
                      FROM flows f
                      UNION ALL
                      SELECT p, 0 FROM pause p WHERE p.subscription = ANY (subs || -1)) w
                GROUP BY w.pause ORDER BY sum(w.count) DESC, (w.pause).paused_at LIMIT most_topics),
            'blocked_keys', ARRAY(
                SELECT describe_blocked_key(k.subscription, k.key_hash, k.waiting)
                FROM (SELECT s.subscription, s.key_hash, sum(s.count)::bigint - 1 AS waiting,
                             row_number() OVER (PARTITION BY sum(s.failed) IS NULL
                                                ORDER BY sum(s.count) DESC, s.key_hash) AS place
                      FROM seen s WHERE s.key_hash IS NOT NULL GROUP BY 1, 2
                      HAVING sum(s.failed) > 0 OR bool_or(s.retrying) AND sum(s.count) > 1) k
                WHERE k.place <= most_others)));
END $$;
CALL pin_plans('{health}', writing => false);
CREATE OR REPLACE FUNCTION failed_rows(sub integer, its_topic text, its_tenant text, most bigint)
RETURNS tid[] LANGUAGE sql STABLE
RETURN ARRAY(
    SELECT q.ctid FROM queue q
    WHERE q.subscription = sub AND q.state = 'failed' AND q.topic = its_topic
      AND (its_tenant IS NULL OR q.tenant = its_tenant)
    ORDER BY q.tenant, q.turn LIMIT most);
CREATE OR REPLACE FUNCTION failure_groups(filter text, reach integer, most_groups integer)
RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    wanted jsonb := filter::jsonb;
    subs integer[] := subscriptions_meant((wanted ->> 'subscription')::integer);
    its_tenant text := wanted ->> 'tenant';
BEGIN
    RETURN (
        WITH topics AS MATERIALIZED (
            SELECT sub, topic FROM unnest(subs) sub, topics_in(sub, 'failed') topic
            WHERE topic_fits(topic, wanted ->> 'topic', wanted ->> 'pattern') LIMIT reach
        ), share AS MATERIALIZED (
            SELECT greatest(10, reach / greatest(count(*), 1)) AS rows FROM topics
        ), heads AS MATERIALIZED (
            SELECT t.*, failed_rows(t.sub, t.topic, its_tenant, (SELECT rows FROM share)) AS tids
            FROM topics t
        ), longest AS MATERIALIZED (
            SELECT 20 * reach / greatest(count(*), 1) AS rows FROM heads
            WHERE cardinality(tids) = (SELECT rows FROM share)
        ), lines AS MATERIALIZED (
            SELECT h.sub, h.topic,
                   CASE WHEN cardinality(h.tids) < (SELECT rows FROM share) THEN h.tids
                ELSE failed_rows(h.sub, h.topic, its_tenant, (SELECT rows FROM longest)) END AS tids
            FROM heads h
        ), alike AS (
            SELECT l.sub, l.topic, q.last_error, sum(l.size::float8 / l.taken) AS count,
                   bool_or(l.taken < l.size OR l.size = (SELECT rows FROM longest)) AS capped,
                   min(q.failed_at) AS first_at, max(q.failed_at) AS last_at,
                   (array_agg(q.id))[1] AS example
            FROM (SELECT *, cardinality(tids) AS size,
                         CASE WHEN sum(cardinality(tids)) OVER () <= reach THEN cardinality(tids)
                              ELSE least(cardinality(tids), (SELECT rows FROM share)) END AS taken
                  FROM lines) l, LATERAL (
                SELECT * FROM queue WHERE ctid = ANY (ARRAY(
                    SELECT u.tid FROM unnest(l.tids) WITH ORDINALITY u(tid, place)
                    WHERE u.place * l.taken % l.size < l.taken)) OFFSET 0) q
            GROUP BY 1, 2, 3
        ), coded AS (
            SELECT *, error_code(a.last_error) AS code, family_code(a.last_error) AS family
            FROM alike a
        ), grouped AS (
            SELECT c.*, CASE WHEN max(c.variant) OVER (PARTITION BY c.family) > 10
                             THEN c.family ELSE c.code END AS chosen
            FROM (SELECT *, dense_rank() OVER (PARTITION BY family ORDER BY code) AS variant
                  FROM coded) c
        ), ranked AS (
            SELECT g.*, dense_rank() OVER (
                       PARTITION BY g.sub, g.topic ORDER BY g.in_topic DESC, g.chosen) AS rank
            FROM (SELECT *, sum(count) OVER (PARTITION BY sub, topic, chosen) AS in_topic
                  FROM grouped) g
        )
        SELECT coalesce(json_agg(g ORDER BY g.count DESC, g.code), '[]') FROM (
            SELECT r.chosen AS code, round(sum(r.count))::bigint AS count,
                   bool_or(r.capped) AS capped,
                   coalesce((array_agg(r.last_error))[1], '') AS error,
                   (array_agg(r.example))[1] AS example,
                   (array_agg(DISTINCT r.topic))[:10] AS topics,
                   ARRAY(SELECT n FROM unnest(array_agg(DISTINCT r.sub)) s, name_of(s) n
                         WHERE n IS NOT NULL ORDER BY n) AS subscriptions,
                   min(r.first_at) AS first_at, max(r.last_at) AS last_at
            FROM ranked r GROUP BY 1 ORDER BY min(r.rank), 2 DESC, 1 LIMIT most_groups) g);
END $$;
CREATE OR REPLACE FUNCTION throughput(step_seconds float8, steps integer, sub integer)
RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    step interval := make_interval(secs => step_seconds);
    most integer := greatest(100, 30000 / steps);
BEGIN
    RETURN (
        SELECT json_agg(json_build_object('at', s.start, 'count', CASE
            WHEN d.batches < most THEN d.count
            ELSE round(d.count * step_seconds
                       / greatest(extract(epoch FROM d.last - s.start), 1e-3))
        END) ORDER BY s.start)
        FROM (SELECT now() - step * back AS start FROM generate_series(1, steps) back) s,
        LATERAL (SELECT count(*) AS batches, max(b.at) AS last,
                        coalesce(sum(b.count) FILTER (
                            WHERE sub IS NULL OR b.subscription = sub), 0) AS count
                 FROM (SELECT * FROM done WHERE at >= s.start AND at < s.start + step
                       ORDER BY at LIMIT most) b) d);
END $$;
CALL pin_plans('{failure_groups, throughput}', writing => false);
CREATE OR REPLACE FUNCTION schema_version() RETURNS integer LANGUAGE sql RETURN 2;
