"""What the commands say when something is wrong, and when they are given a slip of the hand."""

import asyncio
import re
from datetime import date

from aioutbox import Discard, PermanentError, Record
from aioutbox.events import Failed, TopicDown
from tests.support.harness import PATIENCE, numbered


async def refuse(_call):
    raise ConnectionRefusedError("the broker says no")


async def printed(cli, command, words):
    async with asyncio.timeout(PATIENCE):
        while words not in (out := (await cli(command)).out):
            await asyncio.sleep(0.1)
    return out


async def test_a_refused_topic_with_five_records_is_failing_everywhere(app, cli):
    app.broker.script = refuse
    await app.write(*numbered(5, "orders"))
    await app.start()

    stats = await printed(cli, "stats", "failing")
    assert re.search(r"'orders'.*failing.*(since|for).*the broker says no", stats.splitlines()[0])
    assert re.search(r"\norders +failing", stats)
    assert "the broker says no" in (await cli("errors")).out
    doctor = await cli("doctor")
    assert doctor.code == 1
    assert re.search(r"trouble +topics .*'orders'.*the broker says no", doctor.out)


async def test_a_cause_stands_above_its_symptoms_which_hide_nothing(app, cli):
    async def script(call):
        if call.topic == "mail":
            raise PermanentError("no such address")
        await refuse(call)

    app.broker.script = script
    await app.write(*numbered(200, "orders", keys=40), Record("mail", 0, key="user-7"))
    await app.start()
    await app.events.seen(TopicDown)
    await app.events.seen(Failed)

    stats = (await cli("stats")).out
    assert re.search(r"'orders'.*down", stats.splitlines()[0])
    assert "user-7" in stats
    assert "orders-1" not in stats


async def test_filters_mean_what_was_meant(app, cli):
    hook, other = await app.write(Record("hook.42.paid", 0, key="k"), Record("hook.7.paid", 0))
    today = date.today()
    assert str(hook.id) in (await cli("list", "--key", " k ")).out
    assert str(hook.id) in (await cli("list", "--since", today, "--until", today)).out

    nothing = await cli("skip", "--topic", "hook.42.*", "-y")
    assert "is pending. To choose those, pass --status pending" in nothing.err
    await app.admin.fail(hook.id, other.id)
    assert "Skipped 1 failed record" in (await cli("skip", "--topic", "hook.42.*", "-y")).out
    assert "Check the filters" in (await cli("skip", "--topic", "hock.*", "-y")).err


async def test_a_misspelt_topic_is_not_paused(app, cli):
    await app.write(Record("orders", 0))
    refused = await cli("pause", "ordres")
    assert (refused.code, "'orders'" in refused.err) == (2, True)
    assert (await app.admin.stats()).pauses == ()
    assert "No recent record" in (await cli("pause", "planned")).err
    assert "'planned'" in (await cli("resume", "Planned")).all
    assert (await cli("resume", "planned")).out == "Resumed the topic 'planned'.\n"
    assert (await cli("pause", "ordres", "--force")).code == 0


async def test_errors_with_different_codes_are_separate_groups(app, cli):
    async def script(call):
        raise PermanentError(f"the provider answered with error {(21211, 20003)[call.value // 2]}")

    app.broker.script = script
    await app.write(*numbered(3, "sms"))
    await app.outbox().drain()
    assert re.findall(r" (\d) +sms .*error (\d+)", (await cli("errors")).out) == [
        ("2", "21211"),
        ("1", "20003"),
    ]


async def test_a_record_says_when_how_and_why_it_ended(app, cli):
    async def script(call):
        if call.value < 2:
            raise (PermanentError("too large"), Discard("the endpoint is gone"))[call.value]

    app.broker.script = script
    skipped, discarded, delivered = await app.write(*numbered(3))
    await app.outbox().drain()
    await app.admin.skip(skipped.id)

    for record, ending in {
        delivered.id: r"\ndelivered +\d{4}-",
        skipped.id: r"\nskipped +\d{4}-.*\nreason .*too large",
        discarded.id: r"\ndiscarded +\d{4}-.*\nreason .*the endpoint is gone",
    }.items():
        assert re.search(ending, (await cli("show", record)).out)
    assert (await cli("list", "--newest-first")).out.splitlines()[1].startswith(str(delivered.id))
    assert "the endpoint is gone" in (await cli("list", "--outcome", "Discarded")).out


async def test_who_names_no_subscription_or_tenant_never_meets_the_words(app, cli):
    app.broker.script = refuse
    failed, waiting, _ = await app.write(*numbered(2, keys=1), Record("paused", 0))
    await app.admin.fail(failed.id)
    for started in (False, True):
        if started:
            await app.start()
        for command in (
            *(["pause", "paused"], ["stats"], ["doctor"], ["list"], ["errors"]),
            *(["show", failed.id], ["why", waiting.id], ["skip", "--topic", "t"]),
        ):
            assert not re.search("subscription|tenant|default", (await cli(*command)).all), command


async def test_erase_asks_and_takes_every_status(app, cli):
    (sent,) = await app.write(Record("t", "secret", tenant="acme"))
    await app.outbox().drain()
    waiting, other = await app.write(Record("t", "secret", tenant="acme"), Record("t", "kept"))

    refused = await cli("erase", "--tenant", "acme", answer="n\n")
    assert (refused.code, "erase 2 records" in refused.err) == (1, True)
    assert "Erased 2 records" in (await cli("erase", "--tenant", "acme", answer="y\n")).out

    for record in sent, waiting:
        assert re.search(r"payload +erased", shown := (await cli("show", record.id)).out)
        assert "secret" not in shown
    assert (await app.admin.get(other.id)).payload == b"kept"
    assert (await cli("erase", sent.id, "-y")).code == 1
    assert (await cli("erase", "-y")).code == 2


async def test_errors_reads_its_filters_alike_for_what_is_still_retried(app, cli):
    app.broker.script = refuse
    await app.write(*numbered(5, "hook.42.paid"))
    await app.start()
    await printed(cli, "errors", "the broker says no")

    for meant in (
        ("--topic", "hook.42.*"),
        ("--topic", "hook.42.paid "),
        ("--subscription", "Default"),
    ):
        assert "the broker says no" in (await cli("errors", *meant)).out, meant
    assert "the broker says no" not in (await cli("errors", "--topic", "hook.7.*")).out


async def test_a_pause_with_a_stray_space_is_not_said_to_hold_nothing(app, cli):
    await app.write(Record("orders", 0))
    assert (await cli("pause", "orders ")).err == ""
    assert await app.outbox().drain() == 0
