"""Answers that real servers give, and a strict HTTP client does not expect."""

import asyncio
import base64
import ssl
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web

from aioutbox import Discard, PermanentError, Record, ThrottledError, TransientError
from aioutbox.brokers import webhook
from aioutbox.brokers.webhook import Endpoint, WebhookBroker
from tests.brokers.rigs import Receiver, delivery, outcomes
from tests.support.certificates import self_signed
from tests.support.servers import HOST

OK, END = b"HTTP/1.1 200 OK\r\n", b"Content-Length: 0\r\n\r\n"
LONG_HEADER = b"Content-Security-Policy: " + b"x" * 9000 + b"\r\n"
HINTS = b"HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\n"
SUCCESSES = {
    "a long header": OK + LONG_HEADER + END,
    "a huge header": OK + b"A: " + b"x" * 1_000_000 + b"\r\n" + END,
    "many headers": OK + b"Set-Cookie: a=b\r\n" * 500 + END,
    "a space in a name": OK + b"My Header: 1\r\n" + END,
    "two lengths": OK + b"Content-Length: 0\r\n" + END,
    "a body beyond its length": OK + "Content-Length: 2\r\n\r\nçà".encode(),
    "a body with a 204": b"HTTP/1.1 204 No Content\r\nContent-Length: 2\r\n\r\nok",
    "chunks that are none": OK + b"Transfer-Encoding: chunked\r\n\r\nthanks\r\n",
    "nothing after the status": OK,
    "hints first": HINTS + OK + b"My Header: 1\r\n" + END,
}


@asynccontextmanager
async def answering(*answers, ssl=None):
    """The URL of a server that gives these answers on each connection, and then closes it."""

    async def serve(reader, writer):
        for answer in answers:
            await reader.readuntil(b"BODY")
            writer.write(answer)
        writer.close()

    async with await asyncio.start_server(serve, HOST, 0, ssl=ssl) as server:
        yield f"http{'s' * bool(ssl)}://{HOST}:{server.sockets[0].getsockname()[1]}"


async def result_of(broker, topic="t", **fields):
    try:
        return await broker.publish(topic, b"BODY", record=delivery(**fields))
    except Exception as error:
        return error


@pytest.mark.parametrize("kind", SUCCESSES)
async def test_a_2xx_counts_whatever_follows_it(kind):
    async with answering(SUCCESSES[kind]) as url, WebhookBroker(url) as broker:
        assert await result_of(broker) is None


async def test_it_counts_over_tls_too(tmp_path):
    certificate, key = self_signed(tmp_path)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)
    async with (
        answering(OK + END, SUCCESSES["a body with a 204"], ssl=context) as url,
        WebhookBroker(url, ssl=ssl.create_default_context(cafile=certificate)) as broker,
    ):
        assert [await result_of(broker) for _ in range(2)] == [None, None]


async def test_a_long_header_is_read_on_the_applications_own_session_too():
    async with (
        answering(SUCCESSES["a long header"]) as url,
        aiohttp.ClientSession() as session,
        WebhookBroker(url, session=session) as broker,
    ):
        assert await result_of(broker) is None


async def test_such_a_record_is_delivered_once_and_its_key_moves(app):
    async with answering(*[SUCCESSES["a long header"]] * 2) as url, WebhookBroker(url) as broker:
        records = await app.write(*(Record("t", "BODY", key="k") for _ in range(2)))
        await app.outbox(broker).drain()
    for record in records:
        assert [one.outcome for one in (await app.admin.get(record.id)).history] == ["delivered"]


@pytest.mark.parametrize(
    ("answer", "words", "code"),
    [
        (b"HTTP/1.1 500 Oops\r\nMy Header: 1\r\n\r\n" + OK + END, "answered 500", 500),
        (HINTS + b"HTTP/1.1 500 Oops\r\nMy Header: 1\r\n\r\n" + OK + END, "answered 500", 500),
        (HINTS + b"secret\r\n\r\n" + OK + END, "malformed", None),
        (b"HTTP/1.1 2000 secret\r\n" + END, "malformed", None),
        (b"220 secret ESMTP\r\n", "malformed", None),
        (HINTS, "No answer", None),
        (b"", "No answer", None),
    ],
)
async def test_nothing_else_counts_not_even_an_earlier_2xx_on_the_connection(answer, words, code):
    async with answering(OK + END, answer) as url, WebhookBroker(url) as broker:
        assert await result_of(broker) is None
        error = await result_of(broker)
    assert (type(error), error.code) == (TransientError, code)
    assert words in str(error)
    assert "secret" not in str(error)


async def test_a_request_that_gets_no_connection_inherits_no_status():
    async with answering(OK + b"Connection: close\r\n" + END) as url:
        broker = WebhookBroker(url)
        assert await result_of(broker) is None
    async with broker:
        assert "No answer" in str(await result_of(broker))


@pytest.fixture
async def customers():
    """A broker that sends each tenant to its own URL, which answers as `answers` says."""
    answers = {}

    async def answer(request):
        status, headers = answers.get(request.query["of"], (204, None))
        return web.Response(status=status, headers=headers)

    async def resolve(topic, record):
        return Endpoint(f"{receiver.url}?of={record.tenant}")

    async with (
        Receiver() as receiver,
        WebhookBroker(resolve=resolve, allow_networks=[HOST]) as broker,
    ):
        receiver.answer = answer
        yield broker, answers, receiver.requests


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        *[(302, TransientError), (500, TransientError), (410, Discard), (422, PermanentError)],
        *[(429, ThrottledError), (502, ThrottledError), (504, ThrottledError)],
    ],
)
async def test_the_status_is_the_errors_code(customers, status, kind):
    broker, answers, _ = customers
    answers["acme"] = status, None
    error = await result_of(broker, tenant="acme")
    assert (type(error), error.code) == (kind, status)


@pytest.mark.parametrize(("asked", "rest"), [(60, 60), (10**6, 3600)])
async def test_a_url_that_names_a_wait_is_left_alone_for_every_topic(
    customers, monkeypatch, asked, rest
):
    broker, answers, requests = customers
    now = 1000
    monkeypatch.setattr(webhook, "monotonic", lambda: now)
    answers["acme"] = 429, {"Retry-After": str(asked)}
    assert (await result_of(broker, "orders", tenant="acme")).code == 429
    answers.clear()

    now += 2
    error = await result_of(broker, "invoices", tenant="acme")
    assert (type(error), error.retry_after, error.code) == (ThrottledError, rest - 2, None)
    assert await result_of(broker, "invoices", tenant="other") is None
    now += rest - 2
    assert await result_of(broker, "invoices", tenant="acme") is None
    assert [request.query["of"] for request in requests] == ["acme", "other", "acme"]


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ("app:pä€", "app:pä€".encode()),
        ("app:ä", "app:ä".encode()),
        ("j%C3%BCrgen:%E2%82%AC%40+", "jürgen:€@+".encode()),
        ("app:%E4", b"app:\xe4"),
        ("token", b"token:"),
    ],
)
async def test_a_login_in_the_url_is_sent_in_utf_8(written, sent):
    async with Receiver() as receiver:
        url = receiver.url.replace("://", f"://{written}@")
        async with WebhookBroker(url) as broker:
            assert await outcomes(broker, "t", [b"1"]) == [None]
    header = receiver.requests[0].headers["Authorization"]
    assert header == f"Basic {base64.b64encode(sent).decode()}"
