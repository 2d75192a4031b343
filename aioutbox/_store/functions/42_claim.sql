-- Keep to the byte budget, and always one row. Flows get equal shares, and keys keep a prefix.
-- The oldest goes first, or its key's smaller rows in other flows could crowd it out for ever.
CREATE OR REPLACE FUNCTION within_budget(locked tid[], budget bigint) RETURNS tid[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT t.tid FROM (
            SELECT f.tid, sum(f.size) OVER (ORDER BY f.later, f.in_flow, f.tid) - f.size AS before
            FROM (
                -- "+ 0", or the planner would walk an index to avoid a sort.
                SELECT q.ctid AS tid, q.size, q.seq > min(q.seq) OVER () AS later,
                       sum(q.size + 1) OVER (
                           PARTITION BY q.topic, q.tenant ORDER BY q.seq + 0) AS in_flow
                FROM queue q WHERE q.ctid = ANY (locked)) f) t
        WHERE t.before < budget);
END $$;

-- Find lines, lock rows, check their order, lease them. It never waits for a row, and locks none
-- that a relay holds. `request` is a claim_request as JSON. The last row holds only the report.
-- A few acknowledged rows can be settled on the way, which saves a light load half its statements.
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
    -- The setting drops a client that stops reading the answer while its rows are locked.
    began boolean := begin_relay_work()
        AND set_config('tcp_user_timeout', ask.patience, true) IS NOT NULL;
    -- In this order: a transaction with a later id than ours draws only turns above top.
    top bigint := last_drawn();
    own_id xid8 := pg_current_xact_id();
    seen pg_snapshot := pg_current_snapshot();
    since bigint := least(ask.since, lowest_of_ended(ask.open_ids, ask.open_since, seen));
    floor bigint := least(ask.floor, since);
    moment float8 := date_part('epoch', now());
    outbox record;
    settled integer := 0;
    stirred boolean := false;
    stepped flow_line[];
    lines flow_line[];
    locked tid[];
    bytes bigint;
    last_keyed bigint;
    job backfill;
    followers tid[];
    blockers jsonb;
    blocked bigint[];
    early json;
    rests json;
BEGIN
    SELECT (SELECT * FROM incarnation()) AS boot, s.epoch,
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
        stirred := promote(sub, coalesce(ask.due_by, now()));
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
        SELECT p.lines, stirred OR p.more INTO lines, stirred FROM past_expired(sub, lines) p;
    END IF;

    IF lines <> '{}' THEN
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
    IF ask.newest <> '{}' THEN
        locked := locked || lock_newest(sub, ask.newest, ask.last_seq);
        bytes := NULL;
        last_keyed := CASE WHEN locked IS NOT NULL THEN last_drawn() END;
    END IF;

    -- A writer may have committed since the first snapshot, with a row that goes before ours.
    since := least(since, lowest_of_ended(ask.open_ids, ask.open_since, pg_current_snapshot()));
    IF last_keyed IS NOT NULL THEN
        floor := first_fresh(sub, least(floor, since), top + 1);
        followers := lock_followers(ask, locked);
        IF followers <> '{}' THEN
            locked := locked || followers;
            SELECT sum(q.size), max(q.seq) INTO bytes, last_keyed FROM queue q
            WHERE q.ctid = ANY (locked);
        END IF;
    END IF;
    -- Only now: whatever a backfill gives after this look, find_blockers() will see.
    SELECT * INTO job FROM backfill b WHERE b.subscription = sub AND b.began_at IS NOT NULL;
    IF FOUND AND last_keyed IS NOT NULL THEN
        locked := put_off_for(job, locked);
        outbox.due := (SELECT * FROM next_due(sub));
    END IF;
    IF locked IS NOT NULL AND (bytes <= ask.bytes) IS NOT TRUE THEN
        locked := within_budget(locked, ask.bytes);
    END IF;
    IF last_keyed IS NOT NULL THEN
        blockers := find_blockers(sub, locked, ask.live, floor, last_keyed);
    END IF;
    IF last_keyed IS NOT NULL AND ask.full_keys <> '{}' THEN
        -- All but the key's first row, which can be a late commit: parking that only unparks it.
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
                -- A first row that was given back is in doubt, and would only be given back again.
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

    PERFORM note_seen();
    -- Where each line goes on. That is never past a row that was skipped for a lock.
    SELECT json_build_object(
        'lines', json_agg(json_build_array(n.topic, n.tenant, n.state, n.first)),
        'blocked', blocked, 'early', early,
        'recheck', (SELECT true FROM recheck r WHERE r.subscription = sub LIMIT 1),
        'rests', rests, 'settled', settled, 'backfilling', job.began_at IS NOT NULL,
        'expires_in', date_part('epoch', outbox.expiry) - moment,
        'stirred', stirred, 'due_in', date_part('epoch', outbox.due - clock_timestamp()),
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
