-- Key order. A keyed row may be leased only if every earlier row of its key is leased with it, or
-- is in a recent claim of the same relay. Rows are passed on as tids, which a lock keeps still.
--
-- While an old snapshot is open, deleted rows stay in every index. So a look for a key's rows begins
-- at a bound that the relay keeps: no keyed row is below `lowest`, and no fresh one below `floor`.

-- The keys that may have a row in this state or a later one, each with its lowest locked seq. Usually
-- the whole subscription has no such row. For a large claim, one look at that saves a look for each key.
CREATE OR REPLACE FUNCTION keys_to_check(
    sub integer, locked tid[], first_state delivery_state, lowest bigint
) RETURNS TABLE (key_hash bigint, seq bigint) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT c.key_hash, min(c.seq) FROM queue c
    WHERE (SELECT cardinality(locked) < 50 OR EXISTS (SELECT FROM rows_from(sub, first_state, lowest)))
      AND c.ctid = ANY (locked)
    GROUP BY 1;
END;

-- Parked rows go along with an earlier row of their key, whatever their flow. Each key gets an equal
-- number. That is at least 32 if the claim has room, because the next parked row will need a costly unpark.
CREATE OR REPLACE FUNCTION lock_followers(
    who claimant, want demand, locked tid[], lowest bigint, OUT followers tid[], OUT bytes bigint
) LANGUAGE plpgsql AS $$
DECLARE
    sub integer := who.subscription;
    room integer := greatest(0, want.rows - cardinality(locked));
    keys bigint[];
    seqs bigint[];
BEGIN
    bytes := 0;
    SELECT array_agg(k.key_hash), array_agg(k.seq) INTO keys, seqs
    FROM keys_to_check(sub, locked, 'behind', lowest) k
    WHERE (SELECT true FROM key_rows(sub, k.key_hash, 'behind') r WHERE r.seq > k.seq LIMIT 1);
    IF keys IS NULL THEN
        RETURN;
    END IF;
    SELECT array_agg(r.tid), coalesce(sum(r.size), 0) INTO followers, bytes FROM (
        SELECT f.* FROM unnest(keys, seqs) k(key, seq), LATERAL (
            SELECT q.ctid AS tid, q.seq, q.topic, q.tenant, q.size FROM queue q
            WHERE q.key_hash = k.key AND q.subscription = sub
              AND q.state BETWEEN 'behind' AND 'behind' AND q.seq > k.seq AND q.claim IS NULL
            ORDER BY q.state, q.seq
            LIMIT greatest(1, least(room, greatest(want.followers, 32 * cardinality(keys)))
                              / cardinality(keys))
            FOR UPDATE SKIP LOCKED) f
        WHERE f.seq <= who.last_seq AND (f.topic ~ who.pattern) IS NOT FALSE
          AND ((SELECT true FROM pause LIMIT 1) IS NULL
               OR NOT EXISTS (SELECT FROM pauses_of(sub, f.topic, f.tenant)))
        LIMIT room) r;
END $$;

-- Move a bound up to the first keyed row, or the first fresh one, but over at most 20,000 others.
CREATE OR REPLACE FUNCTION raise_bound(sub integer, bound bigint, only_fresh boolean, most bigint)
RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN least(most, (
        SELECT r.seq FROM (
            SELECT q.seq, q.key_hash, q.state,
                   row_number() OVER (ORDER BY q.seq ROWS UNBOUNDED PRECEDING) AS place
            FROM queue q WHERE q.subscription = sub AND q.seq >= bound) r
        WHERE r.key_hash IS NOT NULL AND (r.state = 'fresh' OR NOT only_fresh) OR r.place > 20000
        LIMIT 1));
END $$;

-- For each locked key, the first row that is in the way: one that is neither locked nor in a recent
-- claim of the relay. The answer maps the key to a pair, [seq, is_stuck]. Stuck means retrying, failed
-- or in one of the relay's slow claims. This must be a single statement. With one for each state, a
-- row that changed its state in between could be missed.
CREATE OR REPLACE FUNCTION find_blockers(sub integer, want demand, mark bookmark, locked tid[])
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    last bigint := (SELECT max(q.seq) FROM queue q WHERE q.ctid = ANY (locked));
    -- If few rows come before the locked ones, reading them all costs less than a look for each key.
    near boolean := last - mark.lowest < 8 * cardinality(locked);
BEGIN
    RETURN (
        SELECT jsonb_object_agg(f.key_hash, f.first) FROM (
            -- Arrays compare by their first element, so this keeps the pair with the lowest seq.
            SELECT b.key_hash, min(ARRAY[
                b.seq, (b.state IN ('due', 'failed') OR b.claim = ANY (want.slow) IS TRUE)::integer
            ]) AS first FROM (
                (SELECT q.key_hash, q.seq, q.state, q.claim FROM queue q
                 WHERE near AND q.subscription = sub AND q.seq BETWEEN mark.lowest AND last
                   AND q.key_hash IS NOT NULL AND (q.claim = ANY (want.recent)) IS NOT TRUE
                   AND q.ctid NOT IN (SELECT unnest(locked))
                 ORDER BY q.seq)
                UNION ALL
                SELECT k.key_hash, r.seq, k.state, r.claim FROM (
                    SELECT DISTINCT c.key_hash, 'fresh'::delivery_state AS state, mark.floor AS bound
                    FROM queue c WHERE c.ctid = ANY (locked)
                    UNION ALL
                    SELECT u.key_hash, unnest('{ready,due,behind,failed}'::delivery_state[]), mark.lowest
                    FROM keys_to_check(sub, locked, 'ready', mark.lowest) u) k,
                LATERAL (
                    SELECT r.seq, r.claim FROM key_rows(sub, k.key_hash, k.state) r
                    WHERE r.seq BETWEEN k.bound AND last
                      AND (r.claim = ANY (want.recent)) IS NOT TRUE
                      AND r.tid NOT IN (SELECT unnest(locked))
                    LIMIT 1) r
                WHERE NOT near) b
            GROUP BY 1) f);
END $$;

-- Those of the locked rows that key order lets go. `blocked` has the others that are still in their
-- lines, as JSON: a Blocked for each flow.
CREATE OR REPLACE FUNCTION in_key_order(
    who claimant, want demand, INOUT mark bookmark, INOUT locked tid[], top bigint, OUT blocked json
) LANGUAGE plpgsql AS $$
DECLARE
    sub integer := who.subscription;
    -- A writer may have committed since the claim began, with a row that goes before ours.
    unseen bigint := unseen_from(mark, pg_current_snapshot());
    outbox record;
    blockers jsonb;
BEGIN
    -- A backfill adds rows with old seqs. Keys that may still get such a row are put off.
    -- Rows that it has already added may lie below `lowest`, so that is set back to 0.
    SELECT s.epoch, b AS job INTO outbox
    FROM subscription s JOIN backfill b ON b.subscription = s.id WHERE s.id = sub;
    IF (outbox.job).began_at IS NOT NULL THEN
        locked := put_off_for(outbox.job, locked);
    END IF;
    mark.floor := raise_bound(sub, least(mark.floor, unseen), true, top + 1);
    mark.lowest := CASE WHEN (outbox.job).began_at IS NULL AND outbox.epoch = mark.epoch
        THEN raise_bound(sub, least(mark.lowest, unseen), false, mark.floor) ELSE 0 END;

    blockers := find_blockers(sub, want, mark, locked);
    IF blockers IS NULL THEN
        RETURN;
    END IF;
    WITH judged AS MATERIALIZED (
        SELECT q.ctid AS tid, q.seq, q.topic, q.tenant, CASE
            WHEN (q.seq > (blockers -> q.key_hash::text -> 0)::bigint) IS NOT TRUE THEN 'free'
            WHEN q.state = 'behind' THEN 'parked'
            WHEN blockers -> q.key_hash::text ->> 1 = '1' THEN 'stuck'
            WHEN q.ready_at > now() - make_interval(secs => who.grace) THEN 'young'
            ELSE 'old' END AS verdict
        FROM queue q WHERE q.ctid = ANY (locked))
    SELECT (SELECT array_agg(j.tid) FROM judged j WHERE j.verdict = 'free'), (
        SELECT json_agg(f.flow) FROM (
            SELECT json_build_array(
                j.topic, j.tenant, count(*) FILTER (WHERE j.verdict = 'young'),
                coalesce(array_agg(j.seq) FILTER (WHERE j.verdict = 'old'), '{}'),
                coalesce(array_agg(j.seq) FILTER (WHERE j.verdict = 'stuck'), '{}')) AS flow
            FROM judged j WHERE j.verdict NOT IN ('free', 'parked') GROUP BY j.topic, j.tenant) f)
    INTO locked, blocked;
END $$;
