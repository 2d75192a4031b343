-- name: join_subscription
SELECT {schema}.join_subscription({schema}.admit({version}), $1);

-- name: stored_routing
SELECT EXISTS (SELECT FROM {schema}.subscription WHERE name = $1 AND routed);

-- name: list_subscriptions
SELECT {schema}.list_subscriptions()::text WHERE {schema}.admit({version});

-- name: subscribe
SELECT {schema}.subscribe($1, $2, $3::text::timestamptz) WHERE {schema}.admit({version});

-- name: advance_backfill
SELECT to_json({schema}.step_backfill({schema}.admit({version}), $1))::text;

-- name: describe_backfill
SELECT {schema}.describe_backfill($1) WHERE {schema}.admit({version});

-- name: step_all_backfills
SELECT bool_or({schema}.step_backfill({schema}.admit({version}), subscription))
FROM {schema}.backfill WHERE began_at IS NOT NULL;

-- name: unsubscribe
SELECT to_json({schema}.unsubscribe($1))::text WHERE {schema}.admit({version});

-- name: abandon
SELECT {schema}.abandon()::text WHERE {schema}.admit({version});
