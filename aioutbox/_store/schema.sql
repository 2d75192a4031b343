-- The outbox's current tables. A new outbox is installed from this file, and an existing one is
-- upgraded by migrations/. Change both together: a test compares the results, down to the order
-- of the columns.
--
-- Two rules keep logical replication working. Every logged table has a primary key, because a
-- published table cannot be changed without one. And no logged table starts with a row, which
-- would collide with the copied one.

---- Records

-- What was written. A row outlives its delivery, for dedupe, history and replay.
-- It has no CHECK constraints, because PostgreSQL would parse them again for every write.
CREATE TABLE log (
    id           uuid PRIMARY KEY,
    -- The record's place in the order. Each replay draws a further seq, and lists it in `replays`.
    seq          bigint NOT NULL,
    created_at   timestamptz NOT NULL DEFAULT clock_timestamp(),
    replay       integer NOT NULL DEFAULT 0,
    skipped      boolean NOT NULL DEFAULT false,
    topic        text NOT NULL,
    key          text,
    content_type text NOT NULL,
    headers      json,
    payload      bytea NOT NULL,
    tenant       text,
    deliver_at   timestamptz,
    expires_at   timestamptz,
    erased       boolean NOT NULL DEFAULT false,
    replays      bigint[],
    -- A record can be cancelled only while no publish of it may have started. This column
    -- remembers such a publish after the record's done entries have been pruned.
    tried        boolean NOT NULL DEFAULT false,
    -- A cancel is final, so it too is remembered after those entries have been pruned.
    cancelled    boolean NOT NULL DEFAULT false
);
CREATE INDEX log_created_at ON log (created_at);
CREATE INDEX log_key ON log (hashtextextended(key COLLATE "C", 0), created_at)
    WHERE key IS NOT NULL;
CREATE INDEX log_tenant ON log (hashtextextended(tenant COLLATE "C", 0), created_at)
    WHERE tenant IS NOT NULL;

-- In any other encoding, text can be stored that has no UTF-8 form, and one such row would fail
-- every claim. Writes to a UTF-8 database need no check, and pay for none.
DO $$
BEGIN
    IF getdatabaseencoding() <> 'UTF8' THEN
        ALTER TABLE log ADD CONSTRAINT text_has_utf8_form CHECK (convert_to(
            topic || ' ' || content_type || ' ' || coalesce(key, '') || ' '
                || coalesce(tenant, '') || ' ' || coalesce(headers::text, ''),
            'UTF8') IS NOT NULL) NOT VALID;
    END IF;
END $$;

-- A place in the order. Claims rely on two rules: no session caches values, and a transaction
-- has its id before it draws one. Scripts that resync sequences after a move look for a column
-- that owns the sequence or defaults to it. That column is the log's, since the queue may be empty.
CREATE SEQUENCE queue_seq CACHE 1 OWNED BY log.seq;
ALTER TABLE log ALTER seq SET DEFAULT nextval('queue_seq');

-- The highest value of queue_seq that a claim has seen. No column owns it, so a script that resyncs
-- sequences leaves it alone.
CREATE SEQUENCE seen_seq;

---- Subscriptions

-- A named reader of the outbox. Every write reads this table, so only rare changes go here.
CREATE TABLE subscription (
    -- From 0 up. See unrouted().
    id            integer PRIMARY KEY,
    name          text NOT NULL UNIQUE,
    -- Its topic patterns, and the same as one regular expression. NULL is every topic.
    topics        text[],
    pattern       text,
    -- Its deliveries expire this long after they could first have been published.
    give_up_after interval,
    created_at    timestamptz NOT NULL DEFAULT now(),
    -- Raised when rows that relays have passed over become claimable, so that they look again.
    epoch         integer NOT NULL DEFAULT 0,
    -- A Router picks each topic's broker, so a relay with a single broker must not take them all.
    routed        boolean NOT NULL DEFAULT false,
    -- The seconds for which its done deliveries are kept. Infinity keeps all. So does NULL, which
    -- means that nobody has given a retention since an upgrade.
    retention     float8,
    -- The topics once more, for LIKE. A topic that matches only a rough one must also match `pattern`.
    exact_likes   text[],
    rough_likes   text[]
);
-- Writes read these two, so a large row has its other columns compressed first.
ALTER TABLE subscription ALTER exact_likes SET STORAGE MAIN, ALTER rough_likes SET STORAGE MAIN;

-- An id is never used again: a writer that began before the removal may still commit rows with it.
CREATE TABLE removed_subscription (
    id         integer PRIMARY KEY,
    name       text NOT NULL,
    removed_at timestamptz NOT NULL DEFAULT now(),
    retention  float8
);

-- A record can outlive the note that one subscription is done with it, while another is not. Up to
-- this time of writing it is therefore unknown which records the subscription has had.
CREATE TABLE forgotten (
    subscription integer PRIMARY KEY,
    until        timestamptz NOT NULL
);

-- The longest retention of any subscription. NULL if any of them has none yet.
CREATE VIEW setting AS
SELECT CASE WHEN bool_and(retention IS NOT NULL) THEN max(retention) END AS retention
FROM subscription;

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

-- A subscription took unrouted records of this topic, the oldest written at `since`. Any other that
-- comes to match the topic before `until` gets its records from then on as well.
CREATE TABLE shared_topic (
    topic text COLLATE "C" PRIMARY KEY,
    since timestamptz NOT NULL,
    until timestamptz NOT NULL DEFAULT now() + interval '1 hour',
    -- The subscriptions that have had a record of this topic, and whose delivery of it was pruned.
    forgotten_by integer[] NOT NULL DEFAULT '{}'
);

---- Deliveries

CREATE TYPE delivery_state AS ENUM (
    'fresh',   -- as written. No row ever returns to this state.
    'ready',   -- claimable again: given back, unparked, replayed, or its time has come
    'due',     -- waits for a time: scheduled or retrying
    'behind',  -- parked behind an earlier row of its key
    'failed'
);

-- One narrow row for each delivery, which is one record on its way to one subscription. The row is
-- deleted when the delivery is done.
CREATE TABLE queue (
    -- Orders the rows of a key, and never changes.
    seq             bigint NOT NULL,
    id              uuid NOT NULL,
    -- When the record could first have been published: its write, deliver_at or replay.
    ready_at        timestamptz NOT NULL DEFAULT clock_timestamp(),
    state           delivery_state NOT NULL DEFAULT 'fresh',
    size            integer NOT NULL DEFAULT 0,
    attempts        integer NOT NULL DEFAULT 0,
    topic           text COLLATE "C" NOT NULL,
    -- Keys whose hashes collide share one order, which breaks no promise.
    key_hash        bigint,
    -- The claim that holds the row. It is in no index and pages are under half full, so a claim
    -- is a HOT update.
    claim           bigint,
    due             timestamptz,
    -- The broker named the wait, so the flow's recovery must not shorten it.
    due_is_firm     boolean,
    first_failed_at timestamptz,
    failed_at       timestamptz,
    last_error      text,
    subscription    integer NOT NULL,
    -- '' for none.
    tenant          text COLLATE "C" NOT NULL DEFAULT '',
    -- Orders the rows of a line, and is drawn anew when the row becomes ready.
    turn            bigint NOT NULL,
    replay          integer NOT NULL DEFAULT 0,
    expires_at      timestamptz,
    -- A publish of it may have started under an earlier claim.
    tried           boolean NOT NULL DEFAULT false,
    timeouts        smallint NOT NULL DEFAULT 0,
    -- How many relays in a row have died while they held it.
    deaths          smallint NOT NULL DEFAULT 0,
    -- Its failed attempts, for the record's history. See with_failure().
    failures        jsonb,
    PRIMARY KEY (subscription, seq)
) WITH (
    fillfactor = 45,
    autovacuum_vacuum_scale_factor = 0.02,
    autovacuum_vacuum_threshold = 5000,
    -- Truncation locks out the application's writes.
    vacuum_truncate = false
);
-- The condition is always true. It keeps statements that say nothing of the topic off this index:
-- while the queue is small, the planner would take it for any that names a subscription.
CREATE INDEX queue_line ON queue (subscription, state, topic, tenant, turn) WHERE topic IS NOT NULL;
CREATE INDEX queue_key ON queue (key_hash, subscription, state, seq) WHERE key_hash IS NOT NULL;
-- Ready rows have no due time, so this serves them by turn and the due ones by time.
CREATE INDEX queue_again ON queue (subscription, due, turn) WHERE state IN ('ready', 'due');
-- A relay learns of new due times by their turns.
CREATE INDEX queue_due_turn ON queue (subscription, turn) WHERE due IS NOT NULL;
CREATE INDEX queue_expiry ON queue (subscription, expires_at) WHERE expires_at IS NOT NULL;

-- Keys whose parked rows could not be looked after, because another transaction held a lock.
CREATE TABLE recheck (
    subscription integer NOT NULL,
    key_hash     bigint NOT NULL,
    id           uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    -- Claims read this table from a turn on. The default is the highest turn, so no claim misses it.
    turn         bigint NOT NULL DEFAULT 9223372036854775807
);
CREATE INDEX recheck_turn ON recheck (subscription, turn);

CREATE TYPE outcome AS ENUM
    ('delivered', 'skipped', 'cancelled', 'expired', 'discarded', 'erased');

-- One entry for each batch of deliveries that became done. Pruning follows this table, so it never
-- meets an undelivered record, and a delivery never has to touch the log.
CREATE TABLE done (
    at           timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- With `last`, the range that holds every seq of the entry.
    first        bigint NOT NULL,
    count        integer NOT NULL,
    ids          uuid[] NOT NULL,
    seqs         bigint[] NOT NULL,
    subscription integer NOT NULL DEFAULT 0,
    outcome      outcome NOT NULL DEFAULT 'delivered',
    -- Why they were not delivered.
    reason       text,
    -- The deliveries of an entry share a block of seqs, by which they can be found again.
    block        bigint,
    -- A publish of them may have started.
    tried        boolean NOT NULL DEFAULT true,
    last         bigint NOT NULL DEFAULT 9223372036854775807,
    -- The delivery's failed attempts, and the broker's code for its discard. A delivery that has
    -- either gets an entry to itself, so that an erase takes no other record's history.
    failures     jsonb,
    code         jsonb,
    -- Pruning reads each subscription's entries from its oldest on.
    PRIMARY KEY (subscription, at, first)
);
ALTER TABLE done ALTER ids SET STORAGE EXTERNAL, ALTER seqs SET STORAGE EXTERNAL;
-- Under a light load a block has an entry for each record. `first` and `last` pick out the right
-- ones within the index.
CREATE INDEX done_block ON done (block, first, last) WHERE block IS NOT NULL;

---- Relays

CREATE TABLE relay (
    id           bigint PRIMARY KEY,
    name         text NOT NULL,
    started_at   timestamptz NOT NULL DEFAULT now(),
    seen_at      timestamptz NOT NULL,
    expires_at   timestamptz NOT NULL,
    -- 'listening', or why the relay polls: 'disabled', 'small pool', 'pooler', 'two-phase',
    -- 'connecting' or 'drain'.
    wakeups      text NOT NULL,
    subscription integer NOT NULL,
    -- The server's incarnation at the last heartbeat.
    boot         text NOT NULL,
    -- The seq of a suspect that it is publishing alone.
    on_trial     bigint
);

-- The rows of each unsettled claim. They are leased for as long as its relay's heartbeat lasts.
CREATE TABLE claim (
    token        bigint PRIMARY KEY,
    relay        bigint NOT NULL,
    subscription integer NOT NULL,
    seqs         bigint[] NOT NULL,
    -- The transaction that made it. A heartbeat looks only at claims from the oldest unsettled one on.
    xact         xid8 NOT NULL DEFAULT pg_current_xact_id()
);
CREATE INDEX claim_xact ON claim (xact);
ALTER TABLE claim ALTER seqs SET STORAGE EXTERNAL;

-- These two are unlogged, so a crash or a failover empties them. That tells relays to forget their
-- position, and tells a cancel since when no commit can have been lost. See steady_since().
CREATE UNLOGGED TABLE boot (
    only_row boolean PRIMARY KEY DEFAULT true,
    token    uuid NOT NULL DEFAULT gen_random_uuid(),
    began_at timestamptz NOT NULL DEFAULT now()
);
CREATE UNLOGGED TABLE installed AS SELECT now() AS at;

---- Flows

-- What operators have paused. -1 and '' stand for any.
CREATE TABLE pause (
    subscription integer NOT NULL DEFAULT -1,
    topic        text COLLATE "C" NOT NULL DEFAULT '',
    tenant       text COLLATE "C" NOT NULL DEFAULT '',
    paused_at    timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (topic, tenant, subscription)
);

-- No relay starts a publish of the flow before `until`. A throttle draws a turn, by which the
-- other relays notice it. A row with no topic is the clock of a rate limit: see clock_lead().
CREATE TABLE rest (
    subscription integer NOT NULL,
    topic        text COLLATE "C" NOT NULL,
    tenant       text COLLATE "C" NOT NULL,
    until        timestamptz NOT NULL,
    turn         bigint,
    PRIMARY KEY (subscription, topic, tenant)
);
CREATE INDEX rest_turn ON rest (subscription, turn);

-- What each relay has found wrong with a flow. Health and lift_floor() read it. No claim does.
CREATE TABLE trouble (
    subscription integer NOT NULL,
    topic        text COLLATE "C" NOT NULL,
    tenant       text COLLATE "C" NOT NULL,
    relay        bigint NOT NULL,
    -- 'failing', 'down', 'unrouted' or 'throttled'
    kind         text NOT NULL,
    since        timestamptz NOT NULL DEFAULT now(),
    error        text NOT NULL,
    PRIMARY KEY (topic, tenant, subscription, relay)
);

---- The inbox

-- Ids that each consumer has accepted.
CREATE TABLE inbox (
    consumer    text NOT NULL,
    id          uuid NOT NULL,
    accepted_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (consumer, id)
);
CREATE INDEX inbox_accepted_at ON inbox (consumer, accepted_at);

-- The retentions that each consumer has used. The longest applies. Racing transactions each add a
-- row, so that none waits for another.
CREATE TABLE inbox_retention (
    consumer text NOT NULL,
    seconds  float8 NOT NULL,
    token    uuid NOT NULL DEFAULT gen_random_uuid(),
    PRIMARY KEY (consumer, token)
);

---- Types that the functions pass around

-- The claimable rows of one flow in one state, from the turn `first` on, and how many to take.
-- `lane` says which of the demand's totals they count against.
CREATE TYPE flow_line AS (
    topic text COLLATE "C", tenant text COLLATE "C", state delivery_state,
    first bigint, last bigint, quota integer, lane integer
);

-- The three parts of a claim's request. RelayStore.claim() fills them in, mostly from the Python
-- classes of the same names, which explain the fields.
CREATE TYPE claimant AS (
    subscription integer, pattern text, relay bigint, boot text, patience text,
    rate float8, tenant_rate float8, burst float8, grace float8, last_seq bigint, due_by timestamptz
);
CREATE TYPE bookmark AS (
    epoch integer, since bigint, open_ids xid8[], open_since bigint[], floor bigint, lowest bigint,
    recheck bigint, due timestamptz, expiry timestamptz
);
CREATE TYPE demand AS (
    token bigint, recent bigint[], slow bigint[], lines flow_line[], newest flow_line[],
    quota_of_new integer, lane_rows integer[], rows integer, bytes bigint, enough_bytes bigint,
    followers integer, oversize boolean, many bigint
);
CREATE TYPE claim_request AS (who claimant, mark bookmark, want demand, finished bigint[]);

-- A record on its way into the tables.
CREATE TYPE incoming AS (
    seq bigint, id uuid, topic text, tenant text, key text, content_type text, headers json,
    payload bytea, due timestamptz, expires_at timestamptz
);

---- What every role may read

-- Every write reads who takes the record, and a cancel since when no commit can have been lost.
GRANT SELECT ON subscription, removed_subscription, installed TO PUBLIC;
GRANT SELECT (began_at) ON boot TO PUBLIC;
-- Every write compares the two sequences. The view shows nothing that subscription does not.
GRANT SELECT ON seen_seq, setting TO PUBLIC;
