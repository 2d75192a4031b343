-- name: set_status
SELECT s.deliveries, s.records
FROM {schema}.set_status($1, $2::text[]::uuid[], $3, $4, $5::text[]::{schema}.outcome[], $6) s
WHERE {schema}.admit({version});

-- name: set_paused
SELECT {schema}.set_paused($1, $2, $3, $4) WHERE {schema}.admit({version});

-- name: prune_before
SELECT * FROM {schema}.prune(extract(epoch FROM now() - $1::text::timestamptz)::float8, $2)
WHERE {schema}.admit({version});

-- name: oldest_first
-- The order in which a replay sends them. A failed record may have lost its log row.
SELECT asked.id::text FROM unnest($1::text[]::uuid[]) asked(id)
LEFT JOIN LATERAL (SELECT * FROM {schema}.log WHERE log.id = asked.id OFFSET 0) l ON true
WHERE {schema}.admit({version})
ORDER BY l.created_at, l.seq;
