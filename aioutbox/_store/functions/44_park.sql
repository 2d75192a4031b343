-- Park blocked rows, so that no claim meets them again. The keys of the `stuck` ones will not move
-- soon, so a stretch of what follows in them is parked too. It also looks after the keys in recheck
-- from the turn `recheck_from` on. True if any row was parked or became ready.
--
-- It is a statement of its own because it locks other relays' rows: its answer is short, so it
-- commits even if this relay freezes.
CREATE OR REPLACE FUNCTION park(
    admitted boolean, sub integer, seqs bigint[], floor bigint, lowest bigint = 0,
    stuck bigint[] = '{}', recheck_from bigint = 0
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    began boolean := begin_relay_work();
    parked bigint[];
    postponed bigint[];
BEGIN
    WITH blocked AS (
        SELECT q.ctid AS tid, q.key_hash, q.seq FROM queue q
        WHERE q.ctid = ANY (ARRAY(SELECT * FROM places_of(sub, seqs || stuck)))
          AND num_nonnulls(q.key_hash) = 1 AND q.state::text IN ('fresh', 'ready') AND q.claim IS NULL
        FOR NO KEY UPDATE SKIP LOCKED
    ), stuck_key AS (
        SELECT b.key_hash, max(b.seq) AS last FROM blocked b
        WHERE (b.seq IN (SELECT unnest(stuck))) IS TRUE GROUP BY 1
    ), moved AS (
        UPDATE queue q SET state = 'behind'
        WHERE q.ctid = ANY (ARRAY(
            SELECT b.tid FROM blocked b
            UNION ALL
            SELECT f.tid FROM stuck_key k, LATERAL (
                SELECT n.ctid AS tid FROM queue n
                WHERE n.key_hash = k.key_hash AND n.subscription = sub
                  AND n.state BETWEEN 'fresh' AND 'fresh' AND n.seq > k.last AND n.claim IS NULL
                ORDER BY n.state, n.seq LIMIT (SELECT 1000 / count(*) FROM stuck_key)
                FOR NO KEY UPDATE SKIP LOCKED) f))
        RETURNING q.key_hash
    )
    SELECT array_agg(DISTINCT m.key_hash) INTO parked FROM moved m;

    WITH taken AS (
        DELETE FROM recheck r WHERE r.ctid = ANY (ARRAY(
            SELECT ctid FROM recheck WHERE subscription = sub AND turn >= recheck_from
            ORDER BY turn LIMIT 1000 FOR UPDATE SKIP LOCKED))
        RETURNING r.key_hash
    )
    SELECT array_agg(t.key_hash) INTO postponed FROM taken t;
    -- A key from recheck may have rows that this relay has not seen, so `lowest` is no bound for it.
    IF unpark(sub, parked || postponed, floor, CASE WHEN postponed IS NULL THEN lowest ELSE 0 END) THEN
        RETURN wake_relays() IS NOT NULL;
    END IF;
    RETURN parked IS NOT NULL;
END $$;

-- The floor cannot rise past a fresh row, so a paused or failing flow would keep it where it is.
-- If the row at the floor is in such a flow, this changes a batch of the flow's rows from fresh to
-- ready. They stay claimable, and keep their order. True if it changed any.
CREATE OR REPLACE FUNCTION lift_floor(admitted boolean, sub integer, floor bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    began boolean := begin_relay_work();
    first queue;
BEGIN
    SELECT * INTO first FROM queue q
    WHERE q.subscription = sub AND q.seq >= floor AND q.state::text = 'fresh'
      AND num_nonnulls(q.key_hash) = 1 AND q.claim IS NULL
    ORDER BY q.seq LIMIT 1;
    IF NOT EXISTS (SELECT FROM pauses_of(sub, first.topic, first.tenant)) AND NOT EXISTS (
        SELECT FROM trouble t
        WHERE (t.topic, t.tenant, t.subscription) = (first.topic, first.tenant, sub)
    ) THEN
        RETURN false;
    END IF;
    UPDATE queue q SET state = 'ready', turn = still.turn
    FROM (SELECT s.tid, next_seq() AS turn FROM (
            SELECT ctid AS tid FROM queue
            WHERE subscription = sub AND state = 'fresh' AND topic = first.topic
              AND tenant = first.tenant AND turn >= first.turn AND claim IS NULL
            ORDER BY turn LIMIT 10000 FOR NO KEY UPDATE SKIP LOCKED) s) still
    WHERE q.ctid = still.tid;
    RETURN FOUND AND wake_relays() IS NOT NULL;
END $$;

CALL pin_plans('{park, lift_floor}', writing => true);
