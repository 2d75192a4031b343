-- Forget a small batch of the deliveries that became done before their subscription's cutoff, and
-- each record that then has none left, waiting or done. Returns how many records, or NULL when there
-- is no batch. With `sharing`, the records of shared topics are kept.
CREATE OR REPLACE FUNCTION prune_before(owners integer[], cutoffs timestamptz[], sharing boolean)
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    needed_since timestamptz;
    were_cancelled boolean[];
    ids uuid[];
    seqs bigint[];
    subs integer[];
    were_tried boolean[];
    pruned integer;
BEGIN
    -- One at a time: two would each spare a record for the entry that the other is deleting.
    PERFORM require_read_committed(), pg_advisory_xact_lock(1634299768, gate());
    PERFORM abandon();
    DELETE FROM shared_topic t
    WHERE t.until < least(now(), (SELECT min(b.began_at) FROM backfill b));
    -- A delivery is done after its record was written, so an earlier one is of no use to a backfill.
    needed_since := (SELECT min(least(b.began_at, owed_since(b))) FROM backfill b
                     WHERE b.began_at IS NOT NULL);
    cutoffs := ARRAY(
        SELECT least(c.cutoff, needed_since, (
            SELECT min(t.since) FROM shared_topic t
            WHERE sharing AND t.until > now()
              AND (t.topic ~ (SELECT * FROM takes(c.sub))) IS NOT FALSE))
        FROM unnest(owners, cutoffs) c(sub, cutoff));
    -- An open cancel locks its record's entries, so the record's own lock is never waited for.
    WITH expired AS (
        DELETE FROM done d WHERE d.ctid = ANY (ARRAY(
            SELECT f.tid FROM (
                SELECT o.ctid AS tid, sum(o.count) OVER (ORDER BY o.at ROWS UNBOUNDED PRECEDING)
                                      - o.count AS before
                FROM unnest(owners, cutoffs) c(sub, cutoff), LATERAL (
                    SELECT ctid, at, count FROM done WHERE subscription = c.sub AND at < c.cutoff
                    ORDER BY at LIMIT 1 + 1000 / cardinality(owners) FOR UPDATE SKIP LOCKED) o) f
            WHERE f.before < 1000))
        RETURNING d.subscription, d.tried, d.outcome, d.ids, d.seqs
    )
    SELECT array_agg(u.id), array_agg(u.seq), array_agg(e.subscription), array_agg(e.tried),
           array_agg(e.outcome = 'cancelled')
    INTO ids, seqs, subs, were_tried, were_cancelled
    FROM expired e, unnest(e.ids, e.seqs) u(id, seq);
    IF ids IS NULL THEN
        RETURN NULL;
    END IF;

    WITH named AS MATERIALIZED (
        SELECT l.ctid AS tid, l.id, l.seq || l.replays AS seqs, l.created_at, l.topic, u.sub,
               u.tried AND NOT l.tried AS newly_tried, u.cancelled
        FROM unnest(ids, seqs, subs, were_tried, were_cancelled) u(id, seq, sub, tried, cancelled), log l
        WHERE l.id = u.id AND u.seq = ANY (l.seq || l.replays)
    ), remaining AS MATERIALIZED (
        SELECT unnest(d.ids) AS id, d.tried FROM done d WHERE d.block = ANY (ARRAY(
            SELECT DISTINCT block_of(s) FROM named, unnest(named.seqs) s))
    ), judged AS MATERIALIZED (
        SELECT n.*, n.id IN (SELECT r.id FROM remaining r)
            OR (SELECT true FROM deliveries_of(n.id, n.seqs) LIMIT 1) IS NOT NULL AS spared
        FROM named n
    ), marked AS (
        -- A spared record must still refuse a cancel, or stay cancelled.
        UPDATE log l SET tried = l.tried OR m.tried, cancelled = l.cancelled OR m.cancelled
        FROM (SELECT j.tid, bool_or(j.newly_tried) AS tried, bool_or(j.cancelled) AS cancelled
              FROM judged j
              WHERE j.spared AND (j.cancelled OR j.newly_tried
                                  AND j.id NOT IN (SELECT r.id FROM remaining r WHERE r.tried))
              GROUP BY j.tid) m
        WHERE l.ctid = m.tid
    ), noted AS (
        -- A backfill must not give it a second time.
        INSERT INTO forgotten AS f (subscription, until)
        SELECT j.sub, max(j.created_at) FROM judged j WHERE j.spared GROUP BY 1
        ON CONFLICT (subscription) DO UPDATE SET until = greatest(f.until, excluded.until)
    ), noted_for_sharing AS (
        UPDATE shared_topic t
        SET forgotten_by = ARRAY(SELECT unnest(t.forgotten_by) UNION SELECT unnest(f.subs))
        FROM (SELECT j.topic, array_agg(DISTINCT j.sub) AS subs FROM judged j WHERE j.spared
              GROUP BY 1) f
        WHERE t.topic = f.topic COLLATE "C" AND NOT t.forgotten_by @> f.subs
    )
    DELETE FROM log l WHERE l.ctid = ANY (ARRAY(SELECT j.tid FROM judged j WHERE NOT j.spared));
    GET DIAGNOSTICS pruned = ROW_COUNT;
    RETURN pruned;
END $$;

-- An operator's pruning: one retention for all.
CREATE OR REPLACE FUNCTION prune(retention_seconds float8) RETURNS integer LANGUAGE sql
BEGIN ATOMIC
    SELECT prune_before(array_agg(sub), array_agg(now() - make_interval(secs => retention_seconds)), false)
    FROM unnest(subscription_ids()) sub;
END;

-- A relay's pruning: each subscription by its own retention, and records that none took by the
-- longest. `given` is what the relay of `its_name` was told. An application goes by the longer of
-- that and the stored one, since a later start may have raised it, or a failover undone its own.
CREATE OR REPLACE FUNCTION prune_by_retention(
    admitted boolean, its_name text, given float8, is_application boolean,
    OUT pruned integer, OUT shortest float8
) LANGUAGE plpgsql AS $$
DECLARE
    owners integer[];
    cutoffs timestamptz[];
BEGIN
    SELECT array_agg(k.sub), array_agg(now() - make_interval(secs => k.seconds)), min(k.seconds)
    INTO owners, cutoffs, shortest FROM (
        SELECT sub, CASE
            WHEN s.id IS NULL THEN coalesce(r.retention, (SELECT retention FROM setting))
            WHEN s.name <> its_name THEN s.retention
            WHEN is_application THEN greatest(given, s.retention)
            ELSE coalesce(given, s.retention) END AS seconds
        FROM unnest(subscription_ids()) sub
        LEFT JOIN subscription s ON s.id = sub LEFT JOIN removed_subscription r ON r.id = sub) k
    WHERE k.seconds < 'Infinity';
    pruned := prune_before(owners, cutoffs, true);
END $$;

CALL pin_plans('{prune_before, prune_by_retention}', writing => true);
