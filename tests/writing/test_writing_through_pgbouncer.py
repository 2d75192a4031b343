"""A write keeps no session state, so it works behind a transaction pooler."""

import asyncpg
import pytest

from aioutbox import Inbox, Record, Writer
from tests.support.pgbouncer import PgBouncer


@pytest.fixture
def pooled_dsn(outbox_dsn):
    with PgBouncer(outbox_dsn, pool_size=1) as pooler:
        yield pooler.dsn


async def test_clients_that_share_a_server_connection_all_write(pooled_dsn, conn):
    for _ in range(3):
        client = await asyncpg.connect(pooled_dsn, statement_cache_size=0)
        record = Record("t", b"")
        async with client.transaction():
            assert await Writer().write(client, record)
            assert await Writer().write_many(client, [Record("t", n) for n in range(50)]) == 50
            assert await Inbox().accept(client, record.id, consumer="billing")
        held = (
            "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
        )
        assert await client.fetchval(held) == 0
        await client.close()
    assert await conn.fetchval("SELECT count(*) FROM aioutbox.queue") == 3 * 51
