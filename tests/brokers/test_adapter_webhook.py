import asyncio
import base64
import time
from email.utils import formatdate

import pytest
from aiohttp import web
from standardwebhooks import Webhook, WebhookVerificationError

from aioutbox import PermanentError, TransientError
from aioutbox.brokers.webhook import WebhookBroker
from tests.brokers.rigs import delivery, outcomes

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


async def test_retry_after_is_seconds_or_a_date(rig, adapter):
    waits = {"2": 2, "9" * 400: 365 * 86400, "nan": None, "-1": None, "soon": None}
    waits[formatdate(time.time() + 600, usegmt=True)] = pytest.approx(600, abs=60)
    for header, expected in waits.items():
        answer_with(rig, 429, {"Retry-After": header})
        with pytest.raises(TransientError) as caught:
            await adapter.publish(rig.topic, b"1", record=delivery())
        assert caught.value.retry_after == expected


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


async def test_an_endpoint_slower_than_the_publish_timeout_gets_the_record_once(rig, adapter):
    release, record = asyncio.Event(), delivery()

    async def answer(request):
        await release.wait()
        return web.Response()

    rig.server.answer = answer
    for _ in range(3):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(adapter.publish(rig.topic, b"1", record=record), 0.05)
    release.set()
    await adapter.publish(rig.topic, b"1", record=record)
    assert len(rig.server.requests) == 1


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
