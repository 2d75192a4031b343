-- One line for each fact about the schema aioutbox. No line holds an oid or a column's number.
WITH relation AS (
    SELECT c.*, c.oid::regclass AS name FROM pg_class c
    WHERE c.relnamespace = 'aioutbox'::regnamespace
), attribute AS (
    SELECT r.name, r.relkind, a.*, row_number() OVER (PARTITION BY r.oid ORDER BY a.attnum) AS place
    FROM relation r JOIN pg_attribute a ON a.attrelid = r.oid
    WHERE a.attnum > 0 AND NOT a.attisdropped AND r.relkind NOT IN ('i', 'S')
)
SELECT concat_ws(' ', 'relation', name, relkind, relpersistence, relreplident, relrowsecurity,
                 ARRAY(SELECT unnest(reloptions) ORDER BY 1),
                 (SELECT t.reloptions FROM pg_class t WHERE t.oid = r.reltoastrelid))
FROM relation r
UNION ALL
-- Logical replication and dumps go by name, but `SELECT *` and row types go by place.
SELECT concat_ws(' ', 'column', name, place, attname, format_type(atttypid, atttypmod),
                 attcollation::regcollation, attnotnull, attstorage, attcompression, attidentity,
                 attgenerated, attstattarget, pg_get_expr(d.adbin, d.adrelid))
FROM attribute a LEFT JOIN pg_attrdef d ON (d.adrelid, d.adnum) = (a.attrelid, a.attnum)
UNION ALL
SELECT pg_get_indexdef(oid) FROM relation WHERE relkind = 'i'
UNION ALL
SELECT concat_ws(' ', 'constraint', conrelid::regclass, conname, pg_get_constraintdef(oid))
FROM pg_constraint WHERE connamespace = 'aioutbox'::regnamespace AND contype <> 'n'
UNION ALL
SELECT concat_ws(' ', 'view', name, pg_get_viewdef(oid)) FROM relation WHERE relkind = 'v'
UNION ALL
SELECT pg_get_triggerdef(t.oid) FROM pg_trigger t JOIN relation r ON r.oid = t.tgrelid
WHERE NOT t.tgisinternal
UNION ALL
SELECT concat_ws(' ', 'sequence', name, seqtypid::regtype, seqstart, seqincrement, seqmin, seqmax,
                 seqcache, seqcycle,
                 (SELECT a.name || '.' || a.attname FROM pg_depend d JOIN attribute a
                  ON (a.attrelid, a.attnum) = (d.refobjid, d.refobjsubid)
                  WHERE d.classid = 'pg_class'::regclass AND d.objid = r.oid))
FROM relation r JOIN pg_sequence s ON s.seqrelid = r.oid
UNION ALL
SELECT concat_ws(' ', 'type', t.oid::regtype, typtype, nullif(typbasetype, 0)::regtype,
                 ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder))
FROM pg_type t WHERE typnamespace = 'aioutbox'::regnamespace
UNION ALL
SELECT concat_ws(' ', pg_get_functiondef(oid), proacl) FROM pg_proc
WHERE pronamespace = 'aioutbox'::regnamespace
UNION ALL
SELECT concat_ws(' ', 'public may', g.privilege_type, o.name)
FROM (SELECT name::text, relacl FROM relation
      UNION ALL SELECT name || '.' || attname, attacl FROM attribute
      UNION ALL SELECT nspname, nspacl FROM pg_namespace WHERE nspname = 'aioutbox') o,
     aclexplode(o.relacl) g
WHERE g.grantee = 0;
