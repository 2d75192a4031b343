-- What became of leased rows. All of it is safe to repeat: a row changes only under its claim.

-- Remove acknowledged rows, and forget the claims that have no others left. Returns how many rows.
-- Rows with consecutive seqs are named together, as a stretch. `done` is three arrays of equal length:
-- the first seq of each stretch, the last seq of each, and the claim of each.
CREATE OR REPLACE FUNCTION acknowledge(
    sub integer, done bigint[], finished bigint[], floor bigint, lowest bigint
) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    removed integer := remove(sub, done[1:1], done[3:3], 'delivered', floor, NULL, done[2:2], lowest);
BEGIN
    DELETE FROM claim c WHERE c.token = ANY (finished);
    RETURN removed;
END $$;

-- Add a failure to a delivery's list. The list keeps the very first failure, and the latest 20.
CREATE OR REPLACE FUNCTION with_failure(failures jsonb, outcome text, error text, code jsonb)
RETURNS jsonb LANGUAGE sql STABLE
RETURN CASE WHEN jsonb_array_length(failures) > 20 THEN failures - 1 ELSE coalesce(failures, '[]') END
    || jsonb_build_object('at', now(), 'outcome', outcome, 'error', error, 'code', code);

-- `returned` is a JSON array of Returned, in seq order. Returns the seqs that were still held.
CREATE OR REPLACE FUNCTION give_back(sub integer, returned json, floor bigint, lowest bigint)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    seqs bigint[];
    keys bigint[];
BEGIN
    WITH back AS MATERIALIZED (
        SELECT r.*, CASE WHEN r.state IN ('ready', 'due') THEN next_seq() END AS turn
        FROM json_to_recordset(returned) r(
            seq bigint, claim bigint, state delivery_state, wait float8, firm boolean,
            tried boolean, charged boolean, timed_out boolean, error text, code jsonb,
            failure text)
    ), changed AS (
        UPDATE queue q
        SET claim = NULL, state = b.state, turn = coalesce(b.turn, q.turn), due_is_firm = b.firm,
            due = CASE b.state WHEN 'due' THEN now() + make_interval(secs => b.wait) END,
            tried = q.tried OR b.tried,
            attempts = q.attempts + (b.charged AND q.attempts < 2147483646)::integer,
            timeouts = least(q.timeouts + b.timed_out::integer, 100),
            -- A publish that ended and left its relay alive clears the record of suspicion.
            deaths = CASE WHEN b.error IS NULL THEN q.deaths ELSE 0 END,
            first_failed_at = coalesce(
                q.first_failed_at, CASE WHEN b.charged OR b.firm THEN now() END),
            failed_at = CASE WHEN b.error IS NULL THEN q.failed_at ELSE now() END,
            last_error = coalesce(b.error, q.last_error),
            failures = CASE WHEN b.failure IS NULL THEN q.failures
                            ELSE with_failure(q.failures, b.failure, b.error, b.code) END
        FROM back b, place_of(sub, b.seq) tid WHERE q.ctid = tid AND q.claim = b.claim
        RETURNING q.seq, q.key_hash, q.state
    )
    SELECT array_agg(c.seq), array_agg(c.key_hash) FILTER (WHERE c.state = 'behind')
    INTO seqs, keys FROM changed c;
    PERFORM unpark(sub, keys, floor, lowest), wake_relays();
    RETURN seqs;
END $$;

-- End a batch of the deliveries whose time is up. A relay ends those that it holds by itself.
-- Nothing expires before `not_before`. Returns, as JSON, how many there were of each flow.
CREATE OR REPLACE FUNCTION expire(
    admitted boolean, sub integer, floor bigint, not_before timestamptz = '-infinity'
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    began boolean := begin_relay_work();
    seqs bigint[];
    flows json;
BEGIN
    WITH late AS MATERIALIZED (
        SELECT q.seq, q.topic, q.tenant FROM queue q
        WHERE q.subscription = sub AND q.expires_at BETWEEN not_before AND now() AND q.claim IS NULL
        ORDER BY q.expires_at LIMIT 2000 FOR UPDATE SKIP LOCKED
    )
    SELECT ARRAY(SELECT l.seq FROM late l), array_to_json(ARRAY(
        SELECT json_build_array(count(*), l.topic, nullif(l.tenant, ''))
        FROM late l GROUP BY l.topic, l.tenant))
    INTO seqs, flows;
    PERFORM remove(sub, seqs, NULL, 'expired', floor);
    RETURN flows;
END $$;

-- `notes` is a JSON array of FlowNote, sorted by flow: what the relay now thinks of each flow.
CREATE OR REPLACE FUNCTION note_flows(sub integer, me bigint, notes json) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    note record;
BEGIN
    FOR note IN
        SELECT * FROM json_to_recordset(notes) n(
            topic text, tenant text, kind text, error text, rest float8, recovered boolean)
    LOOP
        IF note.kind IS NULL THEN
            DELETE FROM trouble t
            WHERE (t.topic, t.tenant, t.subscription, t.relay) = (note.topic, note.tenant, sub, me);
        ELSE
            INSERT INTO trouble (subscription, topic, tenant, relay, kind, error)
            VALUES (sub, note.topic, note.tenant, me, note.kind, note.error)
            ON CONFLICT (topic, tenant, subscription, relay)
            DO UPDATE SET kind = excluded.kind, error = excluded.error;
        END IF;
        IF note.rest > 0 THEN
            INSERT INTO rest AS r (subscription, topic, tenant, until, turn)
            VALUES (sub, note.topic, note.tenant, now() + make_interval(secs => note.rest), next_seq())
            ON CONFLICT (subscription, topic, tenant)
            DO UPDATE SET until = greatest(r.until, excluded.until), turn = excluded.turn;
        END IF;
        IF note.recovered THEN
            -- The outage was not these records' fault, so they need not sit out their backoff.
            UPDATE queue q SET due = now(), turn = next_seq() WHERE q.ctid = ANY (ARRAY(
                SELECT r.ctid FROM queue r
                WHERE r.subscription = sub AND r.state BETWEEN 'due' AND 'due'
                  AND r.topic = note.topic AND r.tenant = note.tenant
                  AND r.attempts > 0 AND NOT r.due_is_firm
                ORDER BY r.state, r.topic, r.tenant, r.turn
                LIMIT 20000 FOR NO KEY UPDATE SKIP LOCKED));
        END IF;
    END LOOP;
    PERFORM wake_relays();
END $$;

-- Returns, as JSON, how many rows were acknowledged and which were given back.
CREATE OR REPLACE FUNCTION settle(
    admitted boolean, sub integer, me bigint, known_boot text, floor bigint,
    done bigint[], finished bigint[], returned text, dropped text, notes text, lowest bigint = 0
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    began boolean := begin_relay_work();
    given_back bigint[];
    acknowledged integer;
BEGIN
    -- A failover may have undone earlier settles. The finished claims would then still hold rows, so
    -- they must stay for the heartbeat to free. Right after one, either value compared can be NULL.
    IF (known_boot = (SELECT * FROM incarnation())) IS NOT TRUE THEN
        finished := '{}';
    END IF;
    IF returned <> '[]' THEN
        given_back := give_back(sub, returned::json, floor, lowest);
    END IF;
    IF dropped <> '[]' THEN
        UPDATE queue q SET failures = with_failure(q.failures, d.failure, d.reason, d.code)
        FROM json_to_recordset(dropped::json) d(
                 seq bigint, claim bigint, failure text, reason text, code jsonb),
             place_of(sub, d.seq) tid
        WHERE d.failure IS NOT NULL AND q.ctid = tid AND q.claim = d.claim;
        PERFORM remove(sub, array_agg(d.seq), array_agg(d.claim), d.outcome, floor, d.reason,
                       lowest => lowest, code => d.code)
        FROM json_to_recordset(dropped::json) d(
            seq bigint, claim bigint, outcome outcome, reason text, code jsonb)
        GROUP BY d.outcome, d.reason, d.code;
    END IF;
    acknowledged := acknowledge(sub, done, finished, floor, lowest);
    IF notes <> '[]' THEN
        PERFORM note_flows(sub, me, notes::json);
    END IF;
    RETURN json_build_object('acknowledged', acknowledged, 'given_back', given_back);
END $$;

CALL pin_plans('{settle, expire}', writing => true);
