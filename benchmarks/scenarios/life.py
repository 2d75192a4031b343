"""A record's whole life: written, published, settled, pruned and vacuumed."""

import asyncio
import os
import statistics
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial

import asyncpg
from txoutbox.adapters.postgres import PostgresStorage

from aioutbox import Admin, Record
from aioutbox.brokers.nats import NatsBroker
from aioutbox.brokers.redis import RedisBroker
from benchmarks.bench import HARNESS, Bench, connect
from benchmarks.clients.nats import NatsClient
from benchmarks.clients.redis import RedisClient
from benchmarks.contenders.ours import WRITER, Aioutbox
from benchmarks.contenders.with_txoutbox import Txoutbox
from benchmarks.cpu import process_seconds, relay_backends
from benchmarks.drain import DEADLINE_SECONDS, POLL_SECONDS
from benchmarks.process import RelayProcess
from benchmarks.relay_job import relay_job
from benchmarks.report import Row
from benchmarks.scenarios.brokers import route_on_new
from benchmarks.sinks import Destination, Sink, journal_of
from benchmarks.workload import Workload, WrongResultError, check_arrivals
from tests.support import servers

CONNECTIONS = 8
# A multiple of CONNECTIONS, so that each key has one writer, and thus an order that can be checked.
KEYS = 1000

Entry = tuple[str, str | None, str | None, bytes]


class _Ours(Aioutbox):
    history = "aioutbox.log"

    async def commit(self, connection: asyncpg.Connection, entries: list[Entry]) -> None:
        records = [Record(topic, payload, key=key) for topic, _, key, payload in entries]
        if len(records) == 1:
            await WRITER.write(connection, records[0])
        else:
            await WRITER.write_many(connection, records)

    async def prune(self, pool: asyncpg.Pool) -> None:
        await Admin(pool).prune(0)


class _Theirs(Txoutbox):
    history = "outbox"
    keeps_history = True

    async def commit(self, connection: asyncpg.Connection, entries: list[Entry]) -> None:
        """The library has no bulk write, and one INSERT is far faster than a loop of its own."""
        topics, _, keys, payloads = zip(*entries, strict=True)
        if len(entries) == 1:
            await _STORAGE.insert(connection, topics[0], payloads[0], key=keys[0])
        else:
            await connection.execute(_INSERT_MANY, topics, keys, payloads)

    async def prune(self, pool: asyncpg.Pool) -> None:
        await PostgresStorage(pool).purge(timedelta(0))


_STORAGE = PostgresStorage(None)
_INSERT_MANY = """
    INSERT INTO outbox (topic, key, payload)
    SELECT * FROM unnest($1::text[], $2::text[], $3::bytea[])
"""


@dataclass(frozen=True)
class Lived:
    rate: float
    micros: dict[str, float]
    """Processor time for each record, by who spent it."""


def _seconds_of(pids: Iterable[int]) -> float:
    return sum(map(process_seconds, pids))


@dataclass(frozen=True)
class Life:
    """A trial: the connections write flat out beside a relay, and then the history is removed."""

    bench: Bench
    contender: _Ours | _Theirs
    workload: Workload
    per_commit: int
    destination: Callable[[], AbstractAsyncContextManager[Destination]]

    async def __call__(self) -> Lived:
        contender, count = self.contender, self.workload.count
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            dsn = await enter(self.bench.database(contender))
            destination = await enter(self.destination())
            job = partial(relay_job, contender, dsn, destination.open_broker, self.workload)
            relay = await enter(RelayProcess(job))
            await relay.start()
            writers = [await enter(connect(dsn)) for _ in range(CONNECTIONS)]
            observer = await enter(connect(dsn))
            settings = {"application_name": HARNESS}
            pool = await enter(
                asyncpg.create_pool(dsn, min_size=1, max_size=1, server_settings=settings)
            )
            processes = {
                "writer": [os.getpid()],
                "its backends": [writer.get_server_pid() for writer in writers],
                "relay": [relay.pid],
                "relay's backends": list(await relay_backends(observer)),
                "pruning": [await pool.fetchval("SELECT pg_backend_pid()")],
                "vacuum": [observer.get_server_pid()],
            }
            entries = list(map(self.workload.entry, self.workload.numbers))
            before = {name: _seconds_of(pids) for name, pids in processes.items()}
            started = time.monotonic()

            await asyncio.gather(
                *(self._write(each, entries[n::CONNECTIONS]) for n, each in enumerate(writers))
            )
            async with asyncio.timeout(DEADLINE_SECONDS):
                while await observer.fetchval(contender.last_unsettled_sql) is not None:
                    await asyncio.sleep(POLL_SECONDS)
            await contender.prune(pool)
            await observer.execute(f"VACUUM {', '.join(await self._tables(observer))}")

            seconds = time.monotonic() - started
            processes["relay's backends"] = list(await relay_backends(observer))
            micros = {
                name: 1e6 * (_seconds_of(pids) - before[name]) / count
                for name, pids in processes.items()
            }
            if await observer.fetchval(f"SELECT EXISTS (SELECT FROM {contender.history})"):
                raise WrongResultError("Pruning left records behind.")
            await relay.stop()
            check_arrivals(await destination.read_labels(), self.workload.numbers)
        return Lived(count / seconds, micros)

    async def _write(self, connection: asyncpg.Connection, entries: list[Entry]) -> None:
        for start in range(0, len(entries), self.per_commit):
            async with connection.transaction():
                await self.contender.commit(connection, entries[start : start + self.per_commit])

    async def _tables(self, observer: asyncpg.Connection) -> list[str]:
        rows = await observer.fetch("SELECT relid::regclass::text FROM pg_stat_user_tables")
        return [name for (name,) in rows]


def _row(label: str, runs: list[Lived]) -> Row:
    spent = ", ".join(
        f"{name} {statistics.median(run.micros[name] for run in runs):.1f}"
        for name in runs[0].micros
    )
    rate = statistics.median(run.rate for run in runs)
    return Row(label, rate, "records/s", f"processor µs a record: {spent}")


async def _race(title: str, ours: Life, *peers: Life) -> list[Row]:
    runs = await ours.bench.interleave({each.contender.name: each for each in (ours, *peers)})
    rows = [_row(f"{title}: {name}", lived) for name, lived in runs.items()]
    ratio = rows[0].value / max(row.value for row in rows[1:])
    note = f"{ours.workload.count:,} records"
    return [*rows, Row(f"{title}: against txoutbox at its best", ratio, "x", note)]


async def life(bench: Bench) -> AsyncIterator[list[Row]]:
    """Eight connections write flat out with 1,000 keys, until all is pruned and vacuumed"""
    for title, per_commit, count in (("ten a commit", 10, 80_000), ("one a commit", 1, 16_000)):
        workload = Workload(bench.records(count), keys=KEYS)
        ours = Life(bench, _Ours(), workload, per_commit, partial(journal_of, Sink))
        peers = (replace(ours, contender=_Theirs(batch_size=size)) for size in (250, 1000))
        yield await _race(title, ours, *peers)


async def life_to_brokers(bench: Bench) -> AsyncIterator[list[Row]]:
    """The same whole life at ten records a commit, through NATS and through Redis"""
    workload = Workload(bench.records(40_000), keys=KEYS)
    for title, server, adapter, client in (
        ("NATS", servers.NatsServer, NatsBroker, NatsClient),
        ("Redis", servers.RedisServer, RedisBroker, RedisClient),
    ):
        ours = Life(bench, _Ours(), workload, 10, partial(route_on_new, server, adapter))
        peer = _Theirs(concurrency=client.concurrency)
        route = partial(route_on_new, server, client)
        yield await _race(title, ours, replace(ours, contender=peer, destination=route))
