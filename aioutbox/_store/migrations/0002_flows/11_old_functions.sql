-- Version 1's functions that are gone or take other arguments.
DO $$
BEGIN
    -- A new schema has none, and would get a notice for each.
    IF to_regprocedure('schema_version()') IS NULL THEN
        RETURN;
    END IF;
    DROP FUNCTION IF EXISTS
        write(text, json, text, jsonb, uuid, text, timestamptz),
        write(text, jsonb, text, jsonb, uuid, text, timestamptz),
        write(text, text, text, jsonb, uuid, text, timestamptz),
        write(text, bytea, text, jsonb, uuid, text, timestamptz),
        write_one(text, text, text, text, text, bytea, text),
        write_batch(text, text, text, text, text, text, text, text, text, bytea),
        unpack(text, text, text, text, text, text, text, text, bytea),
        inbox_accept(text, text, float8, integer),
        inbox_prune(text, float8, integer),
        require_read_committed(),
        unpark(bigint[], integer[]),
        remove(bigint[], bigint, bigint[]),
        lowest_fresh(jsonb, pg_snapshot),
        advance_bookmark(jsonb),
        is_free(bigint, bigint, timestamptz, bigint, bigint, bigint[]),
        is_set_aside(timestamptz, timestamptz, bigint[], bigint),
        share_of(integer, jsonb, bigint),
        lock_held(text, integer, timestamptz, integer, bigint),
        lock_probe(text, timestamptz),
        lock_probes(bigint, integer, timestamptz),
        lock_released(bigint, integer, text[], timestamptz),
        look_ahead(bigint, bigint, integer),
        age_slow_rows(bigint, bigint, bigint, bigint, bigint[]),
        find_blockers(tid[], bigint, bigint[], bigint, bigint),
        find_set_aside(tid[], bigint, text[]),
        park(tid[], tid[], bigint[], bigint[], boolean[]),
        claim(bigint, bigint, bigint[], integer, bigint, float8, text[], integer, boolean, text),
        next_change(bigint, bigint),
        settle(bigint, bigint[], bigint[], text, text),
        judge_topic(bigint, text, text, text),
        renew(bigint, bigint[], bigint[], float8),
        status_of(queue_state, timestamptz),
        replay(uuid[]),
        set_paused(text, boolean),
        seq_of(uuid, bigint),
        topic_condition(text),
        set_status(text, uuid[], text),
        find_in_queue(jsonb, bigint, integer, integer),
        find_in_log(jsonb, timestamptz, bigint, integer, integer),
        backlog(boolean, integer, integer),
        failure_groups(integer, integer),
        throughput(float8, integer);
END $$;
