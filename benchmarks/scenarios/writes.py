"""What a write costs the application, against a bare INSERT of the same data."""

import asyncio
import itertools
import statistics
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any
from uuid import UUID

from benchmarks.bench import Bench, connect
from benchmarks.contenders.ours import Aioutbox
from benchmarks.drain import ready_relays, settled
from benchmarks.drivers import DRIVERS, PLAIN_TABLE, Driver, Values, on_asyncpg
from benchmarks.relay_job import relay_job
from benchmarks.report import Row
from benchmarks.sinks import Sink, journal_of
from benchmarks.workload import TOPIC, Workload, WrongResultError, check_arrivals, make_payload

Way = Callable[[Driver, Sequence[Values], Any], Any]

_STORED = "SELECT (SELECT count(*) FROM aioutbox.queue) + (SELECT count(*) FROM plain_outbox)"


def _values(number: int) -> Values:
    return UUID(int=number), TOPIC, f"order-{number}", make_payload(number)


async def _create_plain_table(dsn: str) -> None:
    async with connect(dsn) as connection:
        await connection.execute(PLAIN_TABLE)


async def writes(bench: Bench) -> AsyncIterator[list[Row]]:
    """A whole transaction that writes records, on each driver"""
    numbers = itertools.count(1)

    async def mean_seconds(driver: Driver, way: Way, transactions: int, size: int) -> float:
        batches = [[_values(next(numbers)) for _ in range(size)] for _ in range(transactions)]
        started = time.perf_counter()
        for rows in batches:
            await driver.transact(partial(way, driver, rows))
        return (time.perf_counter() - started) / transactions

    async def compare(
        label: str, driver: Driver, ways: Mapping[str, Way], times: int, size: int, at_most: float
    ) -> Row:
        """The first way is aioutbox's. Many short rounds even out the disk's moods."""
        trials = {
            name: partial(mean_seconds, driver, way, times, size) for name, way in ways.items()
        }
        runs = await bench.interleave(trials, rounds_per_run=10)
        (_, ours), *bare = ((name, 1000 * statistics.median(runs[name])) for name in ways)
        name, best = min(bare, key=lambda pair: pair[1])
        note = f"{ours:.3f} ms against {best:.3f} ms with {name}"
        return Row(label, ours / best, "x", at_most=at_most, note=note)

    one: dict[str, Way] = {"write": Driver.write, "INSERT": Driver.insert}
    many: dict[str, Way] = {
        "write_many": Driver.write_many,
        "executemany": Driver.insert_each,
        "one VALUES list": Driver.insert_values,
        "unnest": Driver.insert_unnest,
    }
    size = bench.records(1000)
    async with bench.database(Aioutbox(), prepare=_create_plain_table) as dsn:
        for name, open_driver in DRIVERS.items():
            async with open_driver(dsn) as driver:
                yield [
                    await compare(f"{name}: write", driver, one, bench.records(100), 1, 1.25),
                    await compare(f"{name}: write_many of {size:,}", driver, many, 1, size, 1.5),
                ]
        async with connect(dsn) as observer:
            if await observer.fetchval(_STORED) != next(numbers) - 1:
                raise WrongResultError("The tables do not hold every record that was written.")


async def writers(bench: Bench) -> AsyncIterator[list[Row]]:
    """16 writers with `commit_delay=5000` and `commit_siblings=0`, which mimic a slow disk"""

    async def commit_together(dsn: str, way: Way) -> tuple[range, float]:
        async def keep_committing(driver: Driver) -> None:
            while time.monotonic() < started + bench.seconds(4):
                await driver.transact(partial(way, driver, [_values(next(numbers))]))

        numbers = itertools.count(1)
        async with AsyncExitStack() as stack:
            open_driver = partial(on_asyncpg, dsn, commit_delay="5000", commit_siblings="0")
            drivers = [await stack.enter_async_context(open_driver()) for _ in range(16)]
            started = time.monotonic()
            await asyncio.gather(*map(keep_committing, drivers))
            written = range(1, next(numbers))
            return written, len(written) / (time.monotonic() - started)

    async def bare() -> float:
        async with bench.database(Aioutbox(), prepare=_create_plain_table) as dsn:
            return (await commit_together(dsn, Driver.insert))[1]

    async def with_relay() -> float:
        async with bench.database(Aioutbox()) as dsn, journal_of(Sink) as destination:
            job = partial(relay_job, Aioutbox(), dsn, destination.open_broker, Workload(0))
            async with ready_relays(job, 1) as (relay,), connect(dsn) as observer:
                await relay.start()
                written, rate = await commit_together(dsn, Driver.write)
                await settled(observer, Aioutbox(), 1)
                await relay.stop()
            check_arrivals(await destination.read_labels(), written)
        return rate

    runs = await bench.interleave({"bare INSERT": bare, "write, relay running": with_relay})
    rows = [Row(label, statistics.median(rates), "commits/s") for label, rates in runs.items()]
    yield [*rows, Row("against the bare INSERT", rows[1].value / rows[0].value, "x", at_least=0.85)]
