"""What a broker with `publish_many` is given, and what its answers mean."""

import asyncio
import random

import pytest

from aioutbox import Discard, PermanentError, Record, RetryPolicy, Status
from aioutbox.events import Discarded, Failed, Retrying
from tests.support.harness import BatchBroker, hang, numbered, raising

PATIENT = RetryPolicy(delay=600, max_delay=600)


def values(batches):
    return [[call.value for call in batch] for batch in batches]


async def states(app, records):
    stored = [await app.admin.get(record.id) for record in records]
    return [(one.status, one.attempts or 0) for one in stored]


async def test_none_acknowledges_all_and_a_call_is_one_flow(app):
    broker = BatchBroker()
    records = await app.write(
        *(Record("ab"[n % 2], n, tenant=[None, "x", "y"][n % 3]) for n in range(600))
    )
    assert await app.outbox(broker).drain() == 600
    broker.assert_each_once_in_key_order(records)
    assert len(broker.batches) < 100
    for batch in broker.batches:
        assert len({(call.topic, call.record.tenant) for call in batch}) == 1
        assert all(records[call.value].id == call.record.id for call in batch)


async def test_records_is_optional(app):
    got = []

    class Plain:
        async def publish(self, topic, payload): ...

        async def publish_many(self, topic, payloads):
            got.append((topic, list(payloads)))

    await app.write(*numbered(3))
    assert await app.outbox(Plain()).drain() == 3
    assert got == [("t", [b"0", b"1", b"2"])]


async def test_a_subclass_that_overrides_only_publish_is_called_through_that(app):
    got = []

    class Stamping(BatchBroker):
        async def publish(self, topic, payload):
            got.append(payload)

    broker = Stamping()
    await app.write(*numbered(3))
    assert await app.outbox(broker).drain() == 3
    assert (got, broker.batches) == ([b"0", b"1", b"2"], [])


async def test_max_batch_bounds_a_call(app):
    broker = BatchBroker(max_batch=7)
    await app.write(*numbered(300))
    assert await app.outbox(broker).drain() == 300
    assert max(map(len, broker.batches)) == 7


async def test_a_sequence_gives_each_records_outcome(app):
    async def script(batch):
        return [None, OSError("later"), PermanentError("never"), Discard("unwanted"), None]

    broker = BatchBroker(script)
    records = await app.write(*numbered(5))
    assert await app.outbox(broker, retry=PATIENT).drain() == 2
    assert len(broker.batches) == 1
    done, pending, failed = (Status.DONE, 0), (Status.PENDING, 1), (Status.FAILED, 1)
    assert await states(app, records) == [done, pending, failed, done, done]
    told = [app.events.of(kind)[0].attempt.record.id for kind in (Retrying, Failed, Discarded)]
    assert told == [record.id for record in records[1:4]]


@pytest.mark.parametrize("answer", [[], [None] * 2, [None] * 4, [None, True, None], 3, "abc"])
async def test_an_answer_of_the_wrong_length_or_kind_acknowledges_nothing(app, answer):
    broker = BatchBroker(lambda batch: asyncio.sleep(0, answer))
    records = await app.write(*numbered(3))
    assert await app.outbox(broker, retry=PATIENT).drain() == 0
    assert await states(app, records) == [(Status.PENDING, 1)] * 3
    assert "publish_many" in app.events.of(Retrying)[0].error


@pytest.mark.parametrize(("script", "error"), [(raising(OSError("no")), "no"), (hang, "0.05 s")])
async def test_raising_or_timing_out_is_a_failed_attempt_for_all(app, script, error):
    broker = BatchBroker(script)
    records = await app.write(*numbered(5))
    assert await app.outbox(broker, publish_timeout=0.05, retry=PATIENT).drain() == 0
    assert len(broker.batches) == 1
    assert await states(app, records) == [(Status.PENDING, 1)] * 5
    assert [error in event.error for event in app.events.of(Retrying)] == [True] * 5


@pytest.mark.parametrize(
    ("error", "culprit"),
    [(PermanentError("bad"), (Status.FAILED, 1)), (Discard("unwanted"), (Status.DONE, 0))],
)
async def test_a_raised_verdict_is_tried_singly_so_that_it_hits_only_the_culprit(
    app, error, culprit
):
    async def script(batch):
        if any(call.value == 2 for call in batch):
            raise error

    broker = BatchBroker(script)
    records = await app.write(*numbered(4))
    assert await app.outbox(broker).drain() == 3
    assert values(broker.batches) == [[0, 1, 2, 3], [0], [1], [2], [3]]
    done = (Status.DONE, 0)
    assert await states(app, records) == [done, done, culprit, done]


async def test_trying_singly_ends_at_an_outage_and_fails_nothing(app):
    async def script(batch):
        raise PermanentError if len(broker.batches) == 1 else OSError

    broker = BatchBroker(script)
    records = await app.write(*numbered(4))
    assert await app.outbox(broker, retry=PATIENT).drain() == 0
    assert await states(app, records) == [(Status.PENDING, 1)] * 4


async def test_a_malformed_row_fails_alone(app):
    records = await app.write(*numbered(5))
    await app.pool.execute("UPDATE aioutbox.log SET headers = '[1]' WHERE id = $1", records[2].id)
    assert await app.outbox(BatchBroker()).drain() == 4
    assert await app.status(records[2]) is Status.FAILED


async def test_a_call_holds_at_most_one_record_of_a_key(app):
    broker = BatchBroker()
    records = await app.write(*numbered(200, keys=5))
    assert await app.outbox(broker).drain() == 200
    broker.assert_each_once_in_key_order(records)
    assert all(len({call.record.key for call in batch}) == len(batch) for batch in broker.batches)
    assert max(map(len, broker.batches)) == 5


async def test_with_keeps_order_a_run_goes_up_to_where_its_key_leaves_the_flow(app):
    broker = BatchBroker(keeps_order=True)
    flows = [("a", None)] * 3 + [("b", None)] * 2 + [("b", "acme")] + [("a", None)] * 2
    await app.write(*(Record(t, n, key="k", tenant=of) for n, (t, of) in enumerate(flows)))
    assert await app.outbox(broker).drain() == 8
    assert values(broker.batches) == [[0, 1, 2], [3, 4], [5], [6, 7]]


@pytest.mark.parametrize("said_of_followers", [None, OSError("also"), PermanentError("also")])
async def test_a_refused_records_followers_return_uncharged(app, said_of_followers):
    async def script(batch):
        outcomes = {1: OSError("no"), 2: said_of_followers, 3: said_of_followers}
        return [outcomes.get(call.value) for call in batch]

    broker = BatchBroker(script, keeps_order=True)
    records = await app.write(*numbered(4, keys=1), Record("t", 4, key="other"))
    assert await app.outbox(broker, retry=PATIENT).drain() == 2
    done, waiting = (Status.DONE, 0), (Status.PENDING, 0)
    assert await states(app, records) == [done, (Status.PENDING, 1), waiting, waiting, done]

    broker = BatchBroker(keeps_order=True)
    await app.admin.requeue(records[1].id)
    assert await app.outbox(broker).drain() == 3
    assert [(call.value, call.record.attempt) for call in broker.acked] == [(1, 2), (2, 1), (3, 1)]


async def test_a_run_that_raises_charges_only_its_first_record(app):
    broker = BatchBroker(raising(OSError()), keeps_order=True)
    records = await app.write(*numbered(3, keys=1))
    await app.outbox(broker, retry=PATIENT).drain()
    assert [attempts for _, attempts in await states(app, records)] == [1, 0, 0]


async def test_a_culprit_in_a_run_holds_what_follows_it(app):
    async def script(batch):
        if any(call.value == 1 for call in batch):
            raise PermanentError

    broker = BatchBroker(script, keeps_order=True)
    records = await app.write(*numbered(4, keys=1))
    assert await app.outbox(broker).drain() == 1
    assert values(broker.batches) == [[0, 1, 2, 3], [0], [1]]
    assert await states(app, records[1:]) == [(Status.FAILED, 1), *[(Status.PENDING, 0)] * 2]


@pytest.mark.parametrize("keeps_order", [False, True])
async def test_relays_keep_order_while_parts_of_batches_fail_at_random(app, keeps_order):
    dice = random.Random(1)

    async def flaky(batch):
        await asyncio.sleep(dice.choice([0, 0.001]))
        stopped, results = set(), []
        for call in batch:
            if dice.random() < 0.03:
                stopped.add(call.record.key)
            results.append(OSError("flaky") if call.record.key in stopped else None)
        return results

    broker = BatchBroker(flaky, keeps_order=keeps_order)
    for _ in range(3):
        await app.start(broker, retry=RetryPolicy(delay=0.005, max_delay=0.02), batch_size=50)
    records = [
        Record(dice.choice("aab"), n, tenant=dice.choice([None, None, "x"]), key=str(n % 30))
        for n in range(1200)
    ]
    for start in range(0, len(records), 100):
        await app.write(*records[start : start + 100])
    await app.events.delivered(len(records))
    broker.assert_each_once_in_key_order(records)


async def test_errors_that_each_quote_the_whole_batch_store_no_payload(app):
    class Quoting:
        async def publish(self, topic, payload): ...

        async def publish_many(self, topic, payloads):
            return [OSError(f"cannot send {b' '.join(payloads)}") for _ in payloads]

    records = await app.write(Record("t", "alpha-confidential"), Record("t", "beta-undisclosed"))
    await app.outbox(Quoting(), retry=PATIENT).drain()
    for record in records:
        error = (await app.admin.get(record.id)).last_error
        assert "cannot send" in error
        assert "confidential" not in error
        assert "undisclosed" not in error


async def test_giving_up_on_a_record_does_not_acknowledge_those_behind_it(app):
    async def refuse_the_first(batch):
        return [PermanentError() if call.value == 0 else None for call in batch]

    broker = BatchBroker(refuse_the_first, keeps_order=True)
    await app.write(*numbered(3, keys=1))
    await app.start(broker, give_up_after=3600)
    await app.events.delivered(2)
    assert values(broker.batches) == [[0, 1, 2], [1, 2]]
