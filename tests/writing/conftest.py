import asyncpg
import pytest

from aioutbox.testing.fixtures import outbox_dsn, outbox_pool, outbox_postgres  # noqa: F401


@pytest.fixture
async def conn(outbox_dsn):  # noqa: F811
    connection = await asyncpg.connect(outbox_dsn)
    yield connection
    connection.terminate()
