"""Prometheus metrics from the relay's events."""

import collections
import sys
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from aioutbox import ConfigurationError, events
from aioutbox._extras import needs_extra
from aioutbox._options import count
from aioutbox.telemetry._gauges import GAUGES, Series, readings, subscription_label

with needs_extra("prometheus"):
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge

    from aioutbox.telemetry._histograms import BatchHistogram, batch_histogram

__all__ = ["PrometheusHook"]

_WHOSE = ("outbox", "subscription")
_OTHER = "(other)"
_MAX_ERROR_TYPES = 10
_PUBLISH_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 30)
_LAG_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300, 1800, 14400)


class _Metrics:
    """A registry accepts each name only once, so all hooks on one registry share these metrics."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"aioutbox_{name}", text, (*_WHOSE, *labels), registry=registry)

        def histogram(name: str, text: str, buckets: Sequence[float]) -> BatchHistogram:
            return batch_histogram(f"aioutbox_{name}", text, _WHOSE, buckets, registry)

        def gauge(name: str, text: str, labels: Sequence[str] = ()) -> Gauge:
            # Every worker process reads the same tables, so their readings must not be added up.
            return Gauge(
                f"aioutbox_{name}",
                text,
                ("outbox", *labels),
                registry=registry,
                multiprocess_mode="mostrecent",
            )

        self.delivered = counter("delivered", "Records acknowledged by the broker.", "topic")
        self.retries = counter("retries", "Attempts that will be repeated.", "topic", "error")
        self.failures = counter("failures", "Attempts that failed their record.", "topic", "error")
        self.discarded = counter("discarded", "Records dropped on purpose, unsent.", "topic")
        self.expired = counter("expired", "Records whose time was up before they were sent.")
        self.troubles = counter("relay_errors", "Errors in the relay's own work.", "part")
        self.pruned = counter("pruned", "Delivered records removed after their retention.")
        self.durations = histogram(
            "publish_duration_seconds", "Time in publish, for each attempt.", _PUBLISH_BUCKETS
        )
        self.lags = histogram(
            "delivery_lag_seconds", "Time from the write to the acknowledgement.", _LAG_BUCKETS
        )
        self.backlog = {name: gauge(name, *spec) for name, spec in GAUGES.items()}
        self.backlog_time = gauge("backlog_timestamp_seconds", "When the backlog was last read.")
        self.outboxes: dict[str, _Seen] = collections.defaultdict(_Seen)


class _Seen:
    """The state that all hooks with the same `outbox` label share."""

    def __init__(self) -> None:
        self.topics: set[str] = set()
        self.error_types: set[str] = set()
        self.relays = 0
        self.backlogs: list[dict[Series, float]] = []
        self.shown: set[Series] = set()


_metrics_by_registry: WeakKeyDictionary[CollectorRegistry, _Metrics] = WeakKeyDictionary()


def _bounded(value: str, known: set[str], limit: int) -> str:
    if len(known) < limit:
        known.add(value)
    return value if value in known else _OTHER


class PrometheusHook:
    """Keeps the relay's `aioutbox_*` metrics. Pass it as `Outbox(hooks=[...])`.

    It needs the extra `prometheus`.

    Args:
        registry: The `prometheus_client` registry that holds the metrics.
        outbox: The label that tells outboxes apart. Give each database or schema its own.
        max_topics: This many topics get a label of their own. Later ones count as "(other)".
    """

    wants_backlog = True

    def __init__(
        self,
        registry: CollectorRegistry = REGISTRY,
        *,
        outbox: str = "default",
        max_topics: int = 100,
    ) -> None:
        if not isinstance(registry, CollectorRegistry):
            raise ConfigurationError(
                f"registry is a {type(registry).__name__}. Pass a CollectorRegistry, or leave it "
                "out for the default one."
            )
        if not isinstance(outbox, str) or not outbox:
            raise ConfigurationError("outbox is not a label. Pass a name, such as 'orders'.")
        self._max_topics = count("max_topics", max_topics, least=0, most=sys.maxsize)
        if registry not in _metrics_by_registry:
            _metrics_by_registry[registry] = _Metrics(registry)
        self.registry = registry
        self._metrics = _metrics_by_registry[registry]
        self._outbox = outbox
        self._seen = self._metrics.outboxes[outbox]
        # `labels` is slow enough to matter when a batch holds many topics.
        self._delivered: dict[tuple[str, ...], Counter] = {}

    def __call__(self, event: events.Event) -> None:
        metrics, whose = self._metrics, (self._outbox, subscription_label(event.subscription))
        match event:
            case events.Delivered():
                self._count_deliveries(whose, event)
            case events.Retrying():
                self._count_attempt(metrics.retries, whose, event.attempt, event.error_type)
            case events.Failed():
                self._count_attempt(metrics.failures, whose, event.attempt, event.error_type)
            case events.Discarded():
                self._count_attempt(metrics.discarded, whose, event.attempt)
            case events.Expired():
                metrics.expired.labels(*whose).inc(event.count)
            case events.Backlog():
                self._show_backlog(event)
            case events.Trouble():
                metrics.troubles.labels(*whose, event.part).inc()
            case events.Pruned():
                metrics.pruned.labels(*whose).inc(event.count)
            case events.Started():
                self._seen.relays += 1
                # At zero from the start, so that a rate includes the first observations.
                metrics.durations.observe(whose, ())
                metrics.lags.observe(whose, ())
            case events.Stopped():
                self._seen.relays -= 1

    def _topic_label(self, topic: str) -> str:
        return _bounded(topic, self._seen.topics, self._max_topics)

    def _count_deliveries(self, whose: tuple[str, ...], batch: events.Delivered) -> None:
        self._metrics.durations.observe(whose, batch.durations)
        self._metrics.lags.observe(whose, batch.lags)
        counts: dict[str, int] = collections.defaultdict(int)
        for topic, records in collections.Counter(batch.topics).items():
            counts[self._topic_label(topic)] += records
        for label, records in counts.items():
            if (labels := (*whose, label)) not in self._delivered:
                self._delivered[labels] = self._metrics.delivered.labels(*labels)
            self._delivered[labels].inc(records)

    def _count_attempt(
        self, counter: Counter, whose: tuple[str, ...], attempt: events.Attempt, *error_type: str
    ) -> None:
        errors = (_bounded(name, self._seen.error_types, _MAX_ERROR_TYPES) for name in error_type)
        counter.labels(*whose, self._topic_label(attempt.topic), *errors).inc()
        self._metrics.durations.observe(whose, [attempt.duration])

    def _show_backlog(self, backlog: events.Backlog) -> None:
        # Outboxes that share a label report in turn. A healthy one must not hide a stuck one.
        latest = self._seen.backlogs
        latest.append(readings(backlog, self._topic_label))
        del latest[: -max(self._seen.relays, 1)]
        # A series that has left the backlog goes to zero: multiprocess mode cannot remove one.
        current = set[Series]().union(*latest)
        for series in current | self._seen.shown:
            name, *labels = series
            value = max(report.get(series, 0) for report in latest)
            self._metrics.backlog[name].labels(self._outbox, *labels).set(value)
        self._seen.shown = current
        self._metrics.backlog_time.labels(self._outbox).set_to_current_time()
