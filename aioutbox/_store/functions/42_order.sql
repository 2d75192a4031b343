-- The second half of a claim: decide which of the locked rows it may take.
--
-- A keyed row may be taken only if every earlier row of its key is taken with it or is in one of
-- the relay's live claims. Any other earlier row blocks it. Behind a fresh row, which is about to
-- be delivered or aged, it is passed over; behind any other it is parked.

CREATE OR REPLACE FUNCTION find_blockers(
    locked tid[], me bigint, live bigint[], lowest bigint, highest bigint,
    OUT keys bigint[], OUT seqs bigint[], OUT anchors boolean[]
) LANGUAGE plpgsql AS $$
BEGIN
    SELECT array_agg(b.key_hash), array_agg(b.seq), array_agg(b.anchors)
    INTO keys, seqs, anchors
    FROM (
        -- Fresh rows need no index by key: the earlier ones are the few that are in flight.
        SELECT q.key_hash, q.seq, false AS anchors FROM queue q
        WHERE q.seq BETWEEN lowest AND highest AND q.state = 'fresh' AND q.key_hash IS NOT NULL
          AND (q.relay = me AND q.claim = ANY (live)) IS NOT TRUE
          AND q.ctid NOT IN (SELECT unnest(locked))
        UNION ALL
        SELECT k.key_hash, earliest.seq, true
        FROM (SELECT DISTINCT c.key_hash FROM queue c WHERE c.ctid = ANY (locked)) k,
        LATERAL (SELECT q.seq FROM queue q
                 WHERE q.key_hash BETWEEN k.key_hash AND k.key_hash AND q.state <> 'fresh'
                   AND (q.relay = me AND q.claim = ANY (live)) IS NOT TRUE
                   AND q.ctid NOT IN (SELECT unnest(locked))
                 ORDER BY q.key_hash, q.seq LIMIT 1) earliest
        WHERE (SELECT true FROM queue q WHERE q.state <> 'fresh' AND q.key_hash IS NOT NULL
               ORDER BY q.key_hash, q.seq LIMIT 1)
    ) b;
END $$;

-- The locked rows whose topic is set aside. The lock keeps the topic's row while they are parked.
CREATE OR REPLACE FUNCTION find_set_aside(locked tid[], me bigint, crowded text[]) RETURNS tid[]
LANGUAGE plpgsql AS $$
DECLARE
    names text[] := ARRAY(
        SELECT t.name FROM topic t
        WHERE t.name = ANY (ARRAY(SELECT DISTINCT q.topic FROM queue q WHERE q.ctid = ANY (locked)))
          AND (is_set_aside(t.paused_at, t.down_at, t.unrouted, me) OR t.name = ANY (crowded))
        FOR KEY SHARE SKIP LOCKED);
BEGIN
    IF names = '{}' THEN
        RETURN '{}';
    END IF;
    -- IS TRUE keeps this a hashed lookup instead of a join.
    RETURN ARRAY(SELECT q.ctid FROM queue q
                 WHERE q.ctid = ANY (locked) AND (q.topic IN (SELECT unnest(names))) IS TRUE);
END $$;

-- Park what is blocked or set aside. Followers of a held row go behind it, so that only a key's
-- first row can be a probe.
CREATE OR REPLACE FUNCTION park(
    locked tid[], set_aside tid[], keys bigint[], seqs bigint[], anchors boolean[],
    OUT takeable tid[], OUT parked integer
) LANGUAGE plpgsql AS $$
DECLARE
    to_hold tid[];
    to_park tid[];
BEGIN
    WITH line AS (
        SELECT q.ctid AS tid, q.key_hash, q.seq, q.ctid IN (SELECT unnest(set_aside)) AS anchors
        FROM queue q WHERE q.ctid = ANY (locked)
        UNION ALL
        SELECT NULL, b.* FROM unnest(keys, seqs, anchors) b
    ), judged AS (
        SELECT l.tid, l.anchors AS is_set_aside,
               l.key_hash IS NOT NULL
                   AND count(*) FILTER (WHERE l.tid IS NULL OR l.anchors) OVER earlier > 0 AS blocked,
               CASE WHEN l.key_hash IS NOT NULL
                    THEN min(l.seq) FILTER (WHERE l.anchors) OVER earlier END AS anchor
        FROM line l
        WINDOW earlier AS (PARTITION BY l.key_hash ORDER BY l.seq
                           ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
    ), anchored AS (
        -- Parking without this lock would strand a row whose anchor is being removed.
        SELECT j.*, coalesce(j.anchor IN (
            SELECT q.seq FROM queue q
            WHERE q.seq = ANY (ARRAY(SELECT DISTINCT a.anchor FROM judged a WHERE a.tid IS NOT NULL))
            FOR KEY SHARE SKIP LOCKED), false) AS goes_behind
        FROM judged j WHERE j.tid IS NOT NULL
    )
    SELECT coalesce(array_agg(a.tid) FILTER (WHERE NOT a.blocked AND NOT a.is_set_aside), '{}'),
           array_agg(a.tid) FILTER (WHERE a.goes_behind OR a.is_set_aside),
           array_agg(a.tid) FILTER (WHERE NOT a.goes_behind AND a.is_set_aside)
    INTO takeable, to_park, to_hold FROM anchored a;

    UPDATE queue q
    SET state = CASE WHEN q.ctid IN (SELECT unnest(to_hold)) THEN 'held' ELSE 'behind' END::queue_state,
        relay = NULL, claim = NULL, leased_at = NULL, lease_until = NULL, run = NULL
    WHERE q.ctid = ANY (to_park);
    GET DIAGNOSTICS parked = ROW_COUNT;
END $$;
