"""pytest fixtures. Opt in with `pytest_plugins = ["aioutbox.testing.fixtures"]`."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor

import asyncpg

from aioutbox import Outbox, migration_sql
from aioutbox._extras import needs_extra
from aioutbox.testing import MemoryBroker, ThrowawayPostgres

with needs_extra("testing"):
    import pytest
    import pytest_asyncio


@pytest.fixture(scope="session")
def outbox_postgres() -> Iterator[ThrowawayPostgres]:
    """One `ThrowawayPostgres` for the whole test session, with `fsync` off."""
    with ThrowawayPostgres({"fsync": "off"}) as server:
        yield server


@pytest.fixture
def outbox_dsn(outbox_postgres: ThrowawayPostgres) -> Iterator[str]:
    """The URL of a database that is new for each test, and holds only the outbox's schema."""
    dsn = outbox_postgres.create_database()
    # In a thread, because asyncio.run would unset the event loop of the tests.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, _migrate(dsn)).result()
    yield dsn
    outbox_postgres.drop_database(dsn)


@pytest_asyncio.fixture
async def outbox_pool(outbox_dsn: str) -> AsyncIterator[asyncpg.Pool]:
    """An asyncpg pool on the database of `outbox_dsn`."""
    pool = await asyncpg.create_pool(outbox_dsn, min_size=0)
    yield pool
    # close() would wait for good on a connection that a failed test still holds.
    pool.terminate()


@pytest.fixture
def outbox_broker() -> MemoryBroker:
    """A new `MemoryBroker` for each test. The fixture `outbox` publishes to it."""
    return MemoryBroker()


@pytest_asyncio.fixture
async def outbox(outbox_broker: MemoryBroker, outbox_dsn: str) -> AsyncIterator[Outbox]:
    """A running `Outbox` that publishes every topic of `outbox_dsn` to `outbox_broker`."""
    async with Outbox(outbox_broker, outbox_dsn) as running:
        yield running


async def _migrate(dsn: str) -> None:
    conn = await asyncpg.connect(dsn)
    try:
        await conn.execute(migration_sql())
    finally:
        await conn.close()
