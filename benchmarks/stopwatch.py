"""The one way that an application's transactions are timed, by the clock and in processor time."""

import statistics
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import NamedTuple

from benchmarks.bench import Bench, connect
from benchmarks.cpu import process_seconds
from benchmarks.report import Row

Transaction = Callable[[], Awaitable[object]]

_OTHER_BACKENDS = """
    SELECT pid FROM pg_stat_activity
    WHERE datname = current_database() AND backend_type = 'client backend'
      AND pid <> pg_backend_pid()
"""
_ROUND_SECONDS = 0.025


class Cost(NamedTuple):
    """Microseconds for each transaction."""

    elapsed: float
    client: float
    server: float

    def __str__(self) -> str:
        return f"{self.elapsed:,.0f} µs (client {self.client:,.0f}, server {self.server:,.0f})"


async def costs(bench: Bench, dsn: str, ways: Mapping[str, Transaction]) -> dict[str, Cost]:
    """The median of many short rounds, which evens out the disk's moods."""

    def clocks() -> tuple[float, float, float]:
        return time.perf_counter(), time.process_time(), sum(map(process_seconds, backends))

    async def one_round(transaction: Transaction) -> Cost:
        before, times = clocks(), 0
        while not times or time.perf_counter() < before[0] + _ROUND_SECONDS:
            await transaction()
            times += 1
        return Cost(*(1e6 * (b - a) / times for a, b in zip(before, clocks(), strict=True)))

    for transaction in ways.values():
        await transaction()  # It connects, and plans its statements.
    async with connect(dsn) as observer:
        backends = [pid for (pid,) in await observer.fetch(_OTHER_BACKENDS)]
    trials = {name: partial(one_round, transaction) for name, transaction in ways.items()}
    runs = await bench.interleave(trials, rounds_per_run=9)
    return {
        name: Cost(*map(statistics.median, zip(*rounds, strict=True)))
        for name, rounds in runs.items()
    }


async def against(bench: Bench, dsn: str, label: str, ours: Transaction, bare: Transaction) -> Row:
    our_cost, bare_cost = (await costs(bench, dsn, {"ours": ours, "bare": bare})).values()
    note = f"{our_cost} against {bare_cost}"
    return Row(label, our_cost.elapsed / bare_cost.elapsed, "x", note)
