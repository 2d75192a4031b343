-- Which records a backfill owes its subscription, and which deliveries must wait for them.

-- The transactions that may still commit a record for the subscriptions as they were before a change.
-- These are the transactions that have written a record or that hold a snapshot. A prepared
-- transaction has no pid, so it is named by its id, which outlasts a restart.
CREATE OR REPLACE FUNCTION possible_writers() RETURNS TABLE (transaction text, pid integer)
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    WITH held AS MATERIALIZED (
        SELECT l.virtualtransaction, l.pid, l.transactionid,
               l.relation = 'log'::regclass AND l.mode = 'RowExclusiveLock' AS writes
        -- A serializable transaction's predicate locks outlive it.
        FROM pg_locks l WHERE l.pid IS DISTINCT FROM pg_backend_pid() AND l.mode <> 'SIReadLock')
    SELECT h.virtualtransaction || '@' || h.pid, h.pid FROM held h JOIN pg_stat_activity a USING (pid)
    -- Autovacuum has no user.
    WHERE a.datname = current_database() AND a.usesysid IS NOT NULL
      AND (a.backend_xmin IS NOT NULL OR h.writes AND a.backend_xid IS NOT NULL)
    UNION
    SELECT p.transaction::text, NULL FROM pg_prepared_xacts p JOIN held h ON h.transactionid = p.transaction
    WHERE p.database = current_database() AND h.pid IS NULL
      AND h.virtualtransaction IN (SELECT w.virtualtransaction FROM held w WHERE w.writes);
END $$;

-- Returns which of the given transactions are still open. Given NULL, it returns all possible writers.
CREATE OR REPLACE FUNCTION still_open(writers jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    open jsonb;
    may_be_prepared boolean;
BEGIN
    IF writers = '{}' THEN
        RETURN writers;
    END IF;
    open := (SELECT coalesce(jsonb_object_agg(w.transaction, w.pid), '{}') FROM possible_writers() w);
    -- A transaction that seems to have ended may go on as a prepared one, under another name.
    may_be_prepared := EXISTS (
        SELECT FROM jsonb_each(writers) w WHERE w.value <> 'null' AND NOT open ? w.key);
    RETURN (SELECT coalesce(jsonb_object_agg(o.key, o.value), '{}') FROM jsonb_each(open) o
            WHERE writers IS NULL OR writers ? o.key OR o.value = 'null' AND may_be_prepared);
END $$;

-- The regular expression for the topics that a subscription takes.
CREATE OR REPLACE FUNCTION takes(sub integer) RETURNS SETOF text LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT coalesce(s.pattern, '') FROM subscription s WHERE s.id = sub;
END;

-- The shared topics that the subscription has come to match.
CREATE OR REPLACE FUNCTION gained_topics(job backfill) RETURNS TABLE (topic text, since timestamptz)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT t.topic, t.since FROM shared_topic t
    WHERE t.until > job.began_at AND t.topic ~ (SELECT * FROM takes(job.subscription))
      AND NOT t.topic ~ ALL (job.had);
END;

-- The earliest time at which an owed record can have been written. NULL if nothing is owed.
CREATE OR REPLACE FUNCTION owed_since(job backfill) RETURNS timestamptz LANGUAGE sql STABLE
RETURN least(job.since, (SELECT min(t.since) FROM gained_topics(job) t));

-- The records of the history that was asked for, and of the gained topics. The subscription may have
-- had some of them already.
CREATE OR REPLACE FUNCTION owed(job backfill)
RETURNS TABLE (id uuid, seq bigint, created_at timestamptz, key text) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT l.id, l.seq, l.created_at, l.key FROM log l
    WHERE l.created_at >= job.since AND l.topic ~ (SELECT * FROM takes(job.subscription))
       OR l.created_at >= (SELECT t.since FROM gained_topics(job) t WHERE t.topic = l.topic COLLATE "C");
END;

-- A claimed row must not overtake an earlier record of its key that the backfill has yet to give.
-- This puts such rows off until the backfill brings them back, and returns the rows that may go now.
CREATE OR REPLACE FUNCTION put_off_for(job backfill, claimed tid[]) RETURNS tid[]
LANGUAGE plpgsql AS $$
DECLARE
    too_early tid[];
BEGIN
    -- A writer that has just ended may have committed a record of any key. So no row may go until
    -- the backfill's next step has noticed that.
    IF still_open(job.waits_for) IS DISTINCT FROM job.waits_for THEN
        RETURN NULL;
    END IF;
    too_early := ARRAY(
        WITH first_owed AS MATERIALIZED (
            SELECT k.key_hash, o.seq
            FROM (SELECT DISTINCT c.key_hash FROM queue c WHERE c.ctid = ANY (claimed)) k, LATERAL (
                SELECT o.seq FROM owed(job) o
                WHERE key_hash(o.key) = k.key_hash AND o.key IS NOT NULL
                  AND o.created_at >= job.next AND o.created_at < job.until
                ORDER BY o.created_at FETCH FIRST ROW WITH TIES) o
            UNION ALL
            SELECT key_hash(o.key), o.seq FROM owed(job) o WHERE o.id = ANY (job.locked)
        ), by_key AS (
            SELECT jsonb_object_agg(f.key_hash, f.seq) AS seqs
            FROM (SELECT key_hash, min(seq) AS seq FROM first_owed WHERE key_hash IS NOT NULL GROUP BY 1) f
        )
        SELECT q.ctid FROM queue q
        WHERE q.ctid = ANY (claimed) AND q.seq > ((SELECT seqs FROM by_key) -> q.key_hash::text)::bigint);
    UPDATE queue q SET state = 'due', due = now() + interval '1 s', turn = next_seq()
    WHERE q.ctid = ANY (too_early) AND q.state::text <> 'behind';
    RETURN nullif(ARRAY(SELECT unnest(claimed) EXCEPT SELECT unnest(too_early)), '{}');
END $$;

-- Makes the rows that put_off_for() delayed due at once, even for a drain that began earlier.
CREATE OR REPLACE FUNCTION bring_back(sub integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE queue q SET due = 'epoch', turn = next_seq() WHERE q.ctid = ANY (ARRAY(
        SELECT r.ctid FROM queue r
        WHERE r.subscription = sub AND r.state IN ('ready', 'due')
          AND r.due <= clock_timestamp() + interval '1 s' AND r.due > r.ready_at AND r.failed_at IS NULL
        ORDER BY r.due FOR NO KEY UPDATE SKIP LOCKED));
END $$;

CALL pin_plans('{possible_writers}', writing => false);
