-- name: written
-- If we can see a row whose transaction is still in progress, then we wrote it, perhaps in a
-- savepoint. pg_xact_status() needs a 64-bit id, and xmin has only 32 bits. A savepoint's id is never
-- below its transaction's, so we add xmin's distance from our own id to that id.
SELECT coalesce(json_agg(json_build_object(
    'id', l.id, 'topic', l.topic, 'payload', encode(l.payload, 'hex'), 'key', l.key,
    'headers', l.headers, 'content_type', l.content_type, 'tenant', l.tenant,
    'deliver_at', l.deliver_at, 'expires_at', l.expires_at
) ORDER BY l.seq), '[]')::text
FROM {schema}.log l,
     LATERAL (SELECT pg_current_xact_id_if_assigned()::text::bigint) AS own (id),
     LATERAL (SELECT (l.xmin::text::bigint - own.id) & 4294967295) AS later (distance)
WHERE ($1::boolean OR CASE WHEN l.created_at >= now() AND later.distance < 2147483648
       THEN pg_xact_status((own.id + later.distance)::text::xid8) = 'in progress' END)
  AND NOT EXISTS (SELECT FROM {schema}.done d WHERE d.block = {schema}.block_of(l.seq)
                  AND d.outcome = 'cancelled' AND l.seq = ANY (d.seqs))

-- name: with_tables_locked
-- Runs {steps} in the outbox's schema, while no relay can change {tables}.
-- A block takes no parameters, so the schema's name comes in hexadecimal, which needs no quoting.
-- A relay locks the tables in another order, which could deadlock with us. So we wait only briefly
-- for each table. If a wait fails, we release all of them and try again.
DO $$
DECLARE
    home regnamespace := quote_ident(convert_from(decode('{schema_hex}', 'hex'), 'UTF8'));
    tables regclass[] := ARRAY(SELECT home || '.' || unnest(ARRAY[{tables}]));
    usual_wait text := current_setting('lock_timeout');
    usual_path text := current_setting('search_path');
    give_up_at timestamptz := clock_timestamp() + interval '5 s';
BEGIN
    SET LOCAL lock_timeout = '50ms';
    LOOP
        BEGIN
            EXECUTE 'LOCK ' || array_to_string(tables, ', ') || ' IN EXCLUSIVE MODE';
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            IF clock_timestamp() > give_up_at THEN
                RAISE lock_not_available USING MESSAGE = 'The outbox was left as it is, because '
                    'another transaction has changed it and is still open. End that one first.';
            END IF;
        END;
    END LOOP;
    PERFORM set_config('search_path', home || ', pg_temp', true);
    {steps}
    PERFORM set_config('lock_timeout', usual_wait, true), set_config('search_path', usual_path, true);
END $$

-- name: clear
DECLARE
    emptied regclass;
BEGIN
    FOREACH emptied IN ARRAY tables LOOP
        EXECUTE 'DELETE FROM ' || emptied;
    END LOOP;
END;

-- name: advance
DECLARE
    span interval := make_interval(secs => {seconds});
    present timestamptz := clock_timestamp();
BEGIN
    UPDATE log SET deliver_at = greatest(present, deliver_at - span) WHERE deliver_at > present;
    UPDATE log SET expires_at = greatest(present, expires_at - span) WHERE expires_at > present;
    UPDATE queue SET due = greatest(present, due - span) WHERE due > present;
    UPDATE queue SET ready_at = greatest(present, ready_at - span) WHERE ready_at > present;
    UPDATE queue SET expires_at = greatest(present, expires_at - span) WHERE expires_at > present;
    -- A relay also counts down waits in its memory. It learns of a changed rest by its new turn,
    -- and a rest that has ended tells it not to wait for a flow's next probe or rate limit.
    UPDATE rest SET until = greatest(present, until - span),
                    turn = CASE WHEN topic <> '' THEN next_seq() END
    WHERE until > present;
    INSERT INTO rest (subscription, topic, tenant, until, turn)
    SELECT f.*, present, next_seq() FROM (
        SELECT DISTINCT subscription, topic, tenant FROM queue
        WHERE subscription IN (SELECT id FROM subscription)) f
    ON CONFLICT (subscription, topic, tenant) DO UPDATE SET turn = excluded.turn;
    -- Relays forget the next due time and expiry that they had noted.
    UPDATE subscription SET epoch = epoch + 1;
    PERFORM wake();
END;
