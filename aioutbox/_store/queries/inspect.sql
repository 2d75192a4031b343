-- Results are JSON as text, which no codec or DateStyle of a borrowed pool reinterprets.

-- name: find_records
SELECT {schema}.describe_records(f.ids)::text, f.next FROM {schema}.find_records($1, $2, $3, $4) f
WHERE {schema}.admit({version});

-- name: find_ids
SELECT to_json(f.ids)::text, f.next FROM {schema}.find_records($1, $2, $3, $4) f
WHERE {schema}.admit({version});

-- name: find_count
SELECT cardinality(f.ids)::text, f.next FROM {schema}.find_records($1, $2, $3, $4) f
WHERE {schema}.admit({version});

-- name: find_among
SELECT {schema}.find_among($1::text[]::uuid[], $2::text::jsonb)::text WHERE {schema}.admit({version});

-- name: get_record
SELECT ({schema}.describe_records(ARRAY[asked.id]) -> 0)::text,
       {schema}.history_of(asked.id)::text, l.headers::text, l.payload
FROM (SELECT $1::text::uuid) asked(id) LEFT JOIN {schema}.log l ON l.id = asked.id
WHERE {schema}.admit({version});

-- name: record_situation
SELECT {schema}.record_situation($1::text::uuid, $2)::text WHERE {schema}.admit({version});

-- name: health
SELECT {schema}.health($1, $2, $3, $4)::text WHERE {schema}.admit({version});

-- name: failure_groups
SELECT {schema}.failure_groups($1, $2, $3)::text WHERE {schema}.admit({version});

-- name: throughput
SELECT {schema}.throughput($1, $2, $3)::text WHERE {schema}.admit({version});

-- name: look_up_name
SELECT {schema}.look_up_name($1, $2, $3)::text WHERE {schema}.admit({version});

-- name: subscription_ids_by_name
SELECT coalesce(json_object_agg(name, id), '{}')::text FROM {schema}.subscription
WHERE {schema}.admit({version});

-- name: is_paused
SELECT EXISTS (SELECT FROM {schema}.pause WHERE (subscription, topic, tenant) = ($1, $2, $3))::text
WHERE {schema}.admit({version});

-- name: overlapping_pause
-- A pause that is wider or narrower than the one given.
SELECT (SELECT {schema}.describe_pause(p) FROM {schema}.pause p
        WHERE p.subscription IN (-1, $1) AND p.topic IN ('', $2) AND p.tenant IN ('', $3)
           OR $1 IN (-1, p.subscription) AND $2 IN ('', p.topic) AND $3 IN ('', p.tenant)
        ORDER BY p.paused_at LIMIT 1)::text
WHERE {schema}.admit({version});

-- name: relays
SELECT coalesce(json_agg(r ORDER BY r.alive DESC, r.started_at), '[]')::text
FROM (SELECT name, started_at, seen_at, expires_at > now() AS alive, wakeups,
             {schema}.name_of(subscription) AS subscription
      FROM {schema}.relay WHERE wakeups <> 'drain') r
WHERE {schema}.admit({version});

-- name: count_prunable
SELECT coalesce(sum(count), 0)::text FROM {schema}.done
WHERE subscription = ANY ({schema}.subscription_ids()) AND at < $1::text::timestamptz
  AND {schema}.admit({version});

-- name: time_ago
SELECT to_json(greatest(now() - make_interval(secs => $1), 'epoch'))::text
WHERE {schema}.admit({version});
