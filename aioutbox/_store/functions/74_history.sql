CREATE OR REPLACE FUNCTION failed_rows(sub integer, its_topic text, its_tenant text, most bigint)
RETURNS tid[] LANGUAGE sql STABLE
RETURN ARRAY(
    SELECT q.ctid FROM queue q
    WHERE q.subscription = sub AND q.state = 'failed' AND q.topic = its_topic
      AND (its_tenant IS NULL OR q.tenant = its_tenant)
    ORDER BY q.tenant, q.turn LIMIT most);

-- Failed deliveries grouped by error, as JSON. We read the errors of about `reach` rows at most. If
-- more have failed, each topic gets an equal share of `reach`, spread evenly over its rows.
CREATE OR REPLACE FUNCTION failure_groups(filter text, reach integer, most_groups integer)
RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    wanted jsonb := filter::jsonb;
    subs integer[] := subscriptions_meant((wanted ->> 'subscription')::integer);
    its_tenant text := wanted ->> 'tenant';
BEGIN
    RETURN (
        WITH topics AS MATERIALIZED (
            SELECT sub, topic FROM unnest(subs) sub, topics_in(sub, 'failed') topic
            WHERE topic_fits(topic, wanted ->> 'topic', wanted ->> 'pattern') LIMIT reach
        ), share AS MATERIALIZED (
            SELECT greatest(10, reach / greatest(count(*), 1)) AS rows FROM topics
        ), heads AS MATERIALIZED (
            SELECT t.*, failed_rows(t.sub, t.topic, its_tenant, (SELECT rows FROM share)) AS tids
            FROM topics t
        ), longest AS MATERIALIZED (
            -- How many rows we count for each topic that has more than its share.
            SELECT 20 * reach / greatest(count(*), 1) AS rows FROM heads
            WHERE cardinality(tids) = (SELECT rows FROM share)
        ), lines AS MATERIALIZED (
            SELECT h.sub, h.topic,
                   CASE WHEN cardinality(h.tids) < (SELECT rows FROM share) THEN h.tids
                ELSE failed_rows(h.sub, h.topic, its_tenant, (SELECT rows FROM longest)) END AS tids
            FROM heads h
        ), alike AS (
            SELECT l.sub, l.topic, q.last_error, sum(l.size::float8 / l.taken) AS count,
                   bool_or(l.taken < l.size OR l.size = (SELECT rows FROM longest)) AS capped,
                   min(q.failed_at) AS first_at, max(q.failed_at) AS last_at,
                   (array_agg(q.id))[1] AS example
            FROM (SELECT *, cardinality(tids) AS size,
                         CASE WHEN sum(cardinality(tids)) OVER () <= reach THEN cardinality(tids)
                              ELSE least(cardinality(tids), (SELECT rows FROM share)) END AS taken
                  FROM lines) l, LATERAL (
                SELECT * FROM queue WHERE ctid = ANY (ARRAY(
                    SELECT u.tid FROM unnest(l.tids) WITH ORDINALITY u(tid, place)
                    WHERE u.place * l.taken % l.size < l.taken)) OFFSET 0) q
            GROUP BY 1, 2, 3
        ), coded AS (
            SELECT *, error_code(a.last_error) AS code, family_code(a.last_error) AS family
            FROM alike a
        ), grouped AS (
            -- A provider has only a few error numbers. If a family has more than ten, they are ids.
            SELECT c.*, CASE WHEN max(c.variant) OVER (PARTITION BY c.family) > 10
                             THEN c.family ELSE c.code END AS chosen
            FROM (SELECT *, dense_rank() OVER (PARTITION BY family ORDER BY code) AS variant
                  FROM coded) c
        ), ranked AS (
            SELECT g.*, dense_rank() OVER (
                       PARTITION BY g.sub, g.topic ORDER BY g.in_topic DESC, g.chosen) AS rank
            FROM (SELECT *, sum(count) OVER (PARTITION BY sub, topic, chosen) AS in_topic
                  FROM grouped) g
        )
        SELECT coalesce(json_agg(g ORDER BY g.count DESC, g.code), '[]') FROM (
            SELECT r.chosen AS code, round(sum(r.count))::bigint AS count,
                   bool_or(r.capped) AS capped,
                   coalesce((array_agg(r.last_error))[1], '') AS error,
                   (array_agg(r.example))[1] AS example,
                   (array_agg(DISTINCT r.topic))[:10] AS topics,
                   ARRAY(SELECT n FROM unnest(array_agg(DISTINCT r.sub)) s, name_of(s) n
                         WHERE n IS NOT NULL ORDER BY n) AS subscriptions,
                   min(r.first_at) AS first_at, max(r.last_at) AS last_at
            -- Every topic's largest group comes before any topic's second.
            FROM ranked r GROUP BY 1 ORDER BY min(r.rank), 2 DESC, 1 LIMIT most_groups) g);
END $$;

-- Deliveries that became done in each of the last steps, as JSON. A step with very many batches is
-- scaled up from its first ones.
CREATE OR REPLACE FUNCTION throughput(step_seconds float8, steps integer, sub integer)
RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    step interval := make_interval(secs => step_seconds);
    subs integer[] := subscriptions_meant(sub);
    most integer := greatest(100, 30000 / steps);
BEGIN
    RETURN (
        SELECT json_agg(json_build_object('at', s.start, 'count', (
            SELECT sum(CASE
                WHEN d.batches < most THEN d.count
                ELSE round(d.count * step_seconds
                           / greatest(extract(epoch FROM d.last - s.start), 1e-3)) END)
            FROM unnest(subs) its, LATERAL (
                SELECT count(*) AS batches, max(b.at) AS last, coalesce(sum(b.count), 0) AS count
                FROM (SELECT * FROM done
                      WHERE subscription = its AND at >= s.start AND at < s.start + step
                      ORDER BY at LIMIT most) b) d)) ORDER BY s.start)
        FROM (SELECT now() - step * back AS start FROM generate_series(1, steps) back) s);
END $$;

CALL pin_plans('{failure_groups, throughput}', writing => false);
