-- schema.sql explains the tables and their columns.
CREATE TABLE backfill (
    subscription integer PRIMARY KEY,
    given     bigint NOT NULL DEFAULT 0,
    began_at  timestamptz,
    since     timestamptz,
    had       text[],
    waits_for jsonb,
    next      timestamptz,
    until     timestamptz,
    locked    uuid[]
);
-- Version 2 may have left unrouted records that a subscription takes, or half of a history.
INSERT INTO backfill (subscription, began_at, since, had)
SELECT s.id, now(), CASE WHEN s.filling THEN greatest(s.fill_since, f.until + interval '1 microsecond') END,
       '{^$}'
FROM subscription s LEFT JOIN forgotten f ON f.subscription = s.id;
ALTER TABLE subscription DROP filling, DROP fill_since;

CREATE TABLE shared_topic (
    topic text COLLATE "C" PRIMARY KEY,
    since timestamptz NOT NULL,
    until timestamptz NOT NULL DEFAULT now() + interval '1 hour',
    -- The subscriptions that have had a record of this topic, and whose delivery of it was pruned.
    forgotten_by integer[] NOT NULL DEFAULT '{}'
);
