import asyncio
import time
from datetime import UTC, datetime
from uuid import uuid4

import pytest
from opentelemetry import baggage, context, propagate
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from aioutbox import (
    Delivery,
    Discard,
    Handlers,
    Outbox,
    PermanentError,
    Record,
    RetryPolicy,
    events,
)
from aioutbox.telemetry.opentelemetry import OpenTelemetryHook
from aioutbox.testing import MemoryBroker

TRACE_ID = 0x0AF7651916CD43DD8448EB211C80319C
TRACEPARENT = f"00-{TRACE_ID:032x}-b7ad6b7169203331-01"


@pytest.fixture
def exporter():
    return InMemorySpanExporter()


@pytest.fixture
def provider(exporter):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider


@pytest.fixture
def tracer(provider):
    return provider.get_tracer("application")


@pytest.fixture
def hook(provider):
    return OpenTelemetryHook(provider, system="nats")


def spans(exporter, name):
    return [span for span in exporter.get_finished_spans() if span.name == name]


def delivered(headers, started_at=1000.0):
    record = Delivery(uuid4(), None, headers, "text/plain", datetime.now(UTC), 1, 0)
    attempt = events.Attempt("t", record, started_at, 0.25)
    return events.Delivered(["t"], [0.25], [1.0], lambda: iter([attempt]))


async def test_one_trace_links_the_request_the_publish_and_the_consumer(
    outbox_pool, hook, tracer, exporter
):
    broker = MemoryBroker()
    broker.fail(ConnectionError("no route to nats://user:hunter2@broker"), times=1)
    record = Record("orders", {"card": "4111-1111-1111"}, key="customer-7")
    async with Outbox(broker, outbox_pool, hooks=[hook], retry=RetryPolicy(delay=0.01)) as outbox:
        with tracer.start_as_current_span("POST /orders"):
            async with outbox_pool.acquire() as conn, conn.transaction():
                await outbox.writer.write(conn, record)
        (message,) = await broker.wait_for(1)
    with hook.process(message.topic, message.record.headers):
        tracer.start_span("charge").end()

    (request,) = spans(exporter, "POST /orders")
    refused, sent = spans(exporter, "send orders")
    (process,) = spans(exporter, "process orders")
    for span in refused, sent, process:
        assert span.context.trace_id == request.context.trace_id
        assert span.parent.span_id == span.links[0].context.span_id == request.context.span_id
    assert spans(exporter, "charge")[0].parent.span_id == process.context.span_id
    assert process.kind is SpanKind.CONSUMER
    assert dict(sent.attributes) == {
        "messaging.system": "nats",
        "messaging.operation.name": "send",
        "messaging.operation.type": "send",
        "messaging.destination.name": "orders",
        "messaging.message.id": str(record.id),
        "aioutbox.attempt": 2,
        "aioutbox.replay": 0,
    }
    assert refused.status.status_code is StatusCode.ERROR
    assert refused.attributes["error.type"] == "ConnectionError"
    assert refused.attributes["aioutbox.will_retry"] is True
    assert request.start_time < refused.start_time < sent.start_time < time.time_ns()
    exported = "".join(span.to_json() for span in exporter.get_finished_spans())
    assert not any(secret in exported for secret in ("hunter2", "4111-", "customer-7"))


async def test_a_record_that_fails_for_good_has_an_error_span(outbox_pool, hook, exporter):
    broker = MemoryBroker()
    broker.fail(PermanentError("too large"))
    outbox = Outbox(broker, outbox_pool, hooks=[hook])
    await outbox.drain()
    async with outbox_pool.acquire() as conn, conn.transaction():
        await outbox.writer.write(conn, Record("orders", b""))
    await outbox.drain()
    (span,) = spans(exporter, "send orders")
    assert span.status.description == "PermanentError: too large"
    assert span.attributes["aioutbox.will_retry"] is False


async def test_a_discarded_record_has_a_span_that_is_no_error(app, hook, exporter):
    async def discard(_call):
        raise Discard("the endpoint is gone")

    app.broker.script = discard
    await app.write(Record("orders", 0))
    await app.outbox(hooks=[hook]).drain()
    (span,) = spans(exporter, "send orders")
    assert span.status.status_code is StatusCode.UNSET
    assert "the endpoint is gone" in span.attributes["aioutbox.discarded"]


def test_a_span_has_the_attempts_own_times(hook, exporter):
    hook(delivered({}, started_at=1000.0))
    (span,) = spans(exporter, "send t")
    assert (span.start_time, span.end_time) == (1000_000_000_000, 1000_250_000_000)


@pytest.mark.parametrize("headers", [{}, {"traceparent": "nonsense"}])
def test_an_untraced_record_does_not_join_the_span_that_started_the_relay(
    hook, tracer, exporter, headers
):
    with tracer.start_as_current_span("startup"):
        hook(delivered(headers))
    assert spans(exporter, "send t")[0].parent is None


def test_an_unsampled_request_makes_no_span(hook, exporter):
    hook(delivered({"traceparent": TRACEPARENT[:-2] + "00"}))
    assert not exporter.get_finished_spans()


@pytest.mark.parametrize(
    "headers",
    [
        {"Traceparent": TRACEPARENT, "Aioutbox-Id": "7"},
        {b"traceparent": TRACEPARENT.encode(), b"aioutbox-id": b"7", b"payload": b"\xff"},
        [("traceparent", TRACEPARENT.encode()), ("aioutbox-id", b"7"), ("empty", None)],
    ],
)
def test_a_consumer_passes_headers_as_its_client_has_them(hook, exporter, headers):
    with hook.process("t", headers):
        pass
    (span,) = exporter.get_finished_spans()
    assert span.context.trace_id == TRACE_ID
    assert span.attributes["messaging.message.id"] == "7"


def test_a_consumers_error_is_recorded_and_raised(hook, exporter):
    with pytest.raises(KeyError), hook.process("t", None):
        raise KeyError("sku")
    (span,) = exporter.get_finished_spans()
    assert span.status.status_code is StatusCode.ERROR
    assert span.attributes["error.type"] == "KeyError"


def test_baggage_leaves_the_process_only_through_a_propagator_that_was_named(hook, provider):
    named = OpenTelemetryHook(provider, propagator=propagate.get_global_textmap())
    token = context.attach(baggage.set_baggage("tenant", "acme"))
    with provider.get_tracer("application").start_as_current_span("request"):
        default_headers, headers = hook.write_headers(), named.write_headers()
    context.detach(token)
    assert list(default_headers) == ["traceparent"]
    with hook.process("t", headers):
        assert baggage.get_baggage("tenant") == "acme"
    assert baggage.get_baggage("tenant") is None


async def test_a_trace_continues_from_the_write_into_the_handler(
    outbox_pool, hook, tracer, exporter
):
    handlers = Handlers()

    @handlers.on("t")
    async def handle(card: str):
        with tracer.start_as_current_span("mail"):
            await asyncio.sleep(0)
        raise Discard("unwanted") if card == "none" else KeyError(card)

    outbox = Outbox(handlers, outbox_pool, hooks=[hook])
    records = [Record("t", "4111-1111"), Record("t", "none")]
    for record in records:
        with tracer.start_as_current_span("request"):
            async with outbox_pool.acquire() as conn, conn.transaction():
                await outbox.writer.write(conn, record)
    await outbox.drain()
    processed = {
        span.attributes["messaging.message.id"]: span for span in spans(exporter, "process t")
    }
    failed, discarded = (processed[str(record.id)] for record in records)
    assert [failed.parent.span_id, discarded.parent.span_id] == [
        span.context.span_id for span in spans(exporter, "request")
    ]
    assert {span.parent.span_id for span in spans(exporter, "mail")} == {
        failed.context.span_id,
        discarded.context.span_id,
    }
    assert (failed.status.status_code, discarded.status.status_code) == (
        StatusCode.ERROR,
        StatusCode.UNSET,
    )
    assert not any("4111-1111" in span.to_json() for span in exporter.get_finished_spans())
