"""Sending again what a subscription gave up on, and ids beside filters."""

from datetime import timedelta

import pytest

from aioutbox import ConfigurationError, PermanentError, Record, Status
from tests.life.steps import cancel, emptied
from tests.support.harness import raising


@pytest.mark.parametrize("filters", [{"outcome": "expired"}, {"status": "done"}])
async def test_records_that_were_given_up_are_sent_again_with_a_new_deadline(app, filters):
    await app.outbox(give_up_after=0.01).prepare()
    await app.admin.pause("t")
    first, *_ = await app.write(
        *(Record("t", n, key="k", tenant="acme") for n in range(3)),
        Record("t", "another's", tenant="other"),
        Record("t", "useless by now", tenant="acme", expires_at=timedelta(milliseconds=20)),
    )
    async with app.outbox(give_up_after=0.01):
        await emptied(app)
    await app.eventually("SELECT max(expires_at) < now() FROM aioutbox.log")
    await app.admin.resume("t")
    outbox = app.outbox(give_up_after=600)
    await outbox.prepare()

    assert await app.admin.requeue(tenant="acme", **filters) == 3
    stored = await app.admin.get(first.id)
    assert stored.expires_at > stored.history[0].at + timedelta(seconds=599)
    await outbox.drain()
    assert app.broker.values == [0, 1, 2]


@pytest.fixture
async def done_and_failed(app):
    done, failed = (Record("orders.paid", n, key=f"k{n}", tenant="acme") for n in range(2))
    await app.write(done)
    await app.outbox().drain()
    app.broker.script = raising(PermanentError("No."))
    await app.write(failed)
    await app.outbox().drain()
    return done, failed


BOTH, DONE, FAILED, NEITHER = (0, 1), (0,), (1,), ()
FILTERS = [
    ({"tenant": "acme", "subscription": "default"}, BOTH),
    ({"tenant": "other", "subscription": "default"}, NEITHER),
    ({"topic": "orders.*", "since": "1h"}, BOTH),
    ({"topic": "mail"}, NEITHER),
    ({"until": "1h"}, NEITHER),
    ({"key": "k0"}, DONE),
    ({"tenant": "acme", "status": "done"}, DONE),
    ({"tenant": "acme", "status": "failed"}, FAILED),
    ({"status": "pending"}, NEITHER),
    ({"outcome": "delivered"}, DONE),
    ({"outcome": "expired"}, NEITHER),
    ({"error": "PermanentError: No."}, FAILED),
    ({"error": "Another error"}, NEITHER),
]


@pytest.mark.parametrize("verb", ["requeue", "erase"])
@pytest.mark.parametrize(("filters", "taken"), FILTERS, ids=str)
async def test_ids_and_filters_must_both_match(app, done_and_failed, verb, filters, taken):
    change = getattr(app.admin, verb)
    counts = [await change(record.id, **filters) for record in done_and_failed]
    assert counts == [int(n in taken) for n in range(2)]


async def test_a_resend_button_sends_nothing_that_was_taken_back(app):
    cancelled, useless, skipped = await app.write(
        Record("t", "cancelled", tenant="acme"),
        Record("t", "useless", tenant="acme", expires_at=timedelta(0)),
        Record("t", "skipped", tenant="acme"),
    )
    await cancel(app, cancelled)
    await app.admin.skip(skipped.id)
    await app.outbox().drain()

    ids = cancelled.id, useless.id, skipped.id
    assert await app.admin.requeue(*ids, tenant="acme", subscription="default") == 1
    assert await app.status(skipped) is Status.PENDING
    assert await app.admin.requeue(cancelled.id, subscription="default") == 0
    with pytest.raises(ConfigurationError, match="with no filter"):
        await app.admin.requeue(cancelled.id, outcome="cancelled")
    # An operator can, as `why` advises.
    assert await app.admin.requeue(useless.id, subscription="default") == 1
    assert await app.admin.requeue(cancelled.id) == 1
