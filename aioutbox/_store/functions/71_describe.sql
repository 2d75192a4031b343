-- A subscription's name, or NULL for the records that no subscription takes. Until the first
-- subscription is stored, records count as waiting for the default one.
CREATE OR REPLACE FUNCTION name_of(sub integer) RETURNS text LANGUAGE sql STABLE
RETURN coalesce((SELECT s.name FROM subscription s WHERE s.id = sub),
                (SELECT r.name FROM removed_subscription r WHERE r.id = sub),
                CASE WHEN sub = 0 AND NOT EXISTS (SELECT FROM subscription) THEN 'default' END);

CREATE OR REPLACE FUNCTION any_is_named() RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM subscription s WHERE s.name <> 'default');

-- Whether a subscription has newly taken this topic, and is about to get its unrouted records.
CREATE OR REPLACE FUNCTION is_being_taken(its_topic text, sub integer = NULL) RETURNS boolean
LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM backfill b
               WHERE b.began_at IS NOT NULL AND b.subscription = coalesce(sub, b.subscription)
                 AND its_topic ~ (SELECT * FROM takes(b.subscription)));

-- Every change of patterns opens a backfill. Operators hear of it only if it has records to give.
CREATE OR REPLACE FUNCTION is_filling(sub integer) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (
    SELECT FROM backfill b WHERE b.subscription = sub AND b.began_at IS NOT NULL AND (
        owed_since(b) IS NOT NULL OR EXISTS (
            SELECT FROM unnest(enum_range(NULL::delivery_state)) state,
                        topics_in((SELECT * FROM unrouted()), state) topic
            WHERE is_being_taken(topic, sub))));

-- When each flow last delivered a record, as far as a bounded read can tell. For each subscription,
-- this reads the first record of the latest 1,000 batches, and the latest 1,000 records.
CREATE OR REPLACE FUNCTION lately_delivered()
RETURNS TABLE (subscription integer, topic text, tenant text, at timestamptz) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT s.id, l.topic COLLATE "C", coalesce(l.tenant, '') COLLATE "C", max(d.at)
    FROM subscription s, LATERAL (
        WITH latest AS (SELECT at, outcome, ids FROM done WHERE subscription = s.id
                        ORDER BY at DESC LIMIT 1000)
        SELECT at, ids[1] AS id FROM latest WHERE outcome = 'delivered'
        UNION
        (SELECT at, unnest(ids) FROM latest WHERE outcome = 'delivered' LIMIT 1000)) d
    LEFT JOIN LATERAL (SELECT topic, tenant FROM log WHERE log.id = d.id OFFSET 0) l ON true
    GROUP BY 1, 2, 3;
END;

-- The flows that running relays report as troubled. One relay may only have lost its own
-- connection, so a report counts only if all relays agree, or a record has failed twice.
CREATE OR REPLACE FUNCTION reported_flows()
RETURNS TABLE (
    subscription integer, topic text, tenant text, kind text, since timestamptz, error text
) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT f.subscription, f.topic, f.tenant, f.kind, f.since, f.error FROM (
        SELECT t.subscription, t.topic, t.tenant, min(t.since) AS since, count(*) AS reports,
               -- min() picks the worst kind, since down < failing < throttled < unrouted.
               min(t.kind COLLATE "C") AS kind,
               (array_agg(t.error ORDER BY t.kind COLLATE "C", t.since))[1] AS error
        FROM trouble t
        WHERE t.relay = ANY (ARRAY(SELECT r.id FROM relay r WHERE r.expires_at > now()))
        GROUP BY t.topic, t.tenant, t.subscription) f
    WHERE (SELECT true FROM unnest('{due,ready,fresh}'::delivery_state[]) s, LATERAL (
               SELECT * FROM line_rows(f.subscription, s, f.topic, f.tenant) LIMIT 20) r
           WHERE f.kind = 'throttled' OR f.kind <> 'unrouted' AND r.attempts > 1
              OR f.reports >= live_relays(f.subscription)
           LIMIT 1);
END;

-- The flows in trouble, by the relays' reports and by the attempts stored in the `retrying` rows.
-- A relay's reports are deleted when it stops, and the next relay may not retry a record for a
-- minute. So a flow also counts as failing if a record failed before the running relays started
-- (`is_inherited`), and the flow has delivered nothing since. The attempts also give the start time.
CREATE OR REPLACE FUNCTION troubled_flows(retrying tid[])
RETURNS TABLE (
    subscription integer, topic text, tenant text, kind text, since timestamptz, error text
) LANGUAGE sql STABLE
BEGIN ATOMIC
    WITH watching AS (
        SELECT r.subscription, min(r.started_at) AS started_at FROM relay r
        WHERE r.expires_at > now() GROUP BY 1
    ), failing AS (
        SELECT subscription, topic, tenant, q.first_failed_at, q.failed_at, q.last_error,
               q.first_failed_at < coalesce(w.started_at, 'infinity') AS is_inherited,
               -- Once the record has failed twice under these relays, they have had time to report.
               ((q.failures -> -2 ->> 'at')::timestamptz > w.started_at + interval '2 seconds')
                   IS NOT TRUE AS awaits_report
        FROM (SELECT * FROM queue WHERE ctid = ANY (retrying) OFFSET 0) q
        LEFT JOIN watching w USING (subscription)
        -- This looks up a JSON map, because stale statistics would turn a join into a nested loop.
        WHERE q.first_failed_at > coalesce((
            (SELECT jsonb_object_agg((d.subscription, d.topic, d.tenant)::text, d.at)
             FROM lately_delivered() d) ->> (subscription, topic, tenant)::text
        )::timestamptz, '-infinity')
    )
    SELECT subscription, topic, tenant, coalesce(r.kind, 'failing'),
           -- If the relay saw a record fail long before its report, the flow delivered in between.
           least(r.since, min(f.first_failed_at) FILTER (
               WHERE f.is_inherited OR f.first_failed_at > r.since - interval '1 minute')),
           coalesce(r.error, (array_agg(f.last_error ORDER BY f.failed_at DESC))[1])
    FROM reported_flows() r FULL JOIN failing f USING (subscription, topic, tenant)
    GROUP BY subscription, topic, tenant, r.kind, r.since, r.error
    HAVING r.kind IS NOT NULL OR bool_or(f.is_inherited AND f.awaits_report);
END;

CREATE OR REPLACE FUNCTION describe_pause(p pause) RETURNS json LANGUAGE sql STABLE
RETURN json_build_object(
    'subscription', CASE WHEN p.subscription >= 0 THEN name_of(p.subscription) END,
    'topic', nullif(p.topic, ''), 'tenant', nullif(p.tenant, ''), 'paused_at', p.paused_at);

-- What keeps a flow from moving, as JSON.
CREATE OR REPLACE FUNCTION flow_condition(sub integer, its_topic text, its_tenant text) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    retrying tid[] := ARRAY(
        SELECT r.tid FROM unnest('{due,ready}'::delivery_state[]) s,
        LATERAL (SELECT * FROM line_rows(sub, s, its_topic, its_tenant) LIMIT 1000) r
        WHERE r.attempts > 0);
BEGIN
    RETURN (
        SELECT json_build_object(
            'pause', (SELECT describe_pause(p) FROM pauses_of(sub, its_topic, its_tenant) p
                      ORDER BY p.paused_at LIMIT 1),
            'relays', live_relays(sub),
            'filling', is_filling(sub)
                       OR sub = (SELECT * FROM unrouted()) AND is_being_taken(its_topic),
            'rest_until', (SELECT r.until FROM rest r WHERE r.until > now()
                           AND (r.subscription, r.topic, r.tenant) = (sub, its_topic, its_tenant)),
            'trouble', t.kind, 'since', t.since, 'error', t.error)
        FROM (SELECT) one LEFT JOIN troubled_flows(retrying) t
          ON t.subscription = sub AND t.topic = its_topic AND t.tenant = its_tenant);
END $$;

-- A JSON array with the records that exist, in the order given.
CREATE OR REPLACE FUNCTION describe_records(ids uuid[]) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    live bigint[] := ARRAY(SELECT c.token FROM live_claims() c);
    named boolean := any_is_named();
BEGIN
    RETURN (
        SELECT coalesce(json_agg(json_build_object(
            'id', d.id, 'topic', coalesce(l.topic, d.topic), 'tenant', l.tenant, 'key', l.key,
            'content_type', coalesce(l.content_type, ''),
            'size', coalesce(octet_length(l.payload), 0),
            'created_at', coalesce(l.created_at, d.ready_at), 'replay', coalesce(l.replay, 0),
            'erased', l.erased IS TRUE, 'named', named, 'deliveries', d.deliveries
        ) ORDER BY array_position(ids, d.id)), '[]')
        FROM (SELECT s.id, min(q.topic) COLLATE "default" AS topic, min(q.ready_at) AS ready_at,
                     json_agg(json_build_object(
                         'subscription', name_of(s.subscription),
                         'status', status_of(q.state, q.claim, live), 'attempts', q.attempts,
                         'last_error', q.last_error, 'failed_at', q.failed_at,
                         'due_at', CASE WHEN q.state = 'due' AND q.due > now() THEN q.due END,
                         'expires_at', q.expires_at, 'done_at', s.done_at, 'outcome', s.outcome,
                         'reason', s.reason) ORDER BY s.subscription) AS deliveries
              FROM standings(ids) s LEFT JOIN LATERAL (
                  SELECT * FROM rows_at(ARRAY[s.subscription], ARRAY[s.seq])
                  WHERE s.outcome IS NULL OFFSET 0) q ON true
              GROUP BY s.id) d
        LEFT JOIN LATERAL (SELECT * FROM log WHERE log.id = d.id OFFSET 0) l ON true);
END $$;

-- A record's failed attempts and endings, oldest first, as JSON.
CREATE OR REPLACE FUNCTION history_of(record_id uuid) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    its_seqs bigint[] := seqs_of(record_id);
BEGIN
    RETURN array_to_json(ARRAY(
        SELECT e.entry || jsonb_build_object('subscription', name_of(one.subscription))
        FROM (SELECT q.subscription, q.failures AS entries FROM deliveries_of(record_id, its_seqs) q
              UNION ALL
              SELECT d.subscription, coalesce(d.failures, '[]') || jsonb_build_object(
                         'at', d.at, 'outcome', d.outcome, 'error', d.reason, 'code', d.code)
              FROM unnest(its_seqs) seq, LATERAL (
                  SELECT * FROM done WHERE block = block_of(seq) AND first <= seq AND last >= seq
                  ORDER BY first) d
              WHERE (record_id, seq) IN (SELECT unnest(d.ids), unnest(d.seqs))) one,
             jsonb_array_elements(one.entries) WITH ORDINALITY e(entry, place)
        ORDER BY (e.entry ->> 'at')::timestamptz, e.place));
END $$;

-- The record, and what each of its undelivered deliveries waits for, as JSON.
-- NULL if there is no such record.
CREATE OR REPLACE FUNCTION record_situation(record_id uuid, most_ahead integer) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    described json := describe_records(ARRAY[record_id]) -> 0;
    seqs bigint[] := seqs_of(record_id);
BEGIN
    IF described IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN json_build_object('record', described, 'now', now(), 'unwanted', ARRAY(
        -- The subscriptions to which a replay would send nothing.
        SELECT r.name FROM removed_subscription r
        WHERE r.id IN (SELECT subscription FROM standings(ARRAY[record_id]))
        UNION ALL
        SELECT s.name FROM subscription s WHERE NOT takes_topic(s, described ->> 'topic')
    ), 'waits', ARRAY(
        SELECT json_build_object(
            'subscription', name_of(its.subscription), 'deaths', its.deaths,
            'scheduled', its.ready_at > now(),
            'lease_until', holder.expires_at, 'holder', holder.name,
            'ahead', (SELECT count(*) FROM (
                SELECT FROM line_rows(its.subscription, its.state, its.topic, its.tenant) r
                WHERE r.turn < its.turn AND its.state IN ('fresh', 'ready') LIMIT most_ahead) e),
            'blocker', (SELECT q.id FROM first_of_key(its.subscription, its.key_hash, 0) first,
                                         rows_at(ARRAY[its.subscription], ARRAY[first]) q
                        WHERE q.seq < its.seq),
            'flow', flow_condition(its.subscription, its.topic, its.tenant))
        FROM deliveries_of(record_id, seqs) its LEFT JOIN LATERAL (
            SELECT r.* FROM live_claims() c, relay r WHERE c.token = its.claim AND r.id = c.relay
        ) holder ON true));
END $$;

CALL pin_plans('{describe_records, history_of, record_situation}', writing => false);
