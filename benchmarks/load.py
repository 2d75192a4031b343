"""The one way that commit-to-publish latency is timed: live writes, relays in other processes."""

import asyncio
import itertools
import math
import random
import time
from array import array
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial

import asyncpg

from aioutbox import Record, Writer
from benchmarks.bench import connect
from benchmarks.contenders.ours import Aioutbox
from benchmarks.drain import ready_relays, settled
from benchmarks.relay_job import relay_job
from benchmarks.sinks import TimedSink, new_journal
from benchmarks.workload import TOPIC, Workload, check_arrivals, make_payload


class Load:
    """Writes numbered records, and knows when each was committed."""

    def __init__(self, dsn: str, first: int) -> None:
        self._dsn = dsn
        self._writer = Writer()
        self._first = first
        self._committed = array("d")
        self.latencies = array("d")
        """Each record's seconds from the return of COMMIT to `publish`, once the relays stopped."""

    @property
    def numbers(self) -> range:
        return range(self._first, self._first + len(self._committed))

    async def commit(
        self, connection: asyncpg.Connection, batch: int = 1, *, stay_open: float = 0
    ) -> int:
        """Write the next records in one transaction, and return the first one's number."""
        start = len(self._committed)
        self._committed.extend([0] * batch)
        records = [Record(TOPIC, make_payload(number)) for number in self.numbers[start:]]
        async with connection.transaction():
            if batch == 1:
                await self._writer.write(connection, records[0])
            else:
                await self._writer.write_many(connection, records)
            if stay_open:
                await asyncio.sleep(stay_open)
        self._committed[start : start + batch] = array("d", [time.monotonic()] * batch)
        return self.numbers[start]

    async def write(
        self, seconds: float, *, rate: float = math.inf, batch: int = 1, connections: int = 1
    ) -> None:
        """Write `rate` records a second, at uneven times that do not wait for the relay."""
        gap = batch / rate
        started = time.monotonic()
        turns = (started + gap * (n + random.random() / 2) for n in itertools.count())

        async def take_turns() -> None:
            async with connect(self._dsn) as connection:
                while max(turn := next(turns), now := time.monotonic()) < started + seconds:
                    await asyncio.sleep(turn - now)
                    await self.commit(connection, batch)

        await asyncio.gather(*(take_turns() for _ in range(connections)))

    def time_arrivals(self, arrivals: Iterable[tuple[int, int, float]]) -> None:
        self.latencies = array("d", [math.inf]) * len(self._committed)
        for number, _key, arrived in arrivals:
            at = number - self._first
            self.latencies[at] = min(self.latencies[at], arrived - self._committed[at])


@asynccontextmanager
async def live_relays(
    dsn: str,
    *,
    relay_dsn: str | None = None,
    contender: Aioutbox | None = None,
    relays: int = 1,
    first: int = 1,
) -> AsyncIterator[Load]:
    """Run relays while the block writes its load, then check and time every record's arrival."""
    contender = contender or Aioutbox()
    load = Load(dsn, first)
    async with new_journal() as journal, connect(dsn) as observer:
        job = partial(
            relay_job, contender, relay_dsn or dsn, partial(TimedSink, journal), Workload(0)
        )
        async with ready_relays(job, relays) as processes:
            await asyncio.gather(*(process.start() for process in processes))
            await asyncio.sleep(1)  # Lets the relays connect and go idle.
            yield load
            await settled(observer, contender, first)
            await asyncio.gather(*(process.stop() for process in processes))
        check_arrivals((entry[:2] for entry in TimedSink.read(journal)), load.numbers)
        load.time_arrivals(TimedSink.read(journal))


def percentile_ms(runs: Sequence[Sequence[float]], percent: float) -> float:
    """Over the samples of all runs together, as one run has too few for a tail."""
    samples = sorted(itertools.chain.from_iterable(runs))
    return 1000 * samples[min(len(samples) - 1, int(len(samples) * percent / 100))]
