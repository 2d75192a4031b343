"""One adapter serves one `asyncio.run` after another, as in a Celery task or a Lambda call."""

import asyncio
import gc
import warnings
from contextlib import nullcontext
from threading import Barrier

import pytest

from aioutbox import Outbox, Record
from aioutbox.brokers import Router
from tests.brokers.rigs import ACKNOWLEDGED, delivery, kinds


def in_a_new_loop(task):
    """In a thread, because this loop serves the consumer."""
    return asyncio.to_thread(asyncio.run, task)


@pytest.mark.parametrize("entered", [False, True])
async def test_each_run_delivers_and_leaves_nothing_open(rig, app, entered):
    router = Router({"*": rig.broker()})
    outbox = Outbox(router, app.dsn)

    async def task(router, outbox):
        async with router if entered else nullcontext():
            return await outbox.drain()

    gc.collect()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", ResourceWarning)
        for number in range(3):
            await app.write(Record(rig.topic, number))
            assert await in_a_new_loop(task(router, outbox)) == 1
        del router, outbox
        gc.collect()
    assert [str(one.message) for one in seen if one.category is ResourceWarning] == []
    assert sorted(await rig.payloads()) == [b"0", b"1", b"2"]


async def test_loops_in_several_threads_share_an_adapter(rig):
    broker, first_has_left = rig.broker(), Barrier(2, timeout=30)
    router = Router({"*": broker})

    async def publish():
        # More calls than Redis has connections for, so that some wait.
        calls = [router.publish(rig.topic, b"x", record=delivery()) for _ in range(calls_at_once)]
        return kinds(await asyncio.gather(*calls, return_exceptions=True))

    async def leaves_first():
        async with router:
            first_has_left.wait()
            found = await publish()
        first_has_left.wait()
        return found

    async def stays():
        async with router:
            found = await publish()
            first_has_left.wait()
            first_has_left.wait()
            return found + await publish()

    calls_at_once = broker.max_concurrency + 1 if "Redis" in type(broker).__name__ else 2
    first, second = await asyncio.gather(in_a_new_loop(leaves_first()), in_a_new_loop(stays()))
    assert first + second == [ACKNOWLEDGED] * 3 * calls_at_once
