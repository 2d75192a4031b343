-- What a claim must know besides rows: the subscription's epoch, whether a backfill is open, the
-- first key in recheck, and as JSON the rests that are new to the relay. It raises an error if what
-- the relay remembers of the database no longer holds.
CREATE OR REPLACE FUNCTION look_around(
    who claimant, mark bookmark, top bigint,
    OUT epoch integer, OUT backfilling boolean, OUT recheck bigint, OUT rests json
) LANGUAGE plpgsql AS $$
BEGIN
    SELECT s.epoch,
           (SELECT b.began_at IS NOT NULL FROM backfill b WHERE b.subscription = s.id),
           (SELECT r.turn FROM recheck r
            WHERE r.subscription = s.id AND r.turn >= least(mark.recheck, mark.since)
            ORDER BY r.turn LIMIT 1),
           (SELECT json_agg(json_build_array(
                       r.topic, r.tenant, date_part('epoch', r.until - clock_timestamp())))
            FROM rest r WHERE r.subscription = s.id AND r.turn >= mark.since)
    INTO epoch, backfilling, recheck, rests FROM subscription s
    WHERE s.id = who.subscription AND who.boot = (SELECT * FROM incarnation());
    IF NOT FOUND OR top + 1 < mark.since THEN
        RAISE 'PostgreSQL has restarted or failed over, or the outbox was changed.' USING ERRCODE = 'AO010';
    END IF;
END $$;

-- Move the bookmark on, and say which lines to serve. `may_find_more` tells the relay to claim again.
-- Usually it reads each new row. If there are very many, it steps from line to line instead. That
-- does not show the new rows' due times and expiries, so those bounds are then looked up afresh.
CREATE OR REPLACE FUNCTION find_lines(
    who claimant, want demand, INOUT mark bookmark, epoch integer, top bigint,
    OUT lines flow_line[], OUT may_find_more boolean
) LANGUAGE plpgsql AS $$
DECLARE
    sub integer := who.subscription;
    due_by timestamptz := coalesce(who.due_by, now());
    afresh boolean := epoch IS DISTINCT FROM mark.epoch;
    stepping boolean := afresh OR top - mark.since > want.many;
    step record;
BEGIN
    may_find_more := false;
    IF stepping THEN
        mark.due := '-infinity';
        mark.expiry := '-infinity';
    END IF;
    IF afresh THEN
        mark.epoch := epoch;
        mark.lowest := 0;
    END IF;
    IF mark.due <= due_by THEN
        step := promote(sub, due_by, mark.due);
        mark.due := step.next;
        may_find_more := step.promoted;
    END IF;
    IF stepping THEN
        lines := step_through_lines(sub, CASE WHEN afresh THEN 0 ELSE mark.since END);
    ELSE
        step := read_new_rows(sub, mark.since);
        lines := step.lines;
        may_find_more := may_find_more OR (step.due <= due_by) IS TRUE;
        mark.due := least(mark.due, step.due);
        mark.expiry := least(mark.expiry, step.expiry);
    END IF;
    lines := lines_to_serve(who, want, lines);
    IF mark.expiry <= now() THEN
        mark.expiry := next_expiry(sub, mark.expiry);
    END IF;
    IF mark.expiry <= now() AND lines <> '{}' THEN
        step := past_expired(sub, lines);
        lines := step.lines;
        may_find_more := may_find_more OR step.more;
    END IF;
END $$;

-- Find lines, lock rows, add their parked followers, keep to the budgets, check key order, lease.
-- Each of those steps skips rows that are locked or leased. `request` is a claim_request as JSON.
-- The last row of the answer holds only the report. The acknowledged rows in `done` are settled
-- first, which saves a light load half its statements.
CREATE OR REPLACE FUNCTION claim(admitted boolean, request text, done bigint[])
RETURNS TABLE (
    seq bigint, claim bigint, topic text, tenant text, key_hash bigint, payload bytea, size integer,
    fresh boolean, attempts integer, timeouts smallint, deaths smallint, age float8,
    failing_for float8, expires_in float8, id bytea, key text, headers text, content_type text,
    created_at float8, replay integer, decoded_id uuid, report text
) LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    ask claim_request := json_populate_record(NULL::claim_request, request::json);
    who claimant := ask.who;
    want demand := ask.want;
    mark bookmark := ask.mark;
    sub integer := who.subscription;
    is_limited boolean := coalesce(who.rate, who.tenant_rate) IS NOT NULL;
    -- The setting drops a client that stops reading the answer while its rows are locked.
    began boolean := begin_relay_work()
        AND set_config('tcp_user_timeout', who.patience, true) IS NOT NULL;
    -- In this order: a transaction with a later id than ours draws only turns above top.
    top bigint := last_drawn();
    own_id xid8 := pg_current_xact_id();
    seen pg_snapshot := pg_current_snapshot();
    moment float8 := date_part('epoch', now());
    settled integer := 0;
    outbox record;
    news record;
    step record;
    locked tid[];
    bytes bigint;
    has_keys boolean;
    oversize bigint;
    blocked json;
    paces json;
BEGIN
    mark.since := unseen_from(mark, seen);
    mark.floor := least(mark.floor, mark.since);
    mark.lowest := least(mark.lowest, mark.since);
    IF done <> '{}' THEN
        settled := acknowledge(sub, done, ask.finished, mark.floor, mark.lowest);
    END IF;
    outbox := look_around(who, mark, top);
    news := find_lines(who, want, mark, outbox.epoch, top);
    mark := news.mark;

    IF news.lines <> '{}' THEN
        step := lock_rows(who, want, news.lines);
        locked := step.locked;
        bytes := step.bytes;
        has_keys := step.has_keys;
    END IF;
    IF has_keys THEN
        step := lock_followers(who, want, locked, mark.lowest);
        locked := locked || step.followers;
        bytes := bytes + step.bytes;
    END IF;
    IF bytes > least(want.bytes, want.enough_bytes) THEN
        step := within_memory(want, locked);
        locked := step.locked;
        oversize := step.oversize;
    END IF;
    IF is_limited AND locked IS NOT NULL THEN
        locked := within_rates(who, locked);
        -- A limit has held rows back. The relay must learn that even if there is no wait to report.
        paces := CASE WHEN locked IS NULL THEN '{"": 0}'::json END;
    END IF;
    IF has_keys AND locked IS NOT NULL THEN
        step := in_key_order(who, want, mark, locked, top);
        mark := step.mark;
        locked := step.locked;
        blocked := step.blocked;
    END IF;
    IF is_limited AND locked IS NOT NULL THEN
        PERFORM advance_clocks(who, locked);
    END IF;

    IF locked IS NOT NULL THEN
        RETURN QUERY
        WITH leased AS (
            UPDATE queue q SET claim = want.token WHERE q.ctid = ANY (locked)
            RETURNING q.seq, q.id, q.topic, q.tenant, q.key_hash, q.size, q.state, q.attempts,
                      q.timeouts, q.deaths, q.replay, q.ready_at, q.first_failed_at, q.expires_at
        ), noted AS (
            INSERT INTO claim (token, relay, subscription, seqs)
            VALUES (want.token, who.relay, sub, ARRAY(SELECT q.seq FROM leased q))
        )
        SELECT q.seq, want.token, q.topic, q.tenant, q.key_hash, l.payload, q.size,
               q.state = 'fresh', q.attempts, q.timeouts, q.deaths,
               moment - date_part('epoch', q.ready_at),
               moment - date_part('epoch', q.first_failed_at),
               date_part('epoch', q.expires_at) - moment, uuid_send(q.id), l.key,
               l.headers::text, l.content_type, date_part('epoch', l.created_at), q.replay,
               q.id, NULL::text
        FROM leased q LEFT JOIN LATERAL (SELECT * FROM log WHERE log.id = q.id OFFSET 0) l ON true;
    END IF;

    IF last_drawn() > coalesce(pg_sequence_last_value('seen_seq'), 0) THEN
        PERFORM note_seen();
    END IF;
    report := json_build_object(
        'lines', describe_lines(who, news.lines), 'may_find_more', news.may_find_more, 'settled', settled,
        'blocked', blocked, 'oversize', oversize,
        'paces', CASE WHEN is_limited THEN coalesce(describe_clocks(who, news.lines), paces) END,
        'rests', outbox.rests, 'backfilling', outbox.backfilling,
        'due_in', date_part('epoch', mark.due - clock_timestamp()),
        'expires_in', date_part('epoch', mark.expiry) - moment,
        'bookmark', json_build_object(
            'top', top, 'own_id', own_id, 'snapshot', seen, 'epoch', mark.epoch, 'floor', mark.floor,
            'lowest', mark.lowest, 'due', mark.due, 'expiry', mark.expiry, 'recheck', outbox.recheck));
    RETURN NEXT;
END $$;

CALL pin_plans('{claim}', writing => true);
