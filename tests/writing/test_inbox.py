"""The inbox under races and over time. Its drivers are in test_every_driver."""

import asyncio
from datetime import timedelta
from uuid import uuid4

import pytest

from aioutbox import ConfigurationError, Inbox, InvalidRecordError

ADD_OLD = """INSERT INTO aioutbox.inbox
    SELECT $1, gen_random_uuid(), now() - $2::interval FROM generate_series(1, $3)"""
COUNTS = "SELECT consumer, count(*) FROM aioutbox.inbox GROUP BY 1"


@pytest.mark.parametrize(("ending", "accepted"), [("COMMIT", False), ("ROLLBACK", True)])
async def test_a_racing_consumer_waits_for_the_first(conn, outbox_pool, ending, accepted):
    inbox, record_id = Inbox(), uuid4()
    await conn.execute("BEGIN")
    assert await inbox.accept(conn, record_id, consumer="billing")
    async with outbox_pool.acquire() as other, other.transaction():
        racing = asyncio.create_task(inbox.accept(other, record_id, consumer="billing"))
        while not await conn.fetchval("SELECT pg_blocking_pids($1)", other.get_server_pid()):
            await asyncio.sleep(0.01)
        await conn.execute(ending)
        assert await racing is accepted


async def test_accepting_prunes_its_own_consumers_expired_ids_in_small_steps(conn):
    await conn.execute(ADD_OLD, "billing", timedelta(31), 700)
    await conn.execute(ADD_OLD, "billing", timedelta(29), 5)
    await conn.execute(ADD_OLD, "audit", timedelta(31), 3)
    inbox = Inbox()
    async with conn.transaction():
        await inbox.accept(conn, uuid4(), consumer="billing")
        assert dict(await conn.fetch(COUNTS)) == {"billing": 200 + 5 + 1, "audit": 3}
        for _ in range(100):
            await inbox.accept(conn, uuid4(), consumer="billing")
        assert dict(await conn.fetch(COUNTS)) == {"billing": 5 + 101, "audit": 3}


async def test_at_a_stricter_isolation_level_only_prune_prunes(conn):
    await conn.execute(ADD_OLD, "billing", timedelta(hours=2), 700)
    inbox = Inbox(retention=3600)
    async with conn.transaction(isolation="serializable"):
        await inbox.accept(conn, uuid4(), consumer="billing")
        assert await inbox.prune(conn, consumer="billing") == 700
    assert dict(await conn.fetch(COUNTS)) == {"billing": 1}


async def test_without_a_retention_nothing_is_forgotten(conn):
    await conn.execute(ADD_OLD, "billing", timedelta(9999), 1)
    inbox = Inbox(retention=None)
    async with conn.transaction():
        await inbox.accept(conn, uuid4(), consumer="billing")
        assert await inbox.prune(conn, consumer="billing") == 0
    assert dict(await conn.fetch(COUNTS)) == {"billing": 2}


async def test_bad_arguments_leave_the_transaction_usable(conn):
    with pytest.raises(ConfigurationError, match="retention"):
        Inbox(retention=0)
    async with conn.transaction():
        with pytest.raises(InvalidRecordError, match="not a UUID"):
            await Inbox().accept(conn, None, consumer="billing")
        with pytest.raises(InvalidRecordError, match="consumer is empty"):
            await Inbox().accept(conn, uuid4(), consumer="")
        assert await Inbox().accept(conn, uuid4(), consumer="billing")
