import asyncio
import base64
import contextlib
import socket
import time
from email.utils import formatdate

import pytest
from aiohttp import web
from standardwebhooks import Webhook, WebhookVerificationError

from aioutbox import PermanentError, ThrottledError, TransientError
from aioutbox.brokers.webhook import WebhookBroker
from tests.brokers.rigs import MIB, delivery, no_task_left, outcomes
from tests.support.harness import PATIENCE, hang
from tests.support.servers import HOST

pytestmark = pytest.mark.parametrize("kind", ["webhook"])

OLD, NEW, OTHER = (f"whsec_{base64.b64encode(bytes([n]) * 32).decode()}" for n in range(3))


def answer_with(rig, status, headers=None):
    async def answer(request):
        return web.Response(status=status, headers=headers, text="an answer")

    rig.server.answer = answer


@pytest.mark.parametrize("status", [301, 302, 307, 401, 403, 404, 408, 409, 410, 429, 500, 503])
async def test_the_destinations_fault_is_transient_and_no_redirect_is_followed(
    rig, adapter, status
):
    answer_with(rig, status, {"Location": rig.server.url})
    with pytest.raises(TransientError, match=str(status)):
        await adapter.publish(rig.topic, b"1", record=delivery())
    assert len(rig.server.requests) == 1


@pytest.mark.parametrize(
    ("status", "options", "expected"),
    [
        (422, {}, PermanentError),
        (400, {}, TransientError),
        (400, {"permanent_statuses": [400]}, PermanentError),
        (422, {"permanent_statuses": []}, TransientError),
        (410, {"permanent_statuses": [410]}, PermanentError),
    ],
)
async def test_which_answers_fail_the_record(rig, status, options, expected):
    answer_with(rig, status)
    async with rig.broker(**options) as broker:
        with pytest.raises(expected, match=str(status)):
            await broker.publish(rig.topic, b"1", record=delivery())


@pytest.mark.parametrize(
    ("status", "headers", "expected", "wait"),
    [
        (429, {}, ThrottledError, None),
        (429, {"Retry-After": "7"}, ThrottledError, 7),
        (503, {"Retry-After": "7"}, ThrottledError, 7),
        (503, {}, TransientError, None),
        (500, {"Retry-After": "7"}, TransientError, 7),
    ],
)
async def test_which_answers_ask_for_less(rig, adapter, status, headers, expected, wait):
    answer_with(rig, status, headers)
    (error,) = await outcomes(adapter, rig.topic, [b"1"])
    assert (type(error), error.retry_after) == (expected, wait)


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ("/a%2Fb/%7e/../c?sig=a%2Fb%2b%3D+c/d&t=%3a&e[]=", None),
        ("/é x?q=é %2F#part", "/%C3%A9%20x?q=%C3%A9%20%2F"),
        ("?sig=%2F", "/?sig=%2F"),
    ],
)
async def test_the_url_is_sent_as_written(rig, written, sent):
    async with WebhookBroker(f"HTTP://{HOST}:{rig.server.port}{written}") as broker:
        await broker.publish(rig.topic, b"1", record=delivery())
    assert rig.server.requests[0].raw_path == (sent or written)


async def test_the_tenant_is_sent(rig, adapter):
    for tenant in ("é\r\n50%", None):
        await adapter.publish(rig.topic, b"1", record=delivery(tenant=tenant))
    assert [one.tenant for one in await rig.read()] == ["é\r\n50%", None]


async def test_retry_after_is_seconds_or_a_date(rig):
    waits = {"2": 2, "9" * 400: 365 * 86400, "nan": None, "-1": None, "soon": None}
    waits[formatdate(time.time() + 600, usegmt=True)] = pytest.approx(600, abs=60)
    for header, expected in waits.items():
        answer_with(rig, 429, {"Retry-After": header})
        async with rig.broker() as broker:
            (error,) = await outcomes(broker, rig.topic, [b"1"])
        assert error.retry_after == expected


async def test_the_signature_verifies_with_each_secret_and_cannot_be_replaced(rig):
    record = delivery(headers={"Webhook-Signature": "v1,forged", "WEBHOOK-TIMESTAMP": "1"})
    async with rig.broker(secret=[OLD, NEW]) as broker:
        await broker.publish(rig.topic, b'{"id": 7}', record=record)
    (got,) = await rig.read()
    assert got.headers["webhook-id"] == str(record.id)
    for secret in (OLD, NEW):
        assert Webhook(secret).verify(got.payload, got.headers) == {"id": 7}
    with pytest.raises(WebhookVerificationError):
        Webhook(OTHER).verify(got.payload, got.headers)


async def test_a_record_cannot_steer_the_request(rig):
    names = ["Host", "Content-Length", "Transfer-Encoding", "Authorization", "x-api-KEY"]
    topic = "../@other.invalid/?a\r\n"
    async with rig.broker(headers={"X-Api-Key": "ours"}) as broker:
        await broker.publish(topic, b"body", record=delivery(headers=dict.fromkeys(names, "0")))
    (got,) = await rig.consumer.read(topic)
    assert (str(got.native.url), got.payload) == (rig.server.url, b"body")
    assert got.native.headers.getall("X-Api-Key") == ["ours"]
    assert "Authorization" not in got.native.headers


async def test_connections_are_kept_and_cookies_are_not(rig):
    answer_with(rig, 200, {"Set-Cookie": "tenant=acme"})
    async with WebhookBroker(rig.server.url.replace("127.0.0.1", "localhost")) as broker:
        for _ in range(2):
            await broker.publish(rig.topic, b"1", record=delivery())
    first, second = rig.server.requests
    assert first.protocol is second.protocol
    assert "Cookie" not in second.headers


async def test_the_timeout_is_the_callers_and_each_request_is_a_call_of_its_own(rig):
    async def answer(request):
        await asyncio.sleep(0.05)
        return web.Response()

    rig.server.answer = answer
    async with rig.broker(ack_timeout=0.001) as broker:
        assert broker.publish_timeout == 0.001
        assert not hasattr(broker, "publish_many")
        assert await outcomes(broker, rig.topic, [b"1"]) == [None]


async def test_a_cancelled_request_frees_its_connection(rig):
    async with rig.broker(max_concurrency=1) as broker:
        accept, rig.server.answer = rig.server.answer, hang
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(broker.publish(rig.topic, b"1", record=delivery()), 0.05)
        rig.server.answer = accept
        await asyncio.wait_for(broker.publish(rig.topic, b"2", record=delivery()), PATIENCE)
    assert b"2" in await rig.payloads()


async def test_a_request_that_is_never_read_is_dropped_when_it_is_cancelled(kind):
    loop, size, received = asyncio.get_running_loop(), 32 * MIB, 0
    with socket.create_server((HOST, 0)) as server:
        server.setblocking(False)
        async with WebhookBroker(f"http://{HOST}:{server.getsockname()[1]}") as broker:
            sending = asyncio.create_task(broker.publish("t", bytes(size), record=delivery()))
            with (await loop.sock_accept(server))[0] as peer:
                await loop.sock_recv(peer, 1)
                sending.cancel()
                await asyncio.wait([sending])
                with contextlib.suppress(ConnectionResetError):
                    while chunk := await loop.sock_recv(peer, MIB):
                        received += len(chunk)
    assert received < size


async def test_closing_fails_the_requests_in_flight_and_those_that_wait(rig):
    arrived = asyncio.Event()

    async def answer(request):
        arrived.set()
        await done.wait()
        return web.Response(status=500)

    rig.server.answer, done = answer, asyncio.Event()
    async with no_task_left():
        async with rig.broker(max_concurrency=1) as broker:
            sending = asyncio.create_task(outcomes(broker, rig.topic, [b"1", b"2"]))
            await arrived.wait()
        assert list(map(type, await sending)) == [TransientError] * 2
        done.set()


@pytest.mark.parametrize("body", ["stalls", "never ends"])
async def test_the_status_counts_whatever_becomes_of_the_body(rig, adapter, body):
    sent = 0

    async def answer(request):
        nonlocal sent
        response = web.StreamResponse()
        await response.prepare(request)
        while body == "never ends":
            await response.write(bytes(MIB))
            sent += MIB
        await hang()

    rig.server.answer = answer
    assert await asyncio.wait_for(outcomes(adapter, rig.topic, [b"1"]), PATIENCE) == [None]
    assert sent < 32 * MIB


async def test_max_concurrency_is_kept(rig):
    async with rig.broker(max_concurrency=3) as broker:
        assert await outcomes(broker, rig.topic, [b"1"] * 30) == [None] * 30
    assert len({request.protocol for request in rig.server.requests}) == 3


async def test_no_error_quotes_the_url(rig):
    async def hang_up(request):
        request.transport.write(b"not http\r\n\r\n")
        request.transport.close()
        return web.Response(status=500)

    rig.server.answer = hang_up
    url = rig.server.url.replace("://", "://app:hunter2@") + "/hunter2?token=hunter2"
    async with WebhookBroker(url) as broker:
        errors = await outcomes(broker, rig.topic, [b"1"])
        async with rig.outage():
            errors += await outcomes(broker, rig.topic, [b"1"])
    assert list(map(type, errors)) == [TransientError] * 2
    assert "hunter2" not in repr(errors)
    assert rig.server.requests[0].headers["Authorization"].startswith("Basic ")
