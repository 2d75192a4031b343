import asyncio
import shutil
import socket
from datetime import timedelta

import pytest
import uvicorn
from playwright.async_api import async_playwright, expect

from aioutbox import Admin, PermanentError, Record, Status
from aioutbox.dashboard import Dashboard
from aioutbox.events import Failed
from aioutbox.testing import ThrowawayPostgres
from tests.support.own_server import app_on
from tests.support.servers import MissingServer

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]

expect.set_options(timeout=30_000)


@pytest.fixture
async def address(site):
    server = uvicorn.Server(uvicorn.Config(site, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/ops/outbox"
        server.should_exit = True
        await serving


@pytest.fixture
async def page(address):
    """A signed-in tab. Its test fails if it loads anything from elsewhere or logs an error."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        raise MissingServer("Install the package chromium.")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = await (await browser.new_context()).new_page()
        await page.context.add_cookies([{"name": "user", "value": "staff", "url": address}])
        requested, errors = [], []
        page.on("request", lambda request: requested.append(request.url))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        await browser.close()
    assert [url for url in requested if not url.startswith(address)] == []
    assert [error for error in errors if "status of 503" not in str(error)] == []


async def test_an_incident_is_resolved_in_the_browser(app, poison, address, page):
    follower = (await app.admin.list(status="pending"))[-1]
    await page.goto(address)
    await expect(page.get_by_role("heading", name="1 failed record")).to_be_visible()

    await page.get_by_label("Record id").fill(str(follower.id))
    await page.keyboard.press("Enter")
    await expect(page.locator("#why")).to_contain_text(f"waits behind {poison.id}")
    await page.get_by_role("link", name="Open the blocker").click()
    await expect(page.locator("pre")).to_have_text("poison pill")
    await page.get_by_role("link", name="Skip").click()
    assert app.broker.acked == []
    await page.get_by_role("button", name="Skip").click()
    await expect(page.get_by_text("Skipped 1 record.")).to_be_visible()
    await app.events.delivered(3)
    assert app.broker.values == [0, 1, 2]

    await page.get_by_role("link", name="Overview").click()
    await expect(page.get_by_role("heading", name="Nothing is stuck")).to_be_visible()
    await page.get_by_label("Topic to pause").fill("orders")
    await page.keyboard.press("Enter")
    await page.get_by_role("button", name="Pause", exact=True).click()
    await expect(page.get_by_role("heading", name="'orders' has been paused")).to_be_visible()
    await page.mouse.move(0, 0)
    await app.write(Record("orders", 3))
    # With no reload: the page keeps itself current.
    await expect(page.get_by_role("link", name="Pending 1")).to_be_visible()
    await page.get_by_role("link", name="Resume").click()
    await page.get_by_role("button", name="Resume").click()
    await app.events.delivered(4)


async def test_markup_in_a_record_stays_text_and_fits_a_phone(app, address, page):
    def markup(place):
        return f"\"'></code></pre><img id={place} src=x><script>alert(1)</script>{place * 12}"

    async def refuse(_call):
        raise PermanentError(markup("error"))

    app.broker.script = refuse
    record = Record(
        markup("topic"),
        "<h1 id=payload>large</h1>",
        key=markup("key"),
        headers={markup("name"): markup("value")},
        content_type=markup("type"),
    )
    await app.write(record, Record(record.topic, 0, key=record.key))
    await app.start()
    await app.events.seen(Failed)
    await page.set_viewport_size({"width": 360, "height": 740})
    for path, places in {
        "": ["topic", "key", "error"],
        "records": ["topic"],
        "confirm?verb=skip": ["topic"],
        f"confirm?verb=skip&id={record.id}": ["topic", "error"],
        f"record?id={record.id}": ["topic", "key", "error", "name", "value", "type"],
    }.items():
        await page.goto(f"{address}/{path}")
        text = await page.inner_text("main")
        assert [place for place in places if markup(place)[:70] not in text] == [], path
        assert await page.locator("main img, main script, #payload").count() == 0
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360, path
    await expect(page.locator("pre")).to_have_text("<h1 id=payload>large</h1>")

    await page.goto(f"{address}/")
    await page.get_by_role("link", name="Pause").click()
    await page.get_by_role("button", name="Pause").click()
    await expect(page.get_by_text("Paused.")).to_be_visible()
    assert [(t.topic, t.paused) for t in (await app.admin.stats()).topics] == [(record.topic, True)]
    assert await app.status(record) is Status.FAILED


async def test_a_form_on_another_site_changes_nothing(app, poison, address, page):
    other = await page.context.new_page()
    skip = f"{address}/change?verb=skip&count=1"
    await other.set_content(f'<form method="post" action="{skip}"><button>Win</button></form>')
    await other.get_by_role("button").click()
    await expect(other.locator("body")).to_contain_text("did not come from the dashboard")
    assert await app.status(poison) is Status.FAILED


async def test_a_page_says_when_it_is_out_of_date(address, page):
    await page.goto(address)
    await page.route("**/outbox/", lambda route: route.fulfill(body="Please log in"))
    await expect(page.locator("#live")).to_contain_text("Out of date")
    await page.unroute("**/outbox/")
    await expect(page.locator("#live")).to_have_text("Live")


async def test_a_stopped_database_is_named_and_both_pages_recover(site, address, page):
    with ThrowawayPostgres() as server:
        async with app_on(server.dsn):
            pass
        site.routes.clear()
        site.mount("/ops/outbox", Dashboard(Admin(server.dsn), authorize=lambda _: True))
        await page.goto(address)
        verdict = page.get_by_role("heading", name="No relay is running")
        await expect(verdict).to_be_visible()

        server.stop()
        await expect(page.get_by_role("alert")).to_contain_text("PostgreSQL does not answer")
        await expect(verdict).to_be_hidden()
        reloaded = await page.context.new_page()
        await reloaded.goto(address)
        await expect(reloaded.get_by_role("heading", name="cannot be read")).to_be_visible()

        server.start()
        await expect(verdict).to_be_visible()
        await expect(page.get_by_role("alert")).to_be_hidden()
        await expect(reloaded.get_by_role("heading", name="No relay is running")).to_be_visible()


async def test_a_click_acts_on_the_row_that_the_pointer_rested_on(app, address, page):
    await app.write(Record("mail", 0), Record("billing", 0))
    await app.admin.pause("mail")
    await page.goto(address)
    await page.get_by_role("link", name="Resume").hover()

    await app.write(Record("billing", 1))  # With more waiting, it is listed first.
    await app.admin.pause("billing")
    await expect(page.get_by_role("link", name="Resume")).to_have_count(2)
    await page.mouse.down()
    await page.mouse.up()

    await expect(page.get_by_role("heading", name="Resume mail?")).to_be_visible()
    await page.get_by_role("button", name="Resume").click()
    await expect(page.get_by_text("Resumed")).to_be_visible()
    assert [one.topic for one in (await app.admin.stats()).topics if one.paused] == ["billing"]


async def test_the_banner_changes_under_a_selection(app, address, page):
    (record,) = await app.write(Record("t", 0, deliver_at=timedelta(hours=1)))
    await app.start()
    await page.goto(address)
    await page.get_by_role("heading", name="Nothing is stuck").select_text()
    await app.admin.fail(record.id)
    await expect(page.get_by_role("heading", name="1 failed record")).to_be_visible()


async def test_a_selection_survives_changes_beside_it(app, address, page):
    await app.write(Record("orders", 0))
    await page.goto(address)
    await page.get_by_role("link", name="orders").select_text()
    await app.write(Record("orders", 1))
    await expect(page.get_by_role("link", name="Pending 2")).to_be_visible()
    assert await page.evaluate("getSelection().toString()") == "orders"


async def test_an_open_page_drops_a_payload_that_is_erased(app, address, page):
    (record,) = await app.write(Record("t", "a customer's address", headers={"name": "Ada"}))
    await page.goto(f"{address}/record?id={record.id}")
    await expect(page.locator("pre")).to_have_text("a customer's address")
    await app.admin.erase(record.id)
    await expect(page.locator("main")).not_to_contain_text("a customer's address")
    await expect(page.locator("main")).not_to_contain_text("Ada")
    await expect(page.locator("#history")).to_contain_text("erased")


async def test_a_first_load_that_is_merely_slow_ends_in_the_page(app, address, page, monkeypatch):
    monkeypatch.setattr("aioutbox.dashboard._app._FIRST_ANSWER_SECONDS", 0)
    await page.goto(address)
    await expect(page.get_by_role("heading", name="No relay is running")).to_be_visible()
