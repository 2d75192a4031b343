"""The gauges, and the value of each of their series in a `Backlog`."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from aioutbox._topics import DEFAULT_SUBSCRIPTION
from aioutbox.events import Backlog

Series: TypeAlias = tuple[str, ...]
"""A gauge's name, then the values of its labels."""


class GaugeSpec(NamedTuple):
    text: str
    labels: tuple[str, ...] = ()


_BY_TOPIC = ("subscription", "topic")
GAUGES = {
    "pending_records": GaugeSpec("Records that wait to be published."),
    "progress_records": GaugeSpec("Records that a relay holds."),
    "failed_records": GaugeSpec("Failed records, which wait for a requeue or a skip."),
    "oldest_pending_age_seconds": GaugeSpec("Age of the oldest pending record."),
    "topics_down": GaugeSpec("Topics that are down, and only probed."),
    "lateness_seconds": GaugeSpec("The longest wait that counts as late.", ("subscription",)),
    "topic_lateness_seconds": GaugeSpec("The topic's longest wait that is late.", _BY_TOPIC),
    "topic_pending_records": GaugeSpec("The topic's records that wait.", _BY_TOPIC),
    "topic_failed_records": GaugeSpec("The topic's failed records.", _BY_TOPIC),
    "topic_failing": GaugeSpec("1 while a fault stops the whole topic.", _BY_TOPIC),
    "topic_paused": GaugeSpec("1 while the topic is paused.", _BY_TOPIC),
    "topic_troubled_tenants": GaugeSpec("Tenants for whom the topic does not flow.", _BY_TOPIC),
}


def subscription_label(name: str | None) -> str:
    """The default subscription gets an empty label, which Prometheus drops."""
    return "(none)" if name is None else "" if name == DEFAULT_SUBSCRIPTION else name


def readings(backlog: Backlog, topic_label: Callable[[str], str]) -> dict[Series, float]:
    """Topics that share a label add up, and the longest of their waits counts."""
    found: dict[Series, float] = {}
    for series, value in _each(backlog, topic_label):
        earlier = found.get(series, 0)
        found[series] = max(earlier, value) if series[0].endswith("_seconds") else earlier + value
    return found


def _each(backlog: Backlog, topic_label: Callable[[str], str]) -> Iterator[tuple[Series, float]]:
    yield ("pending_records",), backlog.pending
    yield ("progress_records",), backlog.progress
    yield ("failed_records",), backlog.failed
    yield ("oldest_pending_age_seconds",), backlog.oldest_pending_age
    yield ("topics_down",), backlog.topics_down
    for name, seconds in backlog.lateness.items():
        yield ("lateness_seconds", subscription_label(name)), seconds
    for one in backlog.topics:
        labels = subscription_label(one.subscription), topic_label(one.topic)
        yield ("topic_lateness_seconds", *labels), one.lateness
        yield ("topic_pending_records", *labels), one.pending
        yield ("topic_failed_records", *labels), one.failed
        yield ("topic_failing", *labels), one.condition not in ("ok", "paused", "throttled")
        yield ("topic_paused", *labels), one.condition == "paused"
        yield ("topic_troubled_tenants", *labels), one.troubled_tenants
