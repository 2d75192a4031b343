-- A blocked key's first row, and how many wait behind it, as JSON. Up to 200 rows are counted
-- exactly, because the sample's `estimate` would miss so few.
CREATE OR REPLACE FUNCTION describe_blocked_key(sub integer, key bigint, estimate bigint)
RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    its_rows integer := (SELECT count(*) FROM (
        SELECT FROM queue q WHERE q.key_hash = key AND q.subscription = sub
        ORDER BY q.state, q.seq LIMIT 200) l);
BEGIN
    RETURN (
        SELECT json_build_object(
            'subscription', name_of(sub), 'blocker', describe_records(ARRAY[q.id]) -> 0,
            'waiting', CASE WHEN its_rows < 200 THEN its_rows - 1 ELSE greatest(estimate, 199) END,
            'paused', EXISTS (SELECT FROM pauses_of(sub, q.topic, q.tenant)))
        FROM first_of_key(sub, key, 0) first, rows_at(ARRAY[sub], ARRAY[first]) q);
END $$;

-- The backlog and what holds it up, by subscription, topic and tenant, as JSON. It takes four steps:
-- `seen` counts the queue, `troubles` finds the flows that stand still, `outages` decides which
-- tenants' troubles are one outage, and `flows` and `totals` join and add up the results.
CREATE OR REPLACE FUNCTION health(
    sub integer, exact boolean, most_topics integer, most_others integer
) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    subs integer[] := subscriptions_meant(sub);
    live bigint[] := ARRAY(SELECT c.token FROM live_claims() c);
    has_pauses boolean := EXISTS (SELECT FROM pause);
    counted tid[];
    pages bigint;
    stride integer;
BEGIN
    SELECT * INTO counted, pages, stride FROM plan_sample(subs, exact);
    RETURN (
        WITH seen AS MATERIALIZED (
            -- One row per flow, except that the rows of a stuck key stay apart.
            SELECT q.subscription, q.topic COLLATE "C", q.tenant COLLATE "C",
                   CASE WHEN q.state IN ('behind', 'failed') OR q.attempts > 0
                        THEN q.key_hash END AS key_hash,
                   sum(q.weight) FILTER (WHERE status = 'pending') AS pending,
                   sum(q.weight) FILTER (WHERE status = 'progress') AS progress,
                   sum(q.weight) FILTER (WHERE status = 'failed') AS failed,
                   sum(q.weight) FILTER (
                       WHERE status = 'pending' AND q.ready_at > now()) AS scheduled,
                   min(q.ready_at) FILTER (
                       WHERE status <> 'failed' AND q.ready_at <= now()) AS oldest,
                   min(q.ready_at) FILTER (
                       WHERE q.state NOT IN ('behind', 'failed')
                         AND q.ready_at <= now()) AS oldest_free,
                   -- A retry of a tenant's record counts as late only in an outage.
                   min(q.ready_at) FILTER (
                       WHERE q.state NOT IN ('behind', 'failed') AND q.ready_at <= now()
                         AND (q.tenant = '' OR q.attempts = 0)) AS oldest_unexcused,
                   max(q.failed_at) FILTER (WHERE status = 'failed') AS failed_at,
                   sum(q.weight) AS count,
                   array_agg(q.place) FILTER (
                       WHERE q.attempts > 0 AND status <> 'failed') AS retrying
            FROM (SELECT s.*, status_of(s.state, s.claim, live) AS status
                  FROM sample(counted, pages, stride) s WHERE s.subscription = ANY (subs)) q
            GROUP BY 1, 2, 3, 4
        ), troubles AS MATERIALIZED (
            SELECT t.subscription, t.topic COLLATE "C", t.tenant COLLATE "C",
                   t.kind, t.since, t.error
            FROM troubled_flows(ARRAY(SELECT unnest(retrying) FROM seen)) t
            WHERE t.subscription = ANY (subs)
              AND NOT (has_pauses
                       AND EXISTS (SELECT FROM pauses_of(t.subscription, t.topic, t.tenant)))
        ), delivered AS MATERIALIZED (
            SELECT * FROM lately_delivered()
        ), ranked_tenants AS (
            -- Rank the tenants whose trouble began after the last delivery, earliest first. We rank
            -- them within each topic, and again within the whole subscription (the scope ''),
            -- because each tenant may have topics of its own.
            SELECT t.*, dense_rank() OVER (PARTITION BY subscription, scope ORDER BY began, tenant)
            FROM (SELECT f.*, scope,
                         min(f.since) OVER (PARTITION BY subscription, scope, tenant) AS began,
                         max(f.at) OVER (PARTITION BY subscription, scope) AS delivered_at
                  FROM (SELECT subscription, topic, tenant, since, error, NULL AS at
                        FROM troubles WHERE tenant <> ''
                        UNION ALL
                        SELECT subscription, topic, '', NULL, NULL, at FROM delivered
                        WHERE EXISTS (SELECT FROM troubles WHERE tenant <> '')) f,
                       unnest(ARRAY[f.topic, '']) scope) t
            WHERE t.began > coalesce(t.delivered_at, '-infinity')
        ), outages AS MATERIALIZED (
            -- An outage begins when a second tenant is in trouble. The first tenant may have been
            -- dead for its own reason, so it joins the outage only if it has the same error.
            SELECT subscription, topic, tenant FROM (
                SELECT *, min(error_shape(error)) FILTER (WHERE dense_rank = 2)
                              OVER (PARTITION BY subscription, scope) AS cause
                FROM ranked_tenants) s
            WHERE dense_rank > 1 OR error_shape(error) = cause
        ), flows AS MATERIALIZED (
            SELECT f.*, f.kind IS NOT NULL AND (
                       f.tenant = '' OR f.kind = 'unrouted'
                       OR (f.subscription, f.topic, f.tenant) IN (SELECT * FROM outages)
                   ) AS whole_topic,
                   CASE WHEN has_pauses THEN ARRAY(
                       SELECT p FROM pauses_of(f.subscription, f.topic, f.tenant) p)
                   ELSE '{}' END AS pauses
            FROM (SELECT subscription, topic, tenant, coalesce(sum(pending), 0) AS pending,
                         coalesce(sum(progress), 0) AS progress, coalesce(sum(failed), 0) AS failed,
                         coalesce(sum(scheduled), 0) AS scheduled, min(oldest) AS oldest,
                         min(oldest_free) AS oldest_free, min(oldest_unexcused) AS oldest_unexcused,
                         min(kind) AS kind, min(since) AS since, min(error) AS error,
                         max(failed_at) AS failed_at
                  FROM (SELECT subscription, topic, tenant, pending, progress, failed, scheduled,
                               oldest, oldest_free, oldest_unexcused, NULL AS kind,
                               NULL::timestamptz AS since, NULL AS error, failed_at
                        FROM seen
                        UNION ALL
                        SELECT subscription, topic, tenant, 0, 0, 0, 0, NULL, NULL, NULL, kind,
                               since, error, NULL
                        FROM troubles
                        UNION ALL
                        -- A paused topic is shown even if no record waits.
                        (SELECT s.id, p.topic, '', 0, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL,
                                NULL
                         FROM pause p, (SELECT id, pattern FROM subscription UNION ALL
                                        SELECT 0, NULL
                                        WHERE NOT EXISTS (SELECT FROM subscription)) s
                         WHERE p.topic <> '' AND p.tenant = '' AND p.subscription IN (-1, s.id)
                           AND s.id = ANY (subs) AND (s.pattern IS NULL OR p.topic ~ s.pattern)
                         ORDER BY p.paused_at LIMIT most_topics)) u
                  GROUP BY 1, 2, 3) f
        ), totals AS MATERIALIZED (
            SELECT CASE grouping(f.subscription, f.topic, f.tenant) WHEN 7 THEN 'all'
                        WHEN 3 THEN 'subscription' WHEN 1 THEN 'topic' ELSE 'tenant' END AS level,
                   f.subscription AS sub, f.topic, f.tenant, sum(f.pending)::bigint AS pending,
                   sum(f.progress)::bigint AS progress, sum(f.failed)::bigint AS failed,
                   sum(f.scheduled)::bigint AS scheduled,
                   extract(epoch FROM now() - min(f.oldest)) AS oldest_pending_age,
                   extract(epoch FROM now() - min(CASE
                       WHEN f.pauses <> '{}' THEN NULL WHEN f.whole_topic THEN f.oldest_free
                       WHEN f.kind IS NULL THEN f.oldest_unexcused END)) AS lateness,
                   count(f.kind) FILTER (WHERE f.tenant <> '') AS troubled_tenants,
                   bool_or(f.pauses <> '{}') AS has_pause,
                   max(greatest(f.since, f.failed_at)) AS latest_fault,
                   min(ARRAY[f.kind, to_json(f.since) #>> '{}', f.error])
                       FILTER (WHERE f.kind IS NOT NULL) AS any_trouble,
                   min(ARRAY[f.kind, to_json(f.since) #>> '{}', f.error])
                       FILTER (WHERE f.whole_topic) AS topic_trouble
            FROM flows f
            GROUP BY GROUPING SETS ((), (f.subscription), (f.subscription, f.topic),
                                    (f.subscription, f.tenant))
        )
        SELECT json_build_object(
            'estimated', stride > 1, 'named', any_is_named(), 'now', now(),
            'totals', ARRAY(
                SELECT to_jsonb(t) || jsonb_build_object(
                    'subscription', name_of(t.sub),
                    'delivers', CASE WHEN t.latest_fault IS NULL THEN true ELSE EXISTS (
                        SELECT FROM delivered d
                        WHERE d.subscription = t.sub AND d.at >= t.latest_fault
                          AND (t.topic IS NULL OR d.topic = t.topic)
                          AND (t.tenant IS NULL OR d.tenant = t.tenant)) END,
                    'paused_at', (SELECT min(p.paused_at) FROM pauses_of(
                        t.sub, coalesce(t.topic, ''), coalesce(t.tenant, '')) p))
                FROM ((SELECT * FROM totals WHERE level IN ('all', 'subscription'))
                      UNION ALL
                      (SELECT * FROM totals WHERE level = 'topic'
                       ORDER BY topic_trouble IS NULL, has_pause DESC, failed DESC,
                                pending + progress DESC, topic, sub LIMIT most_topics)
                      UNION ALL
                      (SELECT * FROM totals WHERE level = 'tenant' AND tenant <> ''
                       ORDER BY any_trouble IS NULL, has_pause DESC, failed DESC,
                                pending + progress DESC, tenant, sub LIMIT most_others)) t),
            'subscriptions', ARRAY(
                SELECT json_build_object(
                    'name', s.name, 'filling', is_filling(s.id), 'relays', live_relays(s.id),
                    'paused_at', (SELECT min(p.paused_at) FROM pauses_of(s.id, '', '') p))
                FROM subscription s WHERE s.id = ANY (subs) ORDER BY s.id),
            'backfills', ARRAY(
                SELECT json_build_object(
                    'subscription', name_of(b.subscription), 'since', b.began_at,
                    'has_relay', EXISTS (SELECT FROM relay r WHERE r.expires_at > now()),
                    -- A backfill waits for open transactions only between its passes.
                    'writers', CASE WHEN b.next IS NULL THEN b.waits_for END,
                    'locked', coalesce(cardinality(b.locked), 0))
                FROM backfill b WHERE b.subscription = ANY (subs) AND is_filling(b.subscription)),
            'being_taken', (SELECT json_object_agg(t.topic, t.pending + t.failed) FROM totals t
                            WHERE t.level = 'topic' AND t.sub = (SELECT * FROM unrouted())
                              AND is_being_taken(t.topic)),
            'troubles', ARRAY(
                SELECT json_build_object(
                    'subscription', name_of(f.subscription), 'topic', f.topic,
                    'tenant', CASE WHEN count(*) = 1 THEN nullif(min(f.tenant), '') END,
                    'tenants', count(nullif(f.tenant, '')), 'whole_topic', f.whole_topic,
                    'kind', min(f.kind), 'since', min(f.since),
                    'error', (array_agg(f.error ORDER BY f.kind, f.since))[1],
                    'waiting', sum(f.pending + f.progress - f.scheduled)::bigint)
                FROM flows f WHERE f.kind IS NOT NULL
                GROUP BY f.subscription, f.topic, f.whole_topic
                ORDER BY f.whole_topic DESC, min(f.kind), sum(f.pending) DESC, f.topic
                LIMIT most_topics),
            -- Records that keep failing while their flow delivers others. They show only after
            -- two seconds, by when a relay would have reported a flow that fails as a whole.
            'retrying', ARRAY(
                SELECT json_build_object(
                    'subscription', name_of(subscription), 'topic', topic, 'count', count(*),
                    'tenant', CASE WHEN min(tenant) = max(tenant) THEN nullif(min(tenant), '') END,
                    'since', min(q.first_failed_at),
                    'error', (array_agg(q.last_error ORDER BY q.first_failed_at))[1])
                FROM (SELECT * FROM queue
                      WHERE ctid = ANY (ARRAY(SELECT unnest(retrying) FROM seen)) OFFSET 0) q
                WHERE (subscription, topic, tenant) NOT IN (
                          SELECT f.subscription, f.topic, f.tenant FROM flows f
                          WHERE f.kind IS NOT NULL OR f.pauses <> '{}')
                  AND q.attempts > 2 AND q.failed_at > q.first_failed_at + interval '2 seconds'
                GROUP BY subscription, topic ORDER BY min(q.first_failed_at) LIMIT most_topics),
            'pauses', ARRAY(
                SELECT json_build_object('pause', describe_pause(w.pause),
                                         'waiting', sum(w.count)::bigint)
                FROM (SELECT unnest(f.pauses) AS pause, f.pending - f.scheduled AS count
                      FROM flows f
                      UNION ALL
                      SELECT p, 0 FROM pause p WHERE p.subscription = ANY (subs || -1)) w
                GROUP BY w.pause ORDER BY sum(w.count) DESC, (w.pause).paused_at LIMIT most_topics),
            'blocked_keys', ARRAY(
                SELECT describe_blocked_key(k.subscription, k.key_hash, k.waiting)::jsonb
                       || jsonb_build_object('trouble', (
                           SELECT t.kind FROM troubles t WHERE t.subscription = k.subscription
                             AND t.topic = k.flow[1] AND t.tenant = k.flow[2]))
                FROM (SELECT subscription, s.key_hash, sum(s.count)::bigint - 1 AS waiting,
                             min(ARRAY[topic, tenant]) FILTER (WHERE s.retrying <> '{}') AS flow,
                             row_number() OVER (PARTITION BY sum(s.failed) IS NULL
                                                ORDER BY sum(s.count) DESC, s.key_hash) AS place
                      FROM seen s WHERE s.key_hash IS NOT NULL GROUP BY 1, 2
                      HAVING sum(s.failed) > 0 OR count(s.retrying) > 0 AND sum(s.count) > 1) k
                WHERE k.place <= most_others)));
END $$;

CALL pin_plans('{health}', writing => false);
