-- Finding records for operators. Nothing here or in the next files writes, so SELECT is enough.
-- Few filters have an index, because each index slows every write. So each call reads a bounded
-- stretch of records, and says where the next call starts. A filter is a Selection as JSON.

CREATE OR REPLACE FUNCTION error_shape(error text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN regexp_replace(
    coalesce(error, '') COLLATE "C",
    '[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}'
    '|[0-9a-f]{12,}|[0-9]+([,.][0-9]+)+|[0-9]{7,}',
    '#', 'g');

CREATE OR REPLACE FUNCTION short_hash(value text) RETURNS text
LANGUAGE sql STABLE RETURN left(encode(sha256(convert_to(value, 'UTF8')), 'hex'), 8);

-- Errors that differ only in ids, addresses or long numbers share a code.
CREATE OR REPLACE FUNCTION error_code(error text) RETURNS text
LANGUAGE sql STABLE RETURN short_hash(error_shape(error));

-- A wider group: errors that also differ in numbers of four to six digits share a family code,
-- unless the text calls the number an error, errno, code or status.
CREATE OR REPLACE FUNCTION family_code(error text) RETURNS text LANGUAGE sql STABLE
RETURN short_hash('~' || regexp_replace(
    regexp_replace(error_shape(error), '(\m(?:error|errno|code|status)\W{1,4})(?=[0-9])',
                   E'\\1~', 'gi'),
    '([^0-9~]|^)[0-9]{4,}', E'\\1#', 'g'));

CREATE OR REPLACE FUNCTION error_fits(error text, wanted text) RETURNS boolean LANGUAGE sql STABLE
RETURN wanted IS NULL OR error IS NOT NULL AND (
    error_code(error) IN (lower(wanted), error_code(wanted)) OR family_code(error) = lower(wanted));

CREATE OR REPLACE FUNCTION topic_fits(topic text, wanted text, pattern text) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN wanted IS NULL OR topic = wanted OR (topic ~ pattern) IS TRUE;

CREATE OR REPLACE FUNCTION names_fit(topic text, tenant text, key text, filter jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN topic_fits(topic, filter ->> 'topic', filter ->> 'pattern')
   AND (filter ->> 'tenant' IS NULL OR tenant = filter ->> 'tenant')
   AND (filter ->> 'key' IS NULL OR key = filter ->> 'key');

-- The topics that have rows in a state, at one step through the index each.
CREATE OR REPLACE FUNCTION topics_in(sub integer, its_state delivery_state) RETURNS SETOF text
LANGUAGE sql STABLE
BEGIN ATOMIC
    WITH RECURSIVE step AS (
        SELECT '' COLLATE "C" AS topic
        UNION ALL
        SELECT next.topic FROM step, LATERAL (
            SELECT q.topic FROM queue q
            WHERE q.subscription = sub AND q.state = its_state AND q.topic > step.topic
            ORDER BY q.topic LIMIT 1) next
    )
    SELECT topic FROM step WHERE topic <> '';
END;

-- A flow's rows in one state, the next to go first.
CREATE OR REPLACE FUNCTION line_rows(
    sub integer, its_state delivery_state, its_topic text, its_tenant text
) RETURNS TABLE (tid tid, seq bigint, turn bigint, attempts integer) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT q.ctid, q.seq, q.turn, q.attempts FROM queue q
    WHERE q.subscription = sub AND q.state = its_state AND q.topic = its_topic
      AND q.tenant = its_tenant
    ORDER BY q.turn;
END;

-- The seqs of all rows that can match, or NULL if no index finds them or there are over `most`.
CREATE OR REPLACE FUNCTION few_candidates(filter jsonb, subs integer[], most integer)
RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    its_key bigint := key_hash(filter ->> 'key');
    its_tenant text := filter ->> 'tenant';
    its_topic text := CASE WHEN filter ->> 'pattern' IS NULL THEN filter ->> 'topic' END;
    states delivery_state[] := CASE filter ->> 'status'
        WHEN 'failed' THEN '{failed}' ELSE enum_range(NULL::delivery_state) END;
    few bigint[];
BEGIN
    IF filter ->> 'status' = 'progress' THEN
        RETURN ARRAY(SELECT unnest(c.seqs) FROM live_claims() c WHERE c.subscription = ANY (subs));
    ELSIF its_key IS NOT NULL THEN
        few := ARRAY(SELECT r.seq FROM unnest(subs) sub, unnest(states) state,
                     LATERAL (SELECT * FROM key_rows(sub, its_key, state) LIMIT most + 1) r
                     LIMIT most + 1);
    ELSIF its_tenant IS NOT NULL THEN
        few := ARRAY(SELECT r.seq FROM unnest(subs) sub, unnest(states) state,
                     topics_in(sub, state) topic,
                     LATERAL (SELECT * FROM line_rows(sub, state, topic, its_tenant)
                              LIMIT most + 1) r
                     LIMIT most + 1);
    ELSIF its_topic IS NOT NULL OR states = '{failed}' THEN
        few := ARRAY(SELECT r.seq FROM unnest(subs) sub, unnest(states) its_state, LATERAL (
                         SELECT q.seq FROM queue q
                         WHERE q.subscription = sub AND q.state = its_state AND q.topic <> ''
                           AND q.topic >= coalesce(its_topic, '')
                           AND q.topic <= coalesce(its_topic, (
                               SELECT z.topic FROM queue z
                               WHERE z.subscription = sub AND z.state = its_state AND z.topic <> ''
                               ORDER BY z.topic DESC LIMIT 1))
                         ORDER BY q.topic LIMIT most + 1) r
                     LIMIT most + 1);
    END IF;
    RETURN CASE WHEN cardinality(few) <= most THEN few END;
END $$;

-- Undelivered records, by seq. `last_seq` is NULL at the end.
CREATE OR REPLACE FUNCTION find_in_queue(
    filter jsonb, backwards boolean, after_seq bigint, reach integer, want integer,
    OUT ids uuid[], OUT last_seq bigint
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    its_status text := filter ->> 'status';
    its_topic text := filter ->> 'topic';
    its_pattern text := filter ->> 'pattern';
    its_tenant text := filter ->> 'tenant';
    its_key text := filter ->> 'key';
    its_error text := filter ->> 'error';
    since timestamptz := filter ->> 'since';
    until timestamptz := filter ->> 'until';
    as_of timestamptz := filter ->> 'as_of';
    subs integer[] := ARRAY(
        SELECT sub FROM unnest(subscriptions_meant((filter ->> 'subscription')::integer)) sub
        WHERE (SELECT true FROM queue q WHERE q.subscription = sub ORDER BY q.seq DESC LIMIT 1));
    live bigint[] := ARRAY(SELECT c.token FROM live_claims() c);
    few bigint[] := few_candidates(filter, subs, reach);
    low bigint := coalesce(CASE WHEN NOT backwards THEN after_seq + 1 END, 0);
    high bigint := coalesce(CASE WHEN backwards THEN after_seq - 1 END, 9223372036854775807);
    seqs bigint[];
BEGIN
    IF few IS NOT NULL THEN
        few := ARRAY(SELECT DISTINCT s FROM unnest(few) s WHERE s BETWEEN low AND high);
    ELSIF backwards THEN
        last_seq := (SELECT max((SELECT q.seq FROM queue q
                                 WHERE q.subscription = sub AND q.seq <= high
                                 ORDER BY q.seq DESC OFFSET reach LIMIT 1)) FROM unnest(subs) sub);
        low := coalesce(last_seq, low);
    ELSE
        last_seq := (SELECT min((SELECT q.seq FROM queue q
                                 WHERE q.subscription = sub AND q.seq >= low
                                 ORDER BY q.seq OFFSET reach LIMIT 1)) FROM unnest(subs) sub);
        high := coalesce(last_seq, high);
    END IF;

    SELECT coalesce(array_agg(m.id), '{}'), array_agg(m.seq) INTO ids, seqs FROM (
        SELECT q.id, q.seq FROM (
            SELECT * FROM rows_at(subs, few)
            UNION ALL
            SELECT r.* FROM unnest(subs) sub, LATERAL (
                SELECT * FROM queue WHERE subscription = sub AND seq BETWEEN low AND high
                ORDER BY seq) r
            WHERE few IS NULL
        ) q
        WHERE (its_status IS NULL OR status_of(q.state, q.claim, live) = its_status)
          AND (its_tenant IS NULL OR q.tenant = its_tenant)
          AND topic_fits(q.topic, its_topic, its_pattern)
          AND (its_key IS NULL OR q.key_hash = (SELECT key_hash(its_key)))
          AND error_fits(q.last_error, its_error)
          AND (as_of IS NULL OR CASE q.state WHEN 'failed' THEN q.failed_at > as_of
               ELSE (SELECT l.created_at > as_of FROM log l WHERE l.id = q.id) END IS NOT TRUE)
          AND (num_nonnulls(its_key, since, until) = 0 OR (
               SELECT (its_key IS NULL OR l.key = its_key)
                      AND coalesce(l.created_at >= since, true)
                      AND coalesce(l.created_at < until, true)
               FROM log l WHERE l.id = q.id))
          -- A replay for one subscription gives a record a second place. It is listed at its first.
          AND (cardinality(subs) = 1 OR (
               SELECT true FROM log l, deliveries_of(l.id, l.seq || l.replays) o
               WHERE l.id = q.id AND l.replays IS NOT NULL AND o.seq < q.seq
                 AND (its_status IS NULL OR status_of(o.state, o.claim, live) = its_status)
                 AND error_fits(o.last_error, its_error)
                 AND (o.state = 'failed' AND o.failed_at > as_of) IS NOT TRUE
               LIMIT 1) IS NULL)
        GROUP BY q.seq, q.id
        ORDER BY CASE WHEN backwards THEN -q.seq ELSE q.seq END LIMIT want + 1) m;

    IF cardinality(ids) > want THEN
        ids := ids[:want];
        last_seq := seqs[want];
    END IF;
END $$;

-- Those of the records that have a delivery with the filter's subscription and outcomes.
CREATE OR REPLACE FUNCTION having_delivery(ids uuid[], filter jsonb) RETURNS SETOF uuid
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT s.id FROM standings(ids) s
    WHERE coalesce(s.subscription = (filter ->> 'subscription')::integer, true)
      AND (filter ->> 'status' IS NULL OR s.outcome IS NOT NULL)
      AND (filter ->> 'to_replay' IS DISTINCT FROM 'true'
           OR s.id NOT IN (SELECT * FROM cancelled_among(ids)))
      AND (filter ->> 'outcomes' IS NULL OR filter -> 'outcomes' ? s.outcome::text
           OR filter -> 'outcomes' ? 'erased' AND (SELECT l.erased FROM log l WHERE l.id = s.id));
END;

-- Records of any status, by the time of their write. A batch shares one time, so seq breaks ties.
-- `last_seq` is NULL at the end.
CREATE OR REPLACE FUNCTION find_in_log(
    filter jsonb, backwards boolean, after_time timestamptz, after_seq bigint, reach integer,
    want integer, OUT ids uuid[], OUT last_time timestamptz, OUT last_seq bigint
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    since timestamptz := greatest(
        (filter ->> 'since')::timestamptz,
        CASE WHEN NOT backwards THEN after_time END, '-infinity');
    until timestamptz := least(
        (filter ->> 'until')::timestamptz, (filter ->> 'as_of')::timestamptz,
        CASE WHEN backwards THEN after_time + interval '1 microsecond' END, 'infinity');
    indexed text := CASE WHEN filter ->> 'key' IS NOT NULL THEN 'key'
                         WHEN filter ->> 'tenant' IS NOT NULL THEN 'tenant' END;
    way text := CASE WHEN backwards THEN ' DESC' ELSE '' END;
    by_delivery boolean := num_nonnulls(filter ->> 'subscription', filter ->> 'outcomes') > 0;
    most integer := CASE WHEN by_delivery THEN greatest(want + 1, reach / 5) ELSE want + 1 END;
    times timestamptz[];
    seqs bigint[];
    fits boolean[];
    goes_on boolean;
    places integer[];
    last integer;
BEGIN
    -- The stretch's last row is returned even if it does not match, because the next call starts
    -- there. With BETWEEN in place of =, only the hash's index can give the order, so it is used.
    EXECUTE format($search$
        SELECT array_agg(id), array_agg(created_at), array_agg(seq), array_agg(fits),
               count(*) = $7 OR bool_or(is_last) FROM (
            SELECT * FROM (
                SELECT l.id, l.created_at, l.seq,
                       row_number() OVER (ROWS UNBOUNDED PRECEDING) = $6 AS is_last,
                       l.fits AND ($8 ->> 'status' IS NULL OR $8 ->> 'subscription' IS NOT NULL OR (
                           SELECT true FROM deliveries_of(l.id, l.seq || l.replays)
                           LIMIT 1) IS NULL)
                       AS fits
                FROM (SELECT id, created_at, seq, replays,
                             names_fit(topic, tenant, key, $8)
                             AND ($8 ->> 'to_replay' IS DISTINCT FROM 'true'
                                  OR may_replay(erased, expires_at, true)) AS fits
                      FROM log
                      WHERE %s created_at >= $1 AND created_at < $2
                        AND (created_at IS DISTINCT FROM $3 OR seq %s $4)
                      ORDER BY %s created_at %4$s, seq %4$s LIMIT $6) l
                OFFSET 0) l
            WHERE l.fits OR l.is_last LIMIT $7) m
        $search$,
        indexed || ' IS NOT NULL AND key_hash(' || indexed || ') BETWEEN $5 AND $5 AND',
        CASE WHEN backwards THEN '<' ELSE '>' END, 'key_hash(' || indexed || ')' || way || ',', way)
    INTO ids, times, seqs, fits, goes_on
    USING since, until, after_time, after_seq, key_hash(filter ->> indexed),
          reach + 1, most, filter;

    places := ARRAY(
        SELECT f.place FROM unnest(ids, fits) WITH ORDINALITY f(id, fits, place)
        WHERE f.fits AND (NOT by_delivery OR f.id IN (SELECT having_delivery(ids, filter))));
    last := CASE WHEN cardinality(places) > want THEN places[want]
                 WHEN goes_on THEN cardinality(ids) END;
    ids := ARRAY(SELECT ids[place] FROM unnest(places[:want]) place);
    last_time := times[last];
    last_seq := seqs[last];
END $$;

-- Up to `want` matches among about `reach` records. A cursor is "microseconds.seq", and NULL at
-- either end. The filter's `as_of` leaves out what was written, or failed, after that time.
CREATE OR REPLACE FUNCTION find_records(
    filter text, after text, reach integer, want integer, OUT ids uuid[], OUT next text
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    wanted jsonb := filter::jsonb;
    backwards boolean := (wanted ->> 'newest_first')::boolean IS TRUE;
    after_seq bigint := split_part(after, '.', 2);
    after_time timestamptz :=
        timestamptz 'epoch' + split_part(after, '.', 1)::bigint * interval '1 microsecond';
BEGIN
    IF wanted ->> 'status' <> 'done' OR wanted ->> 'error' IS NOT NULL THEN
        SELECT f.ids, '0.' || f.last_seq INTO ids, next
        FROM find_in_queue(wanted, backwards, after_seq, reach, want) f;
    ELSE
        SELECT f.ids, (extract(epoch FROM f.last_time) * 1000000)::bigint || '.' || f.last_seq
        INTO ids, next FROM find_in_log(wanted, backwards, after_time, after_seq, reach, want) f;
    END IF;
END $$;

-- Those of the records that match the filter, as JSON.
CREATE OR REPLACE FUNCTION find_among(ids uuid[], filter jsonb) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    sub integer := filter ->> 'subscription';
    its_status text := filter ->> 'status';
    its_error text := filter ->> 'error';
    live bigint[] := ARRAY(SELECT c.token FROM live_claims() c);
BEGIN
    RETURN array_to_json(ARRAY(
        SELECT DISTINCT asked.id
        FROM having_delivery(
            ids, CASE its_status WHEN 'done' THEN filter ELSE filter - 'status' END) asked(id)
        LEFT JOIN LATERAL (SELECT * FROM log WHERE log.id = asked.id OFFSET 0) l ON true
        WHERE names_fit(l.topic, l.tenant, l.key, filter)
          AND coalesce(l.created_at >= (filter ->> 'since')::timestamptz, true)
          AND coalesce(l.created_at < (filter ->> 'until')::timestamptz, true)
          AND (num_nonnulls(its_status, its_error) = 0 OR (
               SELECT CASE its_status WHEN 'done' THEN count(*) = 0 ELSE bool_or(
                   coalesce(status_of(q.state, q.claim, live) = its_status, true)
                   AND error_fits(q.last_error, its_error)) END
               FROM deliveries_of(asked.id, seqs_of(asked.id)) q
               WHERE coalesce(q.subscription = sub, true)))));
END $$;

-- Whether a record has exactly this key, tenant or topic, as JSON. The log has no index on topics, so
-- only undelivered and recent records count for a topic. For an unknown name, this also returns up
-- to `most_names` names that are in use, from which the caller can suggest a spelling.
CREATE OR REPLACE FUNCTION look_up_name(field text, name text, most_names integer) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    known boolean;
BEGIN
    IF field = 'topic' THEN
        known := EXISTS (
            SELECT FROM unnest(subscription_ids()) sub, unnest(enum_range(NULL::delivery_state)) s
            WHERE (SELECT true FROM queue q
                   WHERE q.subscription = sub AND q.state = s AND q.topic = name
                   ORDER BY q.tenant LIMIT 1)
        ) OR EXISTS (SELECT FROM (SELECT topic FROM log ORDER BY created_at DESC LIMIT 10000) l
                     WHERE l.topic = name);
    ELSE
        known := (find_in_log(
            jsonb_build_object(field, name), true, NULL, NULL, 100, 1)).ids <> '{}';
    END IF;
    RETURN json_build_object('known', known, 'names', CASE WHEN NOT known THEN ARRAY(
        SELECT n FROM (
            SELECT CASE field WHEN 'topic' THEN l.topic WHEN 'tenant' THEN l.tenant END COLLATE "C"
            FROM (SELECT topic, tenant FROM log ORDER BY created_at DESC LIMIT 10000) l
            UNION
            (SELECT t FROM unnest(subscription_ids()) sub,
                           unnest(enum_range(NULL::delivery_state)) s, topics_in(sub, s) t
             WHERE field = 'topic' LIMIT most_names)) names(n)
        WHERE n IS NOT NULL LIMIT most_names) ELSE '{}' END);
END $$;

CALL pin_plans('{find_records, find_among, look_up_name}', writing => false);
