CREATE TYPE delivery_state AS ENUM (
    'fresh',   -- as written. No row ever returns to this state.
    'ready',   -- claimable again: given back, unparked, replayed, or its time has come
    'due',     -- waits for a time: scheduled or retrying
    'behind',  -- parked behind an earlier row of its key
    'failed'
);

-- A row of queue becomes a delivery: one record on its way to one subscription.
DROP INDEX queue_due, queue_key, queue_topic;
ALTER TABLE queue
    DROP CONSTRAINT queue_pkey,
    DROP relay, DROP leased_at, DROP lease_until, DROP run,
    ALTER state DROP DEFAULT,
    ADD subscription integer NOT NULL DEFAULT 0,
    -- '' for none.
    ADD tenant text COLLATE "C" NOT NULL DEFAULT '',
    -- seq orders a key for good. turn orders a line, and is drawn anew when the row becomes ready.
    ADD turn bigint,
    ADD replay integer NOT NULL DEFAULT 0,
    ADD expires_at timestamptz,
    -- A publish of it may have started under an earlier claim.
    ADD tried boolean NOT NULL DEFAULT false,
    ADD timeouts smallint NOT NULL DEFAULT 0,
    -- How many relays in a row have died while they held it.
    ADD deaths smallint NOT NULL DEFAULT 0;
-- Every change of a value is in this one statement, so that the table is rewritten once.
ALTER TABLE queue
    ALTER state TYPE delivery_state USING replace(state::text, 'held', 'ready')::delivery_state,
    ALTER topic TYPE text COLLATE "C",
    ALTER due TYPE timestamptz USING CASE state WHEN 'due' THEN due END,
    ALTER turn TYPE bigint USING seq,
    ALTER tried TYPE boolean USING claim IS NOT NULL OR attempts > 0
        OR state <> 'fresh' AND ready_at <= now(),
    -- The claim that holds the row. It is in no index, so a claim is a HOT update.
    ALTER claim TYPE bigint USING NULL;
ALTER TABLE queue
    ALTER turn SET NOT NULL, ALTER subscription DROP DEFAULT, ALTER state SET DEFAULT 'fresh',
    ADD PRIMARY KEY (subscription, seq);
-- A table that a publication covers can be updated only while it has a primary key.
UPDATE queue q SET replay = l.replay FROM log l WHERE l.id = q.id AND l.replay > 0;
DROP TYPE queue_state;
-- The condition is always true. It keeps statements that say nothing of the topic off this index:
-- while the queue is small, the planner would take it for any that names a subscription.
CREATE INDEX queue_line ON queue (subscription, state, topic, tenant, turn) WHERE topic IS NOT NULL;
CREATE INDEX queue_key ON queue (key_hash, subscription, state, seq) WHERE key_hash IS NOT NULL;
-- Ready rows have no due time, so this serves them by turn and the due ones by time.
CREATE INDEX queue_again ON queue (subscription, due, turn) WHERE state IN ('ready', 'due');
CREATE INDEX queue_expiry ON queue (subscription, expires_at) WHERE expires_at IS NOT NULL;

-- The rows of each unsettled claim. They are leased for as long as its relay's heartbeat lasts.
CREATE TABLE claim (
    token        bigint PRIMARY KEY,
    relay        bigint NOT NULL,
    subscription integer NOT NULL,
    seqs         bigint[] NOT NULL
);
ALTER TABLE claim ALTER seqs SET STORAGE EXTERNAL;

DELETE FROM relay;
ALTER TABLE relay
    ADD subscription integer NOT NULL,
    -- The server's incarnation at the last heartbeat.
    ADD boot text NOT NULL,
    -- The seq of a suspect that it is publishing alone.
    ADD on_trial bigint;

CREATE TYPE outcome AS ENUM
    ('delivered', 'skipped', 'cancelled', 'expired', 'discarded', 'erased');
-- The deliveries of an entry share a block of seqs, by which they can be found again.
ALTER TABLE done
    ADD subscription integer NOT NULL DEFAULT 0,
    ADD outcome outcome NOT NULL DEFAULT 'delivered',
    -- Why it was not delivered.
    ADD reason text,
    ADD block bigint,
    -- A publish of them may have started.
    ADD tried boolean NOT NULL DEFAULT true,
    -- No seq of the entry exceeds it.
    ADD last bigint NOT NULL DEFAULT 9223372036854775807,
    DROP CONSTRAINT done_pkey, ADD PRIMARY KEY (at, first, subscription);
-- Under a light load a block has an entry for each record. `first` and `last` pick out the right
-- ones within the index.
CREATE INDEX done_block ON done (block, first, last) WHERE block IS NOT NULL;
