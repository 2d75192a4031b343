-- Reads by operators stay on indexes too, whatever the statistics say.
DO $$
DECLARE
    entry_point text;
BEGIN
    FOREACH entry_point IN ARRAY ARRAY[
        'find_records', 'describe_records', 'record_situation', 'backlog', 'failure_groups',
        'throughput'
    ] LOOP
        EXECUTE 'ALTER FUNCTION ' || entry_point || $settings$
            SET search_path FROM CURRENT
            SET plan_cache_mode = force_generic_plan
            SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
            SET enable_indexscan = on SET enable_tidscan = on SET enable_incremental_sort = on
            SET enable_hashagg = on SET jit = off SET max_parallel_workers_per_gather = 0
            SET work_mem = '64MB' SET extra_float_digits = 1
        $settings$;
    END LOOP;
END $$;
