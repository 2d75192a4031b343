-- Each of these lets a scan begin past the rows that were deleted under an old snapshot.
CREATE INDEX queue_due_turn ON queue (subscription, turn) WHERE due IS NOT NULL;
ALTER TABLE recheck ADD turn bigint NOT NULL DEFAULT 9223372036854775807;
CREATE INDEX recheck_turn ON recheck (subscription, turn);
ALTER TABLE claim ADD xact xid8 NOT NULL DEFAULT pg_current_xact_id();
CREATE INDEX claim_xact ON claim (xact);

DROP TYPE claim_request, flow_line;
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
