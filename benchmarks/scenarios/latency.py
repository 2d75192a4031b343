"""How soon a commit is published, and what relays cost the database while they wait."""

import asyncio
import statistics
import time
from collections.abc import AsyncIterator
from functools import partial

import psutil

from aioutbox import DEFAULT_ITERATION_RATE
from benchmarks.bench import Bench, Prepare, connect
from benchmarks.contenders.ours import Aioutbox
from benchmarks.load import live_relays, percentile_ms
from benchmarks.report import Row
from tests.support.proxy import Proxy


async def paced_latencies(
    bench: Bench, rate: float, seconds: float, prepare: Prepare | None = None, first: int = 1
) -> list[float]:
    async with (
        bench.database(Aioutbox(), prepare=prepare) as dsn,
        live_relays(dsn, first=first) as load,
    ):
        await load.write(0.3, rate=30)  # Prepares the statements on every connection.
        warm_up = len(load.numbers)
        await load.write(bench.seconds(seconds), rate=rate)
    return list(load.latencies[warm_up:])


async def latency(bench: Bench) -> AsyncIterator[list[Row]]:
    """From commit to `publish`, with the relay in another process"""
    runs = await bench.interleave(
        {
            "idle relay, 10 commits a second": partial(paced_latencies, bench, 10, 8),
            "300 commits a second": partial(paced_latencies, bench, 300, 2),
        }
    )
    for (label, trial), targets in zip(runs.items(), ((3, 15), (None, None)), strict=True):
        note = f"{sum(map(len, trial)):,} commits"
        yield [
            Row(f"{label}: {name}", percentile_ms(trial, percent), "ms", at_most=most, note=note)
            for name, percent, most in zip(("median", "p99"), (50, 99), targets, strict=True)
        ]


async def idle(bench: Bench) -> AsyncIterator[list[Row]]:
    """A relay with nothing to do"""
    ticks = round(bench.seconds(3))
    async with (
        bench.database(Aioutbox()) as dsn,
        Proxy(bench.postgres.port) as proxy,
        live_relays(dsn, relay_dsn=proxy.reroute(dsn)),
    ):
        await asyncio.sleep(2)
        before = proxy.statements
        await asyncio.sleep(ticks * DEFAULT_ITERATION_RATE)
        per_tick = (proxy.statements - before) / ticks
    yield [Row("statements a tick", per_tick, "statements", at_most=5, note=f"{ticks} ticks")]


async def _server_cpu_seconds(dsn: str) -> float:
    """Of all the server's processes, those that have ended included."""
    async with connect(dsn) as connection:
        server = psutil.Process(psutil.Process(connection.get_server_pid()).ppid())
    # That connection's own process may end at any moment; its time then passes to the server's.
    await asyncio.sleep(0.1)
    return sum(sum(each.cpu_times()[:4]) for each in (server, *server.children()))


async def crowd(bench: Bench) -> AsyncIterator[list[Row]]:
    """16 relays on a light load of 20 commits a second"""

    async def trial(relays: int) -> tuple[float, float, list[float]]:
        async with (
            bench.database(Aioutbox()) as dsn,
            Proxy(bench.postgres.port) as proxy,
            live_relays(dsn, relay_dsn=proxy.reroute(dsn), relays=relays) as load,
        ):
            cpu, statements = await _server_cpu_seconds(dsn), proxy.statements
            started = time.monotonic()
            await load.write(bench.seconds(5), rate=20)
            seconds, statements = time.monotonic() - started, proxy.statements - statements
            cpu = await _server_cpu_seconds(dsn) - cpu
        return 100 * cpu / seconds, statements / seconds, list(load.latencies)

    runs = await bench.interleave({relays: partial(trial, relays) for relays in (1, 16)})
    for relays, trials in runs.items():
        cpu, statements, latencies = zip(*trials, strict=True)
        yield [
            Row(
                f"{relays} running: PostgreSQL's share of one core",
                statistics.median(cpu),
                "%",
                at_most=25 if relays > 1 else None,
                note=f"{statistics.median(statements):,.0f} statements a second; "
                f"p99 from commit to publish {percentile_ms(latencies, 99):.1f} ms",
            )
        ]
