-- A queue's statistics are always stale, so the plans of its statements are pinned to indexes.
-- These are the entry points; the functions that they call inherit the settings.
DO $$
DECLARE
    entry_point text;
BEGIN
    FOREACH entry_point IN ARRAY ARRAY['claim', 'settle', 'renew', 'set_status', 'set_paused', 'prune']
    LOOP
        EXECUTE 'ALTER FUNCTION ' || entry_point || $settings$
            SET search_path FROM CURRENT
            SET plan_cache_mode = force_generic_plan
            SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
            SET enable_indexscan = on SET enable_tidscan = on SET enable_nestloop = on
            SET enable_hashjoin = off SET enable_mergejoin = off SET enable_memoize = off
            SET jit = off SET max_parallel_workers_per_gather = 0
            SET work_mem = '64MB' SET lock_timeout = '3s'
        $settings$;
    END LOOP;
END $$;
