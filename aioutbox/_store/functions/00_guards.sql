-- The functions that raise here are declared IMMUTABLE so that they run when a statement is planned
-- and cost a prepared one nothing. Whatever changes their answer also discards the cached plans.

-- A PL/pgSQL body finds its tables through the schema's name, which a rename can hand to another
-- outbox. A default argument is bound to the object itself, so the two can be compared. For the
-- same reason entry points call this as a default argument, and not from their bodies.
CREATE OR REPLACE FUNCTION require_home(own regclass = 'queue') RETURNS boolean
LANGUAGE plpgsql IMMUTABLE SET search_path FROM CURRENT AS $$
BEGIN
    IF own = to_regclass('queue') THEN
        RETURN true;
    END IF;
    RAISE 'The outbox''s schema was renamed to %. Run `aioutbox migrate` on it, or start an Outbox '
        'with migrate=True.',
        (SELECT c.relnamespace::regnamespace FROM pg_class c WHERE c.oid = own)
    USING ERRCODE = 'AO003';
END $$;

-- A release is known by the schema version that it installs. A migration raises this number only
-- if the releases before it could no longer work beside it.
CREATE OR REPLACE FUNCTION oldest_served() RETURNS integer LANGUAGE sql STABLE RETURN 3;

-- Statements pass their release's version, so a relay that runs through an upgrade finds out too.
CREATE OR REPLACE FUNCTION admit(
    release integer, oldest integer = oldest_served(), at_home boolean = require_home()
) RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF release < oldest THEN
        RAISE 'The outbox''s schema no longer serves this release. Upgrade aioutbox.'
        USING ERRCODE = 'AO002';
    END IF;
    RETURN true;
END $$;
