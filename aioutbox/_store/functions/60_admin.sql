-- `live` holds the tokens of live_claims().
CREATE OR REPLACE FUNCTION status_of(state delivery_state, claim bigint, live bigint[]) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN state IS NULL THEN 'done' WHEN state = 'failed' THEN 'failed'
            WHEN claim = ANY (live) THEN 'progress' ELSE 'pending' END;

-- With NULL, every subscription, and also the id under which unrouted records wait.
CREATE OR REPLACE FUNCTION subscriptions_meant(sub integer) RETURNS integer[] LANGUAGE sql STABLE
RETURN CASE WHEN sub IS NULL THEN subscription_ids() ELSE ARRAY[sub] END;

-- Whole rows, found as place_of() finds their places.
CREATE OR REPLACE FUNCTION rows_at(subs integer[], seqs bigint[]) RETURNS SETOF queue
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT q.* FROM unnest(subs) s(sub), unnest(seqs) p(place), LATERAL (
        SELECT * FROM queue WHERE subscription = s.sub AND seq BETWEEN p.place AND p.place
        ORDER BY seq) q;
END;

-- A record's rows in queue. `seqs` is its seq and its replays. A failover or a move can hand out a
-- seq twice, so a seq only finds a row: its id must match too.
CREATE OR REPLACE FUNCTION deliveries_of(record_id uuid, seqs bigint[]) RETURNS SETOF queue
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT q.* FROM (SELECT (SELECT subscription_ids()) AS subs OFFSET 0) s, rows_at(s.subs, seqs) q
    WHERE q.id = record_id;
END;

-- Where a record can be in queue. If its log row was deleted by hand, a relay fails it and it holds
-- its key, so it must still be found.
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

-- Pruning must not take a record at the moment when it gains a delivery.
CREATE OR REPLACE FUNCTION keep_pruning_away() RETURNS void
LANGUAGE sql RETURN pg_advisory_xact_lock_shared(1634299768, gate());

-- Where each of the records stands with each subscription. While it is in queue, `outcome` is NULL.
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
        SELECT asked.id, l.seq,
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
              -- A record of which nothing else is left, as after an edit by hand, counts as done.
              SELECT n.id, 0, n.seq, 'delivered'::outcome, NULL, NULL FROM named n
              WHERE n.seq IS NOT NULL AND n.id NOT IN (SELECT id FROM known)) k
        ORDER BY k.id, k.subscription, k.outcome IS NOT NULL, k.at DESC NULLS LAST
    )
    -- An ending for a removed subscription, or for none, is shown only if the record has no other.
    SELECT s.id, s.subscription, s.seq, s.outcome, s.at, s.reason
    FROM (SELECT *, bool_or(current) OVER (PARTITION BY id) AS any_current FROM latest) s
    WHERE s.current OR NOT s.any_current;
END $$;

-- Those of the records that were ever cancelled, whatever has happened to them since.
CREATE OR REPLACE FUNCTION cancelled_among(record_ids uuid[]) RETURNS SETOF uuid LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT l.id FROM log l WHERE l.id = ANY (record_ids) AND (l.cancelled OR (l.id, l.seq) IN (
        SELECT unnest(d.ids), unnest(d.seqs) FROM done d
        WHERE d.outcome = 'cancelled' AND d.block = ANY (ARRAY(
            SELECT DISTINCT block_of(r.seq) FROM log r WHERE r.id = ANY (record_ids)))));
END;

-- A replay by id may take anything that still has a payload. A bulk one respects expires_at too.
CREATE OR REPLACE FUNCTION may_replay(erased boolean, expires_at timestamptz, in_bulk boolean)
RETURNS boolean LANGUAGE sql STABLE
RETURN NOT erased AND (in_bulk AND expires_at <= now()) IS NOT TRUE;

-- Queue done deliveries again, in their original order and after their keys' other rows. The caller
-- has locked their log rows. If `sub` is NULL, a record must be done for all its subscriptions.
-- A bulk replay has `outcomes`, and respects deliver_at. Returns the record's id for each delivery.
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
                SELECT array_agg(s.id) FILTER (WHERE takes_topic(s, l.topic)) AS fit,
                       array_agg(s.id) FILTER (WHERE s.id = ANY (e.subs)) AS had
                FROM subscription s) s, LATERAL (
                -- A record that had no subscription is routed as a new one is.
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

-- Apply 'requeue', 'skip' or 'fail' to the records' deliveries, and count those changed. A delivery
-- must have the `expected` status, `sub`, one of `outcomes` and the `error`, where these are given.
-- Deliveries under a live lease are left alone.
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
    -- An application's open cancel can deadlock with this change. Time out before PostgreSQL looks
    -- for deadlocks, so that the application's transaction is never the one to be aborted.
    SET LOCAL lock_timeout = '500ms';
    -- The lock keeps a second replay away from these records.
    PERFORM FROM log l WHERE l.id = ANY (ids) ORDER BY l.id FOR UPDATE;
    locked := ARRAY(
        SELECT q.ctid FROM (
            SELECT DISTINCT s AS subscription, place AS seq, i AS id
            FROM unnest(ids) i, unnest(seqs_of(i)) place, unnest(subs) s ORDER BY 1, 2) w, LATERAL (
            SELECT ctid FROM queue
            WHERE subscription = w.subscription AND seq BETWEEN w.seq AND w.seq AND id = w.id
            ORDER BY seq FOR UPDATE) q);
    -- Read the claims after taking the locks, or we could miss a claim that has just committed.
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
        -- Store a rest that is already over. That makes relays probe a flow that is down at once.
        INSERT INTO rest (subscription, topic, tenant, until, turn)
        SELECT f.*, now(), next_seq() FROM (
            SELECT DISTINCT t.subscription, t.topic, t.tenant FROM log l, trouble t
            WHERE l.id = ANY (ids) AND t.topic = l.topic COLLATE "C"
              AND t.tenant = coalesce(l.tenant, '') COLLATE "C" AND t.subscription = ANY (subs)
              AND t.kind = 'down') f
        ON CONFLICT (subscription, topic, tenant) DO UPDATE SET turn = excluded.turn;
        -- A failed record starts its retries afresh; a retrying one is only brought forward.
        -- Neither goes before its deliver_at.
        WITH updated AS (
            UPDATE queue q
            SET state = 'due', due = greatest(now(), q.ready_at), turn = next_seq(), deaths = 0,
                attempts = CASE q.state WHEN 'failed' THEN 0 ELSE q.attempts END,
                first_failed_at = CASE WHEN q.state <> 'failed' THEN q.first_failed_at END
            WHERE q.ctid = ANY (locked)
              AND (q.state::text = 'failed' OR q.state::text = 'due' AND q.attempts > 0)
            RETURNING q.id
        )
        SELECT array_agg(u.id) INTO changed FROM updated u;
        IF coalesce(expected, 'done') = 'done' AND error IS NULL THEN
            -- A cancelled record is sent only if it is named by its id, with no filter.
            IF num_nonnulls(expected, sub, outcomes) > 0 THEN
                ids := ARRAY(SELECT unnest(ids) EXCEPT SELECT * FROM cancelled_among(ids));
            END IF;
            changed := changed || replay(ids, sub, outcomes);
        END IF;
    END CASE;
    PERFORM wake_relays();
    SELECT count(*), count(DISTINCT c) INTO deliveries, records FROM unnest(changed) c;
END $$;

-- -1 and '' stand for any. True if that changed anything.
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
    -- Relays keep no note of a paused flow's rows.
    UPDATE subscription s SET epoch = s.epoch + 1 WHERE sub IN (-1, s.id);
    RETURN wake_relays() IS NOT NULL;
END $$;

CALL pin_plans('{set_status, set_paused}', writing => true);
