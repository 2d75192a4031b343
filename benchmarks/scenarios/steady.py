"""A long run, with pruning and vacuum at work."""

import asyncio
import time
from collections.abc import AsyncIterator

from benchmarks.bench import Bench, connect
from benchmarks.contenders.ours import Aioutbox
from benchmarks.drain import settled
from benchmarks.load import live_relays, percentile_ms
from benchmarks.report import Row

_BATCH = 10
_CONNECTIONS = 8
_SIZE_SAMPLES = 60
_SIZE = """
    SELECT sum(pg_total_relation_size(oid))::bigint FROM pg_class
    WHERE relnamespace = 'aioutbox'::regnamespace AND relkind = 'r'
"""


async def _sustainable_rate(bench: Bench, contender: Aioutbox) -> float:
    """Records a second from the first write to the last settle, with writers going flat out."""
    async with (
        bench.database(contender) as dsn,
        connect(dsn) as observer,
        live_relays(dsn, contender=contender) as load,
    ):
        started = time.monotonic()
        await load.write(bench.seconds(10), batch=_BATCH, connections=_CONNECTIONS)
        return len(load.numbers) / (await settled(observer, contender, 1) - started)


async def steady(bench: Bench) -> AsyncIterator[list[Row]]:
    """Ten minutes at half the sustainable rate, with a retention of 30 s"""
    seconds = bench.seconds(600)
    contender = Aioutbox(retention=seconds / 20)
    sustainable = await _sustainable_rate(bench, contender)
    yield [Row("sustainable rate", sustainable, "records/s", note=f"{_BATCH} a transaction")]
    sizes: list[float] = []
    async with (
        bench.database(contender) as dsn,
        connect(dsn) as observer,
        live_relays(dsn, contender=contender) as load,
        asyncio.TaskGroup() as group,
    ):
        group.create_task(
            load.write(seconds, rate=sustainable / 2, batch=_BATCH, connections=_CONNECTIONS)
        )
        for _ in range(_SIZE_SAMPLES):
            await asyncio.sleep(seconds / _SIZE_SAMPLES)
            sizes.append(await observer.fetchval(_SIZE) / 2**20)
    third = _SIZE_SAMPLES // 3
    yield [
        Row("rate held", len(load.numbers) / seconds, "records/s", note=f"for {seconds:.0f} s"),
        Row("commit to publish: median", percentile_ms([load.latencies], 50), "ms"),
        Row("commit to publish: p99", percentile_ms([load.latencies], 99), "ms", at_most=25),
        Row(
            "size of all tables: peak of the last third against the middle third",
            max(sizes[-third:]) / max(sizes[third:-third]),
            "x",
            at_most=1.1,
            note="MiB at each tenth: " + ", ".join(f"{size:.0f}" for size in sizes[5::6]),
        ),
    ]
