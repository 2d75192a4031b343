from datetime import timedelta

import pytest

from aioutbox import ConfigurationError, Discard, OutboxError, Record, Status, Writer
from aioutbox.admin import Outcome, Reason


@pytest.fixture
async def ended(app):
    """A record with each outcome, whose value is that outcome."""
    records = {
        outcome: Record(
            "t", outcome.value, expires_at=timedelta(0) if outcome is Outcome.EXPIRED else None
        )
        for outcome in Outcome
    }
    await app.write(*records.values())
    await app.admin.fail(records[Outcome.SKIPPED].id)
    await app.admin.skip(records[Outcome.SKIPPED].id)
    await app.admin.erase(records[Outcome.ERASED].id)
    async with app.pool.acquire() as conn, conn.transaction():
        assert await Writer().cancel(conn, records[Outcome.CANCELLED].id)

    async def discard(call):
        if call.value == "discarded":
            raise Discard("the endpoint is gone")

    app.broker.script = discard
    await app.outbox().drain()
    app.broker.script = None
    app.broker.acked.clear()
    return records


async def test_a_done_record_says_when_how_and_why_it_ended(app, ended):
    reasons = {Outcome.SKIPPED: "Failed by an operator", Outcome.DISCARDED: "the endpoint is gone"}
    for outcome, record in ended.items():
        stored = await app.admin.get(record.id)
        assert (stored.status, stored.outcome) == (Status.DONE, outcome)
        assert stored.done_at > stored.created_at
        assert reasons.get(outcome, "") in (stored.reason or "")
        found = await app.admin.why(record.id)
        assert found.reason is Reason(outcome)
        assert reasons.get(outcome, "") in found.summary
        assert [listed.id for listed in await app.admin.list(outcome=outcome)] == [record.id]


async def test_a_bulk_replay_takes_nothing_cancelled_expired_or_erased(app, ended):
    assert await app.admin.requeue(status="done", skipped="include") == 3
    await app.outbox().drain()
    assert sorted(app.broker.values) == ["delivered", "discarded", "skipped"]
    assert await app.admin.requeue(outcome="expired") == 0
    for outcome in ("cancelled", "erased"):
        with pytest.raises(ConfigurationError, match="never takes"):
            await app.admin.requeue(outcome=outcome)


async def test_a_replay_by_id_takes_all_but_the_erased(app, ended):
    matches = await app.admin.select(outcome="delivered")
    await app.admin.erase(ended[Outcome.DELIVERED].id)
    assert await app.admin.requeue(matches) == 0
    assert (await app.admin.why(ended[Outcome.DELIVERED].id)).reason is Reason.ERASED
    assert await app.admin.count(outcome="erased") == 2

    assert await app.admin.requeue(*(record.id for record in ended.values())) == 4
    await app.outbox().drain()
    assert sorted(app.broker.values) == ["cancelled", "discarded", "expired", "skipped"]


async def test_a_bulk_replay_respects_the_expiry_of_a_delivered_record(app):
    soon, later = await app.write(*(Record("t", n, expires_at=timedelta(1)) for n in range(2)))
    await app.outbox().drain()
    await app.pool.execute("UPDATE aioutbox.log SET expires_at = now() WHERE id = $1", soon.id)

    assert list(await app.admin.select(status="done")) == [later.id]
    assert await app.admin.requeue(status="done") == 1
    assert (await app.admin.get(later.id)).expires_at is not None


async def test_a_change_gives_way_to_an_open_cancel(app):
    (record,) = await app.write(Record("t", 0))
    async with app.pool.acquire() as conn, conn.transaction():
        await Writer().cancel(conn, record.id)
        with pytest.raises(OutboxError, match="open transaction"):
            await app.admin.skip(record.id)
    assert (await app.admin.get(record.id)).outcome is Outcome.CANCELLED


async def test_a_record_that_killed_its_relays_is_named_as_such(app):
    (record,) = await app.write(Record("t", 0))
    await app.admin.fail(record.id)
    await app.pool.execute("UPDATE aioutbox.queue SET deaths = 7")
    assert "killed its relays" in (await app.admin.why(record.id)).summary
