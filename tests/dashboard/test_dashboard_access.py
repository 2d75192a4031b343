import asyncio
import signal
import socket
from contextlib import asynccontextmanager, suppress

import httpx
import pytest
from starlette.responses import RedirectResponse

from aioutbox import Admin, ConfigurationError, Status
from aioutbox.dashboard import Dashboard, serve
from tests.support.servers import free_port


def every_request(record):
    about = f"id={record.id}&status=failed&replay=0"
    for page in "", "records", f"record?{about}", f"payload?{about}", f"confirm?verb=skip&{about}":
        yield "GET", page
    for change in f"skip&{about}", f"requeue&{about}", "skip&count=1", "pause&topic=orders":
        yield "POST", f"change?verb={change}"


async def assert_all_refused(app, client, poison, methods=("GET", "POST")):
    for method, page in every_request(poison):
        if method in methods:
            response = await client.request(method, page)
            assert response.status_code == 403, page
            assert not any(word in response.text for word in ("order", "poison", str(poison.id)))
    assert await app.status(poison) is Status.FAILED
    assert len(app.broker.calls) == 1
    assert not any(topic.paused for topic in (await app.admin.stats()).topics)


async def test_staff_may_make_every_request(client, poison):
    for method, page in every_request(poison):
        assert (await client.request(method, page)).status_code == 200, page


async def test_an_unauthorised_request_changes_and_reveals_nothing(app, client, poison):
    client.cookies.clear()
    await assert_all_refused(app, client, poison)


@pytest.mark.parametrize(
    "headers",
    [
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "empty"},
        {"sec-fetch-site": "same-site", "sec-fetch-dest": "iframe"},
        {"origin": "http://other.test"},
        {"origin": "http://shop.test:8080"},
        {"origin": "null"},
    ],
)
async def test_a_cross_site_request_changes_and_reveals_nothing(app, client, poison, headers):
    client.headers.update(headers)
    await assert_all_refused(app, client, poison)


async def test_another_site_may_link_to_a_page_but_not_submit_a_form(app, client, poison):
    client.headers.update({"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"})
    response = await client.get(f"record?id={poison.id}")
    assert "frame-ancestors 'none'" in response.headers["content-security-policy"]
    assert "order-7" in response.text
    assert (await client.get("change?verb=pause&topic=orders")).status_code == 405
    await assert_all_refused(app, client, poison, ["POST"])


async def test_a_change_of_unknown_origin_is_refused(app, client, poison):
    del client.headers["origin"]
    await assert_all_refused(app, client, poison, ["POST"])


@pytest.mark.parametrize("verdict", [None, "anonymous", 1])
async def test_only_true_lets_a_request_in(visit, verdict):
    client = visit(Dashboard(lambda _: pytest.fail("reached"), authorize=lambda _: verdict))
    assert (await client.get("/")).status_code == 403


async def test_the_callback_may_send_people_to_a_login_page(visit):
    login = RedirectResponse("/login")
    client = visit(Dashboard(lambda _: pytest.fail("reached"), authorize=lambda _: login))
    assert (await client.get("/", follow_redirects=False)).headers["location"] == "/login"


def test_mounting_needs_an_admin_and_a_callback():
    admin = Admin("postgresql://127.0.0.1/unused")
    with pytest.raises(TypeError, match="authorize"):
        Dashboard(admin)
    with pytest.raises(ConfigurationError, match="authorize"):
        Dashboard(admin, authorize=True)
    with pytest.raises(ConfigurationError, match=r"admin is a str\. Pass Admin"):
        Dashboard("postgresql://127.0.0.1/unused", authorize=lambda _: True)


async def test_a_read_only_dashboard_offers_and_makes_no_change(app, visit, poison):
    client = visit(Dashboard(lambda _: app.admin, authorize=lambda _: True, read_only=True))
    for page in "/", f"record?id={poison.id}", "records?status=failed":
        text = (await client.get(page)).text
        assert "order-7" in text
        assert "change?" not in text
        assert "confirm" not in text
    assert (await client.post("change?verb=skip&count=1")).status_code == 404
    assert await app.status(poison) is Status.FAILED


async def test_a_database_that_is_away_is_explained_without_its_password(visit, caplog):
    admin = Admin(f"postgresql://app:hunter2@127.0.0.1:{free_port()}/shop")
    client = visit(Dashboard(admin, authorize=lambda _: True))
    read, change = await asyncio.gather(client.get("/"), client.post("change?verb=pause&topic=t"))
    assert read.status_code == change.status_code == 503
    assert "The outbox cannot be read" in read.text
    assert "could not answer" in caplog.text
    assert "hunter2" not in read.text + change.text + caplog.text


@asynccontextmanager
async def served(admin):
    ready = asyncio.get_running_loop().create_future()
    serving = asyncio.create_task(serve(admin, on_ready=ready.set_result))
    try:
        yield httpx.URL(await asyncio.wait_for(ready, 30))
    finally:
        serving.cancel()
        with suppress(asyncio.CancelledError):
            await serving


def new_browser():
    return httpx.AsyncClient(follow_redirects=True, trust_env=False, timeout=30)


async def test_the_served_link_lets_one_browser_in(app, caplog):
    caplog.set_level("DEBUG", "uvicorn")
    async with served(app.admin) as link, new_browser() as first, new_browser() as second:
        assert link.host == "127.0.0.1"
        for wrong in link.join("/"), link.join("./"), link.copy_set_param("token", "é"):
            assert (await second.get(wrong)).status_code == 403
        page = await first.get(link)
        assert "No relay is running" in page.text
        assert "token" not in str(page.url)
        assert (await first.get(link)).status_code == 200
        assert (await second.get(link)).status_code == 403
        assert "cookie" not in first.build_request("GET", link.join("/")).headers
    assert link.params["token"] not in caplog.text


async def test_serving_takes_no_signal_and_leaves_nothing_behind(app):
    handler, tasks = signal.getsignal(signal.SIGINT), asyncio.all_tasks()
    async with new_browser() as browser:
        async with served(Admin(app.dsn)) as link:
            await browser.get(link.join("/"))
            assert signal.getsignal(signal.SIGINT) == handler
        assert asyncio.all_tasks() == tasks
        with pytest.raises(httpx.ConnectError):
            await browser.get(link)


async def test_a_port_in_use_is_named(app):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ConfigurationError, match=f"port {port}: Address already in use"):
            await serve(app.admin, port=port, on_ready=print)
