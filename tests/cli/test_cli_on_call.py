"""The command line tells the same truth as the dashboard."""

import re
from datetime import timedelta

from aioutbox import Record, RetryPolicy
from tests.support.harness import numbered, poll, raising


async def subscribe(app, *names):
    for name in names:
        await app.admin.subscribe(name, ["orders"])


async def test_a_subscription_whose_broker_refuses_everything_is_not_ok(app, cli):
    app.broker.script = raising(OSError("nobody home"))
    await app.start(subscription="search", retry=RetryPolicy(delay=0.1))
    await app.write(Record("orders", 0))
    await poll(app.admin.stats, lambda stats: stats.subscriptions[0].condition == "failing")
    assert re.search(r"search .* failing", (await cli("subscriptions")).out)


async def test_the_rows_of_a_piped_table_are_not_padded(cli):
    lines = (await cli("doctor")).out.splitlines()
    assert len(lines) > 5
    assert lines == [line.rstrip() for line in lines]


async def test_a_question_states_its_filters_and_counts_each_delivery(app, cli):
    await subscribe(app, "search", "mail", "stream")
    first, *_ = await app.write(*numbered(4, "orders"), Record("nobodys", 0))
    await app.outbox(subscription="stream").drain()
    await app.admin.fail(status="pending")
    await app.admin.requeue(first.id, subscription="mail")

    one = await cli("skip", "--subscription", "search", answer="n\n")
    assert "skip 4 failed records (subscription 'search'). " in one.err
    every = await cli("skip", "--topic", "*", answer="y\n")
    assert (
        "5 failed records (topic '*'), in 8 deliveries: 3 for 'mail', 4 for 'search'" in every.err
    )
    assert "Skipped 5 failed records (topic '*'), in 8 deliveries." in every.out


async def test_a_replay_counts_only_the_records_that_it_will_send(app, cli):
    await subscribe(app, "search", "mail")
    await app.write(Record("orders", 0))
    await app.outbox(subscription="search").drain()
    await app.write(Record("orders", 1))
    await app.admin.fail(status="pending", subscription="search")
    await app.outbox(subscription="mail").drain()

    replay = await cli("requeue", "--status", "done", answer="y\n")

    assert "in 2 deliveries: 1 for 'mail', 1 for 'search'" in replay.err
    assert "in 2 deliveries" in replay.out


async def test_the_list_says_what_is_true_of_each_delivery(app, cli):
    await subscribe(app, "search", "mail", "stream")
    mixed, erased = await app.write(*numbered(2, "orders"))
    await app.outbox(subscription="stream").drain()
    await app.admin.skip(mixed.id, erased.id)
    await app.admin.erase(erased.id)
    scheduled, unrouted = await app.write(
        Record("orders", 0, deliver_at=timedelta(days=1)), Record("nobodys", 0)
    )

    listed = (await cli("list")).out

    ended = "skipped for search, mail; delivered for stream"
    assert f"{mixed.id}  {ended} " in listed
    assert f"{erased.id}  {ended}; erased " in listed
    assert f"{scheduled.id}  scheduled for search, mail, stream " in listed
    assert f"{unrouted.id}  unrouted " in listed
    assert ended in (await cli("show", mixed.id)).out
    assert "skipped" not in (await cli("list", "--subscription", "stream")).out


async def test_a_record_that_was_sent_again_says_so(app, cli):
    (record,) = await app.write(Record("t", 0))
    await app.outbox().drain()
    await app.admin.requeue(record.id)
    await app.outbox().drain()

    assert "delivered; replayed" in (await cli("list")).out
    assert "was replayed" in (await cli("why", record.id)).out
    assert (await cli("show", record.id)).out.partition("history")[2].count("delivered") == 2


async def test_a_requeue_that_cannot_work_gives_the_true_reason(app, cli):
    await subscribe(app, "mail")
    (record,) = await app.write(Record("orders", 0))
    await app.admin.skip(record.id)
    await app.admin.subscribe("mail", ["users"])

    refused = await cli("requeue", record.id)

    assert (refused.code, "no longer takes the topic 'orders'" in refused.err) == (1, True)
