-- Writers and relays lock these in different orders. To hold one and wait for another would be a
-- deadlock, which can abort the application's transaction. So only the first wait is long. If a
-- later one fails, all are let go, and that one is taken first.
DO $$
DECLARE
    tables text[] := '{log, subscription, removed_subscription, queue, done, setting}';
    usual_wait text := current_setting('lock_timeout');
    give_up_at timestamptz := clock_timestamp() + interval '10 s';
    wanted text;
BEGIN
    LOOP
        BEGIN
            FOREACH wanted IN ARRAY tables LOOP
                EXECUTE 'LOCK ' || wanted;
                SET LOCAL lock_timeout = '20ms';
            END LOOP;
            EXIT;
        EXCEPTION WHEN lock_not_available THEN
            IF wanted = tables[1] OR clock_timestamp() > give_up_at THEN
                RAISE;
            END IF;
            tables := wanted || array_remove(tables, wanted);
        END;
    END LOOP;
    PERFORM set_config('lock_timeout', usual_wait, true);
END $$;
