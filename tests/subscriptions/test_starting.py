"""What the start of an `Outbox` stores, and what its relay then takes."""

import asyncio
import logging
import re

import pytest

from aioutbox import ConfigurationError, PermanentError, Record, Status, TransientError
from aioutbox._cli.guest import GuestOutbox
from aioutbox._store.subscriptions import is_routed
from aioutbox.brokers import Router
from aioutbox.events import Discarded, Expired, Started
from tests.support.harness import hang, numbered


async def stored(app):
    return {each.name: each.topics for each in await app.admin.subscriptions()}


async def test_one_write_reaches_each_subscription_that_matches(app, reader):
    await app.start()
    search, mail = await reader("search", ["orders.*"]), await reader("mail", ["orders.paid"])
    created, paid = numbered(20, "orders.created", keys=3), numbered(20, "orders.paid", keys=3)
    other = numbered(5, "Orders.paid")
    await app.write(*created, *paid, *other)

    await app.events.delivered(45)
    await search.events.delivered(40)
    await mail.events.delivered(20)
    app.broker.assert_each_once_in_key_order(created + paid + other)
    search.assert_each_once_in_key_order(created + paid)
    mail.assert_each_once_in_key_order(paid)
    assert await app.pool.fetchval("SELECT count(*) FROM aioutbox.log") == 45


async def test_a_write_from_sql_fans_out_too(app, reader):
    first, second = await reader("first", ["t"]), await reader("second")
    await app.pool.execute("SELECT aioutbox.write('t', 'x')")
    await first.events.delivered(1)
    await second.events.delivered(1)
    assert first.values == second.values == ["x"]


async def test_a_stuck_key_holds_only_its_own_subscription(app, reader):
    dead, live = await reader("dead", script=hang), await reader("live")
    records = await app.write(*numbered(10, keys=1))
    await live.events.delivered(10)
    live.assert_each_once_in_key_order(records)
    assert dead.acked == []


async def test_the_default_exists_only_once_it_has_started(app, reader):
    await app.write(Record("t", 1))
    assert await stored(app) == {}
    await reader("search", ["orders.*"])
    assert await stored(app) == {"search": ("orders.*",)}
    assert await app.outbox().drain() == 1
    assert await stored(app) == {"default": ("*",), "search": ("orders.*",)}


async def test_a_start_adds_patterns_and_takes_none_away(app):
    for topics, expected in [
        (["a"], ("a",)),
        (["b"], ("a", "b")),
        (None, ("a", "b")),
        (["a"], ("a", "b")),
        (["c", "*"], ("*",)),
        (["a"], ("*",)),
    ]:
        await app.outbox(subscription="s", topics=topics).drain()
        assert await stored(app) == {"s": expected}


async def test_racing_starts_all_count(app):
    outboxes = [app.outbox(subscription=f"s{n % 2}", topics=[f"t{n}"]) for n in range(6)]
    await asyncio.gather(*(outbox.drain() for outbox in outboxes))
    assert await stored(app) == {"s0": ("t0", "t2", "t4"), "s1": ("t1", "t3", "t5")}


async def test_a_name_that_differs_only_in_case_is_refused(app):
    await app.admin.subscribe("search", ["*"])
    with pytest.raises(ConfigurationError, match="only in letter case"):
        await app.start(subscription="Search")


async def test_a_rolling_change_of_topics_loses_nothing(app, reader):
    await app.start()  # So that no record is kept merely by being unrouted.
    old = await reader("s", ["a"])
    first_new = await reader("s", ["a", "b"])
    await first_new.outbox.stop()
    await old.outbox.stop()
    await old.outbox.start()
    alone = await app.write(*numbered(10, "a"))
    mixed = await app.write(*(Record("ab"[n % 2], n, key=f"k{n % 3}") for n in range(30)))
    await old.events.delivered(10)
    await app.eventually("SELECT count(*) FROM aioutbox.queue WHERE state = 'behind'")

    new = await reader("s", ["a", "b"])
    await app.eventually("SELECT NOT EXISTS (SELECT FROM aioutbox.queue)")
    assert {call.topic for call in old.calls} == {"a"}
    assert {call.record.attempt for call in new.calls} == {1}
    assert sorted(c.record.id for c in old.acked + new.acked) == sorted(r.id for r in alone + mixed)


async def test_an_old_relay_neither_gives_up_on_nor_overtakes_a_topic_it_lacks(app):
    await app.admin.subscribe("s", ["a", "b"])
    records = await app.write(*(Record("ab"[n % 2], n, key="k") for n in range(6)))
    await app.outbox(subscription="s", topics=["a"], give_up_after=60).drain()
    assert app.broker.values == [0]
    await app.outbox(subscription="s", topics=["a", "b"]).drain()
    app.broker.assert_each_once_in_key_order(records)


async def test_unrouted_records_are_never_pruned_and_go_before_what_follows(app, reader):
    await app.admin.subscribe("other", ["x"])
    early = await app.write(*numbered(20, keys=2))
    assert await app.admin.prune(0) == 0
    await app.admin.subscribe("first", ["t"])
    later = await app.write(*numbered(20, keys=2, start=20))
    first = await reader("first")
    await first.events.delivered(40)
    first.assert_each_once_in_key_order(early + later)


async def test_giving_up_lets_the_key_flow_on(app, reader):
    async def script(call):
        if call.value < 2:
            raise (PermanentError, TransientError)[call.value]("no")

    await app.start()
    hooks = await reader("hooks", script=script, give_up_after=0.5)
    records = await app.write(*numbered(2, keys=1))
    await hooks.events.seen(Discarded)
    await hooks.events.seen(Expired)
    records += await app.write(*numbered(1, keys=1, start=2))
    await hooks.events.delivered(1)
    await app.events.delivered(3)
    assert (hooks.values, app.broker.values) == ([2], [0, 1, 2])
    assert [await app.status(record) for record in records] == [Status.DONE] * 3


async def test_the_command_creates_none_beside_others_and_changes_none(app):
    def guest(**options):
        return GuestOutbox(app.broker, app.dsn, one_broker=True, **options)

    await app.outbox(subscription="s", topics=["a"], give_up_after=60, retention=99).drain()
    before = await app.admin.subscriptions()
    with pytest.raises(ConfigurationError, match=r"one of: s\."):
        await guest().drain()
    await guest(subscription="s", topics=["b"], retention=5).drain()
    assert await app.admin.subscriptions() == before
    assert await app.pool.fetchval("SELECT retention FROM aioutbox.setting") == 99


async def test_each_subscription_says_whether_it_is_routed(app):
    routed = app.outbox(Router({"*": app.broker}), subscription="routed", topics=["t"])
    await routed.drain()
    await app.outbox(topics=["t"]).drain()
    assert await is_routed(routed._database, "routed")
    assert not await is_routed(routed._database, "default")


async def test_a_relay_stores_its_subscription_again_if_a_failover_lost_it(app, reader):
    search = await reader("search", ["t"], iteration_rate=0.1)
    await app.pool.execute("DELETE FROM aioutbox.subscription; DELETE FROM aioutbox.backfill")
    await app.write(Record("t", 1))
    await search.events.delivered(1)
    assert await stored(app) == {"search": ("t",)}


async def test_events_and_log_lines_name_any_subscription_but_the_default(app, reader, caplog):
    async def refuse(call):
        raise PermanentError("100% wrong")

    app.broker.script = refuse
    await app.outbox().prepare()
    with caplog.at_level(logging.DEBUG, "aioutbox"):
        await app.write(Record("t", 1))
        await app.outbox(debug=True).drain()
        unnamed = caplog.messages + [repr(event) for event in app.events.all]
        caplog.clear()
        mail = await reader("mail", script=refuse, debug=True)
        await app.write(Record("t", 2))
        await app.eventually("SELECT count(*) = 2 FROM aioutbox.queue WHERE state = 'failed'")
        await mail.outbox.stop()

    assert {event.subscription for event in app.events.all} == {"default"}
    assert not [line for line in unnamed if re.search(r"\bsubscription\b|\[default]", line)]
    assert mail.events.of(Started)
    assert {event.subscription for event in mail.events.all} == {"mail"}
    assert {line.split()[0] for line in caplog.messages} == {"[mail]"}
