-- Keeping a claim within the relay's memory and within the rate limits. Both cut rows before the
-- order is checked, so a row that is cut holds up the later rows of its key like any other.

-- The rows that fit in `want.bytes`, up to the one that reaches `want.enough_bytes`. Flows get equal
-- parts, and parked rows get what is left. A large row might never fit. So if the relay allows it,
-- the first flow that would get nothing gets one row all the same. `oversize` is that row's seq.
CREATE OR REPLACE FUNCTION within_memory(want demand, INOUT locked tid[], OUT oversize bigint)
LANGUAGE plpgsql AS $$
BEGIN
    WITH in_flow AS (
        SELECT c.*, q.seq, q.size, q.state = 'behind' AS is_parked,
               row_number() OVER flow = 1 AS is_first, sum(q.size + 1) OVER flow AS flow_bytes
        FROM unnest(locked) WITH ORDINALITY c(tid, place), queue q WHERE q.ctid = c.tid
        WINDOW flow AS (PARTITION BY q.topic, q.tenant ORDER BY c.place)
    ), judged AS (
        SELECT f.*, sum(f.size) OVER so_far <= least(want.bytes, want.enough_bytes + f.size - 1) AS fits
        FROM in_flow f WINDOW so_far AS (ORDER BY f.is_parked, f.flow_bytes, f.place)
    ), let_through AS (
        SELECT j.seq FROM judged j WHERE want.oversize AND j.is_first AND NOT j.fits
        ORDER BY j.place LIMIT 1
    )
    SELECT array_agg(j.tid ORDER BY j.place), (SELECT seq FROM let_through) INTO locked, oversize
    FROM judged j WHERE j.fits OR j.seq = (SELECT seq FROM let_through);
END $$;

-- A rate limit is a clock in `rest`, which each leased row moves forward. The tenant '' stands for
-- the whole subscription. This says how many seconds the clock is ahead. A lead of more than one
-- row's time plus two bursts counts as 0. Only a slower rate, or time that stepped back, can cause it.
CREATE OR REPLACE FUNCTION clock_lead(who claimant, its_tenant text, rate float8) RETURNS float8
LANGUAGE sql RETURN coalesce((
    SELECT lead FROM rest r, date_part('epoch', r.until - clock_timestamp()) lead
    WHERE (r.subscription, r.topic, r.tenant) = (who.subscription, '', its_tenant)
      AND lead BETWEEN 0 AND 1 / rate + 2 * who.burst), 0);

CREATE OR REPLACE FUNCTION rows_allowed(who claimant, its_tenant text, rate float8) RETURNS float8
LANGUAGE sql RETURN CASE WHEN rate IS NULL THEN 'Infinity'
    ELSE 1 + (who.burst - clock_lead(who, its_tenant, rate)) * rate END;

-- The first rows that the limits allow. Two claims at once could both spend the same allowance, so
-- each takes an advisory lock, whose key names the subscription and the schema. Returns NULL if
-- another claim has the lock, or if no row is allowed.
CREATE OR REPLACE FUNCTION within_rates(who claimant, locked tid[]) RETURNS tid[]
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT pg_try_advisory_xact_lock(1634299776 + who.subscription, gate()) THEN
        RETURN NULL;
    END IF;
    RETURN (
        SELECT array_agg(t.tid) FROM (
            SELECT r.tid, row_number() OVER (ORDER BY r.place) AS of_all FROM (
                SELECT c.*, q.tenant,
                       row_number() OVER (PARTITION BY q.tenant ORDER BY c.place) AS of_tenant
                FROM unnest(locked) WITH ORDINALITY c(tid, place), queue q WHERE q.ctid = c.tid) r
            WHERE r.tenant = '' OR r.of_tenant <= rows_allowed(who, r.tenant, who.tenant_rate)) t
        WHERE t.of_all <= (SELECT rows_allowed(who, '', who.rate)));
END $$;

CREATE OR REPLACE FUNCTION advance_clocks(who claimant, leased tid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO rest (subscription, topic, tenant, until)
    SELECT who.subscription, '', c.tenant, clock_timestamp()
               + make_interval(secs => clock_lead(who, c.tenant, c.rate) + count(*) / c.rate)
    FROM queue q, LATERAL (VALUES ('', who.rate), (nullif(q.tenant, ''), who.tenant_rate)) c(tenant, rate)
    WHERE q.ctid = ANY (leased) AND c.tenant IS NOT NULL AND c.rate IS NOT NULL
    GROUP BY c.tenant, c.rate
    ON CONFLICT (subscription, topic, tenant) DO UPDATE SET until = excluded.until;
END $$;

-- As JSON, the seconds until the subscription's clock, and each line's tenant's, allows a row.
CREATE OR REPLACE FUNCTION describe_clocks(who claimant, lines flow_line[]) RETURNS json
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT json_object_agg(c.tenant, wait) FROM (
            SELECT '', who.rate
            UNION
            SELECT l.tenant, who.tenant_rate FROM unnest(lines) l WHERE l.tenant <> '' AND l.quota > 0
        ) c(tenant, rate), LATERAL (SELECT clock_lead(who, c.tenant, c.rate) - who.burst OFFSET 0) w(wait)
        WHERE wait > 0);
END $$;
