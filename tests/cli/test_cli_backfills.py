"""What the command line says of retentions, shared topics and records that are still owed."""

import json

from aioutbox import Record, Writer
from aioutbox.admin import Reason
from tests.support.harness import numbered, poll
from tests.support.history import end_the_hour_of_sharing


async def findings(cli, check):
    found = json.loads((await cli("doctor", "--json")).out)["findings"]
    return [(one["level"], one["detail"]) for one in found if one["check"] == check]


async def test_each_subscriptions_retention_is_shown(app, cli):
    await app.outbox(subscription="audit", retention=None).prepare()
    await app.outbox(subscription="codes", retention=3600).prepare()
    assert await findings(cli, "history") == [
        ("ok", "Done records are kept for ever by 'audit', 1h by 'codes'.")
    ]
    _, audit, codes = (await cli("subscriptions")).out.splitlines()
    assert "for ever" in audit
    assert "1h" in codes


async def test_a_subscription_with_no_stored_retention_is_a_warning(app, cli):
    for name in ("chosen", "upgraded"):
        await app.outbox(subscription=name).prepare()
    await app.pool.execute(
        "UPDATE aioutbox.subscription SET retention = NULL WHERE name = 'upgraded'"
    )
    (level, detail), kept = await findings(cli, "history")
    assert level == "warning"
    assert "'upgraded'" in detail
    assert kept == ("ok", "Done records are kept for 7d by 'chosen'.")


async def test_shared_topics_are_named_for_their_hour(app, cli):
    await app.write(Record("early", 1))
    await app.outbox().drain()
    ((level, detail),) = await findings(cli, "sharing")
    assert level == "ok"
    assert "'early'" in detail
    await end_the_hour_of_sharing(app)
    assert await findings(cli, "sharing") == []


async def test_a_prepared_subscription_that_is_owed_nothing_is_not_filling(app, cli):
    await app.outbox(subscription="s", topics=["t"]).prepare()
    assert [level for level, _ in await findings(cli, "topics")] == ["ok"]
    assert "filling" not in (await cli("subscriptions")).out


async def test_records_that_are_about_to_be_taken_are_not_called_unrouted(app, cli):
    taken, unwanted = await app.write(Record("t", 1), Record("unwanted", 2))
    await app.outbox(subscription="s", topics=["t"]).prepare()
    assert (await app.admin.stats()).unmatched == 1
    unrouted, filling = await findings(cli, "topics")
    assert "takes the topic 'unwanted'. 1 record waits." in unrouted[1]
    assert filling[0] == "trouble"
    assert "'s' has been owed earlier records" in filling[1]
    assert (await app.admin.why(taken.id)).reason is Reason.FILLING
    assert (await app.admin.why(unwanted.id)).reason is Reason.UNROUTED


async def test_a_key_that_waits_for_an_open_cancel_is_explained(app, cli):
    await app.admin.subscribe("s", ["old"])
    first, second = await app.write(*numbered(2, keys=1))
    async with app.pool.acquire() as conn, conn.transaction():
        assert await Writer().cancel(conn, first.id)
        await app.start_registered(subscription="s", topics=["old", "t"])
        await poll(lambda: app.admin.get(second.id), lambda found: found.subscription == "s")
        ((level, detail),) = await findings(cli, "topics")
        assert level == "warning"
        assert "cannot finish" in detail
        assert "earlier records of its key" in (await cli("why", second.id)).out
    await app.events.delivered(1)
