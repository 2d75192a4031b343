-- name: begin_migration
-- Functions capture this search_path, so no body has to spell the schema's name.
SELECT set_config('aioutbox.search_path', current_setting('search_path'), true),
       set_config('aioutbox.lock_timeout', current_setting('lock_timeout'), true);
SET LOCAL search_path = {schema}, pg_temp;
-- Only one migration runs at a time, and it may wait long for another. It waits only briefly for a
-- table, because the application's writes queue up behind that wait.
SET LOCAL lock_timeout = '50s';
SELECT pg_advisory_xact_lock(
    1634299766, hashtext((parse_ident(current_setting('search_path'), false))[1]));
SET LOCAL lock_timeout = '2s';

-- name: apply_steps
-- The steps are in a DO block so that they can be skipped. The block reads the schema's name from
-- the search_path, because a name that was written out here could end the block's quotes.
DO $migration$
DECLARE
    home text := quote_ident((parse_ident(current_setting('search_path'), false))[1]);
    installed integer := 0;
BEGIN
    IF coalesce(current_setting('aioutbox.lock_timeout', true), '') = '' THEN
        RAISE 'Run this SQL in one transaction.';
    END IF;
    IF to_regprocedure('schema_version()') IS NOT NULL THEN
        installed := schema_version();
    END IF;
    IF installed <> {from_version} THEN
        IF installed >= {version} THEN
            RETURN;
        END IF;
        RAISE 'This SQL starts from version {from_version}, but the schema is at version %. '
            'Generate it again from that version.', installed;
    END IF;
    -- Even IF NOT EXISTS needs the right to create schemas.
    IF to_regnamespace(home) IS NULL THEN
        EXECUTE 'CREATE SCHEMA ' || home;
    END IF;

{steps}

    CREATE OR REPLACE FUNCTION schema_version() RETURNS integer LANGUAGE sql RETURN {version};
END $migration$;

-- name: lock_tables
-- Writers and relays lock the tables in different orders, so a session that waits for us may hold a
-- table that we still need. Each attempt therefore begins with a barrier: a lock at which most
-- sessions wait before they hold any table. If the tables are not free soon after, the attempt
-- releases everything. No barrier stops every kind of session, so attempts alternate between two.
DO $$
DECLARE
    barriers text[] := ARRAY[
        -- Relays can still read. This stops a session's first write too late, since that reads first.
        'LOCK log IN EXCLUSIVE MODE',
        -- This is how to lock a sequence. It stops cancel and replace too late: they lock the log first.
        'ALTER SEQUENCE queue_seq OWNER TO '
            || (SELECT c.relowner::regrole FROM pg_class c WHERE c.oid = 'queue_seq'::regclass)];
    -- Each table that a migration alters must be listed here. The installed version may lack some.
    tables text[] := ARRAY(
        SELECT name FROM unnest(
            '{subscription, removed_subscription, setting, queue, done, topic, relay}'::text[]) name
        WHERE to_regclass(name) IS NOT NULL);
    usual_wait text := current_setting('lock_timeout');
    give_up_at timestamptz := clock_timestamp() + interval '10 s';
    last_wait_at timestamptz;
    wanted text;
BEGIN
    -- Autovacuum gives way only to a long wait, so wait for it in a mode that blocks no writer.
    EXECUTE 'LOCK log, ' || array_to_string(tables, ', ') || ' IN SHARE UPDATE EXCLUSIVE MODE';
    LOOP
        -- A session that has waited for deadlock_timeout is aborted if we are then waiting for it.
        -- That session could be the application's, so we stop waiting well before that time.
        last_wait_at := clock_timestamp() + current_setting('deadlock_timeout')::interval / 2;
        wanted := NULL;
        BEGIN
            EXECUTE barriers[1];
            SET LOCAL lock_timeout = '100ms';
            FOREACH wanted IN ARRAY 'log IN EXCLUSIVE MODE'::text || tables LOOP
                EXECUTE 'LOCK ' || wanted
                    || CASE WHEN clock_timestamp() > last_wait_at THEN ' NOWAIT' ELSE '' END;
            END LOOP;
            -- Only readers can still hold the log. NOWAIT would fail, since others wait at the barrier.
            LOCK log;
            EXIT;
        EXCEPTION WHEN lock_not_available THEN
            IF wanted IS NULL OR clock_timestamp() > give_up_at THEN
                RAISE;
            END IF;
            barriers := ARRAY[barriers[2], barriers[1]];
        END;
    END LOOP;
    PERFORM set_config('lock_timeout', usual_wait, true);
END $$;

-- name: end_migration
SELECT set_config('search_path', current_setting('aioutbox.search_path'), true),
       set_config('lock_timeout', current_setting('aioutbox.lock_timeout'), true);

-- name: is_installed
SELECT EXISTS (SELECT FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace
               WHERE n.nspname = $1 AND p.proname = 'schema_version');

-- name: schema_version
SELECT {schema}.schema_version();

-- name: oldest_served
SELECT {schema}.oldest_served();

-- name: guarded_table
-- A table whose rows a policy may hide from this role.
SELECT min(c.relname::text) FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE n.nspname = $1 AND c.relname IN ('queue', 'log') AND row_security_active(c.oid);

-- name: require_home
SELECT {schema}.require_home();
