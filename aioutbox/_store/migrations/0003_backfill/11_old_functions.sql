-- Version 2's functions that are gone or take other arguments now.
DO $$
BEGIN
    -- A schema that comes straight from version 1 has none, and would get a notice for each.
    IF to_regprocedure('fill_wanted(integer)') IS NULL THEN
        RETURN;
    END IF;
    DROP FUNCTION
        adopt(boolean, integer),
        unrouted_rows(integer, text, bigint),
        new_to(integer, uuid[]),
        fill(integer, text, timestamptz, timestamptz, integer),
        end_fill(integer, text, timestamptz),
        fill_wanted(integer),
        store_retention(text, float8);
END $$;
