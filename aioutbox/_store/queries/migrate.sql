-- name: begin_migration
-- Functions capture this search_path, so no body has to spell the schema's name.
SELECT set_config('aioutbox.search_path', current_setting('search_path'), true),
       set_config('aioutbox.lock_timeout', current_setting('lock_timeout'), true);
SET LOCAL search_path = {schema}, pg_temp;
-- One migration at a time. The wait for that is long; the wait for a table, which would queue the
-- application's writes behind it, is short.
SET LOCAL lock_timeout = '50s';
SELECT pg_advisory_xact_lock(
    1634299766, hashtext((parse_ident(current_setting('search_path'), false))[1]));
SET LOCAL lock_timeout = '2s';

-- name: apply_steps
-- Only a block can skip statements. It reads the schema's name from the search_path, because a name
-- that was spelled here could end the block's quotes.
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
-- Writers and relays lock these in different orders. To hold one and wait for another would be a
-- deadlock, which can abort the application's transaction. So only the first wait is long. If a
-- later one fails, all are let go, and that one is taken first.
DO $$
DECLARE
    locks text[] := ARRAY[
        'LOCK log',
        -- A sequence has no LOCK. It needs the log's owner in any case.
        'ALTER SEQUENCE queue_seq OWNER TO '
            || (SELECT c.relowner::regrole FROM pg_class c WHERE c.oid = 'log'::regclass)
    ] || ARRAY(
        -- Whichever of these the installed version has. Consumers need not wait, so not the inbox.
        SELECT 'LOCK ' || name FROM unnest(ARRAY[
            'queue', 'done', 'topic', 'relay', 'subscription', 'removed_subscription', 'forgotten',
            'setting', 'claim', 'recheck', 'pause', 'rest', 'trouble', 'boot']) name
        WHERE to_regclass(name) IS NOT NULL);
    usual_wait text := current_setting('lock_timeout');
    give_up_at timestamptz := clock_timestamp() + interval '10 s';
    wanted text;
BEGIN
    LOOP
        BEGIN
            FOREACH wanted IN ARRAY locks LOOP
                EXECUTE wanted;
                SET LOCAL lock_timeout = '20ms';
            END LOOP;
            EXIT;
        EXCEPTION WHEN lock_not_available THEN
            IF wanted = locks[1] OR clock_timestamp() > give_up_at THEN
                RAISE;
            END IF;
            locks := wanted || array_remove(locks, wanted);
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
