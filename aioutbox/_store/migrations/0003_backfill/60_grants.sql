-- Every write compares the two sequences. The view shows nothing that subscription does not.
GRANT SELECT ON seen_seq, setting TO PUBLIC;

-- Roles keep working without new grants: a right on an old table gives those that now share its job.
DO $$
DECLARE
    command text;
BEGIN
    FOR command IN
        SELECT 'GRANT ' || rule.gets || ' TO '
            || CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END
        FROM pg_class c, aclexplode(coalesce(c.relacl, acldefault('r', c.relowner))) a, LATERAL (
            VALUES
            ('relay', 'SELECT', 'SELECT ON backfill, shared_topic'),
            ('subscription', 'UPDATE', 'SELECT, INSERT, UPDATE ON backfill, shared_topic'),
            ('subscription', 'DELETE', 'DELETE ON backfill'),
            ('subscription', 'UPDATE', 'INSERT ON queue'),
            ('done', 'DELETE', 'SELECT ON backfill'),
            ('done', 'DELETE', 'SELECT, UPDATE, DELETE ON shared_topic, recheck'),
            ('done', 'DELETE', 'UPDATE (cancelled) ON log')
        ) AS rule (old_table, had, gets)
        WHERE c.relnamespace = (SELECT l.relnamespace FROM pg_class l WHERE l.oid = 'log'::regclass)
          AND c.relname = rule.old_table AND a.privilege_type = rule.had
    LOOP
        EXECUTE command;
    END LOOP;
END $$;
