"""What the pages say when something is wrong, and with subscriptions and tenants."""

import asyncio
import re
from datetime import date

from aioutbox import PermanentError, Record
from aioutbox.events import Failed, TopicDown
from tests.dashboard.pages import banner, target, words
from tests.support.harness import PATIENCE, numbered


async def refuse(call):
    if call.topic == "mail":
        raise PermanentError("no such address")
    raise ConnectionRefusedError("the broker says no")


async def test_a_refused_topic_with_five_records_turns_the_banner_red(app, client):
    app.broker.script = refuse
    await app.write(*numbered(5, "orders"))
    await app.start()
    async with asyncio.timeout(PATIENCE):
        while "failing" not in (page := await client.get("")).text:
            await asyncio.sleep(0.1)
    tone, headline = banner(page)
    assert tone == "bad"
    assert re.search(r"'orders'.*failing.*(since|for).*the broker says no", headline)


async def test_a_cause_stands_above_its_symptoms(app, client):
    app.broker.script = refuse
    await app.write(*numbered(200, "orders", keys=40), Record("mail", 0, key="user-7"))
    await app.start()
    await app.events.seen(TopicDown)
    await app.events.seen(Failed)
    page = await client.get("")
    assert re.search(r"'orders'.*down.*(since|for)", banner(page)[1])
    causes, _, _symptoms = words(page).partition("Keys that only wait")
    assert "user-7" in causes
    assert "orders-" not in causes


async def test_a_search_means_what_was_meant(app, client):
    (record,) = await app.write(Record("hook.42.paid", 0, key="order-7"))
    today = date.today().isoformat()
    for search in {"key": "order-7 "}, {"since": today, "until": today}, {"topic": "hook.42.*"}:
        assert str(record.id) in (await client.get("records", params=search)).text, search


async def test_a_misspelt_topic_is_paused_only_on_insistence(app, client):
    await app.write(Record("orders", 0))
    assert "No recent record" in (await client.get("confirm?verb=pause&topic=planned")).text
    refused = await client.post("change?verb=pause&topic=ordres")
    assert (refused.status_code, "'orders'" in words(refused)) == (400, True)
    assert (await app.admin.stats()).pauses == ()
    assert "Paused." in words(await client.post(target(refused, "change?")))
    assert [pause.topic for pause in (await app.admin.stats()).pauses] == ["ordres"]


async def test_a_flood_of_failures_hides_no_other_group_and_is_marked_as_estimated(app, client):
    async def script(call):
        raise PermanentError(f"the provider answered with error {(21211, 20003)[call.value]}")

    await app.write(*numbered(12_000, "flood"))
    await app.admin.fail(status="pending")
    app.broker.script = script
    await app.write(*numbered(2, "sms"))
    await app.outbox().drain()

    shown = words(await client.get(""))
    assert shown.count("Skip all") == 3
    assert re.search(r"error 21211 sms \S+ 1 ", shown)
    assert re.search(r"error 20003 sms \S+ 1 ", shown)
    assert re.search(r"flood \S+ ≈ [\d,]+ ", shown)


async def test_a_record_says_when_how_and_why_it_ended(app, client):
    (delivered,) = await app.write(Record("t", 0))
    await app.outbox().drain()
    app.broker.script = refuse
    (skipped,) = await app.write(Record("mail", 0))
    await app.outbox().drain()
    await app.admin.skip(skipped.id)

    assert re.search(r"Delivered \d{4}-", words(await client.get(f"record?id={delivered.id}")))
    shown = words(await client.get(f"record?id={skipped.id}"))
    assert re.search(r"Skipped \d{4}-.* Reason PermanentError: no such address", shown)
    found = words(await client.get("records?status=done&outcome=skipped"))
    assert (str(skipped.id) in found, str(delivered.id) in found) == (True, False)


async def test_who_names_no_subscription_never_meets_the_word(app, client, poison):
    await app.admin.pause("orders")
    for page in (
        *("", "records", "records?status=failed", f"record?id={poison.id}"),
        *(f"confirm?verb=skip&id={poison.id}", "confirm?verb=skip", "confirm?verb=pause&topic=t"),
    ):
        shown = words(await client.get(page)).lower()
        assert not re.search("subscription|default", shown), page


async def test_one_delivery_is_sent_again_and_the_others_are_left(app, client):
    for name in "search", "stream":
        await app.admin.subscribe(name, ["*"])
    (record,) = await app.write(Record("orders", 0))
    await app.outbox(subscription="stream").drain()

    page = await client.get(f"record?id={record.id}")
    assert re.search(r"Deliveries .* search pending .* stream delivered", words(page))
    question = await client.get(target(page, "confirm?verb=requeue"))
    assert "Send this record for stream ?" in words(question)
    for _ in range(2):
        await client.post(target(question, "change?"))
        await app.outbox(subscription="stream").drain()

    assert [call.record.replay for call in app.broker.acked] == [0, 1]
    assert await app.outbox(subscription="search").drain() == 1


async def test_a_tenant_and_a_subscription_are_paused_and_resumed_from_their_rows(app, client):
    await app.admin.subscribe("hooks", ["*"])
    await app.write(Record("t", 0, tenant="acme"))
    for row, paused in {"tenant=": ("acme", "hooks"), "subscription=": (None, "hooks")}.items():
        question = await client.get(target(await client.get(""), f"confirm?verb=pause&amp;{row}"))
        overview = await client.post(target(question, "change?"))
        assert [(p.tenant, p.subscription) for p in (await app.admin.stats()).pauses] == [paused]
        question = await client.get(target(overview, "confirm?verb=resume"))
        await client.post(target(question, "change?"))
        assert (await app.admin.stats()).pauses == ()


async def test_a_change_counts_records_and_not_their_deliveries(app, client):
    for name in "search", "stream":
        await app.admin.subscribe(name, ["*"])
    (record,) = await app.write(Record("orders", 0))
    await app.admin.fail(record.id)
    assert "Skipped 1 record." in words(
        await client.post(f"change?verb=skip&id={record.id}&replay=0")
    )
