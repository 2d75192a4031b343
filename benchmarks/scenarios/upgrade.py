"""The migration of a large outbox that an earlier release filled."""

import time
from collections.abc import AsyncIterator

from aioutbox import migration_sql
from benchmarks.bench import Bench, connect
from benchmarks.contenders.ours import Aioutbox
from benchmarks.report import Row
from benchmarks.workload import TOPIC, WrongResultError
from tests.upgrade import version_1, version_2

_LOG = f"""
    INSERT INTO aioutbox.log (id, seq, topic, key, content_type, payload)
    SELECT lpad(to_hex(n), 32, '0')::uuid, n, '{TOPIC}.' || n % 10, 'key-' || n % 100000,
           'application/octet-stream', repeat('x', 250)::bytea
    FROM generate_series(1, $1::int) AS n
"""
_DONE = """
    INSERT INTO aioutbox.done (first, count, ids, seqs)
    SELECT min(n), count(*), array_agg(lpad(to_hex(n), 32, '0')::uuid), array_agg(n)
    FROM generate_series(1, $1::bigint) AS n GROUP BY n / 10
"""
_QUEUE = """
    INSERT INTO aioutbox.queue (seq, id, topic, key_hash, size)
    SELECT seq, id, topic, aioutbox.key_hash(key), length(payload) FROM aioutbox.log WHERE seq > $1
"""
_KEY_INDEX = """
    CREATE INDEX CONCURRENTLY log_key
    ON aioutbox.log (hashtextextended(key COLLATE "C", 0), created_at) WHERE key IS NOT NULL
"""
_AS_DELIVERED_BY_VERSION_2 = """
    UPDATE aioutbox.done SET block = aioutbox.block_of(first), last = first + count - 1
"""
_COUNTS = "SELECT (SELECT count(*) FROM aioutbox.log), (SELECT count(*) FROM aioutbox.queue)"


async def upgrade(bench: Bench) -> AsyncIterator[list[Row]]:
    """How long the upgrade from each release holds writers"""
    retained, pending = bench.records(1_000_000), bench.records(100_000)
    async with bench.database(Aioutbox()) as dsn, connect(dsn) as connection:
        await connection.execute("DROP SCHEMA aioutbox CASCADE")
        await connection.execute(version_1.SCHEMA)
        await connection.execute(_LOG, retained + pending)
        await connection.execute(_DONE, retained)
        await connection.execute(_QUEUE, retained)
        await connection.execute("SELECT setval('aioutbox.queue_seq', $1)", retained + pending)

        async def migrate(version: int, label: str) -> list[Row]:
            """Its locks are its first step and last to its end. It is undone for the next run."""
            sql = migration_sql(from_version=version)
            await connection.execute("VACUUM ANALYZE")
            await connection.execute("CHECKPOINT")
            await connection.execute("BEGIN")
            started = time.perf_counter()
            await connection.execute(sql)
            seconds = time.perf_counter() - started
            if tuple(await connection.fetchrow(_COUNTS)) != (retained + pending, pending):
                raise WrongResultError("The migration changed the number of records.")
            await connection.execute("ROLLBACK")
            note = f"{retained:,} retained and {pending:,} pending, all keyed; without the commit"
            return [Row(label, seconds, "s", note)]

        yield await bench.medians(lambda: migrate(1, "from 0.1.0"))
        await connection.execute(_KEY_INDEX)
        yield await bench.medians(lambda: migrate(1, "with the index of keys built beforehand"))
        await connection.execute(version_2.UPGRADE)
        await connection.execute(_AS_DELIVERED_BY_VERSION_2)
        yield await bench.medians(lambda: migrate(2, "from 0.2.0"))
