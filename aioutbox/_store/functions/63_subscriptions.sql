-- Creating, changing and removing subscriptions. `wanted` is JSON with a name, and with `patterns`:
-- an object from each topic pattern to its regular expression.

CREATE OR REPLACE FUNCTION lock_subscriptions() RETURNS boolean LANGUAGE sql
RETURN require_read_committed() AND pg_advisory_xact_lock(1634299775, gate()) IS NOT NULL;

-- The topic patterns, and one regular expression for all of them. With "*", both are NULL.
CREATE OR REPLACE FUNCTION topics_and_pattern(patterns jsonb, OUT topics text[], OUT pattern text)
LANGUAGE plpgsql AS $$
BEGIN
    SELECT array_agg(p.key ORDER BY p.key COLLATE "C"),
           string_agg(p.value, '|' ORDER BY p.key COLLATE "C")
    INTO topics, pattern FROM jsonb_each_text(patterns) p WHERE NOT patterns ? '*';
END $$;

-- Translates topic patterns for LIKE: either those that have a set such as [a-z], or the others.
-- LIKE knows no sets, so whatever lies between the outermost brackets becomes a wildcard.
CREATE OR REPLACE FUNCTION likes_of(topics text[], with_sets boolean) RETURNS text[]
LANGUAGE sql IMMUTABLE RETURN ARRAY(
    SELECT translate(regexp_replace(regexp_replace(topic, '[[].*]', '*'), E'[\\\\%_]', E'\\\\\\&', 'g'),
                     '*?', '%_')
    FROM unnest(topics) topic WHERE (topic ~ '[[].*]') = with_sets);

-- Writes run the regular expression and would fail on a bad one, so it is tried here first.
CREATE OR REPLACE FUNCTION store_topics(sub integer, its_topics text[], its_pattern text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    old_pattern text := (SELECT * FROM takes(sub));
BEGIN
    PERFORM regexp_match('', its_pattern);
    UPDATE subscription s
    SET topics = its_topics, pattern = its_pattern,
        exact_likes = likes_of(its_topics, false), rough_likes = likes_of(its_topics, true)
    WHERE s.id = sub AND s.topics IS DISTINCT FROM its_topics;
    IF FOUND THEN
        PERFORM open_backfill(sub, old_pattern, NULL);
    END IF;
EXCEPTION WHEN invalid_regular_expression THEN
    RAISE 'The topics are too many or too complex for PostgreSQL. Use fewer, wider patterns.'
    USING ERRCODE = 'AO012';
END $$;

-- The caller holds lock_subscriptions(). Until there is a subscription, records wait under the id 0.
-- If the first subscription takes every topic it gets that id, so that no record has to be moved.
-- The exception is while a writer's transaction is open. We cannot see that writer's topics to note
-- them as shared, so the subscription gets the id 1 and a backfill.
CREATE OR REPLACE FUNCTION create_subscription(its_name text, patterns jsonb) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    given record := topics_and_pattern(patterns);
    twin text := (SELECT min(s.name) FROM subscription s WHERE lower(s.name) = lower(its_name));
    sub integer := coalesce(
        1 + greatest((SELECT max(s.id) FROM subscription s),
                     (SELECT max(r.id) FROM removed_subscription r)),
        (given.topics IS NOT NULL OR EXISTS (
            SELECT FROM pg_locks l WHERE l.relation = 'log'::regclass AND l.mode = 'RowExclusiveLock'
        ))::integer);
BEGIN
    IF twin IS NOT NULL THEN
        RAISE 'The subscription % differs from % only in letter case. Spell it alike, or choose '
            'another name.', quote_literal(its_name), quote_literal(twin) USING ERRCODE = 'AO012';
    END IF;
    INSERT INTO subscription (id, name, retention) VALUES (sub, its_name, CASE
        WHEN EXISTS (SELECT FROM subscription) THEN (SELECT retention FROM setting) ELSE 7 * 86400 END);
    INSERT INTO backfill (subscription) VALUES (sub);
    IF sub = 0 THEN
        INSERT INTO shared_topic (topic, since)
        SELECT DISTINCT topic, '-infinity'::timestamptz
        FROM unnest(enum_range(NULL::delivery_state)) state, topics_in(0, state) topic;
    ELSE
        PERFORM store_topics(sub, given.topics, given.pattern), open_backfill(sub, '^$', NULL);
    END IF;
    RETURN sub;
END $$;

-- Stores a relay's subscription when the relay starts, and returns it as JSON. It may add patterns
-- but never removes one, and it writes only if something is new. A relay of `aioutbox run --broker`
-- is not an application: it may only create the first subscription, or mark one as routed.
CREATE OR REPLACE FUNCTION join_subscription(admitted boolean, wanted text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    locked boolean := lock_subscriptions();
    me record;
    its subscription;
    added record;
    others text;
BEGIN
    SELECT *, make_interval(secs => w.give_up_after) AS lifetime INTO me
    FROM json_to_record(wanted::json) w(
        name text, patterns jsonb, give_up_after float8, routed boolean, retention float8,
        is_application boolean, needs_own boolean);
    IF NOT EXISTS (SELECT FROM subscription s WHERE s.name = me.name) THEN
        others := (SELECT string_agg(s.name, ', ' ORDER BY s.name) FROM subscription s);
        IF others IS NOT NULL AND NOT me.is_application THEN
            RAISE 'There is no subscription %, and the command creates none beside others. Pass '
                '--subscription with one of: %.', quote_literal(me.name), others
            USING ERRCODE = 'AO012';
        END IF;
        PERFORM create_subscription(me.name, me.patterns);
    END IF;
    SELECT * INTO its FROM subscription s WHERE s.name = me.name;
    IF me.needs_own AND its.topics IS NULL THEN
        RAISE 'The subscription % takes every topic, but the handlers do not, so the other topics '
            'would wait for ever. Give the handlers their own, as in Outbox(handlers, pool, '
            'subscription="handlers"). If they are to be the only reader of this one, first set its '
            'topics with admin.subscribe().', quote_literal(me.name) USING ERRCODE = 'AO012';
    END IF;

    IF me.is_application AND its.topics IS NOT NULL AND me.patterns - its.topics <> '{}' THEN
        added := topics_and_pattern(me.patterns - its.topics);
        PERFORM store_topics(
            its.id, CASE WHEN added.topics IS NOT NULL THEN its.topics || added.topics END,
            its.pattern || '|' || added.pattern);
    END IF;
    IF NOT me.is_application THEN
        me.routed := me.routed OR its.routed;
        me.lifetime := its.give_up_after;
        me.retention := NULL;
    END IF;
    me.retention := coalesce(me.retention, its.retention);
    IF (its.routed, its.give_up_after, its.retention)
        IS DISTINCT FROM (me.routed, me.lifetime, me.retention) THEN
        UPDATE subscription s SET routed = me.routed, give_up_after = me.lifetime, retention = me.retention
        WHERE s.id = its.id;
    END IF;
    RETURN (SELECT json_build_object('topics', s.topics, 'has_retention', s.retention IS NOT NULL)
            FROM subscription s WHERE s.id = its.id);
END $$;

-- The id of a relay's subscription. Raises if it was removed, even if a new one has the same name.
CREATE OR REPLACE FUNCTION subscription_of_relay(me bigint, its_name text) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    sub integer := (SELECT s.id FROM subscription s WHERE s.name = its_name);
BEGIN
    IF EXISTS (SELECT FROM removed_subscription g
               WHERE g.id = (SELECT r.subscription FROM relay r WHERE r.id = me)
                  OR sub IS NULL AND g.name = its_name) THEN
        RAISE 'The subscription was removed.' USING ERRCODE = 'AO013';
    ELSIF sub IS NULL THEN
        RAISE 'The database does not know this outbox yet.' USING ERRCODE = 'AO014';
    END IF;
    RETURN sub;
END $$;

-- Replaces the subscription's patterns. With `since`, its backfill also gives it the history.
CREATE OR REPLACE FUNCTION subscribe(its_name text, patterns text, since timestamptz) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    locked boolean := lock_subscriptions();
    given record := topics_and_pattern(patterns::jsonb);
    sub integer := coalesce((SELECT s.id FROM subscription s WHERE s.name = its_name),
                            create_subscription(its_name, patterns::jsonb));
BEGIN
    PERFORM store_topics(sub, given.topics, given.pattern);
    IF since IS NOT NULL THEN
        PERFORM open_backfill(sub, '', since);
    END IF;
    RETURN describe_backfill(sub);
END $$;

-- Returns false if there is no such subscription. abandon() ends its deliveries afterwards.
CREATE OR REPLACE FUNCTION unsubscribe(its_name text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    locked boolean := lock_subscriptions();
    sub integer;
    kept float8;
BEGIN
    DELETE FROM subscription s WHERE s.name = its_name RETURNING s.id, s.retention INTO sub, kept;
    IF sub IS NULL THEN
        RETURN false;
    END IF;
    INSERT INTO removed_subscription (id, name, retention) VALUES (sub, its_name, kept);
    DELETE FROM backfill b WHERE b.subscription = sub;
    DELETE FROM pause p WHERE p.subscription = sub;
    DELETE FROM rest r WHERE r.subscription = sub;
    DELETE FROM trouble t WHERE t.subscription = sub;
    DELETE FROM forgotten f WHERE f.subscription = sub;
    -- Its relays find out with their next claim.
    RETURN pg_notify(channel(), '') IS NOT NULL;
END $$;

-- Ends a batch of the deliveries of each removed subscription, and returns how many. Pruning calls
-- this too, for deliveries that were committed after the removal. A delivery that a relay still holds
-- is left alone, because its publish may yet start, and an erase must know that.
CREATE OR REPLACE FUNCTION abandon() RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    began boolean := require_read_committed();
    locked tid[] := ARRAY(
        SELECT b.tid FROM removed_subscription r, LATERAL (
            SELECT ctid AS tid FROM queue
            WHERE subscription = r.id AND (claim IN (SELECT c.token FROM live_claims() c)) IS NOT TRUE
            ORDER BY seq LIMIT 10000 FOR UPDATE SKIP LOCKED) b);
    -- Read the claims again now that the rows are locked, or we could miss a claim just made.
    live bigint[] := ARRAY(SELECT c.token FROM live_claims() c);
    ended integer;
BEGIN
    -- "+ 0", or the planner would walk an index to avoid a sort.
    SELECT sum(remove(s.sub, s.seqs, s.claims, 'discarded', 0, 'Its subscription was removed'))
    INTO ended FROM (
        SELECT q.subscription + 0 AS sub, array_agg(q.seq) AS seqs, array_agg(q.claim) AS claims
        FROM queue q WHERE q.ctid = ANY (locked) AND (q.claim = ANY (live)) IS NOT TRUE GROUP BY 1) s;
    -- A removed subscription has no relay that would clear its keys from recheck.
    DELETE FROM recheck r WHERE r.subscription NOT IN (SELECT s.id FROM subscription s);
    RETURN coalesce(ended, 0);
END $$;

CREATE OR REPLACE FUNCTION live_relays(sub integer) RETURNS bigint LANGUAGE sql STABLE
RETURN (SELECT count(*) FROM relay r WHERE r.subscription = sub AND r.expires_at > now());

CREATE OR REPLACE FUNCTION list_subscriptions() RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(json_build_object(
            'name', s.name, 'topics', s.topics, 'created_at', s.created_at, 'filling', is_filling(s.id),
            'retention', nullif(s.retention, 'Infinity'),
            'give_up_after', date_part('epoch', s.give_up_after),
            'relays', live_relays(s.id)
        ) ORDER BY s.name), '[]') FROM subscription s);
END $$;

CALL pin_plans('{join_subscription, subscribe, unsubscribe, abandon}', writing => true);
CALL pin_plans('{list_subscriptions}', writing => false);
