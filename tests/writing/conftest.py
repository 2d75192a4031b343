import asyncpg
import pytest


@pytest.fixture
async def conn(outbox_dsn):
    connection = await asyncpg.connect(outbox_dsn)
    yield connection
    connection.terminate()
