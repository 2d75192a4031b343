-- name: stored_retention
-- Also how long ago the oldest record that is kept became done.
SELECT (SELECT retention FROM {schema}.setting),
       date_part('epoch', now() - min((SELECT min(at) FROM {schema}.done WHERE subscription = sub)))
FROM unnest({schema}.subscription_ids()) sub;

-- name: prune_by_retention
SELECT * FROM {schema}.prune_by_retention({schema}.admit({version}), $1, $2, $3);
