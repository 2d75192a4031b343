"""A record is erased and never sent, or left whole, whatever else happens during the erase."""

import asyncio

import pytest

from aioutbox import Record, Writer
from tests.life.steps import PATIENT, hold
from tests.support.harness import numbered, poll
from tests.support.holds import holding_table


@pytest.mark.parametrize("table", ["claim", "done"])
async def test_the_records_transaction_commits_meanwhile(app, conn, table):
    await app.outbox().drain()
    record = Record("t", "whole")
    await conn.execute("BEGIN")
    await Writer().write(conn, record)
    async with holding_table(app, table, "ACCESS EXCLUSIVE") as held:
        erasing = asyncio.create_task(app.admin.erase(record.id))
        await held.reached(unless_done=erasing)
        await conn.execute("COMMIT")
    erased = await erasing

    await app.outbox().drain()
    stored = await app.admin.get(record.id)
    sent = [call.payload for call in app.broker.calls]
    assert (erased, stored.payload, sent) in [(1, b"", []), (0, b"whole", [b"whole"])]


@pytest.mark.parametrize("pruned", [False, True])
async def test_no_publish_starts_after_it_though_the_subscription_was_just_removed(
    app, proxy, pruned
):
    release = hold(app, 0)
    await app.outbox().drain()
    _, follower = await app.write(*numbered(2, keys=1))
    outbox = await app.start(database=proxy.reroute(app.dsn), **PATIENT)
    await app.broker.called(1)
    await app.eventually("SELECT count(claim) = 2 FROM aioutbox.queue")
    # The relay holds both records, and does not hear of the removal.
    proxy.silence()
    await app.admin.unsubscribe("default")
    if pruned:
        await app.admin.prune(3600)
    looked = asyncio.Event()

    async def erase():
        assert await app.admin.erase(follower.id, on_progress=lambda _: looked.set()) == 1
        return len(app.broker.calls)

    async def relay_has_stopped():
        return not outbox.health().ok

    erasing = asyncio.create_task(erase())
    await looked.wait()
    await app.admin.get(follower.id)  # Time for an erase that waits for nothing to return.
    release.set()
    await app.broker.called(2)
    proxy.resume()
    calls_when_it_returned = await erasing
    await poll(relay_has_stopped)
    assert len(app.broker.calls) == calls_when_it_returned
    assert (await app.admin.get(follower.id)).payload == b""
