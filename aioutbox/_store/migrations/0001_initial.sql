-- What was written. A row outlives its delivery, for dedupe, history and replay.
-- It has no CHECK constraints: PostgreSQL would parse them again for every write.
CREATE TABLE log (
    id           uuid PRIMARY KEY,
    -- The record's row in queue, if that is still there. Only a replay changes it.
    seq          bigint NOT NULL,
    created_at   timestamptz NOT NULL DEFAULT clock_timestamp(),
    replay       integer NOT NULL DEFAULT 0,
    skipped      boolean NOT NULL DEFAULT false,
    topic        text NOT NULL,
    key          text,
    content_type text NOT NULL,
    headers      json,
    payload      bytea NOT NULL
);
CREATE INDEX log_created_at ON log (created_at);

-- A place in the order. Claims rely on two rules: no session caches values, and a transaction
-- has its id before it draws one.
CREATE SEQUENCE queue_seq CACHE 1;

CREATE TYPE queue_state AS ENUM (
    'fresh',   -- as written: claimed in seq order. No row ever returns to this state.
    'due',     -- claimed once its due time has come: scheduled, retrying, handed back or slow
    'behind',  -- parked until an earlier row of its key is removed
    'held',    -- parked for its topic, which has a row in topic
    'failed'
);

-- One narrow row per undelivered record; delivery deletes it. A fresh row enters only the primary
-- key. Lease columns are in no index and pages are under half full, so a claim is a HOT update.
CREATE TABLE queue (
    seq         bigint PRIMARY KEY,
    id          uuid NOT NULL,
    -- When the record could first have been published: its write, deliver_at or replay.
    ready_at    timestamptz NOT NULL DEFAULT clock_timestamp(),
    state       queue_state NOT NULL DEFAULT 'fresh',
    size        integer NOT NULL DEFAULT 0,
    attempts    integer NOT NULL DEFAULT 0,
    topic       text NOT NULL,
    -- Keys whose hashes collide share one order, which breaks no promise.
    key_hash    bigint,
    -- The lease. It is live while lease_until is in the future.
    relay       bigint,
    claim       bigint,
    leased_at   timestamptz,
    lease_until timestamptz,
    due         timestamptz,
    -- The broker named the wait, so the topic's recovery must not shorten it.
    due_is_firm boolean,
    -- The row's position in the run that was unparked with it, which sizes the next run.
    run         integer,
    first_failed_at timestamptz,
    failed_at   timestamptz,
    last_error  text
) WITH (
    fillfactor = 45,
    autovacuum_vacuum_scale_factor = 0.02,
    autovacuum_vacuum_threshold = 5000,
    -- Truncation locks out the application's writes.
    vacuum_truncate = false
);
CREATE INDEX queue_due ON queue (due, seq) WHERE state = 'due';
CREATE INDEX queue_key ON queue (key_hash, seq) WHERE state <> 'fresh' AND key_hash IS NOT NULL;
CREATE INDEX queue_topic ON queue (state, topic, attempts, seq)
    WHERE state IN ('due', 'held', 'failed');

-- One row per batch of records that became done. Pruning follows it, so it never meets an
-- undelivered record, and delivery never has to touch the log.
CREATE TABLE done (
    at    timestamptz NOT NULL DEFAULT clock_timestamp(),
    first bigint NOT NULL,
    count integer NOT NULL,
    ids   uuid[] NOT NULL,
    seqs  bigint[] NOT NULL,
    PRIMARY KEY (at, first)
);
ALTER TABLE done ALTER ids SET STORAGE EXTERNAL, ALTER seqs SET STORAGE EXTERNAL;

-- Topics that are set aside, or that still have held rows. Healthy topics have no row.
CREATE TABLE topic (
    name       text PRIMARY KEY,
    paused_at  timestamptz,
    down_at    timestamptz,
    -- Relays that have no route for the topic.
    unrouted   bigint[] NOT NULL DEFAULT '{}',
    probed_at  timestamptz NOT NULL DEFAULT '-infinity',
    last_error text
);
CREATE INDEX topic_open ON topic (name) WHERE paused_at IS NULL AND down_at IS NULL;
CREATE INDEX topic_probed_at ON topic (probed_at) WHERE paused_at IS NULL;

-- Running relays, for operators. Leases do not depend on it.
CREATE TABLE relay (
    id         bigint PRIMARY KEY,
    name       text NOT NULL,
    started_at timestamptz NOT NULL DEFAULT now(),
    seen_at    timestamptz NOT NULL,
    expires_at timestamptz NOT NULL,
    -- 'listening', or why the relay polls: 'disabled', 'small pool', 'pooler' or 'connecting'.
    wakeups    text NOT NULL
);

-- Unlogged, so a crash or a failover empties it. That tells relays to forget their position.
CREATE UNLOGGED TABLE boot (
    only_row boolean PRIMARY KEY DEFAULT true,
    token    uuid NOT NULL DEFAULT gen_random_uuid()
);

-- Ids that each consumer has accepted.
CREATE TABLE inbox (
    consumer    text NOT NULL,
    id          uuid NOT NULL,
    accepted_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (consumer, id)
);
CREATE INDEX inbox_accepted_at ON inbox (consumer, accepted_at);
