"""A call that is interrupted, by a stop or by a blocked event loop, is judged truly."""

import asyncio
import time
from datetime import timedelta

import pytest

from aioutbox import PermanentError, Record, Status
from tests.support.harness import BatchBroker, hang, numbered


@pytest.mark.parametrize("expiring", [False, True], ids=["alone", "beside an expired record"])
async def test_a_stop_keeps_what_a_refused_batch_had_acknowledged_one_by_one(app, expiring):
    async def script(calls):
        if len(calls) > 1 or calls[0].value == 1:
            raise PermanentError("One of them is malformed.")
        if calls[0].value == 4:
            await hang()

    async def script_after_a_wait(calls):
        await (asyncio.sleep(1.2) if calls[0].topic == "first" else script(calls))

    broker = BatchBroker(script_after_a_wait, max_concurrency=1)
    async with app.outbox(broker, publish_timeout=600):
        if expiring:
            # It takes the only slot, so the next record's time runs out in the relay's hand.
            await app.write(Record("first", -1))
            await broker.called(1)
        late = [Record("t", -2, expires_at=timedelta(seconds=1))] * expiring
        records = (await app.write(*late, *numbered(8)))[-8:]
        await broker.until(lambda: [[c.value for c in b] for b in broker.batches[-1:]] == [[4]])
    statuses = [await app.status(record) for record in records]
    assert statuses == [Status.DONE, Status.FAILED, *[Status.DONE] * 2, *[Status.PENDING] * 4]

    assert await app.outbox().drain() == 4
    assert [(call.value, call.record.attempt) for call in app.broker.acked] == [
        (value, 1) for value in range(4, 8)
    ]


@pytest.mark.parametrize("timeout", [0.2, 1.2])
async def test_a_blocked_event_loop_is_not_blamed_on_the_broker(app, caplog, timeout):
    app.broker.script = lambda call: asyncio.sleep(5 if call.record.attempt == 1 else 0)
    await app.write(Record("t", 1))
    await app.start(publish_timeout=timeout)
    await app.broker.called(1)
    await asyncio.sleep(0.05)
    time.sleep(timeout + 1.2)
    await app.events.delivered(1)
    assert "ignores cancellation" not in caplog.text
