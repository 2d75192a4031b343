-- A relay's heartbeat is the lease on all that it has claimed.

-- The claims whose rows are still leased.
CREATE OR REPLACE FUNCTION live_claims() RETURNS SETOF claim LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT c.* FROM claim c
    WHERE (SELECT r.expires_at > clock_timestamp() FROM relay r WHERE r.id = c.relay);
END;

-- Free the rows of a claim that no relay works on. False if a lock kept some of them.
--
-- If the relay died, one of the rows may have killed it. After a second death they come back at
-- scattered times, so that few share the next. From the fourth on relays publish them alone, and
-- only a death in such a trial counts. The third of those fails the record.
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

-- Release the claims that nobody works on. Those are the claims of relays that died, left, or were
-- last heard of before a failover. They are also the claims of `me` whose answer was lost: the ones
-- below `next_token` that are not in `keep`. No claim is older than the transaction `oldest`.
-- True if a lock kept some from being released.
CREATE OR REPLACE FUNCTION reap(me bigint, keep bigint[], next_token bigint, oldest xid8)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    current_boot text := (SELECT * FROM incarnation());
    orphan record;
    remain boolean := false;
BEGIN
    FOR orphan IN
        SELECT c AS claim, r.on_trial,
               coalesce(r.expires_at <= now() AND r.boot = current_boot, false) AS died
        FROM claim c LEFT JOIN relay r ON r.id = c.relay
        WHERE c.xact >= oldest AND CASE c.relay
            WHEN me THEN c.token < next_token AND c.token <> ALL (keep)
            ELSE (r.expires_at > now() AND r.boot = current_boot) IS NOT TRUE END
        ORDER BY c.xact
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

-- Where a heartbeat may begin to read the table claim, as a transaction id. `known` is what the last
-- heartbeat found: its own such bound, followed by the transactions that were open then. Any of those
-- may since have committed a claim below the bound, so each is looked up by itself. Taking the oldest
-- of them as the bound would be simpler, but then any long transaction would hold the bound down.
CREATE OR REPLACE FUNCTION oldest_claim(known xid8[], seen pg_snapshot) RETURNS xid8
LANGUAGE plpgsql AS $$
BEGIN
    RETURN least(
        pg_snapshot_xmax(seen),
        (SELECT c.xact FROM claim c WHERE c.xact >= known[1] ORDER BY c.xact LIMIT 1),
        (SELECT c.xact FROM claim c WHERE c.xact = ANY (known[2:]) ORDER BY c.xact LIMIT 1));
END $$;

-- Renew the relay's lease, reap, and tidy up. The argument and the answer are JSON objects, which
-- RelayStore.heartbeat() makes and reads.
CREATE OR REPLACE FUNCTION heartbeat(admitted boolean, beat text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    began boolean := begin_relay_work();
    me record;
    sub integer;
    orphans boolean;
    seen pg_snapshot := pg_current_snapshot();
    oldest xid8 := '0';
BEGIN
    SELECT * INTO me FROM json_to_record(beat::json) b(
        id bigint, name text, subscription text, wakeups text, lease float8, on_trial bigint,
        keep bigint[], next_token bigint, boot text, oldest text);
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
    IF me.boot = (SELECT * FROM incarnation()) THEN
        oldest := oldest_claim(string_to_array(me.oldest, ',')::xid8[], seen);
    END IF;
    orphans := reap(me.id, me.keep, me.next_token, oldest);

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
            'oldest', array_to_string(
                oldest_claim(ARRAY[oldest], seen) || ARRAY(SELECT pg_snapshot_xip(seen)), ','),
            'top', last_drawn(), 'now', now(),
            'peers', count(*) FILTER (WHERE r.subscription = sub AND r.wakeups <> 'drain'),
            'next_expiry', date_part('epoch', min(r.expires_at) - clock_timestamp()))
        FROM relay r WHERE r.id <> me.id AND r.expires_at > now());
END $$;

-- Remove the relay and free its claims. Tell the others to poll, since it may have held the gate.
CREATE OR REPLACE FUNCTION leave(admitted boolean, me bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM begin_relay_work();
    DELETE FROM relay r WHERE r.id = me;
    DELETE FROM trouble t WHERE t.relay = me;
    PERFORM reap(me, '{}', 9223372036854775807, '0'), pg_notify(channel(), 'poll');
    -- If its subscription was removed, what it held is still to be ended.
    PERFORM abandon();
END $$;

CALL pin_plans('{heartbeat, leave}', writing => true);
