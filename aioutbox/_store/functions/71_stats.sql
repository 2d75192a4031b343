-- Why a topic is set aside, as JSON. It counts as unrouted only while no live relay has a route.
CREATE OR REPLACE FUNCTION topic_condition(topic_name text) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    t topic;
BEGIN
    SELECT * INTO t FROM topic WHERE name = topic_name;
    RETURN json_build_object(
        'paused_at', t.paused_at, 'down_at', t.down_at, 'last_error', t.last_error,
        'unrouted', CASE WHEN t.unrouted <> '{}' THEN (
            SELECT coalesce(bool_and(r.id = ANY (t.unrouted)), true)
            FROM relay r WHERE r.expires_at > now()) ELSE false END);
END $$;

-- The backlog as JSON, at a bounded cost unless `exact`. The oldest rows are counted, and so are
-- the due, held and failed ones while they are few. A sample of pages stands for the rest.
CREATE OR REPLACE FUNCTION backlog(exact boolean, most_topics integer, most_keys integer)
RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    pages bigint := pg_relation_size('queue') / current_setting('block_size')::bigint;
    -- One page is read out of each run of this many. A backlog lies in long stretches, so that is
    -- far more accurate than as many pages drawn at random.
    stride integer := CASE WHEN exact OR pages <= 1000 THEN 1 ELSE pages / 500 END;
    -- The last of the oldest rows, or NULL if there are no others.
    edge bigint := (SELECT q.seq FROM queue q ORDER BY q.seq OFFSET 10000 LIMIT 1);
    few queue_state[] := '{}';
    indexed tid[] := '{}';
    its_rows tid[];
    its_state queue_state;
BEGIN
    IF edge IS NOT NULL AND stride > 1 THEN
        FOREACH its_state IN ARRAY '{due,held,failed}'::queue_state[] LOOP
            its_rows := ARRAY(
                SELECT q.ctid FROM queue q
                WHERE q.state IN ('due', 'held', 'failed') AND q.state = its_state
                ORDER BY q.topic LIMIT 5001);
            IF cardinality(its_rows) <= 5000 THEN
                few := few || its_state;
                indexed := indexed || its_rows;
            END IF;
        END LOOP;
    END IF;

    RETURN (
        WITH seen AS MATERIALIZED (
            -- One row per topic and status, except that the rows of a stuck key stay apart.
            SELECT q.topic COLLATE "C" AS topic, status_of(q.state, q.lease_until) AS status,
                   q.ready_at > now() AS scheduled,
                   CASE WHEN q.state IN ('behind', 'failed') OR q.attempts > 0
                        THEN q.key_hash END AS key_hash,
                   sum(q.weight) AS count, min(q.ready_at) AS ready_at,
                   bool_or(q.state = 'failed' OR q.attempts > 0) AS stuck
            FROM (
                (SELECT *, 1 AS weight FROM queue
                 WHERE seq <= coalesce(edge, 9223372036854775807) ORDER BY seq)
                UNION ALL
                SELECT *, 1 FROM queue WHERE ctid = ANY (indexed) AND seq + 0 > edge
                UNION ALL
                SELECT sampled.*, stride
                -- A hash picks the page, so that a still backlog shows a still figure.
                FROM (SELECT run + abs(hashint8(run) % stride) AS page
                      FROM generate_series(0, pages, stride) run WHERE edge IS NOT NULL) p,
                LATERAL (SELECT * FROM queue
                         WHERE ctid > format('(%s,0)', p.page)::tid
                           AND ctid < format('(%s,0)', p.page + 1)::tid OFFSET 0) sampled
                WHERE sampled.seq > edge AND sampled.state <> ALL (few)
            ) q GROUP BY 1, 2, 3, 4
        ), counted AS MATERIALIZED (
            SELECT s.topic, bool_or(s.status IS NULL) AS set_aside,
                   coalesce(sum(s.count) FILTER (WHERE s.status = 'pending'), 0) AS pending,
                   coalesce(sum(s.count) FILTER (WHERE s.status = 'progress'), 0) AS progress,
                   coalesce(sum(s.count) FILTER (WHERE s.status = 'failed'), 0) AS failed,
                   coalesce(sum(s.count) FILTER (
                       WHERE s.status = 'pending' AND s.scheduled), 0) AS scheduled,
                   extract(epoch FROM now() - min(s.ready_at) FILTER (
                       WHERE s.status <> 'failed' AND NOT s.scheduled)) AS oldest_pending_age
            FROM (
                SELECT topic, status, scheduled, count, ready_at FROM seen
                UNION ALL
                (SELECT t.name, NULL, NULL, 0, NULL FROM topic t
                 WHERE t.paused_at IS NOT NULL OR t.down_at IS NOT NULL OR t.unrouted <> '{}'
                 ORDER BY t.paused_at LIMIT most_topics)
            ) s GROUP BY s.topic
        ), stuck_keys AS (
            SELECT s.key_hash, sum(s.count) - 1 AS waiting FROM seen s
            WHERE s.key_hash IS NOT NULL GROUP BY 1
            HAVING bool_or(s.stuck) AND (sum(s.count) > 1 OR bool_or(s.status = 'failed'))
            ORDER BY 2 DESC, min(s.ready_at) LIMIT most_keys
        )
        SELECT json_build_object(
            'estimated', edge IS NOT NULL AND stride > 1,
            'pending', coalesce(sum(c.pending), 0), 'progress', coalesce(sum(c.progress), 0),
            'failed', coalesce(sum(c.failed), 0), 'scheduled', coalesce(sum(c.scheduled), 0),
            'oldest_pending_age', max(c.oldest_pending_age),
            'topics', ARRAY(
                SELECT json_build_object('counts', to_json(t), 'condition', topic_condition(t.topic))
                FROM (SELECT * FROM counted
                      ORDER BY set_aside DESC, failed DESC, pending + progress DESC, topic
                      LIMIT most_topics) t),
            'blocked_keys', ARRAY(
                SELECT json_build_object(
                    'waiting', w.waiting::bigint,
                    'blocker', describe_records(ARRAY[line.ids[1]]) -> 0)
                FROM stuck_keys k,
                -- A short line is counted, because a sample would miss it.
                LATERAL (SELECT ARRAY(
                    SELECT q.id FROM queue q
                    WHERE q.key_hash BETWEEN k.key_hash AND k.key_hash AND q.state <> 'fresh'
                    ORDER BY q.key_hash, q.seq LIMIT 200) AS ids OFFSET 0) line,
                LATERAL (SELECT CASE WHEN cardinality(line.ids) < 200 THEN cardinality(line.ids) - 1
                                     ELSE greatest(k.waiting, 199) END AS waiting) w
                ORDER BY w.waiting DESC))
        FROM counted c);
END $$;

-- Up to `reach` failed records, grouped by error, as JSON.
CREATE OR REPLACE FUNCTION failure_groups(reach integer, most_groups integer) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH alike AS (
            SELECT q.last_error, q.topic, count(*) AS count, min(q.failed_at) AS first_at,
                   max(q.failed_at) AS last_at, (array_agg(q.id))[1] AS example
            FROM (SELECT * FROM queue WHERE state = 'failed' ORDER BY topic LIMIT reach) q
            GROUP BY 1, 2
        )
        SELECT coalesce(json_agg(g), '[]') FROM (
            SELECT error_code(a.last_error) AS code, sum(a.count) AS count,
                   coalesce((array_agg(a.last_error))[1], '') AS error,
                   (array_agg(a.example))[1] AS example, (array_agg(DISTINCT a.topic))[:10] AS topics,
                   min(a.first_at) AS first_at, max(a.last_at) AS last_at,
                   sum(sum(a.count)) OVER () = reach AS capped
            FROM alike a GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT most_groups) g);
END $$;

-- Records that became done in each of the last steps, as JSON. A step with very many batches is
-- scaled up from its first ones.
CREATE OR REPLACE FUNCTION throughput(step_seconds float8, steps integer) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    step interval := make_interval(secs => step_seconds);
    most integer := greatest(100, 30000 / steps);
BEGIN
    RETURN (
        SELECT json_agg(json_build_object('at', s.start, 'count', CASE
            WHEN d.batches < most THEN d.count
            ELSE round(d.count * step_seconds / greatest(extract(epoch FROM d.last - s.start), 1e-3))
        END) ORDER BY s.start)
        FROM (SELECT now() - step * back AS start FROM generate_series(1, steps) back) s,
        LATERAL (SELECT count(*) AS batches, coalesce(sum(b.count), 0) AS count, max(b.at) AS last
                 FROM (SELECT at, count FROM done WHERE at >= s.start AND at < s.start + step
                       ORDER BY at LIMIT most) b) d);
END $$;
