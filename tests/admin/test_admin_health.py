from functools import partial

import pytest

from aioutbox import Record, RetryPolicy, Status, ThrottledError
from aioutbox.admin import Reason
from aioutbox.events import TopicDown
from tests.support.harness import numbered, poll

QUICK = RetryPolicy(delay=0.1, max_delay=0.3)


def refusing(wanted):
    async def script(call):
        if wanted(call):
            raise ConnectionRefusedError("nobody home")

    return script


def kinds(stats):
    return [(problem.kind, problem.urgent) for problem in stats.problems]


@pytest.mark.parametrize("relays", [1, 3])
async def test_a_topic_with_five_records_shows_that_it_is_failing(app, relays):
    app.broker.script = refusing(lambda call: call.topic == "mail")
    for _ in range(relays):
        await app.start()
    records = await app.write(*numbered(5, "mail"), Record("other", 0))
    await poll(partial(app.status, records[-1]), lambda status: status is Status.DONE)

    stats = await poll(app.admin.stats, lambda stats: stats.problems)

    (problem,), (topic,) = stats.problems, stats.topics
    assert (problem.kind, problem.topic, problem.waiting) == (Reason.FAILING, "mail", 5)
    assert problem.urgent
    assert "nobody home" in problem.summary
    assert (topic.condition, topic.since) == ("failing", problem.since)
    assert problem.since > (await app.admin.get(records[0].id)).created_at
    await poll(partial(app.admin.why, records[0].id), lambda why: why.reason is Reason.FAILING)

    app.broker.script = None
    await app.events.delivered(6)
    assert (await app.admin.stats()).problems == ()


async def test_one_relays_word_against_a_flow_that_moves_is_not_enough(app):
    await app.admin.subscribe("default", ["*"])
    await app.write(*numbered(3))
    await app.pool.execute(
        "INSERT INTO aioutbox.relay (id, name, seen_at, expires_at, wakeups, subscription, boot)"
        " SELECT n, 'r', now(), now() + interval '1 hour', 'listening', 0, ''"
        " FROM generate_series(1, 2) n;"
        "INSERT INTO aioutbox.trouble (subscription, topic, tenant, relay, kind, error)"
        " VALUES (0, 't', '', 1, 'down', 'its own link is dead')"
    )
    assert (await app.admin.stats()).problems == ()

    await app.pool.execute("DELETE FROM aioutbox.relay WHERE id = 2")
    assert kinds(await app.admin.stats()) == [(Reason.DOWN, True)]
    await app.admin.skip(status="pending")
    assert (await app.admin.stats()).problems == ()


async def test_keys_that_need_a_person_stand_above_those_that_wait_for_a_topic(app):
    (poison,) = await app.write(Record("other", 0, key="poisoned"))
    await app.admin.fail(poison.id)
    app.broker.script = refusing(lambda call: True)
    await app.write(*numbered(150, keys=30))
    await app.start(retry=QUICK)
    await app.events.seen(TopicDown)

    stats = await poll(app.admin.stats, lambda stats: len(stats.blocked_keys) > 5)

    assert kinds(stats) == [(Reason.DOWN, True), (Reason.FAILED, True)]
    first, *others = stats.blocked_keys
    assert (first.key, first.needs_person, first.symptom) == ("poisoned", True, False)
    assert {(key.cause, key.symptom) for key in others} == {(Reason.DOWN, True)}


async def test_a_pause_and_dead_endpoints_are_shown_but_are_not_lateness(app):
    app.broker.script = refusing(lambda call: call.record.tenant.startswith("dead"))
    await app.admin.pause("held")
    outbox = await app.start(retry=QUICK)
    await app.write(*(Record("hook", 0, tenant=f"dead-{n}") for n in range(2)), Record("held", 0))
    await app.eventually("SELECT count(*) = 2 FROM aioutbox.trouble")
    await app.write(Record("hook", 0, tenant="well"))
    await app.events.delivered(1)

    stats = await app.admin.stats()

    assert (stats.lateness, stats.oldest_pending_age > 1) == (None, True)
    assert kinds(stats) == [(Reason.FAILING, False), (Reason.PAUSED, False)]
    assert (stats.problems[0].tenants, stats.problems[1].waiting) == (2, 1)
    assert {t.topic: (t.condition, t.troubled_tenants) for t in stats.topics} == {
        "hook": ("ok", 2),
        "held": ("paused", 0),
    }
    assert {(t.tenant, t.condition) for t in stats.tenants} == {
        ("dead-0", "failing"),
        ("dead-1", "failing"),
    }
    await outbox.stop()
    assert (await app.admin.stats()).lateness is None


async def test_an_outage_that_hits_every_tenant_is_the_topics(app):
    await app.start(retry=QUICK)
    await app.write(Record("t", 0, tenant="a"))
    await app.events.delivered(1)
    app.broker.script = refusing(lambda call: True)
    await app.write(*(Record("t", 1, tenant=tenant) for tenant in "abc"))

    stats = await poll(app.admin.stats, lambda stats: (Reason.FAILING, True) in kinds(stats))

    assert (stats.topics[0].condition, stats.lateness > 1) == ("failing", True)


async def test_a_throttle_says_how_long_it_lasts(app):
    async def throttle(_):
        raise ThrottledError("slow down", retry_after=1800)

    app.broker.script = throttle
    (record,) = await app.write(Record("t", 0))
    await app.start()

    found = await poll(partial(app.admin.why, record.id), lambda w: w.reason is Reason.THROTTLED)

    assert "not tried again until" in found.summary
    assert "slow down" in found.summary
    assert kinds(await app.admin.stats()) == [(Reason.THROTTLED, False)]


async def fail_with(app, topic, count, error):
    """`error` is SQL, in which seq is the record's number."""
    await app.write(*numbered(count, topic))
    await app.pool.execute(
        f"UPDATE aioutbox.queue SET state = 'failed', failed_at = now(), last_error = {error}"
        " WHERE state = 'fresh'"
    )


@pytest.mark.parametrize(
    "error",
    ["'Twilio said {} for +1555' || 1000000 + seq", "'Error {}: no order ' || 40000 + seq"],
)
async def test_a_providers_error_numbers_are_apart_and_its_ids_are_not(app, error):
    await fail_with(app, "sms", 30, error.format(21211))
    await fail_with(app, "sms", 20, error.format(20003))

    groups = await app.admin.failures()

    assert [(group.count, "21211" in group.error) for group in groups] == [(30, True), (20, False)]
    assert await app.admin.skip(error=groups[0].code) == 30


async def test_many_failures_in_one_topic_hide_no_others_and_are_marked_as_estimates(app):
    await fail_with(app, "bulk", 12_000, "CASE WHEN seq <= 9000 THEN 'early' ELSE 'late' END")
    await app.write(*(Record(f"small.{n}", 0) for n in range(50)))
    await fail_with(app, "mail", 3, "CASE topic WHEN 'mail' THEN 'bounced' ELSE 'odd' END")

    early, late, _, mail = await app.admin.failures()

    assert (mail.topics, mail.count, mail.estimated) == (("mail",), 3, False)
    assert early.estimated
    assert (early.count, late.count) == pytest.approx((9000, 3000), rel=0.02)
    assert await app.admin.failures(topic="m*") == [mail]
