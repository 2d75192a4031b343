-- Cancelling and replacing. They run in the application's transaction, which may stay open for
-- long and have any isolation level. So they keep no lock that a relay would wait for.

-- A relay's commits do not wait for the disk, so a crash or a failover can erase a claim whose rows
-- were published. Both also empty these unlogged tables: no claim made since this time is lost.
CREATE OR REPLACE FUNCTION steady_since() RETURNS SETOF timestamptz LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT least((SELECT max(i.at) FROM installed i), (SELECT b.began_at FROM boot b), now());
END;

-- The done entries that may name a seq of this stretch, which lies within one block. Under a light
-- load a block has an entry for each delivery, and the others are left out within the index. The
-- order leaves that index as the only one that can serve.
CREATE OR REPLACE FUNCTION entries_near(low bigint, high bigint) RETURNS TABLE (
    tid tid, subscription integer, at timestamptz, first bigint, outcome outcome, tried boolean,
    ids uuid[], seqs bigint[]
) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT d.ctid, d.subscription, d.at, d.first, d.outcome, d.tried, d.ids, d.seqs FROM done d
    WHERE d.block BETWEEN block_of(low) AND block_of(low) AND d.first <= high AND d.last >= low
    ORDER BY d.block;
END;

-- Lock a record, its deliveries and its done entries, and say where it and its deliveries are. The
-- seq is NULL if there is no such record. Raises AO020 if a publish of it may have started, or it
-- was erased, and AO021 if it is being pruned.
CREATE OR REPLACE FUNCTION lock_unsent(record_id uuid, OUT its_seq bigint, OUT tids tid[])
LANGUAGE plpgsql AS $$
DECLARE
    too_late boolean;
    tried boolean;
    known boolean;
BEGIN
    LOOP
        SELECT l.seq, l.tried OR l.erased OR l.replay > 0 INTO its_seq, too_late
        FROM log l WHERE l.id = record_id FOR UPDATE;
        -- If the lock was a replace's, the row that it wrote is in the next snapshot only.
        EXIT WHEN FOUND OR NOT EXISTS (SELECT FROM log l WHERE l.id = record_id);
    END LOOP;
    IF its_seq IS NULL THEN
        RETURN;
    END IF;

    -- The range and the order leave the primary key as the only index that can serve this.
    SELECT array_agg(r.tid), count(*) > 0, too_late OR bool_or(r.tried) IS TRUE
    INTO tids, known, too_late FROM (
        SELECT q.ctid AS tid,
               q.claim IS NOT NULL OR q.tried
                   OR q.ready_at < (SELECT * FROM steady_since()) AS tried
        FROM queue q
        WHERE NOT too_late AND q.subscription = ANY (ARRAY(SELECT * FROM every_subscription()))
          AND q.seq BETWEEN its_seq AND its_seq AND q.id = record_id
        ORDER BY q.subscription, q.seq FOR UPDATE) r;
    -- Pruning passes over a locked entry, and so never waits for the record. If it was here first,
    -- it may be waiting for the record now.
    FOR tried IN
        WITH entry AS MATERIALIZED (
            SELECT d.at, d.first, d.subscription FROM entries_near(its_seq, its_seq) d
            WHERE NOT too_late AND its_seq = ANY (d.seqs) AND record_id = ANY (d.ids))
        SELECT (SELECT d.tried FROM done d
                WHERE (d.at, d.first, d.subscription) = (e.at, e.first, e.subscription)
                FOR KEY SHARE SKIP LOCKED)
        FROM entry e
    LOOP
        IF tried IS NULL THEN
            RAISE SQLSTATE 'AO021';
        END IF;
        known := true;
        too_late := too_late OR tried;
    END LOOP;
    IF too_late OR NOT known THEN
        RAISE SQLSTATE 'AO020';
    END IF;
END $$;

-- Take a record's deliveries out of the queue, unless it is too late. With `forget` the record goes
-- too, so that its id is free. NULL if there is no such record.
CREATE OR REPLACE FUNCTION withdraw(
    record_id uuid, forget boolean, at_home boolean = require_home()
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    its_seq bigint;
    tids tid[];
BEGIN
    LOOP
        -- Only an error gives locks back, and a claimed row must be free for its settle.
        BEGIN
            SELECT * INTO its_seq, tids FROM lock_unsent(record_id);
            EXIT;
        EXCEPTION
            WHEN SQLSTATE 'AO020' THEN RETURN false;
            WHEN SQLSTATE 'AO021' THEN PERFORM pg_sleep(0.005);
        END;
    END LOOP;
    IF its_seq IS NULL THEN
        RETURN NULL;
    END IF;

    -- Not remove(): its unpark() needs READ COMMITTED, and locks a row that a relay may hold.
    WITH gone AS (
        DELETE FROM queue q WHERE q.ctid = ANY (tids) RETURNING q.subscription, q.key_hash
    ), noted AS (
        INSERT INTO done (subscription, outcome, tried, block, first, last, count, ids, seqs)
        SELECT g.subscription, 'cancelled', false, block_of(its_seq), its_seq, its_seq, 1,
               ARRAY[record_id], ARRAY[its_seq]
        FROM (
            -- A delivery that ended untried, as by a skip, could otherwise be sent after all.
            SELECT subscription FROM gone
            UNION
            SELECT d.subscription + 0 FROM entries_near(its_seq, its_seq) d
            WHERE its_seq = ANY (d.seqs) AND record_id = ANY (d.ids)
            GROUP BY 1 HAVING bool_and(d.outcome <> 'cancelled')) g
        WHERE NOT forget
    )
    INSERT INTO recheck (subscription, key_hash, turn)
    SELECT g.subscription, g.key_hash, next_seq() FROM gone g WHERE g.key_hash IS NOT NULL;
    IF FOUND THEN
        PERFORM wake();
    END IF;
    IF forget THEN
        DELETE FROM log l WHERE l.id = record_id;
    END IF;
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION cancel(id uuid) RETURNS boolean
LANGUAGE sql RETURN withdraw(id, false) IS TRUE;

-- write_one, in place of the record that has this id. Returns 1 if it was written.
CREATE OR REPLACE FUNCTION replace_one(
    id text, topic text, tenant text, key text, content_type text, headers text, payload bytea,
    deliver_at text, expires_at text, at_home boolean = require_home()
) RETURNS integer LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    -- It goes round again if another transaction wrote the absent id meanwhile.
    WHILE withdraw(id::uuid, true) IS NOT FALSE LOOP
        IF write_one(id, topic, tenant, key, content_type, headers, payload, deliver_at,
                     expires_at) = 1 THEN
            RETURN 1;
        END IF;
    END LOOP;
    RETURN 0;
END $$;

-- Not as `writing`, which would override the application's own lock_timeout.
CALL pin_plans('{withdraw}', writing => false);
