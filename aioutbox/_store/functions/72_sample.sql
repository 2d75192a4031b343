-- Reading a large backlog at a bounded cost. We count the rows that matter most, and estimate the
-- rest from a sample.

-- The rows that must be counted, because a sample could miss them. They are the oldest rows, the
-- failed and retrying rows, the first rows of each topic and troubled flow, and the rows in progress.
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

-- Decide how to read the queue: the rows `counted`, and one page out of every `stride` pages. A
-- stride of 0 means that `counted` holds every row.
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

-- Each row stands for `weight` rows. A topic's backlog fills neighbouring pages, so evenly spread
-- pages give a far better estimate than pages drawn at random.
CREATE OR REPLACE FUNCTION sample(counted tid[], pages bigint, stride integer)
RETURNS TABLE (
    subscription integer, topic text, tenant text, state delivery_state, claim bigint,
    key_hash bigint, attempts integer, ready_at timestamptz, failed_at timestamptz, place tid,
    weight integer
) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT q.subscription, q.topic, q.tenant, q.state, q.claim, q.key_hash, q.attempts, q.ready_at,
           q.failed_at, q.ctid, 1
    FROM queue q WHERE q.ctid = ANY (counted)
    UNION ALL
    SELECT q.subscription, q.topic, q.tenant, q.state, q.claim, q.key_hash, q.attempts, q.ready_at,
           q.failed_at, q.tid, stride
    -- A hash picks the page, so that the estimate changes only when the backlog does.
    FROM (SELECT run + abs(hashint8(run) % stride) AS page
          FROM generate_series(0, pages, nullif(stride, 0)) run) p,
    LATERAL (SELECT ctid AS tid, * FROM queue
             WHERE ctid > format('(%s,0)', p.page)::tid AND ctid < format('(%s,0)', p.page + 1)::tid
             OFFSET 0) q
    WHERE q.tid NOT IN (SELECT unnest(counted));
END;
