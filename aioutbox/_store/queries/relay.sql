-- Parameters and results use only types that applications leave without a codec of their own.

-- name: claim
SELECT * FROM {schema}.claim({schema}.admit({version}), $1, $2::text::bigint[]);

-- name: park
SELECT {schema}.park({schema}.admit({version}), $1, $2, $3, $4, $5, $6);

-- name: settle
SELECT {schema}.settle(
    {schema}.admit({version}), $1, $2, $3, $4, $5::text::bigint[], $6, $7, $8, $9, $10);

-- name: lift_floor
SELECT {schema}.lift_floor({schema}.admit({version}), $1, $2);

-- name: step_backfill
SELECT {schema}.step_backfill({schema}.admit({version}), $1);

-- name: expire
SELECT {schema}.expire({schema}.admit({version}), $1, $2, $3::text::timestamptz);

-- name: heartbeat
SELECT {schema}.heartbeat({schema}.admit({version}), $1);

-- name: leave
SELECT {schema}.leave({schema}.admit({version}), $1);

-- name: prepare_listener
-- The timeout evicts a frozen relay that holds the gate.
SELECT {schema}.channel(), current_setting('max_prepared_transactions') <> '0',
       set_config('idle_session_timeout', $1, false)
WHERE {schema}.require_home();

-- name: check_gate
-- With $1, try to take it: 'taken', 'other' if another relay holds it, or 'writers' if silent
-- writers are still open. With $2, 'commits wait' if any queue for NOTIFY's lock, which is on
-- database 0. 'demoted' if no writer will ever come to this server.
SELECT CASE WHEN current_setting('transaction_read_only') = 'on' THEN 'demoted'
            WHEN $2 AND EXISTS (
                SELECT FROM pg_locks
                WHERE classid = 'pg_database'::regclass AND objid = 0 AND NOT granted
            ) THEN 'commits wait'
            WHEN NOT $1 THEN 'unasked'
            WHEN pg_try_advisory_lock(1634299765, {schema}.gate()) THEN 'taken'
            WHEN pg_try_advisory_xact_lock_shared(1634299765, {schema}.gate()) THEN 'writers'
            ELSE 'other' END;

-- name: release_gate
SELECT pg_advisory_unlock(1634299765, {schema}.gate()), pg_notify({schema}.channel(), 'poll');

-- name: advance_sequence
SELECT {schema}.advance_sequence(false);
