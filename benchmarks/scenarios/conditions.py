"""aioutbox under hard conditions, against itself under easy ones."""

import asyncio
import statistics
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

from benchmarks.bench import Bench, connect
from benchmarks.contenders.ours import Aioutbox
from benchmarks.drain import Drain, Drained, median_rate, rate_row
from benchmarks.load import live_relays, percentile_ms
from benchmarks.relay_job import loop_lag, resident_bytes
from benchmarks.report import Row
from benchmarks.sinks import SharedSlowSink, journal_of
from benchmarks.workload import Workload
from tests.support.proxy import Proxy


def usual_drain(bench: Bench, count: int = 200_000) -> Drain:
    return Drain(bench, Aioutbox(), Workload(bench.records(count)))


def against_first(runs: Mapping[str, Sequence[Drained]], targets: Mapping[str, float]) -> list[Row]:
    """Every trial's rate, and for those with a target, its ratio to the first trial's."""
    base = next(iter(runs))
    return [rate_row(label, trial) for label, trial in runs.items()] + [
        Row(f"{label}: against {base}", median_rate(runs[label]) / median_rate(runs[base]), "x", to)
        for label, to in targets.items()
    ]


async def backlog(bench: Bench) -> AsyncIterator[list[Row]]:
    """A backlog ten times as large"""
    runs = await bench.interleave(
        {
            label: replace(usual_drain(bench, count), sampler=resident_bytes)
            for label, count in (("the usual backlog", 200_000), ("ten times that", 2_000_000))
        }
    )
    usual, large = (
        statistics.median(max(run.samples) for run in trial) / 2**20 for trial in runs.values()
    )
    yield [
        *against_first(runs, {"ten times that": 0.9}),
        Row(
            "ten times that: the relay's peak memory",
            large / usual,
            "x",
            at_most=1.2,
            note=f"{large:.0f} MiB against {usual:.0f} MiB",
        ),
    ]


async def snapshot(bench: Bench) -> AsyncIterator[list[Row]]:
    """A REPEATABLE READ snapshot that stays open"""
    normal = usual_drain(bench, 1_000_000)
    late_latencies: list[float] = []

    async def commit_late(dsn: str) -> None:
        """Transactions that stay open while later records commit and are delivered."""
        async with (
            live_relays(dsn, first=normal.workload.numbers.stop) as load,
            connect(dsn) as connection,
        ):
            overtaking = asyncio.create_task(load.write(2, rate=100))
            late = [await load.commit(connection, stay_open=0.2) for _ in range(10)]
            await overtaking
        late_latencies.extend(load.latencies[load.numbers.index(number)] for number in late)

    @asynccontextmanager
    async def old_snapshot(dsn: str) -> AsyncIterator[str]:
        async with connect(dsn) as report, report.transaction(isolation="repeatable_read"):
            await report.execute("SELECT")
            yield dsn
            await commit_late(dsn)

    runs = await bench.interleave(
        {"no snapshot": normal, "snapshot open": replace(normal, conditions=old_snapshot)}
    )
    yield [
        *against_first(runs, {"snapshot open": 0.7}),
        Row(
            "snapshot still open: worst time from a late commit to publish",
            percentile_ms([late_latencies], 100),
            "ms",
            at_most=250,
            note=f"median {percentile_ms([late_latencies], 50):.1f} ms",
        ),
    ]


async def relays(bench: Bench) -> AsyncIterator[list[Row]]:
    """More relays, each with `concurrency=20`, on a broker that takes 10 ms a publish"""
    for title, keys in (("no keys", 0), ("1,000 keys", 1000)):
        runs = await bench.interleave(
            {
                count: Drain(
                    bench,
                    Aioutbox(concurrency=20),
                    Workload(bench.records(8_000 * count), keys=keys),
                    partial(journal_of, SharedSlowSink),
                    relays=count,
                )
                for count in (1, 2, 4)
            }
        )
        yield [rate_row(f"{title}: {count} running", trial) for count, trial in runs.items()] + [
            Row(
                f"{title}: {count} relays against linear",
                median_rate(runs[count]) / median_rate(runs[1]) / count,
                "x",
                at_least=0.85,
            )
            for count in (2, 4)
        ]


async def event_loop(bench: Bench) -> AsyncIterator[list[Row]]:
    """The lag of an event loop in which the relay drains a backlog"""
    usual = replace(usual_drain(bench), sampler=loop_lag)
    keyed = replace(usual, workload=replace(usual.workload, keys=1000))
    runs = await bench.interleave({"no keys": usual, "1,000 keys": keyed})
    for label, trial in runs.items():
        lags = [run.samples for run in trial]
        note = f"median {percentile_ms(lags, 50):.1f} ms, worst {percentile_ms(lags, 100):.1f} ms"
        yield [Row(f"{label}: p99 lag", percentile_ms(lags, 99), "ms", at_most=10, note=note)]


async def network(bench: Bench) -> AsyncIterator[list[Row]]:
    """2 ms of network delay to PostgreSQL, through a loopback proxy"""
    round_trips: list[float] = []

    @asynccontextmanager
    async def distant(dsn: str) -> AsyncIterator[str]:
        async with Proxy(bench.postgres.port, delay=0.001) as proxy:
            async with connect(proxy.reroute(dsn)) as connection:
                for _ in range(20):
                    asked = time.monotonic()
                    await connection.execute("SELECT")
                    round_trips.append(time.monotonic() - asked)
            yield proxy.reroute(dsn)

    local = usual_drain(bench)
    runs = await bench.interleave({"local": local, "delayed": replace(local, conditions=distant)})
    yield [
        *against_first(runs, {"delayed": 0.7}),
        Row("delayed: one round trip", percentile_ms([round_trips], 50), "ms"),
    ]
