"""One run of the benchmarks: its server, its seeded databases and the order of its trials."""

import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Mapping
from contextlib import asynccontextmanager
from typing import TypeVar

import asyncpg

from aioutbox.testing import ThrowawayPostgres
from benchmarks.contenders import Contender
from benchmarks.workload import Workload

Label = TypeVar("Label")
Result = TypeVar("Result")
Prepare = Callable[[str], Awaitable[object]]


@asynccontextmanager
async def connect(dsn: str, **settings: str) -> AsyncIterator[asyncpg.Connection]:
    connection = await asyncpg.connect(dsn, server_settings=settings)
    try:
        yield connection
    finally:
        connection.terminate()


async def seed(dsn: str, contender: Contender, workload: Workload) -> None:
    statement, arguments = workload.statement(contender.seed_sql)
    async with connect(dsn, jit="off") as connection:
        await connection.execute(statement, *arguments)


class Bench:
    def __init__(self, postgres: ThrowawayPostgres, *, runs: int, scale: float) -> None:
        self.postgres = postgres
        self.runs = runs
        self._scale = scale
        self._names = (f"bench_{n}" for n in itertools.count())
        self._templates: dict[Hashable, str] = {}

    def records(self, at_full_scale: int) -> int:
        return max(20, round(at_full_scale * self._scale))

    def seconds(self, at_full_scale: float) -> float:
        return max(1, at_full_scale * self._scale)

    async def interleave(
        self, trials: Mapping[Label, Callable[[], Awaitable[Result]]], rounds_per_run: int = 1
    ) -> dict[Label, list[Result]]:
        """Run the trials in turn, and start each round with another, so that drift hits all."""
        results: dict[Label, list[Result]] = {label: [] for label in trials}
        order = list(trials)
        for _ in range(self.runs * rounds_per_run):
            for label in order:
                results[label].append(await trials[label]())
            order.append(order.pop(0))
        return results

    @asynccontextmanager
    async def database(
        self, contender: Contender, workload: Workload | None = None, prepare: Prepare | None = None
    ) -> AsyncIterator[str]:
        """The URL of a database with the contender's tables, then `prepare`, then the workload.

        That is done once; each trial gets a copy, vacuumed and just past a checkpoint.
        """
        recipe = (contender.library, workload, prepare)
        if recipe not in self._templates:
            template = await self._create("template0")
            await contender.install(self._dsn(template))
            if prepare:
                await prepare(self._dsn(template))
            if workload:
                await seed(self._dsn(template), contender, workload)
            if prepare or workload:
                async with connect(self._dsn(template)) as connection:
                    await connection.execute("VACUUM ANALYZE")
            self._templates[recipe] = template
        name = await self._create(self._templates[recipe])
        try:
            yield self._dsn(name)
        finally:
            await self._execute(f"DROP DATABASE {name} (FORCE)")

    async def drop_templates(self) -> None:
        while self._templates:
            await self._execute(f"DROP DATABASE {self._templates.popitem()[1]} (FORCE)")

    async def _create(self, template: str) -> str:
        name = next(self._names)
        await self._execute(f"CREATE DATABASE {name} TEMPLATE {template} STRATEGY FILE_COPY")
        return name

    async def _execute(self, statement: str) -> None:
        async with connect(self.postgres.dsn) as connection:
            await connection.execute(statement)

    def _dsn(self, name: str) -> str:
        return f"{self.postgres.dsn.rpartition('/')[0]}/{name}"
