-- The first step of a claim: find the lines that have gained rows since the turn `since`.

-- The lowest turn that can have been drawn by those of the transactions that have ended.
CREATE OR REPLACE FUNCTION lowest_of_ended(ids xid8[], lowest bigint[], seen pg_snapshot)
RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    IF ids = '{}' THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT min(t.lowest) FROM unnest(ids, lowest) t(id, lowest)
            WHERE pg_visible_in_snapshot(t.id, seen));
END $$;

-- Reading the new rows themselves is cheapest while they are few.
CREATE OR REPLACE FUNCTION lines_of_new_rows(sub integer, since bigint) RETURNS SETOF flow_line
LANGUAGE sql STABLE
BEGIN ATOMIC
    -- The order pins the index.
    (SELECT q.topic, q.tenant, q.state, q.turn, NULL::bigint, NULL::integer FROM queue q
     WHERE q.subscription = sub AND q.seq >= since AND q.state::text = 'fresh' AND q.claim IS NULL
     ORDER BY q.seq)
    UNION ALL
    (SELECT q.topic, q.tenant, q.state, q.turn, NULL, NULL FROM queue q
     WHERE q.subscription = sub AND q.state IN ('ready', 'due') AND q.due IS NULL
       AND q.turn >= since AND q.claim IS NULL
     ORDER BY q.due, q.turn);
END;

-- After a bulk write or at a start, stepping from line to line costs nothing for their lengths.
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

-- Where each line goes on after the expired rows at its front, or after a bounded part of them.
-- expire() ends those at its own pace, and the flow's newer records need not wait for that.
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

-- The last row of each line, to try a failing flow on other records than its oldest.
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

CREATE OR REPLACE FUNCTION next_due(sub integer) RETURNS SETOF timestamptz LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT q.due FROM queue q
    WHERE q.subscription = sub AND q.state IN ('ready', 'due') AND q.due IS NOT NULL
    ORDER BY q.due LIMIT 1;
END;

-- Rows whose time has come join their lines, a bounded number at once.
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

-- The new floor: the seq of the first fresh row from the old one on, and at most `most`.
CREATE OR REPLACE FUNCTION first_fresh(sub integer, floor bigint, most bigint) RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    RETURN least(most, (
        SELECT q.seq FROM queue q
        WHERE q.subscription = sub AND q.seq >= floor AND q.state::text = 'fresh'
        ORDER BY q.seq LIMIT 1));
END $$;

-- While an old snapshot is open, deleted rows stay in every index. A claim steps over those below
-- the floor, the first fresh row, but a flow that stands still would keep the floor where it is.
-- So this makes a batch of that flow's rows ready, which is all the same to them. True if it did.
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
