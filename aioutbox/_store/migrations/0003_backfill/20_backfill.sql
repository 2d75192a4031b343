-- The work of giving a subscription records that were written before it took their topics.
-- Each subscription has one row. The columns from began_at on are NULL while there is no such work.
CREATE TABLE backfill (
    subscription integer PRIMARY KEY,
    -- How many records its backfills have copied from the log.
    given     bigint NOT NULL DEFAULT 0,
    began_at  timestamptz,
    -- From when on it was promised the history, if it was.
    since     timestamptz,
    -- Each pattern that it has had since just before began_at.
    had       text[],
    -- The transactions that may still write by one of those patterns, each with its process id.
    -- NULL until they have been listed.
    waits_for jsonb,
    -- The part of the log, by time of writing, that the current pass has yet to read.
    next      timestamptz,
    until     timestamptz,
    -- Records that the pass had to leave out, because another transaction had them locked.
    locked    uuid[]
);
-- Version 2 may have left unrouted records that a subscription takes, or half of a history.
INSERT INTO backfill (subscription, began_at, since, had)
SELECT s.id, now(), CASE WHEN s.filling THEN greatest(s.fill_since, f.until + interval '1 microsecond') END,
       '{^$}'
FROM subscription s LEFT JOIN forgotten f ON f.subscription = s.id;
ALTER TABLE subscription DROP filling, DROP fill_since;

-- A subscription took unrouted records of this topic, the oldest written at `since`. Any other that
-- comes to match the topic before `until` gets its records from then on as well.
CREATE TABLE shared_topic (
    topic text COLLATE "C" PRIMARY KEY,
    since timestamptz NOT NULL,
    until timestamptz NOT NULL DEFAULT now() + interval '1 hour'
);
