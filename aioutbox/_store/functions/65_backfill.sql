-- A backfill gives a subscription records that were written before it took their topics: unrouted
-- records, those of shared topics, and history. Its progress is stored, so any process can take the
-- next step.
--
-- A backfill makes a pass through the log. Transactions that were open when the backfill began may
-- still write by the old patterns. So a new pass starts whenever one of them ends, and the backfill
-- is finished by the pass that follows the last of them.

-- Start a backfill, or widen the one that is under way. The caller holds lock_subscriptions().
CREATE OR REPLACE FUNCTION open_backfill(sub integer, old_pattern text, history_since timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- Once pruning has deleted a subscription's done entries, we cannot tell which of those records
    -- it has had. So the history begins after them.
    PERFORM keep_pruning_away();
    IF history_since IS NOT NULL THEN
        history_since := greatest(history_since, (
            SELECT f.until + interval '1 microsecond' FROM forgotten f WHERE f.subscription = sub));
    END IF;
    UPDATE backfill b
    SET began_at = coalesce(b.began_at, now()), since = least(b.since, history_since),
        had = array_remove(b.had, old_pattern) || old_pattern, waits_for = NULL
    WHERE b.subscription = sub;
    -- Rows are about to appear below every relay's bounds.
    UPDATE subscription s SET epoch = s.epoch + 1 WHERE s.id = sub;
    PERFORM wake_relays();
END $$;

-- Note the topics of the unrouted records that a subscription is about to take.
CREATE OR REPLACE FUNCTION share_topics(sub integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO shared_topic AS t (topic, since)
    SELECT q.topic, min(CASE
        -- Such a row was ready at the moment of its writing, which saves a look at the log.
        WHEN q.state = 'fresh' AND q.replay = 0 THEN q.ready_at
        ELSE coalesce((SELECT l.created_at FROM log l WHERE l.id = q.id), now()) END)
    FROM queue q
    WHERE q.subscription = (SELECT * FROM unrouted()) AND q.topic ~ (SELECT * FROM takes(sub))
    GROUP BY q.topic
    ON CONFLICT (topic) DO UPDATE SET since = least(t.since, excluded.since), until = excluded.until;
END $$;

-- Returns which of the wanted records to give: those that are still unrouted, and those that the
-- subscription has not had and that are not erased, cancelled or expired. It makes no difference
-- that another subscription gave up on a record.
CREATE OR REPLACE FUNCTION new_to(job backfill, wanted uuid[]) RETURNS uuid[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    sub integer := job.subscription;
    nobody integer := (SELECT * FROM unrouted());
    -- A subscription that drops a shared topic and gains it again must not get its records twice.
    forgotten_until timestamptz := (SELECT f.until FROM forgotten f WHERE f.subscription = sub);
    forgotten_topics text[] := ARRAY(SELECT t.topic FROM shared_topic t WHERE sub = ANY (t.forgotten_by));
BEGIN
    RETURN ARRAY(
        WITH found AS MATERIALIZED (
            SELECT l.id, l.seq || l.replays AS seqs, l.created_at >= job.since AS is_history,
                   l.erased OR l.cancelled OR l.expires_at <= now() AS is_over,
                   l.created_at <= forgotten_until AND l.topic = ANY (forgotten_topics) AS may_have_had,
                   (SELECT q.subscription FROM deliveries_of(l.id, l.seq || l.replays) q
                    WHERE q.subscription + 0 IN (sub, nobody) LIMIT 1) AS queued_for
            FROM log l WHERE l.id = ANY (wanted)
        ), ended AS MATERIALIZED (
            SELECT unnest(d.ids) AS id, unnest(d.seqs) AS seq,
                   d.subscription = sub OR d.outcome = 'cancelled' AS is_final
            FROM done d
            WHERE d.block = ANY (ARRAY(SELECT DISTINCT block_of(s) FROM found, unnest(found.seqs) s))
              AND (d.subscription = sub OR d.outcome = 'cancelled'
                   -- An operator skipped it while it was unrouted, so only history brings it back.
                   OR d.subscription = nobody
                   OR d.at < (SELECT s.created_at FROM subscription s WHERE s.id = d.subscription))
        )
        SELECT f.id FROM found f WHERE f.queued_for IS NULL AND (f.is_over OR f.may_have_had) IS NOT TRUE
        EXCEPT
        SELECT f.id FROM found f, unnest(f.seqs) s
        WHERE ((f.id, s) IN (SELECT e.id, e.seq FROM ended e WHERE e.is_final)) IS TRUE
           OR f.is_history IS NOT TRUE AND ((f.id, s) IN (SELECT e.id, e.seq FROM ended e)) IS TRUE
        UNION ALL
        SELECT f.id FROM found f WHERE f.queued_for = nobody);
END $$;

-- Give records to a subscription: move each one's unrouted row, or else copy it from the log. They
-- keep their seqs, and so their order. Returns how many were copied.
CREATE OR REPLACE FUNCTION give(sub integer, ids uuid[]) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    lifetime interval := (SELECT s.give_up_after FROM subscription s WHERE s.id = sub);
    nobody integer := (SELECT * FROM unrouted());
    copied integer;
BEGIN
    WITH placed AS MATERIALIZED (
        SELECT r.*, next_seq() AS turn FROM (
            SELECT l.id, l.seq, l.topic, coalesce(l.tenant, '') AS tenant, key_hash(l.key),
                   record_size(l.payload, l.headers::text) AS size, l.expires_at,
                   greatest(l.deliver_at, now()) AS ready_at,
                   (SELECT q.seq FROM rows_at(ARRAY[nobody], l.seq || l.replays) q
                    WHERE q.id = l.id LIMIT 1) AS unrouted_seq
            FROM log l WHERE l.id = ANY (ids) ORDER BY l.seq) r
    ), moved AS (
        UPDATE queue q
        SET subscription = sub, turn = p.turn,
            state = CASE q.state WHEN 'fresh' THEN 'ready' ELSE q.state END,
            expires_at = least(q.expires_at, greatest(q.ready_at, now()) + lifetime)
        FROM placed p, place_of(nobody, p.unrouted_seq) tid WHERE q.ctid = tid
    )
    INSERT INTO queue (subscription, seq, turn, id, topic, tenant, key_hash, size, ready_at, due,
                       state, expires_at)
    SELECT sub, p.seq, p.turn, p.id, p.topic, p.tenant, p.key_hash, p.size, p.ready_at,
           nullif(p.ready_at, now()),
           CASE WHEN p.ready_at > now() THEN 'due'::delivery_state ELSE 'ready' END,
           least(p.expires_at, p.ready_at + lifetime)
    FROM placed p WHERE p.unrouted_seq IS NULL;
    GET DIAGNOSTICS copied = ROW_COUNT;
    RETURN copied;
END $$;

-- Give the next stretch of the pass, and try again the records that were locked last time.
CREATE OR REPLACE FUNCTION sweep(INOUT job backfill) LANGUAGE plpgsql AS $$
DECLARE
    -- The records of one write share a time, and are never split.
    stretch_end timestamptz := (
        SELECT l.created_at + interval '1 microsecond' FROM log l
        WHERE l.created_at >= job.next AND l.created_at < job.until
        ORDER BY l.created_at OFFSET 5000 LIMIT 1);
    wanted uuid[] := new_to(job, ARRAY(
        SELECT o.id FROM owed(job) o
        WHERE o.created_at >= job.next AND o.created_at < coalesce(stretch_end, job.until)
        UNION ALL
        SELECT o.id FROM owed(job) o WHERE o.id = ANY (job.locked)));
    ours uuid[];
BEGIN
    -- A cancel with an older snapshot would not see the new delivery. This update changes no value,
    -- but it makes such a cancel fail with a serialization error.
    WITH touched AS (
        UPDATE log l SET tried = l.tried WHERE l.ctid = ANY (ARRAY(
            SELECT ctid FROM log WHERE id = ANY (wanted) FOR UPDATE SKIP LOCKED))
        RETURNING l.id
    )
    SELECT coalesce(array_agg(t.id), '{}') INTO ours FROM touched t;
    job.locked := ARRAY(SELECT unnest(wanted) EXCEPT SELECT unnest(ours) ORDER BY 1);
    -- Check again, now that our locks keep out every cancel, erase, replace and replay.
    ours := new_to(job, ARRAY(SELECT o.id FROM owed(job) o WHERE o.id = ANY (ours)));
    job.given := job.given + give(job.subscription, ours);
    job.next := stretch_end;
END $$;

-- True if the backfill got further, false if it waits for another transaction, NULL if there is none.
CREATE OR REPLACE FUNCTION step_backfill(admitted boolean, sub integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    before backfill;
    job backfill;
BEGIN
    PERFORM lock_subscriptions(), keep_pruning_away();
    SELECT * INTO before FROM backfill b WHERE b.subscription = sub AND b.began_at IS NOT NULL;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    job := before;
    job.waits_for := still_open(before.waits_for);
    IF job.waits_for IS DISTINCT FROM before.waits_for THEN
        PERFORM share_topics(sub);
        job.next := owed_since(job);
        job.until := (SELECT max(l.created_at) + interval '1 microsecond' FROM log l);
    END IF;
    job := sweep(job);
    IF job IS NOT DISTINCT FROM before THEN
        RETURN false;
    END IF;

    IF job.next IS NULL THEN
        PERFORM bring_back(sub);
    END IF;
    IF job.next IS NULL AND job.locked = '{}' AND job.waits_for = '{}' THEN
        -- The backfill is finished. This sets every other field to NULL.
        SELECT sub, job.given INTO job;
    END IF;
    UPDATE backfill b
    SET (given, began_at, since, had, waits_for, next, until, locked) = (
        job.given, job.began_at, job.since, job.had, job.waits_for, job.next, job.until, job.locked)
    WHERE b.subscription = sub;
    RETURN wake_relays() IS NOT NULL;
END $$;

-- The backfill's progress as JSON, which Admin.subscribe() polls.
CREATE OR REPLACE FUNCTION describe_backfill(sub integer) RETURNS text LANGUAGE sql STABLE
RETURN (SELECT json_build_object('id', b.subscription, 'given', b.given,
                                 'filling', b.since IS NOT NULL, 'waits_for', b.waits_for)::text
        FROM backfill b WHERE b.subscription = sub);

CALL pin_plans('{step_backfill}', writing => true);
