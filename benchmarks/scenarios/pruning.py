"""What it costs to prune."""

from collections.abc import AsyncIterator
from functools import partial

import asyncpg

from aioutbox import Admin
from benchmarks.bench import Bench, connect, fill
from benchmarks.contenders.ours import Aioutbox
from benchmarks.cpu import process_seconds
from benchmarks.report import Row
from benchmarks.workload import Workload, WrongResultError

# Each subscription settles $1 deliveries at a time, and its batches end at other records.
_DELIVER = """
    WITH gone AS (DELETE FROM aioutbox.queue RETURNING subscription, id, seq)
    INSERT INTO aioutbox.done (at, subscription, block, first, last, count, ids, seqs)
    SELECT now() - interval '1 day' + max(seq) * interval '1 ms', subscription,
           aioutbox.block_of(seq), min(seq), max(seq), count(*), array_agg(id), array_agg(seq)
    FROM gone GROUP BY subscription, aioutbox.block_of(seq), (seq + 7 * subscription) / $1
    ORDER BY 1
"""


async def _prune(bench: Bench, count: int, subscriptions: int, together: int) -> list[Row]:
    contender = Aioutbox()
    async with (
        bench.database(contender) as dsn,
        connect(dsn) as connection,
        asyncpg.create_pool(dsn, min_size=1, max_size=1) as pool,
    ):
        admin = Admin(pool)
        for number in range(1, subscriptions):
            await admin.subscribe(f"s{number}", ["*"])
        await fill(connection, contender, Workload(count, keys=1000))
        await connection.execute(_DELIVER, together)
        await connection.execute("VACUUM aioutbox.queue")
        backend = await pool.fetchval("SELECT pg_backend_pid()")
        before = process_seconds(backend)
        if await admin.prune(0) != count:
            raise WrongResultError("Pruning left records behind.")
        micros = 1e6 * (process_seconds(backend) - before) / count
    label = f"subscriptions: {subscriptions}, settled {together} at a time"
    note = f"{count:,} records; {micros / subscriptions:.1f} µs a delivery"
    return [Row(label, micros, "µs a record", note)]


async def pruning(bench: Bench) -> AsyncIterator[list[Row]]:
    """The server's processor time to prune records that every subscription has had"""
    for count, *case in ((100_000, 1, 100), (30_000, 1, 1), (30_000, 3, 100), (3000, 40, 100)):
        yield await bench.medians(partial(_prune, bench, bench.records(count), *case))
