-- Each subscription has its own retention: the seconds for which its done deliveries are kept.
-- Infinity keeps all. So does NULL, which means that nobody has given one yet.
UPDATE subscription SET retention = (SELECT retention FROM setting);
ALTER TABLE removed_subscription ADD retention float8;
UPDATE removed_subscription SET retention = (SELECT retention FROM setting);

-- The longest retention of any subscription.
DROP TABLE setting;
CREATE VIEW setting AS
SELECT CASE WHEN bool_and(retention IS NOT NULL) THEN max(retention) END AS retention
FROM subscription;

-- Pruning reads each subscription's entries from its oldest on.
ALTER TABLE done DROP CONSTRAINT done_pkey, ADD PRIMARY KEY (subscription, at, first);

-- The entries of version 1 are in no block, so nothing could find them by their records.
WITH old AS (DELETE FROM done WHERE block IS NULL RETURNING *)
INSERT INTO done (subscription, at, outcome, block, first, last, count, ids, seqs)
SELECT o.subscription, o.at,
       CASE WHEN u.id IN (SELECT l.id FROM log l WHERE l.skipped)
            THEN 'skipped' ELSE 'delivered' END::outcome,
       u.seq / 1024, min(u.seq), max(u.seq), count(*), array_agg(u.id), array_agg(u.seq)
FROM old o, unnest(o.ids, o.seqs) u(id, seq) GROUP BY 1, 2, 3, 4;

-- A cancel is final. This keeps it known once its entries in done have been pruned.
ALTER TABLE log ADD cancelled boolean NOT NULL DEFAULT false;
