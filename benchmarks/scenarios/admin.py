"""An operator's calls on a large outbox."""

import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from functools import partial
from uuid import UUID

import asyncpg

from aioutbox import Admin, Status
from benchmarks.bench import Bench, connect, seed
from benchmarks.contenders.ours import Aioutbox
from benchmarks.report import Row
from benchmarks.workload import Workload, WrongResultError

# What delivery leaves behind: the log's row, and a note of each settled batch.
_DELIVERED = """
    INSERT INTO aioutbox.log (id, seq, topic, key, content_type, headers, payload)
    SELECT lpad(to_hex(n), 32, '0')::uuid, n, topic, key, 'application/octet-stream',
           headers::json, payload
    FROM source
"""
_SETTLED = """
    INSERT INTO aioutbox.done (first, count, ids, seqs)
    SELECT first, count(*), array_agg(lpad(to_hex(n), 32, '0')::uuid), array_agg(n)
    FROM generate_series(1, $1::int, 1000) AS first,
         generate_series(first, least(first + 999, $1)) AS n
    GROUP BY first
"""


async def admin(bench: Bench) -> AsyncIterator[list[Row]]:
    """Admin's calls with 10,000,000 delivered and 1,000,000 pending records"""
    delivered = Workload(bench.records(10_000_000), keys=100_000, topics=100)
    pending = replace(delivered, count=bench.records(1_000_000), first=delivered.numbers.stop)
    # The seeded ids are the records' numbers.
    oldest, newest = UUID(int=1), UUID(int=pending.numbers[-1])

    async def timed(call: Callable[[], Awaitable[object]]) -> float:
        started = time.perf_counter()
        await call()
        return 1000 * (time.perf_counter() - started)

    async with bench.database(Aioutbox()) as dsn, asyncpg.create_pool(dsn, min_size=2) as pool:
        operator = Admin(pool)
        async with connect(dsn) as connection:
            statement, arguments = delivered.statement(_DELIVERED)
            await connection.execute(statement, *arguments)
            await connection.execute(_SETTLED, delivered.count)
            await connection.execute("SELECT setval('aioutbox.queue_seq', $1)", delivered.count)
            await seed(dsn, Aioutbox(), pending)
            await operator.fail(*(UUID(int=n) for n in pending.numbers[:1000:10]))
            await connection.execute("VACUUM ANALYZE")
            await connection.execute("CHECKPOINT")
        found = [await operator.get(id) for id in (oldest, newest)]
        if [record and record.status for record in found] != [Status.DONE, Status.PENDING]:
            raise WrongResultError("Admin does not see the records as they were seeded.")

        calls: dict[str, Callable[[], Awaitable[object]]] = {
            "stats": operator.stats,
            "list": operator.list,
            **{f"list {status}": partial(operator.list, status=status) for status in Status},
            "list by topic": partial(operator.list, topic=pending.topic_names()[7]),
            "list by key": partial(operator.list, key="key-7"),
            "list by a key that no record has": partial(operator.list, key="absent"),
            "why, for the oldest delivered record": partial(operator.why, oldest),
            "why, for the newest pending record": partial(operator.why, newest),
        }
        runs = await bench.interleave({name: partial(timed, call) for name, call in calls.items()})
    yield [
        Row(name, statistics.median(times), "ms", at_most=100, note=f"slowest {max(times):.0f} ms")
        for name, times in runs.items()
    ]
