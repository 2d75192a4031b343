-- Version 2's functions that are gone or take other arguments now.
DO $$
BEGIN
    -- A schema that comes straight from version 1 has none, and would get a notice for each.
    IF to_regprocedure('fill_wanted(integer)') IS NULL THEN
        RETURN;
    END IF;
    DROP FUNCTION
        lowest_of_ended(xid8[], bigint[], pg_snapshot),
        lines_of_new_rows(integer, bigint),
        lines_by_stepping(integer, bigint),
        past_expired(integer, flow_line[]),
        lock_newest(integer, flow_line[], bigint),
        next_due(integer),
        promote(integer, timestamptz),
        first_fresh(integer, bigint, bigint),
        keys_with_rows_from(integer, tid[], delivery_state),
        rows_from(integer, delivery_state),
        first_of_key(integer, bigint, bigint),
        lock_followers(claim_request, tid[]),
        find_blockers(integer, tid[], bigint[], bigint, bigint),
        within_budget(tid[], bigint),
        claim(boolean, text, bigint[]),
        park(boolean, integer, bigint[], bigint),
        unpark(integer, bigint[], bigint, bigint[]),
        remove(integer, bigint[], bigint[], outcome, bigint, text, bigint[]),
        acknowledge(integer, bigint[], bigint[], bigint),
        give_back(integer, json, bigint),
        expire(boolean, integer, bigint),
        settle(boolean, integer, bigint, text, bigint, bigint[], bigint[], text, text, text),
        book_rate(boolean, integer, float8),
        reap(bigint, bigint[], bigint),
        adopt(boolean, integer),
        unrouted_rows(integer, text, bigint),
        new_to(integer, uuid[]),
        fill(integer, text, timestamptz, timestamptz, integer),
        end_fill(integer, text, timestamptz),
        fill_wanted(integer),
        troubled_flows(),
        sample(tid[], bigint, integer),
        lately_delivered(),
        store_retention(text, float8);
END $$;
-- Both earlier versions have this one.
DROP FUNCTION prune(float8);
