-- A named reader of the outbox. Every write reads this table, so only rare changes go here.
CREATE TABLE subscription (
    -- From 0 up. See unrouted().
    id      integer PRIMARY KEY,
    name    text NOT NULL UNIQUE,
    -- Its topic patterns, and the same as one regular expression. NULL is every topic.
    topics  text[],
    pattern text,
    -- Its deliveries expire this long after they could first have been published.
    give_up_after interval,
    -- Nothing is claimed while its history is being put in place.
    filling boolean NOT NULL DEFAULT false,
    created_at timestamptz NOT NULL DEFAULT now(),
    -- Raised when rows that relays have passed over become claimable, so that they look again.
    epoch   integer NOT NULL DEFAULT 0,
    -- A Router picks each topic's broker, so a relay with a single broker must not take them all.
    routed  boolean NOT NULL DEFAULT false,
    -- The seconds that its application last asked for. The outbox keeps the longest.
    retention float8,
    -- While it is filling: from when on it gets the history.
    fill_since timestamptz
);
INSERT INTO subscription (id, name) VALUES (0, 'default');

-- An id is never used again: a writer that began before the removal may still commit rows with it.
CREATE TABLE removed_subscription (
    id         integer PRIMARY KEY,
    name       text NOT NULL,
    removed_at timestamptz NOT NULL DEFAULT now()
);

-- A record can outlive the note that one subscription is done with it, while another is not. Up to
-- this time of writing it is therefore unknown which records the subscription has had.
CREATE TABLE forgotten (
    subscription integer PRIMARY KEY,
    until        timestamptz NOT NULL
);
