"""Prometheus histograms that take a batch of values at a time.

Clocks that disagree can give a negative value. It counts as zero, because a sum must never fall.
"""

import os
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from math import inf
from typing import Protocol

from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector


class BatchHistogram(Protocol):
    def observe(self, labels: tuple[str, ...], values: Sequence[float]) -> None: ...


def batch_histogram(
    name: str,
    text: str,
    label_names: Sequence[str],
    buckets: Sequence[float],
    registry: CollectorRegistry,
) -> BatchHistogram:
    # In multiprocess mode a scrape reads the client's files, which no collector can write.
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        return _OneByOne(Histogram(name, text, label_names, registry=registry, buckets=buckets))
    collector = _ByBucket(name, text, label_names, buckets)
    registry.register(collector)
    return collector


class _ByBucket(Collector):
    """Sorts each batch into its buckets, because the client's `observe` is slow for each value."""

    def __init__(
        self, name: str, text: str, label_names: Sequence[str], buckets: Sequence[float]
    ) -> None:
        self._name = name
        self._text = text
        self._label_names = label_names
        self._bounds = (*buckets, inf)
        self._bound_labels = (*(str(float(bound)) for bound in buckets), "+Inf")
        self._counts: dict[tuple[str, ...], list[int]] = {}
        """How many values were at or below each bound."""
        self._sums: dict[tuple[str, ...], float] = {}
        self._lock = threading.Lock()  # A scrape may run in another thread.

    def observe(self, labels: tuple[str, ...], values: Sequence[float]) -> None:
        ordered = sorted(values)
        total = sum(ordered[bisect_left(ordered, 0.0) :])
        with self._lock:
            counts = self._counts.setdefault(labels, [0] * len(self._bounds))
            for bucket, bound in enumerate(self._bounds):
                counts[bucket] += bisect_right(ordered, bound)
            self._sums[labels] = self._sums.get(labels, 0.0) + total

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._text, labels=self._label_names)
        with self._lock:
            for labels, counts in self._counts.items():
                buckets = zip(self._bound_labels, counts, strict=True)
                family.add_metric(labels, list(buckets), self._sums[labels])
        yield family

    describe = collect


class _OneByOne:
    def __init__(self, histogram: Histogram) -> None:
        self._histogram = histogram

    def observe(self, labels: tuple[str, ...], values: Sequence[float]) -> None:
        observe = self._histogram.labels(*labels).observe
        for value in values:
            observe(max(value, 0.0))
