-- Parking and unparking need a new snapshot for each statement. The caller answers this error by
-- opening a READ COMMITTED transaction of its own.
CREATE OR REPLACE FUNCTION require_read_committed() RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE 'aioutbox needs READ COMMITTED here' USING ERRCODE = 'AO001';
    END IF;
    RETURN true;
END $$;

-- The start of each statement of a relay. If a crash undoes one, records only repeat, so it waits
-- neither for the disk nor for a standby.
CREATE OR REPLACE FUNCTION begin_relay_work() RETURNS boolean LANGUAGE sql
RETURN require_read_committed() AND set_config('synchronous_commit', 'off', true) IS NOT NULL;

-- wake(), for statements that a relay may run on its listening connection. That session may hold
-- the gate, and a session's own lock never refuses it.
CREATE OR REPLACE FUNCTION wake_relays() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE WHEN EXISTS (SELECT FROM pg_listening_channels())
                THEN pg_notify(channel(), '') IS NULL ELSE wake() END;
END $$;

-- Changes with every restart, crash, failover and restore. NULL until a heartbeat fills the table.
CREATE OR REPLACE FUNCTION incarnation() RETURNS SETOF text LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT b.token::text || b.tableoid::text || extract(epoch FROM pg_postmaster_start_time())::text
    FROM boot b;
END;

-- The last seq or turn that was drawn. After setval(..., false) only the table knows it.
CREATE OR REPLACE FUNCTION last_drawn() RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    drawn bigint := pg_sequence_last_value('queue_seq');
BEGIN
    IF drawn IS NULL THEN
        drawn := (SELECT s.last_value - 1 FROM queue_seq s);
    END IF;
    RETURN drawn;
END $$;

-- The pauses that cover a flow.
CREATE OR REPLACE FUNCTION pauses_of(sub integer, its_topic text, its_tenant text)
RETURNS SETOF pause LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT * FROM pause p
    WHERE p.topic IN ('', its_topic) AND p.tenant IN ('', its_tenant) AND p.subscription IN (-1, sub);
END;

-- The ctid of the row with this seq, or of the rows from this seq to `last`.
-- While the queue is small, a plain join or
-- ANY is planned as a scan of the whole subscription. The range and the order leave only a descent
-- of the primary key.
CREATE OR REPLACE FUNCTION place_of(sub integer, its_seq bigint, last bigint = NULL)
RETURNS SETOF tid LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT q.ctid FROM queue q
    WHERE q.subscription = sub AND q.seq BETWEEN its_seq AND coalesce(last, its_seq)
    ORDER BY q.seq;
END;

CREATE OR REPLACE FUNCTION places_of(sub integer, seqs bigint[]) RETURNS SETOF tid
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT tid FROM unnest(seqs) seq, place_of(sub, seq) tid;
END;

-- A key's undelivered rows in one state. Callers order them by seq. The range on state leaves
-- queue_key as the only index that can serve them.
CREATE OR REPLACE FUNCTION key_rows(sub integer, key bigint, its_state delivery_state)
RETURNS TABLE (tid tid, seq bigint, claim bigint, topic text, tenant text) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT q.ctid, q.seq, q.claim, q.topic, q.tenant FROM queue q
    WHERE q.key_hash = key AND q.subscription = sub AND q.state BETWEEN its_state AND its_state
    ORDER BY q.state, q.seq;
END;

-- The first state, from `first_state` on, in which the subscription has a row. Empty if it has none.
-- For many keys, finding that there is no such row is cheaper than a look for each key.
CREATE OR REPLACE FUNCTION rows_from(sub integer, first_state delivery_state, lowest bigint)
RETURNS SETOF delivery_state LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT q.state FROM queue q WHERE q.subscription = sub AND q.state >= first_state
      AND q.topic <> '' AND q.turn >= lowest
    ORDER BY q.state LIMIT 1;
END;

-- The seq of a key's first row. No row is below `lowest`, and no fresh row below `floor`.
CREATE OR REPLACE FUNCTION first_of_key(sub integer, key bigint, floor bigint, lowest bigint = 0)
RETURNS SETOF bigint LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT min((SELECT r.seq FROM key_rows(sub, key, s.state) r
                WHERE r.seq >= CASE s.state WHEN 'fresh' THEN floor ELSE lowest END LIMIT 1))
    FROM unnest('{fresh,ready,due,behind,failed}'::delivery_state[]) s(state);
END;

-- A claim finds parked rows only through an earlier row of their key. So a key whose first row is
-- parked would wait for ever. Whoever parks or removes rows calls this afterwards, in the same
-- transaction. For each key that has parked rows, it does one of three things:
--
-- - If the first row is parked, it becomes ready.
-- - Otherwise the first row is locked until the commit. Its removal then comes later, and sees
--   what was parked.
-- - If another transaction has the first row locked, the key goes into recheck.
--
-- Returns true if a row became ready, false if keys only went into recheck, and otherwise NULL.
-- If the caller removed rows, `removed` has their seqs, in the order of `keys`.
CREATE OR REPLACE FUNCTION unpark(
    sub integer, keys bigint[], floor bigint, lowest bigint, removed bigint[] = NULL
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    firsts bigint[];
    unparked boolean;
BEGIN
    SELECT array_agg(k.key), array_agg((SELECT * FROM first_of_key(sub, k.key, floor, lowest)))
    INTO keys, firsts
    FROM (SELECT g.key, max(g.seq) AS gone FROM unnest(keys, removed) g(key, seq) GROUP BY 1) k
    WHERE (SELECT cardinality(keys) < 50 OR 'behind' IN (SELECT * FROM rows_from(sub, 'behind', lowest)))
      -- Skip a key that has no parked row. After a removal, also skip a key whose first parked row
      -- is claimed, since its relay will call this when it settles. That row must come after the
      -- removed ones, or two relays that remove rows at once could each leave the work to the other.
      AND (SELECT (r.claim IS NOT NULL AND r.seq > k.gone) IS NOT TRUE
           FROM key_rows(sub, k.key, 'behind') r WHERE r.seq >= lowest LIMIT 1);
    IF keys IS NULL THEN
        RETURN NULL;
    END IF;

    WITH made_ready AS (
        UPDATE queue q SET state = 'ready', turn = next_seq()
        WHERE q.ctid = ANY (ARRAY(
            SELECT f.ctid FROM queue f
            WHERE f.ctid = ANY (ARRAY(SELECT * FROM places_of(sub, firsts)))
              AND f.state::text = 'behind' AND f.claim IS NULL
            FOR NO KEY UPDATE SKIP LOCKED))
        RETURNING q.key_hash
    ), pinned AS (
        SELECT f.key_hash FROM queue f
        WHERE f.ctid = ANY (ARRAY(SELECT * FROM places_of(sub, firsts)))
          AND (f.state::text <> 'behind' OR f.claim IS NOT NULL)
        FOR KEY SHARE SKIP LOCKED
    ), postponed AS (
        -- Waiting for the lock would let one frozen session hold up every key of this statement.
        INSERT INTO recheck (subscription, key_hash, turn)
        SELECT sub, k.key, next_seq() FROM (
            SELECT unnest(keys) EXCEPT SELECT * FROM made_ready EXCEPT SELECT * FROM pinned) k(key)
        RETURNING key_hash
    )
    SELECT CASE WHEN EXISTS (SELECT FROM made_ready) THEN true
                WHEN EXISTS (SELECT FROM postponed) THEN false END INTO unparked;
    RETURN unparked;
END $$;

-- Delete rows from the queue, note them in done, and return how many there were. A row is deleted
-- only if it is still under the claim given for it, where NULL means unclaimed. That also holds
-- after a failover, when a seq can belong to another record, because no token is used twice.
-- With `lasts`, each seq begins a stretch of rows that ends there. With no `reason`, a row that was
-- not delivered keeps its last error as the reason.
CREATE OR REPLACE FUNCTION remove(
    sub integer, seqs bigint[], claims bigint[], how outcome, floor bigint, reason text = NULL,
    lasts bigint[] = NULL, lowest bigint = 0, code jsonb = NULL
) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    removed integer;
    keys bigint[];
    keyed bigint[];
BEGIN
    WITH gone AS (
        DELETE FROM queue q
        USING unnest(seqs, lasts, claims) named(seq, last, claim),
              place_of(sub, named.seq, named.last) tid
        WHERE q.ctid = tid AND q.claim IS NOT DISTINCT FROM named.claim
        RETURNING q.id, q.seq, q.key_hash, q.failures,
                  CASE WHEN how <> 'delivered' THEN coalesce(reason, q.last_error) END AS why,
                  (how <> 'expired' AND q.claim IS NOT NULL) OR q.tried
                      OR q.ready_at < (SELECT * FROM steady_since()) AS tried
    ), noted AS (
        INSERT INTO done (subscription, outcome, code, block, reason, tried, failures,
                          first, last, count, ids, seqs)
        SELECT sub, how, code, block_of(g.seq), g.why, g.tried, g.failures,
               min(g.seq), max(g.seq), count(*), array_agg(g.id), array_agg(g.seq)
        FROM gone g
        GROUP BY 4, 5, 6, 7, CASE WHEN g.failures IS NOT NULL OR code IS NOT NULL THEN g.seq END
    )
    SELECT count(*), array_agg(g.key_hash) FILTER (WHERE g.key_hash IS NOT NULL),
           array_agg(g.seq) FILTER (WHERE g.key_hash IS NOT NULL)
    INTO removed, keys, keyed FROM gone g;
    IF keys IS NOT NULL AND unpark(sub, keys, floor, lowest, keyed) IS NOT NULL THEN
        PERFORM wake_relays();
    END IF;
    RETURN removed;
END $$;
