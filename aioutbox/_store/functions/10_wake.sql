-- The second half of the gate's advisory lock key, and the suffix of the channel's name.
-- It comes from the schema's name, because a restore changes every oid under a listening relay.
DO $$
BEGIN
    EXECUTE 'CREATE OR REPLACE FUNCTION gate() RETURNS integer LANGUAGE sql STABLE RETURN '
        || (hashtext(current_schema) & 2147483647);
END $$;

CREATE OR REPLACE FUNCTION channel() RETURNS text
LANGUAGE sql STABLE RETURN 'aioutbox_' || gate()::text;

-- Tell sleeping relays that this transaction makes something claimable. NOTIFY serializes commits,
-- so it is sent only while an idle relay holds the gate. Otherwise the shared lock keeps relays
-- polling until this transaction ends. Plain SQL, so that it is inlined into its callers.
CREATE OR REPLACE FUNCTION wake() RETURNS boolean
LANGUAGE sql RETURN pg_try_advisory_xact_lock_shared(1634299765, gate())
    OR pg_notify(channel(), '') IS NULL;

CREATE OR REPLACE FUNCTION key_hash(key text) RETURNS bigint
LANGUAGE sql IMMUTABLE RETURN hashtextextended(key COLLATE "C", 0);

CREATE OR REPLACE FUNCTION block_of(seq bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE RETURN seq / 1024;
