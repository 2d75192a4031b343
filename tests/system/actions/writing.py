"""The application's transactions."""

import asyncio
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from time import monotonic

import asyncpg

from aioutbox import Record, Writer
from tests.system.history import HOUR, Span, Step, Transaction, timed
from tests.system.world import TENANTS, TOPICS, new_id

ISOLATION_LEVELS = ["read_committed", "read_committed", "repeatable_read", "serializable"]


class RollBack(Exception):
    pass


def some_record(world, rng, **given):
    fields = {
        "topic": rng.choice(TOPICS),
        "id": new_id(rng),
        "tenant": rng.choice(TENANTS),
        "headers": {"unwanted": "yes"} if rng.random() < 0.15 else {},
    }
    if rng.random() < 0.15:
        fields["deliver_at"] = timedelta(seconds=rng.choice([0.1, 0.5, HOUR]))
    elif rng.random() < 0.85:
        fields["key"] = rng.choice(world.keys)
    if rng.random() < 0.15:
        lifetime = timedelta(seconds=rng.choice([0.02, 0.3, HOUR]))
        fields["expires_at"] = fields.get("deliver_at", timedelta()) + lifetime
    return Record(payload=f"r{next(world.numbers)}", **fields | given)


class Session:
    """An open transaction, which notes each step in the history."""

    def __init__(self, history, conn, isolation):
        self.history = history
        self.conn = conn
        self.transaction = Transaction(isolation)
        self.steps = []

    async def write(self, record, replace=False):
        with timed() as span:
            answer = await Writer().write(self.conn, record, replace=replace)
        self._note("replace" if replace else "write", record.id, span, answer, record)

    async def write_many(self, records):
        with timed() as span:
            assert await Writer().write_many(self.conn, records) == len(records)
        for record in records:
            self._note("write", record.id, span, True, record)

    async def cancel(self, id):
        with timed() as span:
            answer = await Writer().cancel(self.conn, id)
        self._note("cancel", id, span, answer)

    @asynccontextmanager
    async def savepoint(self):
        before = len(self.steps)
        try:
            async with self.conn.transaction():
                yield
        except RollBack:
            for step in self.steps[before:]:
                step.undone = True

    def _note(self, verb, id, span, answer, record=None):
        self.steps.append(Step(verb, id, self.transaction, span, answer, record))
        self.history.add_step(self.steps[-1])


@asynccontextmanager
async def transaction(world, rng, isolation=None):
    """It commits, unless the block raises `RollBack` or PostgreSQL asks for a retry."""
    async with world.pool.acquire() as conn:
        session = Session(world.history, conn, isolation or rng.choice(ISOLATION_LEVELS))
        with suppress(RollBack, asyncpg.SerializationError, asyncpg.DeadlockDetectedError):
            async with conn.transaction(isolation=session.transaction.isolation):
                yield session
                commit = session.transaction.commit = Span()
            commit.ended = monotonic()
            return
        session.transaction.commit = None


async def write_some(world, rng, session):
    if rng.random() < 0.5:
        await session.write(some_record(world, rng))
    else:
        await session.write_many([some_record(world, rng) for _ in range(rng.randint(2, 6))])


async def change_one(world, rng, session):
    id, verb = world.some_id(rng), rng.choice(["cancel", "cancel", "replace", "write again"])
    if verb == "cancel":
        await session.cancel(id)
    else:
        await session.write(some_record(world, rng, id=id), replace=verb == "replace")


async def take_steps(world, rng, session, steps):
    for _ in range(rng.randint(1, 3)):
        step = rng.choice(steps)
        if rng.random() < 0.8:
            await step(world, rng, session)
            continue
        async with session.savepoint():
            await step(world, rng, session)
            if rng.random() < 0.5:
                raise RollBack


async def write(world, rng):
    async with transaction(world, rng) as session:
        await take_steps(world, rng, session, [write_some])
        if rng.random() < 0.1:
            raise RollBack


async def write_burst(world, rng):
    """A backlog of one key, in one flow or across topics."""
    alike = {"key": rng.choice(world.keys), "tenant": rng.choice(TENANTS)}
    alike |= {"deliver_at": None, "expires_at": None}
    topics = rng.sample(TOPICS, rng.choice([1, 1, 2]))
    async with transaction(world, rng) as session:
        await session.write_many(
            [some_record(world, rng, topic=rng.choice(topics), **alike) for _ in range(20)]
        )


async def change_records(world, rng):
    async with transaction(world, rng) as session:
        await take_steps(world, rng, session, [write_some, change_one, change_one])
        if rng.random() < 0.15:
            raise RollBack


async def stay_open(world, rng):
    """Other actions happen between its snapshot, its steps and its end."""
    async with transaction(world, rng) as session:
        await session.conn.execute("SELECT 1")
        for _ in range(2):
            await asyncio.sleep(rng.uniform(0, 0.2))
            await take_steps(world, rng, session, [write_some, change_one])
        await asyncio.sleep(rng.uniform(0, 0.3))
        if rng.random() < 0.3:
            raise RollBack
