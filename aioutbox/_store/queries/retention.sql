-- name: stored_retentions
SELECT name, retention FROM {schema}.subscription ORDER BY name;

-- name: shared_topics
SELECT topic, until FROM {schema}.shared_topic WHERE until > now() ORDER BY topic;

-- name: prune_by_retention
SELECT * FROM {schema}.prune_by_retention({schema}.admit({version}), $1, $2, $3, $4);
