-- name: create_schema
CREATE SCHEMA IF NOT EXISTS {schema};

-- name: begin_migration
-- Functions capture this search_path, so no body has to spell the schema's name.
SELECT set_config('aioutbox.search_path', current_setting('search_path'), true);
SET LOCAL search_path = {schema}, pg_temp;

-- name: end_migration
CREATE OR REPLACE FUNCTION schema_version() RETURNS integer LANGUAGE sql RETURN __version__;
SELECT set_config('search_path', current_setting('aioutbox.search_path'), true);

-- name: is_installed
SELECT EXISTS (SELECT FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace
               WHERE n.nspname = $1 AND p.proname = 'schema_version'),
       EXISTS (SELECT FROM pg_namespace n WHERE n.nspname = $1);

-- name: schema_version
SELECT {schema}.schema_version();

-- name: lock_migration
-- One migration at a time. The wait for that is long; the wait for a table, which would queue the
-- application's writes behind it, is short.
SELECT set_config('lock_timeout', '50s', true),
       pg_advisory_xact_lock(1634299766, hashtext($1)),
       set_config('lock_timeout', '2s', true);
