-- The first steps of a claim: learn what is new since the relay's bookmark, and lock rows.

-- The turn to read from. That is where the relay stopped reading, or a lower turn if a transaction
-- that was open at the last claim has now ended.
CREATE OR REPLACE FUNCTION unseen_from(mark bookmark, seen pg_snapshot) RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    IF mark.open_ids = '{}' THEN
        RETURN mark.since;
    END IF;
    RETURN least(mark.since, (
        SELECT min(t.lowest) FROM unnest(mark.open_ids, mark.open_since) t(id, lowest)
        WHERE pg_visible_in_snapshot(t.id, seen)));
END $$;

-- What the rows from a turn on say: which lines they are in, and when the first is due or expires.
CREATE OR REPLACE FUNCTION read_new_rows(
    sub integer, since bigint, OUT lines flow_line[], OUT due timestamptz, OUT expiry timestamptz
) LANGUAGE plpgsql AS $$
BEGIN
    SELECT array_agg(ROW(l.topic, l.tenant, l.state, l.first, NULL, NULL, NULL)::flow_line)
               FILTER (WHERE l.first IS NOT NULL),
           min(l.due), min(l.expiry)
    INTO lines, due, expiry FROM (
        SELECT r.topic, r.tenant, r.state, min(r.due) AS due, min(r.expires_at) AS expiry,
               min(r.turn) FILTER (WHERE r.state <= 'ready' AND r.claim IS NULL) AS first
        FROM ((SELECT * FROM queue q WHERE q.subscription = sub AND q.seq >= since ORDER BY q.seq)
              UNION ALL
              (SELECT * FROM queue q
               WHERE q.subscription = sub AND q.state IN ('ready', 'due') AND q.due IS NULL
                 AND q.turn >= since
               ORDER BY q.due, q.turn)
              UNION ALL
              (SELECT * FROM queue q
               WHERE q.subscription = sub AND q.due IS NOT NULL AND q.turn >= since
               ORDER BY q.turn)) r
        GROUP BY 1, 2, 3) l;
END $$;

-- Find the first row of each line with one index lookup, however long the line is. This is for a
-- start and for a bulk write, when reading every new row would take too long.
CREATE OR REPLACE FUNCTION step_through_lines(sub integer, since bigint) RETURNS flow_line[]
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
        SELECT ROW(topic, tenant, state, turn, NULL, NULL, NULL)::flow_line
        FROM step WHERE turn IS NOT NULL);
END $$;

-- Rows whose time has come join their lines, a bounded number at once. Nothing is due before
-- `next`, which is moved on to the first row that is left.
CREATE OR REPLACE FUNCTION promote(
    sub integer, due_by timestamptz, INOUT next timestamptz, OUT promoted boolean
) LANGUAGE plpgsql AS $$
BEGIN
    UPDATE queue q SET state = 'ready', due = NULL, turn = come.turn
    FROM (SELECT d.tid, next_seq() AS turn FROM (
            SELECT ctid AS tid FROM queue
            WHERE subscription = sub AND state IN ('ready', 'due') AND due BETWEEN next AND due_by
            ORDER BY due, turn LIMIT 1000 FOR NO KEY UPDATE SKIP LOCKED) d) come
    WHERE q.ctid = come.tid;
    promoted := FOUND;
    next := (SELECT q.due FROM queue q
             WHERE q.subscription = sub AND q.state IN ('ready', 'due') AND q.due >= next
             ORDER BY q.due LIMIT 1);
END $$;

-- The first expiry from `not_before` on, or a minute from now if that is sooner. It looks no further,
-- because under an old snapshot it would walk all the delivered rows that had a long lifetime.
CREATE OR REPLACE FUNCTION next_expiry(sub integer, not_before timestamptz) RETURNS timestamptz
LANGUAGE plpgsql AS $$
DECLARE
    horizon timestamptz := now() + interval '1 minute';
BEGIN
    RETURN least(horizon, (
        SELECT q.expires_at FROM queue q
        WHERE q.subscription = sub AND q.expires_at BETWEEN not_before AND horizon
        ORDER BY q.expires_at LIMIT 1));
END $$;

-- The lines that the relay asked for, in its order, and then those that are new to it. A line that
-- was both asked for and found keeps the relay's quota, which may be 0, and begins at the lower turn.
-- Paused lines and other relays' topics are left out, so the relay forgets them.
CREATE OR REPLACE FUNCTION lines_to_serve(who claimant, want demand, found_lines flow_line[])
RETURNS flow_line[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT ROW(l.topic, l.tenant, l.state, min(l.first), max(l.last),
                   coalesce(max(l.quota), want.quota_of_new),
                   coalesce(max(l.lane), cardinality(want.lane_rows)))::flow_line
        FROM unnest(want.lines || found_lines) WITH ORDINALITY l
        WHERE (l.topic ~ who.pattern) IS NOT FALSE
        GROUP BY l.topic, l.tenant, l.state
        -- Many lines are listed only to rule them out, and need no look for a pause.
        HAVING min(l.first) IS NOT NULL
           AND ((SELECT true FROM pause LIMIT 1) IS NULL
                OR NOT EXISTS (SELECT FROM pauses_of(who.subscription, l.topic, l.tenant)))
        ORDER BY min(l.ordinality));
END $$;

-- Move each line on past the expired rows at its front. expire() ends those at its own pace, and the
-- flow's newer records need not wait for that. One claim skips only a bounded number. If more are
-- left, it takes nothing from that line, and `more` tells the relay to claim again.
CREATE OR REPLACE FUNCTION past_expired(sub integer, INOUT lines flow_line[], OUT more boolean)
LANGUAGE plpgsql AS $$
DECLARE
    most integer := 1 + 20000 / cardinality(lines);
BEGIN
    SELECT array_agg(ROW(l.topic, l.tenant, l.state, f.turn, l.last,
                         CASE WHEN f.expired THEN 0 ELSE l.quota END, l.lane)::flow_line),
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

-- Walk each lane's lines in their order, and lock up to each line's quota until the lane has its
-- total. So a short or empty line leaves its room to the next.
CREATE OR REPLACE FUNCTION lock_rows(
    who claimant, want demand, lines flow_line[],
    OUT locked tid[], OUT bytes bigint, OUT has_keys boolean
) LANGUAGE plpgsql AS $$
BEGIN
    SELECT array_agg(c.tid), sum(c.size), count(c.key_hash) > 0
    INTO locked, bytes, has_keys FROM (
        (SELECT s.* FROM unnest(want.lane_rows) WITH ORDINALITY total(rows, lane), LATERAL (
            SELECT r.* FROM unnest(lines) l, LATERAL (
                SELECT q.ctid AS tid, q.size, q.key_hash FROM queue q
                WHERE q.subscription = who.subscription AND q.state = l.state AND q.topic = l.topic
                  AND q.tenant = l.tenant AND q.claim IS NULL AND q.seq + 0 <= who.last_seq
                  AND q.turn BETWEEN l.first AND coalesce(l.last, 9223372036854775807)
                ORDER BY q.turn LIMIT l.quota FOR UPDATE SKIP LOCKED) r
            WHERE l.lane = total.lane LIMIT total.rows) s
         LIMIT want.rows)
        UNION ALL
        -- A line's last row, to try a failing flow on other records than its oldest.
        SELECT r.* FROM unnest(want.newest) l, LATERAL (
            SELECT q.ctid AS tid, q.size, q.key_hash FROM queue q
            WHERE q.subscription = who.subscription AND q.state = l.state AND q.topic = l.topic
              AND q.tenant = l.tenant AND q.claim IS NULL AND q.seq + 0 <= who.last_seq
              AND q.turn BETWEEN l.first AND coalesce(l.last, 9223372036854775807)
            ORDER BY q.turn DESC LIMIT 1 FOR UPDATE SKIP LOCKED) r
        WHERE NOT EXISTS (SELECT FROM pauses_of(who.subscription, l.topic, l.tenant))) c;
END $$;

-- Where each line goes on, as JSON. That is never past a row that was skipped for a lock.
CREATE OR REPLACE FUNCTION describe_lines(who claimant, lines flow_line[]) RETURNS json
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT json_agg(json_build_array(n.topic, n.tenant, n.state, n.first)) FROM (
            SELECT l.topic, l.tenant, l.state, CASE l.quota WHEN 0 THEN l.first ELSE (
                SELECT q.turn FROM queue q
                WHERE q.subscription = who.subscription AND q.state = l.state AND q.topic = l.topic
                  AND q.tenant = l.tenant AND q.claim IS NULL AND q.seq + 0 <= who.last_seq
                  AND q.turn >= l.first
                ORDER BY q.turn LIMIT 1) END AS first
            FROM unnest(lines) l OFFSET 0) n
        WHERE n.first IS NOT NULL);
END $$;
