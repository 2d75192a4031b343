import html
import re
from datetime import timedelta

import pytest

from aioutbox import Record, Status
from aioutbox.dashboard._charts import WINDOW_SECONDS, BacklogHistory, chart
from tests.dashboard.pages import target, words
from tests.support.harness import numbered


async def test_the_overview_shows_what_is_stuck(app, client, poison):
    await app.admin.pause("mail")
    text = words(await client.get(""))
    (relay,) = await app.admin.relays()
    for shown in (
        "1 failed record needs a person",
        "The topic 'mail' has been paused",
        "the broker refused it",
        "order-7",
        relay.name,
    ):
        assert shown in text


async def test_a_second_click_on_requeue_is_no_replay(app, client, poison):
    app.broker.script = None
    requeue = target(await client.get(f"record?id={poison.id}"), "change?verb=requeue")
    assert "Requeued 1 record" in (await client.post(requeue)).text
    await app.events.delivered(4)
    assert "Nothing changed" in (await client.post(requeue)).text
    assert (await app.admin.get(poison.id)).replay == 0


async def test_a_delivered_record_is_sent_again_once(app, client):
    (record,) = await app.write(Record("t", 1))
    await app.outbox().drain()
    again = target(await client.get(f"confirm?verb=requeue&id={record.id}"), "change?")
    for _ in range(2):
        await client.post(again)
        await app.outbox().drain()
    assert [call.record.replay for call in app.broker.acked] == [0, 1]


async def test_a_cancelled_record_can_be_sent_after_all(app, client):
    (record,) = await app.write(Record("t", 1))
    await app.pool.execute("SELECT aioutbox.cancel($1)", record.id)
    send = target(await client.get(f"confirm?verb=requeue&id={record.id}"), "change?")
    assert "Requeued 1 record" in (await client.post(send)).text


@pytest.mark.parametrize(("verb", "past"), [("skip", "Skipped"), ("requeue", "Requeued")])
async def test_a_bulk_change_takes_only_what_it_counted(app, client, verb, past):
    first, second, other = await app.write(*numbered(2), Record("other", 0))
    await app.admin.fail(first.id, other.id)
    question = await client.get(f"confirm?verb={verb}&topic=t&since=1h")
    assert " 1 failed record?" in question.text

    (later,) = await app.write(Record("t", 2))
    await app.admin.fail(second.id, later.id)

    assert f"{past} 1 record" in (await client.post(target(question, "change?"))).text
    still_failed = {record.id for record in await app.admin.list(status="failed")}
    assert still_failed == {second.id, other.id, later.id}


@pytest.mark.parametrize("verb", ["skip", "requeue"])
async def test_a_bulk_change_asks_again_if_other_records_make_up_its_count(app, client, verb):
    first, second = await app.write(*numbered(2))
    await app.admin.fail(first.id)
    question = await client.get(f"confirm?verb={verb}&topic=t")
    await app.admin.requeue(first.id)
    await app.admin.fail(second.id)

    question = await client.post(target(question, "change?"))

    assert "Nothing was changed" in question.text
    assert await app.status(second) is Status.FAILED
    await client.post(target(question, "change?"))
    assert await app.status(second) is not Status.FAILED


async def test_a_group_of_failures_is_requeued_together(app, client, poison):
    (other,) = await app.write(Record("t", 0, deliver_at=timedelta(hours=1)))
    await app.admin.fail(other.id)
    app.broker.script = None
    group = next(group for group in await app.admin.failures() if group.example == poison.id)
    question = await client.get(
        target(await client.get(""), f"confirm?verb=requeue&amp;error={group.code}")
    )
    await client.post(target(question, "change?"))
    await app.events.delivered(4)
    assert await app.status(other) is Status.FAILED


@pytest.mark.parametrize("order", ["", "oldest"])
async def test_paging_keeps_the_filters_and_the_order_and_misses_nothing(app, client, order):
    records = await app.write(*numbered(60, "a&b"), *numbered(5, "other"))
    first = await client.get(
        "records", params={"topic": "a&b", "status": "Pending", "key": "", "order": order}
    )
    second = await client.get(target(first, "records?cursor="))
    shown = re.findall(r'href="record\?id=([^"]+)"', first.text + second.text)
    assert shown == [str(record.id) for record in records[:60]][:: 1 if order else -1]


@pytest.mark.parametrize(
    ("payload", "shown"),
    [
        ({"a": 1}, '{\n  "a": 1\n}'),
        (b'{"a":1,"a":2.50}', '{"a":1,"a":2.50}'),
        (b"[" * 3000, "[[[["),
        (b"\xff\x00\x10", "ff 00 10"),
        ("\x1b[31m\u202e", r"\x1b[31m\u202e"),
        ("€" * 1_000_000, "first 32,768 shown"),
    ],
    ids=["json", "odd json", "deep json", "binary", "controls", "large"],
)
async def test_a_payload_is_shown_truthfully_and_downloads_whole(app, client, payload, shown):
    (record,) = await app.write(Record("t", payload, content_type="text/html"))
    page = await client.get(f"record?id={record.id}")
    assert shown in html.unescape(page.text)
    assert len(page.content) < 100_000
    download = await client.get(target(page, "payload?"))
    assert download.content == record.payload
    assert download.headers["content-type"] == "application/octet-stream"


async def test_credentials_in_headers_are_hidden(app, client):
    headers = {
        "Authorization": "Bearer hunter2",
        **dict.fromkeys(["X-Api-Key", "X-Secret-Key", "X-Auth", "privateKey", "Cookie"], "hunter2"),
        "source": "postgresql://app:hunter2@db/shop",
        "tenant": "acme",
    }
    (record,) = await app.write(Record("t", 0, headers=headers))
    text = (await client.get(f"record?id={record.id}")).text
    assert "acme" in text
    assert "hunter2" not in text


async def test_an_id_is_found_as_people_paste_it(app, client):
    (record,) = await app.write(Record("t", 0))
    page = await client.get("record", params={"id": f' "{record.id}", '.upper()})
    assert "no relay is running" in page.text


@pytest.mark.parametrize(
    ("page", "status", "message"),
    [
        ("record?id=7", 400, "Give the whole UUID"),
        ("record?id=00000000-0000-0000-0000-000000000007", 404, "Its transaction rolled back"),
        ("records?since=soon", 400, "is not a time"),
        ("records?topic=%00", 400, "NUL"),
        ("confirm?verb=drop", 400, "not one of"),
        ("?did=skip&changed=inf", 200, "Nothing changed"),
    ],
)
async def test_bad_input_is_explained(client, page, status, message):
    response = await client.get(page)
    assert response.status_code == status
    assert message in response.text


def test_a_chart_ends_now_and_scales_to_a_round_number():
    drawn = chart([(100, 0), (160, 350), (190, 200)])
    assert (drawn.top, drawn.span) == (400, 120)
    assert drawn.points == "25.00,100.0 75.00,12.5 100.00,50.0"


async def test_the_backlogs_history_stays_bounded(app):
    history = BacklogHistory()
    for tick in range(4 * WINDOW_SECONDS):
        samples = history.add(app.admin, tick / 2, tick)
    assert len(samples) <= WINDOW_SECONDS + 2
    assert samples[-1] == (tick / 2, tick)


async def test_filters_go_by_the_databases_clock(client, poison, wrong_clock):
    assert "order-7" in words(await client.get("records?since=1h"))
    assert "order-7" not in words(await client.get("records?until=1h"))
    skip = target(await client.get("confirm?verb=skip&since=1h"), "change?verb=skip")
    assert "Skipped 1 record" in (await client.post(skip)).text
