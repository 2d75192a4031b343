"""One trace from the request, through the outbox, to the consumer."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TypeAlias

from aioutbox import Delivery, Discard, events
from aioutbox._extras import needs_extra
from aioutbox._topics import DEFAULT_SUBSCRIPTION

with needs_extra("opentelemetry"):
    from opentelemetry import baggage, context, propagate, trace
    from opentelemetry.propagators.textmap import TextMapPropagator

__all__ = ["OpenTelemetryHook"]

_Headers: TypeAlias = Mapping[str, object] | Iterable[tuple[str, object]] | None


class OpenTelemetryHook:
    """Stores the writer's trace context in each record, and makes a span for each attempt.

    Pass it as `Outbox(hooks=[...])`, and to any `Writer(hooks=[...])` of your own. It needs the
    extra `opentelemetry`.

    Args:
        tracer_provider: Makes the spans. The default is the global provider.
        system: The spans' `messaging.system`, such as "kafka".
        propagator: Turns the context into headers. The default is the global propagator, but
            baggage is not stored, because it would reach every receiver.
    """

    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None = None,
        *,
        system: str = "aioutbox",
        propagator: TextMapPropagator | None = None,
    ) -> None:
        self._tracer = trace.get_tracer("aioutbox", tracer_provider=tracer_provider)
        self._system = system
        self._own_propagator = propagator

    def write_headers(self) -> dict[str, str]:
        """Return the current trace context as headers. Writers call this for each write."""
        headers: dict[str, str] = {}
        # Baggage often names users, and a record's headers may go to a stranger's webhook.
        self._propagator.inject(headers, None if self._own_propagator else baggage.clear())
        return headers

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.Delivered():
                for attempt in event:
                    self._add_send_span(attempt, event)
            case events.Retrying() | events.Failed() | events.Discarded():
                self._add_send_span(event.attempt, event)

    def process(self, topic: str, headers: _Headers) -> AbstractContextManager[trace.Span]:
        """Continue the writer's trace in a consumer. Handle the message inside this `with` block.

        `headers` is a mapping or pairs, with text or bytes values, as the broker's client has them.
        """
        carrier = _carrier(headers)
        return self._processing(topic, carrier, carrier.get("aioutbox-id"), quotes_errors=True)

    def around_handler(self, topic: str, record: Delivery) -> AbstractContextManager[trace.Span]:
        """`Handlers` calls this, so that the writer's trace continues in each handler."""
        # A handler's error may quote the payload. The send span has its text without the payload.
        return self._processing(
            topic, _carrier(record.headers), str(record.id), quotes_errors=False
        )

    @contextmanager
    def _processing(
        self, topic: str, carrier: Mapping[str, str], id: str | None, *, quotes_errors: bool
    ) -> Iterator[trace.Span]:
        written_in = self._written_in(carrier)
        attributes = self._attributes("process", topic, id)
        # A span that the consumer already has open stays reachable, although it is not the parent.
        links = _links(written_in, context.get_current())
        token = context.attach(written_in)
        try:
            with self._tracer.start_as_current_span(
                f"process {topic}",
                kind=trace.SpanKind.CONSUMER,
                attributes=attributes,
                links=links,
                record_exception=quotes_errors,
                set_status_on_exception=quotes_errors,
            ) as span:
                try:
                    yield span
                except Exception as error:
                    if not isinstance(error, Discard):
                        span.set_attribute("error.type", type(error).__name__)
                        span.set_status(trace.StatusCode.ERROR)
                    raise
        finally:
            context.detach(token)

    @property
    def _propagator(self) -> TextMapPropagator:
        return self._own_propagator or propagate.get_global_textmap()

    def _written_in(self, carrier: Mapping[str, str]) -> context.Context:
        # From an empty context: a record with no trace must not join the span that is open here.
        return self._propagator.extract(carrier, context.Context())

    def _attributes(self, operation: str, topic: str, id: str | None) -> dict[str, str | int]:
        return {
            "messaging.system": self._system,
            "messaging.operation.name": operation,
            "messaging.operation.type": operation,
            "messaging.destination.name": topic,
            **({"messaging.message.id": id} if id else {}),
        }

    def _add_send_span(self, attempt: events.Attempt, outcome: events.Event) -> None:
        record = attempt.record
        written_in = self._written_in(_carrier(record.headers))
        attributes = self._attributes("send", attempt.topic, str(record.id))
        attributes |= {"aioutbox.attempt": record.attempt, "aioutbox.replay": record.replay}
        if outcome.subscription != DEFAULT_SUBSCRIPTION:
            attributes["aioutbox.subscription"] = outcome.subscription
        start_time = round(attempt.started_at * 1e9)
        span = self._tracer.start_span(
            f"send {attempt.topic}",
            written_in,
            # The conventions keep PRODUCER for a span whose own context goes into the message.
            kind=trace.SpanKind.CLIENT,
            attributes=attributes,
            links=_links(written_in),
            start_time=start_time,
        )
        match outcome:
            case events.Retrying() | events.Failed():
                span.set_attribute("error.type", outcome.error_type)
                span.set_attribute("aioutbox.will_retry", isinstance(outcome, events.Retrying))
                span.set_status(trace.StatusCode.ERROR, outcome.error)
            case events.Discarded():
                span.set_attribute("aioutbox.discarded", outcome.reason)
        span.end(start_time + round(attempt.duration * 1e9))


def _carrier(headers: _Headers) -> dict[str, str]:
    pairs = headers.items() if isinstance(headers, Mapping) else headers or ()
    return {_text(name).lower(): _text(value) for name, value in pairs}


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _links(*contexts: context.Context) -> list[trace.Link]:
    spans = (trace.get_current_span(each).get_span_context() for each in contexts)
    return [trace.Link(span) for span in spans if span.is_valid]
