-- name: begin_migration
-- Functions capture this search_path, so no body has to spell the schema's name.
CREATE SCHEMA IF NOT EXISTS {schema};
SELECT set_config('aioutbox.search_path', current_setting('search_path'), true);
SET LOCAL search_path = {schema}, pg_temp;

-- name: end_migration
CREATE OR REPLACE FUNCTION schema_version() RETURNS integer LANGUAGE sql RETURN __version__;
SELECT set_config('search_path', current_setting('aioutbox.search_path'), true);
