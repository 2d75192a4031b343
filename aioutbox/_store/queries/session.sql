-- name: backend_pid
SELECT pg_backend_pid();

-- name: is_read_only
-- True on a standby as well.
SELECT current_setting('transaction_read_only')::boolean;

-- name: begin
-- Overrides the isolation level and the timeout of the database or the pool. The last setting ends
-- the session of a client that freezes, so that its locks are released.
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL statement_timeout = '60s';
SET LOCAL idle_in_transaction_session_timeout = '5s';

-- name: commit
COMMIT;

-- name: rollback
ROLLBACK;

-- name: which_database
-- The same for every URL or pool that leads to one database.
SELECT concat_ws(' ', extract(epoch FROM pg_postmaster_start_time()), current_database());
