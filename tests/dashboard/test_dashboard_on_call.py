"""Each page says what is true, and each button does what its page says."""

import asyncio
import re
from datetime import timedelta

import pytest

from aioutbox import Admin, Record, RetryPolicy
from aioutbox.dashboard import Dashboard
from aioutbox.events import Retrying
from tests.dashboard.pages import banner, target, words
from tests.support.harness import numbered, poll, raising
from tests.support.proxy import Proxy


async def subscribe(app, *names):
    for name in names:
        await app.admin.subscribe(name, ["orders"])


async def statuses(app, record):
    deliveries = (await app.admin.get(record.id)).deliveries
    return {one.subscription: one.outcome or one.status for one in deliveries}


async def test_a_record_that_keeps_failing_turns_the_banner_amber(app, client):
    async def refuse_one(call):
        if call.value == 0:
            raise KeyError("customer")

    app.broker.script = refuse_one
    await app.write(*(Record("t", n, key="k", tenant="acme") for n in range(31)))
    await app.start(retry=RetryPolicy(delay=0.1, max_delay=0.3))

    async def overview_while_others_flow():
        await app.write(Record("t", 1, tenant="acme"))
        return await client.get("")

    page = await poll(overview_while_others_flow, lambda page: "kept failing" in page.text)
    tone, text = banner(page)
    assert (tone, "KeyError" in text, "31 records wait" in text) == ("warn", True, True)


async def test_nothing_that_delivers_nothing_is_green(app, client):
    await subscribe(app, "search", "mail")
    app.broker.script = raising(OSError("nobody home"))
    await app.start(subscription="search", retry=RetryPolicy(delay=0.1))
    await app.write(Record("orders", 0, tenant="acme"))
    await app.events.seen(Retrying, 5)

    page = await poll(lambda: client.get(""), lambda page: "nobody home" in page.text)

    assert re.findall(r'badge good">([^<]*)', page.text) == ["alive"]


async def test_a_question_states_its_filters_and_counts_each_delivery(app, client):
    await subscribe(app, "search", "mail")
    records = await app.write(*numbered(4, "orders"))
    await app.admin.fail(status="pending")

    question = await client.get("confirm?verb=skip&topic=orders")
    assert "Skip 8 failed deliveries of 4 records?" in words(question)
    assert re.search(r"topic is orders .* 4 for mail .* 4 for search", words(question))

    # The same records, but no longer the same deliveries.
    await app.admin.requeue(records[0].id, subscription="mail")
    question = await client.post(target(question, "change?"))
    assert "Nothing was changed" in words(question)
    assert "Skipped 7 deliveries of 4 records." in words(
        await client.post(target(question, "change?"))
    )


@pytest.mark.parametrize("name", ["search", "mail"])
async def test_a_rows_subscription_is_kept_through_links_buttons_and_redirects(app, client, name):
    await subscribe(app, "search", "mail")
    (record,) = await app.write(Record("orders", 0, key="k"))
    await app.admin.fail(record.id)
    keys = (await client.get("")).text.partition("Blocked keys")[2].partition("</table>")[0]
    (row,) = [row for row in keys.split("<tr>") if f"→ {name}" in row]

    page = await client.get(re.search(r'"(record\?[^"]*)"', row)[1].replace("&amp;", "&"))
    assert re.search("Deliveries .* mail failed .* search failed", words(page))
    question = await client.get(target(page, "confirm?verb=skip"))
    assert target(question, "record?").endswith(f"subscription={name}")
    after = await client.post(target(page, "change?verb=requeue"))

    assert after.url.params["subscription"] == name
    assert await statuses(app, record) == {"search": "failed", "mail": "failed", name: "pending"}


async def test_a_row_of_the_list_opens_the_delivery_that_it_names(app, client):
    await subscribe(app, "search", "mail")
    (record,) = await app.write(Record("orders", 0))
    await app.admin.fail(record.id, subscription="search")
    found = await client.get("records?status=pending")
    assert target(found, "record?").endswith("subscription=mail")


async def test_a_tenant_that_is_not_on_screen_can_be_paused_and_searched(app, client):
    await app.write(Record("t", 0, tenant="acme"))
    await app.outbox().drain()
    assert 'name="tenant"' in (await client.get("")).text
    assert 'name="tenant"' in (await client.get("records?status=failed")).text
    question = await client.get("confirm?verb=pause&topic=&tenant=acme")
    await client.post(target(question, "change?"))
    assert [pause.tenant for pause in (await app.admin.stats()).pauses] == ["acme"]


async def test_a_record_that_was_sent_again_shows_both_deliveries(app, client):
    (record,) = await app.write(Record("t", 0))
    await app.outbox().drain()
    await app.pool.execute("UPDATE aioutbox.done SET at = at - interval '1 day'")
    await app.admin.requeue(record.id)
    await app.outbox().drain()

    history = words(await client.get(f"record?id={record.id}")).partition("History")[2]

    assert len(set(re.findall(r"(\d{4}-\d\d-\d\d)[^a-z]* delivered", history))) == 2
    assert "delivered replayed" in words(await client.get("records"))


async def test_the_list_says_what_is_true_of_each_delivery(app, client):
    await subscribe(app, "search", "mail", "stream")
    (mixed,) = await app.write(Record("orders", 0))
    await app.outbox(subscription="stream").drain()
    await app.admin.skip(mixed.id)
    (erased,) = await app.write(Record("orders", 0))
    for name in "search", "mail", "stream":
        await app.outbox(subscription=name).drain()
    await app.admin.erase(erased.id)
    scheduled, unrouted = await app.write(
        Record("orders", 0, deliver_at=timedelta(days=1)), Record("nobodys", 0)
    )

    shown = words(await client.get("records"))

    assert re.search(f"{mixed.id} skipped → search, mail delivered → stream ", shown)
    own_page = words(await client.get(f"record?id={mixed.id}"))
    assert f"{mixed.id} skipped → search, mail delivered → stream " in own_page
    assert "Send after all for search" in own_page
    assert re.search(f"{scheduled.id} scheduled → search, mail, stream ", shown)
    assert f"{unrouted.id} unrouted " in shown
    assert re.search(f"{erased.id} delivered → search, mail, stream erased ", shown)


async def test_a_mistyped_time_leaves_the_form(client):
    page = await client.get("records?topic=orders&since=yesterdy")
    assert (page.status_code, "yesterdy" in words(page)) == (400, True)
    assert 'value="orders"' in page.text
    assert 'value="yesterdy"' in page.text


async def test_the_short_id_that_the_overview_prints_opens_its_record(client, poison):
    (short, *_) = re.findall(r"…\w{12}", words(await client.get("")))
    for typed in short, f" {short[1:].upper()} ":
        assert str(poison.id) in words(await client.get("record", params={"id": typed}))
    missing = await client.get("record?id=0123456789ab")
    assert (missing.status_code, "whole id" in words(missing)) == (404, True)


@pytest.mark.parametrize("change", ["other topics", "unsubscribed"])
async def test_a_record_that_cannot_be_sent_after_all_says_why(app, client, change):
    await subscribe(app, "mail")
    (record,) = await app.write(Record("orders", 0))
    await app.admin.skip(record.id)
    old_tab = await client.get(f"confirm?verb=requeue&id={record.id}")
    if change == "unsubscribed":
        await app.admin.unsubscribe("mail")
    else:
        await app.admin.subscribe("mail", ["users"])

    for page in (
        await client.get(f"record?id={record.id}"),
        await client.get(f"confirm?verb=requeue&id={record.id}"),
        await client.post(target(old_tab, "change?")),
    ):
        reason = "There is no subscription|no longer takes the topic 'orders'"
        assert re.search(reason, words(page)), words(page)
        assert not re.search("verb=requeue|got there first", page.text)


@pytest.mark.parametrize("hang", ["silence", "lock"])
async def test_a_database_that_hangs_gives_a_page_and_not_a_long_wait(app, visit, hang):
    port = await app.pool.fetchval("SELECT inet_server_port()")
    async with Proxy(port) as proxy, app.pool.acquire() as conn, conn.transaction():
        if hang == "silence":
            proxy.silence()
        else:
            await conn.execute("LOCK aioutbox.queue")
        dashboard = Dashboard(Admin(proxy.reroute(app.dsn)), authorize=lambda _: True)
        # Well below the 30 s that a statement may take, with room for a busy machine.
        async with visit(dashboard) as client, asyncio.timeout(15):
            page = await client.get("/")
    assert (page.status_code, "has not answered" in words(page)) == (503, True)
