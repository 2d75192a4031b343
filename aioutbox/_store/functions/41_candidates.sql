-- The first half of a claim: lock the rows that it might take. Nothing here waits for a row.
-- Rows are passed on as tids, which cannot move while they are locked.

-- A relay ignores the lease times of its own rows: it holds those of its live claims, and the
-- others are from claims whose answer it never got.
CREATE OR REPLACE FUNCTION is_free(
    relay bigint, claim bigint, lease_until timestamptz, me bigint, token bigint, live bigint[]
) RETURNS boolean LANGUAGE sql STABLE
RETURN CASE WHEN relay IS NULL THEN true
            WHEN relay = me THEN claim < token AND claim <> ALL (live)
            ELSE lease_until <= now() END;

CREATE OR REPLACE FUNCTION is_set_aside(
    paused_at timestamptz, down_at timestamptz, unrouted bigint[], me bigint
) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN paused_at IS NOT NULL OR down_at IS NOT NULL OR me = ANY (unrouted);

-- What one kind of row may take of a quota, so that it never starves the next kind: half while
-- that kind has a backlog too, and otherwise most. A single place goes to each in turn.
CREATE OR REPLACE FUNCTION share_of(quota integer, rival_has_more jsonb, turn bigint)
RETURNS integer LANGUAGE sql IMMUTABLE
RETURN CASE WHEN rival_has_more = 'true' THEN (quota + turn % 2) / 2 ELSE quota - quota / 8 END;

CREATE OR REPLACE FUNCTION lock_held(
    held_topic text, quota integer, began timestamptz,
    from_attempts integer DEFAULT 0, from_seq bigint DEFAULT 0
) RETURNS tid[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT q.ctid FROM queue q
        WHERE q.state = 'held' AND q.topic = held_topic
          AND (q.attempts, q.seq) >= (from_attempts, from_seq) AND coalesce(q.failed_at < began, true)
        ORDER BY q.attempts, q.seq LIMIT quota FOR UPDATE SKIP LOCKED);
END $$;

-- One of the least tried rows, the newest or one at random, so that a run of bad records at the
-- front cannot keep a healthy topic down.
CREATE OR REPLACE FUNCTION lock_probe(held_topic text, began timestamptz) RETURNS tid[]
LANGUAGE plpgsql AS $$
DECLARE
    fewest integer;
    oldest bigint;
    newest bigint;
BEGIN
    SELECT q.attempts, q.seq INTO fewest, oldest FROM queue q
    WHERE q.state = 'held' AND q.topic = held_topic ORDER BY q.attempts, q.seq LIMIT 1;
    SELECT q.seq INTO newest FROM queue q
    WHERE q.state = 'held' AND q.topic = held_topic AND q.attempts BETWEEN fewest AND fewest
    ORDER BY q.attempts DESC, q.seq DESC LIMIT 1;
    RETURN lock_held(held_topic, 1, began, fewest,
                     oldest + (least(1, 2 * random()) * (newest - oldest))::bigint);
END $$;

-- One record from each of the topics that have gone longest without a probe.
CREATE OR REPLACE FUNCTION lock_probes(
    me bigint, quota integer, began timestamptz, OUT locked tid[], OUT wanted boolean
) LANGUAGE plpgsql AS $$
DECLARE
    probed text;
BEGIN
    locked := '{}';
    wanted := false;
    FOR probed IN
        SELECT t.name FROM topic t,
        LATERAL (SELECT FROM queue q WHERE q.state = 'held' AND q.topic = t.name
                 ORDER BY q.attempts, q.seq LIMIT 1) has_held_rows
        WHERE t.paused_at IS NULL AND is_set_aside(NULL, t.down_at, t.unrouted, me)
          AND t.probed_at < began
        ORDER BY t.probed_at LIMIT greatest(quota, 1)
    LOOP
        wanted := true;
        EXIT WHEN quota = 0;
        PERFORM FROM topic t WHERE t.name = probed FOR NO KEY UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;
        UPDATE topic t SET probed_at = clock_timestamp() WHERE t.name = probed;
        locked := locked || lock_probe(probed, began);
    END LOOP;
END $$;

-- The held rows of topics that are open again. They are claimed where they lie, so there is no
-- unparking to race with. A topic's row goes once it is locked against parking and holds nothing.
CREATE OR REPLACE FUNCTION lock_released(
    me bigint, quota integer, crowded text[], began timestamptz, OUT locked tid[], OUT more boolean
) LANGUAGE plpgsql AS $$
DECLARE
    names text[] := ARRAY(
        SELECT t.name FROM topic t
        WHERE t.paused_at IS NULL AND t.down_at IS NULL AND me <> ALL (t.unrouted)
          AND t.name <> ALL (crowded)
        ORDER BY random() LIMIT 201);
    share integer := greatest(1, quota / greatest(1, cardinality(names)));
    released text;
    found_rows tid[];
BEGIN
    locked := '{}';
    more := false;
    FOREACH released IN ARRAY names LOOP
        found_rows := lock_held(released, least(share, quota - cardinality(locked)), began);
        locked := locked || found_rows;
        more := more OR cardinality(found_rows) = share OR cardinality(locked) = quota;
        EXIT WHEN cardinality(locked) = quota;
        CONTINUE WHEN found_rows <> '{}';

        PERFORM FROM topic t WHERE t.name = released AND t.paused_at IS NULL AND t.down_at IS NULL
        FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;
        PERFORM FROM queue q WHERE q.state = 'held' AND q.topic = released
        ORDER BY q.attempts, q.seq LIMIT 1;
        IF NOT FOUND THEN
            DELETE FROM topic t WHERE t.name = released;
            more := more OR cardinality(names) > 200;
        END IF;
    END LOOP;
END $$;

-- When relays compete for keys, look a bounded way ahead for the keys that no other one holds.
CREATE OR REPLACE FUNCTION look_ahead(
    me bigint, floor bigint, quota integer, OUT horizon bigint, OUT busy_keys bigint[]
) LANGUAGE plpgsql AS $$
BEGIN
    SELECT max(ahead.seq) INTO horizon FROM (
        SELECT q.seq FROM queue q WHERE q.seq >= floor AND q.state = 'fresh'
          AND coalesce(q.lease_until <= now(), true)
        ORDER BY q.seq LIMIT 500 + 4 * quota) ahead;
    SELECT array_agg(DISTINCT q.key_hash) INTO busy_keys FROM queue q
    WHERE q.seq BETWEEN floor AND horizon AND q.state = 'fresh' AND q.key_hash IS NOT NULL
      AND q.relay <> me AND q.lease_until > now();
END $$;

-- A fresh row that is leased for long would pin every relay's floor, and cannot anchor parked rows.
CREATE OR REPLACE FUNCTION age_slow_rows(
    floor bigint, reach bigint, me bigint, token bigint, live bigint[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    slow_since timestamptz := now() - interval '250 ms';
BEGIN
    IF (SELECT q.leased_at < slow_since FROM queue q WHERE q.seq = floor) THEN
        UPDATE queue q SET state = 'due', due = q.leased_at
        WHERE q.ctid = ANY (ARRAY(
            SELECT s.ctid FROM queue s
            WHERE s.seq BETWEEN floor AND reach AND s.state = 'fresh' AND s.leased_at < slow_since
              AND NOT is_free(s.relay, s.claim, s.lease_until, me, token, live)
            FOR NO KEY UPDATE SKIP LOCKED));
    END IF;
END $$;
