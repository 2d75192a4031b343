"""`WebhookBroker(resolve=...)`. Every URL and name leads to a test's own loopback server."""

import asyncio
import contextlib
import socket
import ssl
import threading
from collections import defaultdict
from unittest.mock import Mock

import pytest
from aiohttp import web
from standardwebhooks import Webhook

from aioutbox import (
    ConfigurationError,
    Discard,
    Outbox,
    PermanentError,
    ThrottledError,
    TransientError,
)
from aioutbox._broker import inspect_broker
from aioutbox.brokers.webhook import Endpoint, WebhookBroker
from tests.brokers.rigs import Receiver, delivery, no_task_left
from tests.brokers.test_adapter_webhook import NEW, OLD
from tests.support.certificates import self_signed
from tests.support.harness import PATIENCE, BatchBroker
from tests.support.servers import HOST

INWARD = "127.0.0.2"


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """Takes the place of DNS. Each name has a function that gives its addresses."""
    table = defaultdict(lambda: lambda: [HOST])

    def getaddrinfo(host, port, *args, **kwargs):
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (one, port)) for one in table[host]()]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return table


@pytest.fixture
async def receiver():
    async with Receiver() as receiver:
        yield receiver


@pytest.fixture
def inward(receiver):
    """Listens on the receiver's port, at an address that no test allows. Says if it was dialled."""

    def was_dialled():
        with contextlib.suppress(BlockingIOError), server.accept()[0]:
            return True
        return False

    with socket.create_server((INWARD, receiver.port)) as server:
        server.setblocking(False)
        yield was_dialled


def broker_for(resolve=None, **options):
    """By default, the record's tenant is the URL."""

    async def to_tenant(topic, record):
        return Endpoint(record.tenant)

    return WebhookBroker(resolve=resolve or to_tenant, **{"allow_networks": [HOST], **options})


async def send(broker, tenant=None):
    try:
        async with asyncio.timeout(PATIENCE):
            return await broker.publish("orders", b"1", record=delivery(tenant=tenant))
    except (TransientError, PermanentError, Discard) as error:
        return error


def test_only_customers_webhooks_limit_each_tenant_by_default():
    brokers = [
        broker_for(),
        broker_for(max_per_tenant=3),
        WebhookBroker(f"http://{HOST}/hook"),
        WebhookBroker(f"http://{HOST}/hook", max_per_tenant=5),
    ]
    assert [inspect_broker(broker).max_per_tenant for broker in brokers] == [16, 3, None, 5]


@pytest.mark.parametrize("limit", [0, -1, 1.5, True, "16"])
def test_a_bad_limit_for_each_tenant_is_named(limit):
    with pytest.raises(ConfigurationError, match="max_per_tenant"):
        broker_for(max_per_tenant=limit)
    with pytest.raises(ConfigurationError, match=r"BatchBroker\.max_per_tenant"):
        Outbox(BatchBroker(max_per_tenant=limit), f"postgresql://{HOST}/unused")


async def test_the_resolver_is_asked_for_every_attempt(receiver):
    record, asked = delivery(tenant="acme", headers={"x-KEY": "forged"}), []
    endpoints = [
        Endpoint(f"{receiver.url}/old%2F", OLD, {"X-Key": "theirs"}),
        Endpoint(f"{receiver.url}/new", secret=NEW),
    ]

    async def resolve(topic, record):
        asked.append((topic, record))
        return endpoints.pop(0)

    async with broker_for(resolve) as broker:
        assert broker.max_concurrency == 512
        for _ in range(2):
            await broker.publish("orders", b"1", record=record)
    assert asked == [("orders", record)] * 2
    old, new = await receiver.read("orders")
    assert (old.native.raw_path, new.native.raw_path) == ("/hook/old%2F", "/hook/new")
    assert Webhook(OLD).verify(old.payload, old.headers) == 1
    assert Webhook(NEW).verify(new.payload, new.headers) == 1
    assert old.native.headers.getall("X-Key") == ["theirs"]
    assert old.native.protocol is new.native.protocol


@pytest.mark.parametrize(
    ("effect", "expected", "cause"),
    [
        (Discard("disabled"), Discard, "disabled"),
        (ThrottledError("over quota", 5), ThrottledError, "over quota"),
        (KeyError("hunter2"), TransientError, "KeyError"),
        (PermanentError("no row"), TransientError, "no row"),
        (lambda: None, TransientError, "NoneType"),
        (lambda: "hunter2", TransientError, "Return an Endpoint"),
        (lambda: Endpoint(f"ftp://{HOST}/hunter2"), TransientError, "scheme"),
        (lambda: Endpoint(HOST, secret="hunter2!"), TransientError, "base64"),
    ],
)
async def test_only_discard_ends_a_record_in_the_resolver(effect, expected, cause):
    async def resolve(topic, record):
        return Mock(side_effect=effect)()

    async with broker_for(resolve) as broker:
        error = await send(broker)
    assert type(error) is expected
    assert cause in str(error)
    assert "hunter2" not in str(error)


async def test_a_resolver_that_is_not_async_is_named(receiver):
    async with broker_for(lambda topic, record: Endpoint(receiver.url)) as broker:
        assert "async def" in str(await send(broker))


async def test_a_410_discards_unless_it_is_listed_as_permanent(receiver):
    async def gone(request):
        return web.Response(status=410)

    receiver.answer = gone
    async with broker_for() as broker, broker_for(permanent_statuses=[410]) as strict:
        discard = await send(broker, receiver.url)
        assert type(await send(strict, receiver.url)) is PermanentError
    assert type(discard) is Discard
    assert "410" in discard.reason


@pytest.mark.parametrize("host", [HOST, f"[::ffff:{HOST}]", "inward.test", "127.1", "2130706433"])
async def test_by_default_no_spelling_of_loopback_is_connected_to(receiver, host):
    async with broker_for(allow_networks=None) as broker:
        error = await send(broker, f"http://{host}:{receiver.port}/hunter2")
    assert type(error) is TransientError
    assert host[-1].isdigit() or "allow_networks" in str(error)
    assert "hunter2" not in str(error)
    assert not receiver.requests


async def test_a_name_that_changes_its_answer_is_judged_each_time(receiver, inward, names):
    answers = iter([[HOST], [INWARD], [INWARD, HOST]])
    names["shifty.test"] = lambda: next(answers)
    broker, results = broker_for(), []
    for _ in range(3):
        # Closing forgets the connection and the answer, as time would.
        async with broker:
            results.append(await send(broker, f"http://shifty.test:{receiver.port}"))
    assert list(map(type, results)) == [type(None), TransientError, type(None)]
    assert f"'{INWARD}' is not a public address" in str(results[1])
    assert not inward()


async def test_neither_a_redirect_nor_the_environments_proxy_leads_inwards(
    receiver, inward, monkeypatch
):
    async def redirect(request):
        return web.Response(status=307, headers={"Location": url})

    receiver.answer, url = redirect, f"http://{INWARD}:{receiver.port}"
    monkeypatch.setenv("http_proxy", receiver.url)
    monkeypatch.setenv("no_proxy", "")
    async with broker_for() as broker:
        assert "307" in str(await send(broker, receiver.url))
        assert "allow_networks" in str(await send(broker, url))
    assert len(receiver.requests) == 1
    assert not inward()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"proxy": f"http://{HOST}"}, "proxy.*bypass"),
        ({"session": Mock()}, "session.*bypass"),
        ({"secret": OLD}, "secret.*each Endpoint"),
        ({"headers": {"Authorization": "ours"}}, "headers.*each Endpoint"),
        ({"url": HOST}, "url cannot"),
        ({"resolve": "table"}, "async def"),
        ({"resolve": None}, "nowhere"),
        ({"resolve": None, "url": HOST, "allow_networks": []}, "allow_networks"),
    ],
)
def test_options_that_would_leak_or_bypass_the_guard_are_refused(options, cause):
    with pytest.raises(ConfigurationError, match=cause):
        WebhookBroker(**{"resolve": Mock(), **options})


@pytest.mark.parametrize(
    "fields",
    [
        {"url": None},
        {"url": "https://a\x1b[2J.test/hunter2"},
        {"url": "https://a\x07.test/hunter2"},
        {"url": f"https://{'a.' * 200}test"},
        {"headers": {"Transfer-Encoding": "chunked"}},
        {"headers": {"X": "hunter2\r\nY: 1"}},
        {"headers": '{"X": "hunter2"}'},
    ],
)
def test_an_unusable_endpoint_is_refused_when_it_is_built(fields):
    with pytest.raises(ConfigurationError) as caught:
        Endpoint(**{"url": HOST, **fields})
    assert "hunter2" not in str(caught.value)


def test_an_endpoint_shows_no_secret():
    assert "hunter2" not in repr(Endpoint(f"{HOST}/hunter2", b"hunter2", {"X": "hunter2"}))


async def test_a_password_that_http_cannot_carry_is_not_quoted(receiver):
    async with broker_for() as broker:
        error = await send(broker, receiver.url.replace("://", "://app:hunter2€@"))
    assert "hunter2" not in repr(error)


async def test_many_hosts_share_a_bounded_pool_and_the_busy_one_keeps_its_connection(receiver):
    async with no_task_left(), broker_for(max_concurrency=4) as broker:
        for number in range(30):
            for name in ("busy", number):
                assert await send(broker, f"http://{name}.test:{receiver.port}") is None
        connections = {request.protocol for request in receiver.requests}
        assert len(connections) == 31
        assert sum(one.transport is not None for one in connections) == 4


async def test_silent_name_servers_hold_up_no_other_name(receiver, names):
    answer = threading.Event()
    silent = [f"silent-{number}.test" for number in range(40)]
    names.update(dict.fromkeys(silent, lambda: answer.wait() and [HOST]))
    async with broker_for() as broker:
        urls = [f"http://{name}:{receiver.port}" for name in [*silent, "healthy.test"]]
        *waiting, healthy = [asyncio.create_task(send(broker, url)) for url in urls]
        try:
            assert await healthy is None
        finally:
            answer.set()
        assert await asyncio.gather(*waiting) == [None] * 40


async def test_tls_checks_the_name_and_a_hung_connection_is_closed_at_once(tmp_path):
    certificate, key = self_signed(tmp_path, "DNS:acme.test")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)

    def handshake():
        peer = context.wrap_socket(server.accept()[0], server_side=True)
        peer.recv(1)
        return peer

    def read_to_the_end(peer):
        """Below TLS, so that the client's goodbye is never answered."""
        with socket.socket(fileno=peer.detach()) as plain, contextlib.suppress(ConnectionError):
            plain.settimeout(PATIENCE / 3)
            while plain.recv(65536):
                pass

    with socket.create_server((HOST, 0)) as server:
        server.settimeout(PATIENCE)
        port = server.getsockname()[1]
        async with broker_for(ssl=ssl.create_default_context(cafile=certificate)) as broker:
            hanging = asyncio.create_task(send(broker, f"https://acme.test:{port}"))
            peer = await asyncio.to_thread(handshake)
            hanging.cancel()
            await asyncio.to_thread(read_to_the_end, peer)
            error, _ = await asyncio.gather(
                send(broker, f"https://other.test:{port}"),
                asyncio.to_thread(handshake),
                return_exceptions=True,
            )
    assert "Hostname mismatch" in str(error)
