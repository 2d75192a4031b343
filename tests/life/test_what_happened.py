"""A record's history lists each failed attempt and each ending."""

from datetime import timedelta
from enum import IntEnum

import pytest

from aioutbox import (
    Discard,
    NoRouteError,
    PermanentError,
    Record,
    RetryPolicy,
    ThrottledError,
    TransientError,
)
from aioutbox._places import place_of
from aioutbox.admin import Outcome
from aioutbox.events import Discarded, Expired, Failed, Retrying
from tests.life.steps import cancel, emptied, replace
from tests.support.harness import BatchBroker, ScriptedBroker, numbered, raising

AT_ONCE = RetryPolicy(immediate_retries=100)


def answering(*errors):
    """Raises each in turn, and then acknowledges."""
    remaining = list(errors)

    async def script(call):
        if remaining:
            raise remaining.pop(0)

    return script


async def story(app, record, *fields):
    history = (await app.admin.get(record.id)).history
    assert [entry.at for entry in history] == sorted(entry.at for entry in history)
    return [tuple(getattr(one, name) for name in fields or ("outcome", "code")) for one in history]


async def test_it_lists_failures_throttles_and_the_ending(app):
    app.broker.script = answering(
        TransientError("Not now.", code=500),
        ThrottledError("Less.", 0.01, code="SlowDown"),
        unexpected := OSError("No route to host"),
    )
    (record,) = await app.write(Record("t", 0))
    assert await story(app, record) == []
    await app.start(retry=AT_ONCE)
    await emptied(app)
    assert await story(app, record, "subscription", "outcome", "code", "error") == [
        ("default", "failed", 500, "TransientError: Not now."),
        ("default", "throttled", "SlowDown", "ThrottledError: Less."),
        ("default", "failed", None, f"OSError: No route to host{place_of(unexpected)}"),
        ("default", "delivered", None, None),
    ]
    assert (await app.admin.get(record.id)).history[-1].outcome is Outcome.DELIVERED


async def test_it_goes_on_through_a_requeue_a_skip_and_replays(app):
    app.broker.script = answering(
        PermanentError("No.", code=422), PermanentError("No.", code=413), Discard("Gone.", code=410)
    )
    (record,) = await app.write(Record("t", 0))
    await app.start()
    await app.events.seen(Failed)
    assert await story(app, record) == [("failed", 422)]
    await app.admin.requeue(record.id)
    await app.events.seen(Failed, 2)
    await app.admin.skip(record.id)
    for _ in range(2):
        assert await app.admin.requeue(record.id) == 1
        await emptied(app)
    assert await story(app, record) == [
        *[("failed", 422), ("failed", 413), ("skipped", None)],
        *[("discarded", 410), ("delivered", None)],
    ]
    assert [event.code for event in app.events.of(Discarded)] == [410]


async def test_a_delivery_keeps_its_first_failure_and_its_last_twenty(app):
    app.broker.script = answering(*(TransientError(code=n) for n in range(30)))
    (record,) = await app.write(Record("t", 0))
    await app.start(retry=AT_ONCE)
    await emptied(app)
    assert await story(app, record, "code") == [(0,), *zip(range(10, 30)), (None,)]


async def test_the_attempt_at_which_a_subscription_gives_up_is_listed(app):
    app.broker.script = answering(TransientError(code=500), PermanentError(code=422))
    await app.start(retry=AT_ONCE, give_up_after=600)
    (record,) = await app.write(Record("t", 0))
    await app.events.seen(Discarded)
    assert await story(app, record) == [("failed", 500), ("failed", 422), ("discarded", 422)]


async def test_each_record_of_a_batch_and_each_subscription_has_its_own(app):
    async def script(calls):
        return [Discard("Gone.", code=call.value) if call.value else None for call in calls]

    outboxes = [app.outbox(BatchBroker(script), subscription="a"), app.outbox(subscription="b")]
    for outbox in outboxes:
        await outbox.prepare()
    records = await app.write(*numbered(4))
    for outbox in outboxes:
        await outbox.drain()
    for n, record in enumerate(records):
        assert await story(app, record, "subscription", "outcome", "code") == [
            ("a", "discarded" if n else "delivered", n or None),
            ("b", "delivered", None),
        ]


async def test_a_record_that_was_not_tried_has_no_failure(app):
    app.broker.script = answering(NoRouteError("Not here."))
    (record,) = await app.write(Record("t", 0))
    await app.start()
    await emptied(app)
    assert await story(app, record) == [("delivered", None)]


async def test_a_replaced_record_begins_anew(app):
    (record,) = await app.write(Record("t", 0))
    await cancel(app, record)
    assert await story(app, record) == [("cancelled", None)]
    await replace(app, record)
    assert await story(app, record) == []


class Answer(IntEnum):
    BUSY = 7


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (Answer.BUSY, 7),
        ("404", "404"),
        ("a\0\n\ud800", r"a\x00\n\ud800"),
        ("x" * 5000, "x" * 64),
        pytest.param(10**5000, None, id="huge"),
        (b"bytes", None),
        (float("nan"), None),
    ],
    ids=ascii,
)
async def test_no_code_can_break_the_relay(app, given, kept):
    app.broker.script = answering(TransientError(code=given), Discard("Gone.", code=given))
    (record,) = await app.write(Record("t", 0))
    await app.start(retry=AT_ONCE)
    await emptied(app)
    assert await story(app, record) == [("failed", kept), ("discarded", kept)]


async def test_an_erase_takes_its_own_records_failures_and_no_others(app):
    async def script(calls):
        error = TransientError if calls[0].record.attempt == 1 else Discard
        return [error("The same words.", code=500)] * len(calls)

    erased, kept = await app.write(*numbered(2))
    await app.start(BatchBroker(script), retry=AT_ONCE)
    await emptied(app)
    await app.admin.erase(erased.id)
    assert await story(app, erased, "outcome", "code", "error") == [("discarded", None, None)]
    assert await story(app, kept) == [("failed", 500), ("discarded", 500)]


async def test_records_that_succeed_at_once_store_nothing_and_pruning_takes_the_rest(app):
    app.broker.script = answering(TransientError(code=500))
    await app.write(*numbered(50))
    await app.start(retry=AT_ONCE)
    await emptied(app)
    stored = "SELECT array_agg(count) FROM aioutbox.done WHERE num_nonnulls(failures, code) > 0"
    assert await app.pool.fetchval(stored) == [1]
    assert await app.admin.prune(0) == 50
    assert await app.pool.fetchval(stored) is None


async def test_expired_names_its_topic_and_tenant(app):
    flows = [("a", None), ("a", "acme"), ("a", "acme"), ("b", "acme")]
    await app.write(*(Record(t, 0, tenant=who, expires_at=timedelta(0)) for t, who in flows))
    await app.outbox().drain()
    assert set(app.events.of(Expired)) == {
        Expired(1, "a"),
        Expired(2, "a", "acme"),
        Expired(1, "b", "acme"),
    }


async def test_an_expiry_ends_the_failures_before_it(app):
    await app.start(ScriptedBroker(raising(TransientError(code=500))), give_up_after=0.5)
    (record,) = await app.write(Record("t", 0))
    await app.events.seen(Expired)
    failures = [("failed", 500)] * len(app.events.of(Retrying))
    assert failures
    assert await story(app, record) == [*failures, ("expired", None)]
