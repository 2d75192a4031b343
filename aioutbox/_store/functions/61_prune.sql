-- Pruning goes through the done entries in small batches. Under an old snapshot, those that it has
-- deleted stay in the index. So each batch returns `floors`, a JSON object that says for each
-- subscription where the next batch may begin.

-- Delete these entries, and each of their records that then has no delivery left, waiting or done.
-- Returns how many records. "IN" stands where it becomes a lookup in a hash table, and not a join.
CREATE OR REPLACE FUNCTION forget(entries tid[]) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    pruned integer;
BEGIN
    WITH expired AS (
        DELETE FROM done d WHERE d.ctid = ANY (entries)
        RETURNING d.subscription, d.tried, d.outcome, d.ids, d.seqs
    ), named AS MATERIALIZED (
        SELECT l.ctid AS tid, l.id, l.seq, l.replays, l.created_at, l.topic, e.subscription,
               e.tried AND NOT l.tried AS newly_tried, e.outcome = 'cancelled' AS cancelled
        FROM (SELECT subscription, tried, outcome, unnest(ids) AS id, unnest(seqs) AS seq FROM expired) e,
             log l
        WHERE l.id = e.id AND (e.seq = l.seq OR e.seq = ANY (l.replays))
    ), places AS NOT MATERIALIZED (
        SELECT n.id, n.seq FROM named n
        UNION ALL
        SELECT n.id, unnest(n.replays) FROM named n WHERE n.replays IS NOT NULL
    ), stretches AS MATERIALIZED (
        -- One look for each block costs far less than one for each record.
        SELECT min(p.seq) AS first, max(p.seq) AS last FROM places p GROUP BY block_of(p.seq)
    ), remaining AS MATERIALIZED (
        SELECT near.id, near.tried FROM (
            SELECT unnest(d.ids), unnest(d.seqs), d.tried FROM stretches s, entries_near(s.first, s.last) d
            WHERE d.tid NOT IN (SELECT unnest(entries))
            UNION ALL
            SELECT q.id, q.seq, false FROM unnest(subscription_ids()) sub, stretches s, LATERAL (
                SELECT id, seq FROM queue WHERE subscription = sub AND seq BETWEEN s.first AND s.last
                ORDER BY seq) q
        ) near (id, seq, tried)
        WHERE ((near.id, near.seq) IN (SELECT * FROM places)) IS TRUE
    ), spared AS MATERIALIZED (
        SELECT * FROM named n WHERE (n.id IN (SELECT r.id FROM remaining r)) IS TRUE
    ), marked AS (
        -- A spared record must still refuse a cancel, or stay cancelled.
        UPDATE log l SET tried = l.tried OR m.tried, cancelled = l.cancelled OR m.cancelled
        FROM (SELECT s.tid, bool_or(s.newly_tried) AS tried, bool_or(s.cancelled) AS cancelled
              FROM spared s
              WHERE s.cancelled OR s.newly_tried AND s.id NOT IN (SELECT r.id FROM remaining r WHERE r.tried)
              GROUP BY s.tid) m
        WHERE l.ctid = m.tid
    ), noted AS (
        -- A backfill must not give it a second time.
        INSERT INTO forgotten AS f (subscription, until)
        SELECT s.subscription, max(s.created_at) FROM spared s GROUP BY 1
        ON CONFLICT (subscription) DO UPDATE SET until = greatest(f.until, excluded.until)
    ), noted_for_sharing AS (
        UPDATE shared_topic t
        SET forgotten_by = ARRAY(SELECT unnest(t.forgotten_by) UNION SELECT unnest(f.subs))
        FROM (SELECT s.topic, array_agg(DISTINCT s.subscription) AS subs FROM spared s GROUP BY 1) f
        WHERE t.topic = f.topic COLLATE "C" AND NOT t.forgotten_by @> f.subs
    )
    DELETE FROM log l WHERE l.ctid = ANY (ARRAY(
        SELECT n.tid FROM named n WHERE n.id NOT IN (SELECT r.id FROM remaining r)));
    GET DIAGNOSTICS pruned = ROW_COUNT;
    RETURN pruned;
END $$;

-- Forget the oldest of the deliveries that became done before their subscription's cutoff. `pruned`
-- counts records, and is NULL when there is no batch. With `sharing`, those of shared topics are kept.
CREATE OR REPLACE FUNCTION prune_before(
    owners integer[], cutoffs timestamptz[], sharing boolean, INOUT floors text, OUT pruned integer
) LANGUAGE plpgsql AS $$
DECLARE
    room integer := 2000;
    known jsonb := floors::jsonb;
    needed_since timestamptz;
    oldest timestamptz[];
    entry record;
    entries tid[];
BEGIN
    -- One at a time: two would each spare a record for the entry that the other is deleting.
    PERFORM require_read_committed(), pg_advisory_xact_lock(1634299768, gate());
    PERFORM abandon();
    DELETE FROM shared_topic t
    WHERE t.until < least(now(), (SELECT min(b.began_at) FROM backfill b));
    -- A delivery is done after its record was written, so an earlier one is of no use to a backfill.
    needed_since := (SELECT min(least(b.began_at, owed_since(b))) FROM backfill b
                     WHERE b.began_at IS NOT NULL);
    -- Only the subscriptions that have something to prune go on, and share the batch.
    SELECT array_agg(c.sub), array_agg(c.cutoff), array_agg(d.at),
           known || coalesce(jsonb_object_agg(c.sub, d.at), '{}')
    INTO owners, cutoffs, oldest, floors FROM (
        SELECT c.sub, least(c.cutoff, needed_since, (
            SELECT min(t.since) FROM shared_topic t
            WHERE sharing AND t.until > now() AND takes_topic(s, t.topic))) AS cutoff
        FROM unnest(owners, cutoffs) c(sub, cutoff) LEFT JOIN subscription s ON s.id = c.sub
        OFFSET 0) c, LATERAL (
        SELECT at FROM done WHERE subscription = c.sub AND at < c.cutoff
          AND at >= coalesce((known ->> c.sub::text)::timestamptz, '-infinity')
        ORDER BY at LIMIT 1) d;

    -- An open cancel locks its record's entries, so the record's own lock is never waited for.
    -- A loop locks little more than it takes.
    FOR entry IN
        SELECT d.ctid AS tid, d.count FROM (
            SELECT o.tid FROM unnest(owners, oldest, cutoffs) c(sub, oldest, cutoff), LATERAL (
                SELECT ctid AS tid, at FROM done
                WHERE subscription = c.sub AND at >= c.oldest AND at < c.cutoff
                ORDER BY at LIMIT 1 + room / cardinality(owners)) o
            ORDER BY o.at) o, done d
        WHERE d.ctid = o.tid FOR UPDATE OF d SKIP LOCKED
    LOOP
        entries := entries || entry.tid;
        room := room - entry.count;
        EXIT WHEN room <= 0;
    END LOOP;
    IF entries IS NOT NULL THEN
        pruned := forget(entries);
    END IF;
END $$;

-- An operator's pruning: one retention for all.
CREATE OR REPLACE FUNCTION prune(retention_seconds float8, INOUT floors text = '{}', OUT pruned integer)
LANGUAGE plpgsql AS $$
DECLARE
    owners integer[] := subscription_ids();
    cutoff timestamptz := now() - make_interval(secs => retention_seconds);
BEGIN
    SELECT * INTO floors, pruned
    FROM prune_before(owners, array_fill(cutoff, ARRAY[cardinality(owners)]), false, floors);
END $$;

-- A relay's pruning: each subscription by its own retention, and records that none took by the
-- longest. `given` is what the relay of `its_name` was told. An application goes by the longer of
-- that and the stored one, since a later start may have raised it, or a failover undone its own.
CREATE OR REPLACE FUNCTION prune_by_retention(
    admitted boolean, its_name text, given float8, is_application boolean,
    INOUT floors text, OUT pruned integer, OUT shortest float8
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
    SELECT * INTO floors, pruned FROM prune_before(owners, cutoffs, true, floors);
END $$;

CALL pin_plans('{prune, prune_by_retention}', writing => true);
