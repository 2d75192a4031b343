-- Erase a batch of records, without waiting for any lock. A record that a relay holds keeps its
-- content, because it would be published empty if the relay handed it back. Returns, as JSON, how
-- many were erased and the ids that remain.
CREATE OR REPLACE FUNCTION erase(wanted uuid[]) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    locked uuid[];
    absent uuid[];
    subs integer[];
    its_seqs bigint[];
    tids tid[];
    live bigint[];
    remaining uuid[];
    finished uuid[];
    erased_count integer;
BEGIN
    PERFORM require_read_committed(), keep_pruning_away();
    -- A crash of PostgreSQL can lose claims while their relays still hold the rows. So erase nothing
    -- until every relay has sent a heartbeat since the restart.
    IF EXISTS (SELECT FROM relay r WHERE r.expires_at > clock_timestamp()
                                     AND r.boot IS DISTINCT FROM (SELECT * FROM incarnation())) THEN
        RETURN json_build_object('erased', 0, 'remaining', wanted);
    END IF;

    -- The lock keeps replays away.
    locked := ARRAY(SELECT l.id FROM log l WHERE l.id = ANY (wanted) FOR UPDATE SKIP LOCKED);
    -- A record whose log row was deleted by hand may still have deliveries. One snapshot finds both,
    -- so that a record which commits meanwhile is left whole.
    SELECT coalesce(array_agg(DISTINCT w), '{}'), array_agg(seq) FILTER (WHERE seq IS NOT NULL)
    INTO absent, its_seqs FROM unnest(wanted) w LEFT JOIN unnest(seqs_of(w)) seq ON true
    WHERE (SELECT true FROM log l WHERE l.id = w) IS NULL;
    subs := subscription_ids();
    its_seqs := its_seqs || ARRAY(SELECT unnest(seqs_of(i)) FROM unnest(locked) i);
    tids := ARRAY(
        SELECT q.ctid FROM rows_at(subs, its_seqs) r, LATERAL (
            SELECT ctid FROM queue
            WHERE subscription = r.subscription AND seq BETWEEN r.seq AND r.seq
            ORDER BY seq FOR UPDATE SKIP LOCKED) q
        WHERE (r.id IN (SELECT unnest(locked || absent))) IS TRUE);
    -- Read the claims after taking the locks, or we could miss a claim that has just committed.
    live := ARRAY(SELECT c.token FROM live_claims() c);
    -- "+ 0", or the planner would walk an index to avoid a sort.
    PERFORM remove(q.subscription + 0, array_agg(q.seq), array_agg(q.claim), 'erased', 0),
        wake_relays()
    FROM queue q WHERE q.ctid = ANY (tids) AND (q.claim = ANY (live)) IS NOT TRUE
    GROUP BY q.subscription + 0;

    finished := ARRAY(SELECT unnest(locked || absent) EXCEPT SELECT r.id FROM rows_at(subs, its_seqs) r);
    remaining := ARRAY(SELECT unnest(wanted) EXCEPT SELECT unnest(finished));

    -- An error may quote the payload. Other records of the same entry or flow lose that text too.
    UPDATE done d SET reason = NULL, failures = NULL, code = NULL
    WHERE d.block = ANY (ARRAY(SELECT DISTINCT block_of(s) FROM unnest(its_seqs) s))
      AND num_nonnulls(d.reason, d.failures, d.code) > 0
      AND (SELECT true FROM unnest(d.ids) i WHERE i IN (SELECT unnest(finished)) LIMIT 1);
    WITH emptied AS (
        UPDATE log l SET erased = true, payload = '', headers = NULL, key = NULL
        WHERE l.id = ANY (ARRAY(SELECT unnest(finished) EXCEPT SELECT unnest(absent))) AND NOT l.erased
        RETURNING l.topic, coalesce(l.tenant, '') AS tenant
    ), untold AS (
        UPDATE trouble t SET error = 'The error was erased with a record.'
        FROM (SELECT DISTINCT * FROM emptied) e
        WHERE t.topic = e.topic COLLATE "C" AND t.tenant = e.tenant COLLATE "C"
    )
    SELECT count(*) INTO erased_count FROM emptied;
    RETURN json_build_object('erased', erased_count, 'remaining', remaining);
END $$;

CALL pin_plans('{erase}', writing => true);
