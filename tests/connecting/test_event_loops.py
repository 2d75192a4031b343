"""One `Outbox` or `Admin` serves one `asyncio.run` after another, as in a Celery task."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import asyncpg
import pytest

from aioutbox import Admin, ConfigurationError, Outbox, Record
from aioutbox.testing import MemoryBroker
from tests.brokers.rigs import delivery, times_out

pytestmark = pytest.mark.filterwarnings("error")


async def write(outbox, dsn):
    conn = await asyncpg.connect(dsn)
    async with conn.transaction():
        await outbox.writer.write(conn, Record("t", 1))
    await conn.close()


async def more_reads_than_connections(admin):
    return {stats.pending for stats in await asyncio.gather(*[admin.stats() for _ in range(9)])}


def test_an_admin_serves_one_loop_after_another(outbox_dsn):
    admin = Admin(outbox_dsn)
    for _ in range(3):
        assert asyncio.run(more_reads_than_connections(admin)) == {0}
    gc.collect()


def test_an_admin_serves_the_loops_of_several_threads_at_once(outbox_dsn):
    admin, together = Admin(outbox_dsn), Barrier(3)

    def task(_):
        together.wait()
        return asyncio.run(entered())

    async def entered():
        async with admin:
            return await more_reads_than_connections(admin)

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(task, range(6))) == [{0}] * 6


@pytest.mark.parametrize("way", ["drain", "enter", "start and leave running"])
def test_an_outbox_delivers_in_one_loop_after_another(outbox_dsn, way):
    broker = MemoryBroker()
    outbox = Outbox(broker, outbox_dsn, lease=1)

    async def task(count):
        await write(outbox, outbox_dsn)
        await more_reads_than_connections(outbox.admin)
        if way == "drain":
            assert await outbox.drain() == 1
        elif way == "enter":
            async with outbox:
                await broker.wait_for(count)
        else:
            await outbox.start()
            await outbox.drain()

    for count in (1, 2, 3):
        asyncio.run(task(count))
        assert len(broker.messages) == count
    asyncio.run(outbox.stop())
    gc.collect()


def test_a_pool_from_an_earlier_loop_is_named_as_the_fault(outbox_dsn):
    async def first_task():
        async with asyncpg.create_pool(outbox_dsn, min_size=0) as pool:
            outbox = Outbox(MemoryBroker(), pool)
            assert await outbox.drain() == 0
        return outbox

    outbox = asyncio.run(first_task())
    for call in (outbox.drain, outbox.admin.stats, outbox.start, outbox.drain):
        with pytest.raises(ConfigurationError, match=r"pool belongs to another event loop.*URL"):
            asyncio.run(call())


def test_a_memory_broker_stalls_in_one_loop_after_another():
    broker = MemoryBroker()
    broker.stall()
    for _ in range(2):
        asyncio.run(times_out(broker.publish("t", b"", record=delivery()), 0.01))
    assert (broker.attempts, broker.messages) == (2, [])
