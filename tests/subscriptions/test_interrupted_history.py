"""History that `admin.subscribe` has asked for is handed over even if that call never ends."""

import asyncio
from contextlib import suppress

import pytest

from aioutbox import OutboxError, Record, Status, Writer
from aioutbox.admin import Reason
from tests.support.harness import numbered, poll


@pytest.fixture
async def history(app):
    await app.outbox().drain()
    records = await app.write(*numbered(30, keys=3))
    await app.outbox().drain()
    return records


@pytest.fixture(params=["cancelled", "out of patience"])
def interrupt(app, history, open_transaction, request):
    """Asks for the history, and breaks off while a writer is open. Returns its connection."""

    async def run(record):
        late = await open_transaction()
        await Writer().write(late, record)
        if request.param == "out of patience":
            with pytest.raises(OutboxError, match=f"process {late.get_server_pid()}"):
                await app.admin.subscribe("new", ["t"], "1h", patience=0.1)
            return late
        subscribing = asyncio.create_task(app.admin.subscribe("new", ["t"], "1h"))
        await poll(lambda: is_filling(app))
        subscribing.cancel()
        with suppress(asyncio.CancelledError):
            await subscribing
        return late

    return run


async def is_filling(app):
    return any(each.filling for each in await app.admin.subscriptions())


async def test_a_relay_finishes_it_and_publishes_meanwhile(app, reader, history, interrupt):
    late_record, last = numbered(2, keys=1, start=30)
    late = await interrupt(late_record)
    new = await reader("new")
    meanwhile = await app.write(Record("t", "meanwhile", key="t-1"))
    await new.events.delivered(31)

    await late.execute("COMMIT")
    await app.write(last)
    await new.events.delivered(33)
    new.assert_each_once_in_key_order([*history, *meanwhile, late_record, last])
    await poll(lambda: is_filling(app), lambda filling: not filling)


async def test_a_drain_finishes_it_and_pruning_goes_on(app, drained, history, interrupt):
    late_record, last = numbered(2, keys=1, start=30)
    await (await interrupt(late_record)).execute("COMMIT")
    await app.write(last)
    (await drained("new")).assert_each_once_in_key_order([*history, late_record, last])
    assert not await is_filling(app)
    assert await app.admin.prune(0) == 30


async def test_pruning_takes_nothing_that_is_still_to_be_handed_over(
    app, drained, history, interrupt
):
    (late_record,) = numbered(1, keys=1, start=30)
    await (await interrupt(late_record)).execute("COMMIT")
    await drained("default", retention=0)
    await app.admin.prune(0)
    (await drained("new")).assert_each_once_in_key_order([*history, late_record])


async def test_another_subscriptions_relay_finishes_it(app, history, interrupt):
    await (await interrupt(Record("t", "late"))).execute("COMMIT")
    await app.start(iteration_rate=0.1)
    await poll(lambda: is_filling(app), lambda filling: not filling)
    assert await app.admin.count(status=Status.PENDING, subscription="new") == 31


async def test_with_no_relay_to_finish_it_the_problem_is_urgent(app, history, interrupt):
    await (await interrupt(Record("t", "late"))).execute("COMMIT")
    (problem,) = await backfill_problems(app)
    assert (problem.subscription, problem.urgent) == ("new", True)
    assert "No relay is running to finish" in problem.summary


async def test_under_a_relay_the_problem_names_the_transaction_until_that_ends(
    app, reader, interrupt
):
    late = await interrupt(Record("t", "late"))
    await (await reader("new")).events.delivered(30)
    (problem,) = await backfill_problems(app)
    assert not problem.urgent
    assert f"process {late.get_server_pid()}" in problem.summary

    await late.execute("COMMIT")
    await poll(lambda: backfill_problems(app), lambda problems: not problems)


async def backfill_problems(app):
    return [one for one in (await app.admin.stats()).problems if one.kind is Reason.FILLING]
