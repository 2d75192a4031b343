-- Order rests on queue_seq. A move by logical replication leaves it behind the rows, and then new
-- records would overtake old ones. A script that resyncs it can set it behind what relays have
-- seen, and then they would never look at the new records.
--
-- Three of these run with the owner's rights, since a writer may neither read the queue nor set the
-- sequence. Their bodies are bound to their objects, so no search_path can redirect them.

CREATE OR REPLACE FUNCTION every_subscription() RETURNS SETOF integer LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT s.id FROM subscription s UNION SELECT r.id FROM removed_subscription r UNION VALUES (0), (-1);
END;

-- This form is planned again for each statement that calls it, so it does not suit frequent ones.
CREATE OR REPLACE FUNCTION subscription_ids() RETURNS integer[] LANGUAGE sql STABLE
RETURN ARRAY(SELECT * FROM every_subscription());

-- The highest seq in use, if the sequence has yet to reach it. The log has no index by seq, so its
-- newest row stands for it.
CREATE OR REPLACE FUNCTION seq_overrun() RETURNS bigint
LANGUAGE sql SECURITY DEFINER SET enable_seqscan = off SET jit = off
BEGIN ATOMIC
    SELECT greatest(
        (SELECT max((SELECT q.seq FROM queue q WHERE q.subscription = sub AND q.seq > s.drawn
                     ORDER BY q.seq DESC LIMIT 1)) FROM unnest(subscription_ids()) sub),
        (SELECT CASE WHEN l.seq > s.drawn THEN l.seq END FROM log l
         ORDER BY l.created_at DESC LIMIT 1),
        -- Sequences ignore snapshots, so queue_seq is read again, after seen_seq.
        (SELECT seen FROM pg_sequence_last_value('seen_seq') seen
         WHERE seen > (SELECT last_value - (NOT is_called)::integer FROM queue_seq)))
    FROM (SELECT last_value - (NOT is_called)::integer AS drawn FROM queue_seq) s;
END;

-- Move it far enough to clear what seq_overrun() did not see. True if it had to.
CREATE OR REPLACE FUNCTION advance_sequence(unless_served boolean) RETURNS boolean
LANGUAGE sql SECURITY DEFINER
BEGIN ATOMIC
    SELECT CASE
        WHEN unless_served AND EXISTS (SELECT FROM boot) THEN false
        WHEN seq_overrun() IS NULL THEN false
        -- Asked again under the lock, or a second caller would set it back.
        WHEN pg_advisory_xact_lock(1634299767, gate()) IS NOT NULL
        THEN setval('queue_seq', seq_overrun() + 1000000000) IS NOT NULL
    END;
END;

CREATE OR REPLACE FUNCTION note_seen() RETURNS bigint LANGUAGE sql SECURITY DEFINER
RETURN setval('seen_seq', greatest(
    pg_sequence_last_value('queue_seq'), pg_sequence_last_value('seen_seq')));

-- The tables' owner, and not a superuser who happens to migrate.
DO $$
DECLARE
    owner regrole := (SELECT c.relowner FROM pg_class c WHERE c.oid = 'log'::regclass);
BEGIN
    EXECUTE 'ALTER SEQUENCE seen_seq OWNER TO ' || owner;
    EXECUTE 'ALTER FUNCTION note_seen OWNER TO ' || owner;
    EXECUTE 'ALTER FUNCTION seq_overrun OWNER TO ' || owner;
    EXECUTE 'ALTER FUNCTION advance_sequence OWNER TO ' || owner;
END $$;

-- What is wrong with its options, and the remedy.
CREATE OR REPLACE FUNCTION sequence_problem(sequence regclass = 'queue_seq') RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (
        SELECT format('The sequence %s would put records out of order. Run '
                      '`ALTER SEQUENCE %1$s CACHE 1 INCREMENT 1 NO CYCLE`.', sequence)
        FROM pg_sequence s
        WHERE s.seqrelid = sequence AND (s.seqcache > 1 OR s.seqincrement < 0 OR s.seqcycle));
END $$;

-- Like the guards, this runs only when a statement that draws a seq is planned: in each new
-- session, and again after any ALTER SEQUENCE.
CREATE OR REPLACE FUNCTION require_sound_sequence(at_home boolean = require_home()) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE SET search_path FROM CURRENT AS $$
DECLARE
    problem text := sequence_problem();
BEGIN
    IF problem IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = problem;
    END IF;
    -- Serializable writers that read the queue would abort each other. They leave the check to a
    -- relay, once one has served this incarnation of the database.
    RETURN advance_sequence(current_setting('transaction_isolation') = 'serializable') IS NOT NULL;
END $$;
