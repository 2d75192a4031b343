import asyncio
from datetime import UTC, datetime
from uuid import uuid4

import pytest

from aioutbox import Delivery, PermanentError, TransientError
from aioutbox.testing import MemoryBroker

RECORD = Delivery(uuid4(), "k", {}, "application/json", datetime.now(UTC), 1, 0)


def publish(broker, topic="t"):
    return asyncio.create_task(broker.publish(topic, b'{"id": 7}', record=RECORD))


async def test_wait_for_returns_what_arrived_for_its_topic():
    broker = MemoryBroker()
    sending = [publish(broker, topic) for topic in "aba"]
    messages = await broker.wait_for(2, topic="a")
    assert [(m.topic, m.json(), m.record) for m in messages] == [("a", {"id": 7}, RECORD)] * 2
    await asyncio.gather(*sending)
    with pytest.raises(TimeoutError, match=r"3 of 4 messages.*\['a', 'b'\]"):
        await broker.wait_for(4, timeout=0.01)


async def test_it_fails_as_often_as_told_and_only_where_told():
    broker = MemoryBroker()
    broker.fail(times=2, topic="flaky")
    broker.fail(PermanentError("no"), topic="dead")
    topics = ["flaky", "dead", "fine", "flaky", "flaky", "dead"]
    results = await asyncio.gather(*(publish(broker, t) for t in topics), return_exceptions=True)
    assert [result and type(result) for result in results] == [
        *(TransientError, PermanentError, None, TransientError, None, PermanentError)
    ]
    broker.recover()
    await publish(broker, "dead")
    assert [message.topic for message in broker.messages] == ["fine", "flaky", "dead"]
    assert broker.attempts == 7


async def test_a_stalled_publish_arrives_on_recovery_unless_it_was_cancelled():
    broker = MemoryBroker()
    broker.stall(topic="t")
    kept, cancelled = publish(broker), publish(broker)
    await publish(broker, "other")
    assert not kept.done()
    cancelled.cancel()
    broker.recover()
    await kept
    assert [message.topic for message in broker.messages] == ["other", "t"]
