"""What a write costs the application, against a bare INSERT of the same data."""

import asyncio
import itertools
import statistics
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any
from uuid import UUID

from benchmarks.bench import Bench, connect
from benchmarks.contenders import Contender
from benchmarks.contenders.ours import Aioutbox
from benchmarks.contenders.released import Released
from benchmarks.drain import ready_relays, settled
from benchmarks.drivers import DRIVERS, PLAIN_TABLE, Driver, Values, on_asyncpg
from benchmarks.process import RelayProcess
from benchmarks.relay_job import relay_job
from benchmarks.report import Row
from benchmarks.sinks import Sink, journal_of
from benchmarks.workload import TOPIC, Workload, WrongResultError, check_arrivals, make_payload

Way = Callable[[Driver, Sequence[Values], Any], Any]

ONE: dict[str, Way] = {"write": Driver.write, "INSERT": Driver.insert}
_MANY: dict[str, Way] = {
    "write_many": Driver.write_many,
    "executemany": Driver.insert_each,
    "one VALUES list": Driver.insert_values,
    "unnest": Driver.insert_unnest,
}
_STORED = "SELECT (SELECT count(*) FROM aioutbox.queue) + (SELECT count(*) FROM plain_outbox)"


def _values(number: int) -> Values:
    return UUID(int=number), TOPIC, f"order-{number}", make_payload(number)


class BesidePlainTable(Aioutbox):
    library = "aioutbox, beside a plain table"

    async def install(self, dsn: str) -> None:
        await super().install(dsn)
        async with connect(dsn) as connection:
            await connection.execute(PLAIN_TABLE)


class WriteTimer:
    """Times whole transactions, each with records of new numbers."""

    def __init__(self, first: int = 1) -> None:
        self.numbers = itertools.count(first)

    async def mean_seconds(self, driver: Driver, way: Way, times: int, size: int) -> float:
        batches = [[_values(next(self.numbers)) for _ in range(size)] for _ in range(times)]
        started = time.perf_counter()
        for rows in batches:
            await driver.transact(partial(way, driver, rows))
        return (time.perf_counter() - started) / times

    async def compare(
        self, bench: Bench, label: str, driver: Driver, ways: Mapping[str, Way], size: int = 1
    ) -> Row:
        """The first way against the best other. Many short rounds even out the disk's moods."""
        times = bench.records(100) if size == 1 else 1
        trials = {
            name: partial(self.mean_seconds, driver, way, times, size) for name, way in ways.items()
        }
        runs = await bench.interleave(trials, rounds_per_run=10)
        (_, ours), *bare = ((name, 1000 * statistics.median(runs[name])) for name in ways)
        name, best = min(bare, key=lambda pair: pair[1])
        return Row(label, ours / best, "x", f"{ours:.3f} ms against {best:.3f} ms with {name}")


async def writes(bench: Bench) -> AsyncIterator[list[Row]]:
    """A whole transaction that writes records, on each driver"""
    timer, size = WriteTimer(), bench.records(1000)
    async with bench.database(BesidePlainTable()) as dsn:
        for name, open_driver in DRIVERS.items():
            async with open_driver(dsn) as driver:
                yield [
                    await timer.compare(bench, f"{name}: write", driver, ONE),
                    await timer.compare(
                        bench, f"{name}: write_many of {size:,}", driver, _MANY, size
                    ),
                ]
        async with connect(dsn) as observer:
            if await observer.fetchval(_STORED) != next(timer.numbers) - 1:
                raise WrongResultError("The tables do not hold every record that was written.")


@asynccontextmanager
async def _timed_batches(dsn: str, size: int) -> AsyncIterator[float]:
    async with on_asyncpg(dsn) as driver:
        timed = partial(WriteTimer().mean_seconds, driver, Driver.write_many, 1, size)
        yield statistics.median([await timed() for _ in range(40)])


async def write_many(bench: Bench) -> AsyncIterator[list[Row]]:
    """`write_many` of 1,000 on asyncpg, against release 0.1.0"""
    size = bench.records(1000)

    async def trial(contender: Contender) -> float:
        async with (
            bench.database(contender) as dsn,
            RelayProcess(partial(_timed_batches, dsn, size), contender.import_from) as writer,
        ):
            await writer.start()
            return 1e6 * await writer.stop() / size

    trials = {each.name: partial(trial, each) for each in (Aioutbox(), Released())}
    runs = await bench.interleave(trials, rounds_per_run=2)
    rows = [Row(name, statistics.median(times), "µs a record") for name, times in runs.items()]
    yield [*rows, Row("time against 0.1.0", rows[0].value / rows[1].value, "x")]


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
        async with bench.database(BesidePlainTable()) as dsn:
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
    yield [*rows, Row("against the bare INSERT", rows[1].value / rows[0].value, "x")]
