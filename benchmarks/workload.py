"""The records of a run, and the check that they all arrived."""

import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

# Every payload starts with its record's number and its key's number (0 for none).
LABEL = struct.Struct(">II")
PAYLOAD_BYTES = 250
TOPIC = "bench"
HEADERS = {
    "traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
    "tenant": "north",
    "type": "order.created",
    "version": "3",
}
# Random, so that PostgreSQL cannot compress large payloads away.
_FILLER = os.urandom(256 * 1024)


def _draw(number: int, choices: int, zipf: bool, step: float) -> int:
    """In turn, or by Zipf's law. An irrational step gives uniform values that repeat exactly."""
    return int((choices + 1) ** (number * step % 1)) - 1 if zipf else number % choices


@dataclass(frozen=True)
class Workload:
    count: int = 0
    payload_bytes: int = PAYLOAD_BYTES
    keys: int = 0
    zipf_keys: bool = False
    topic: str = TOPIC
    topics: int = 1
    zipf_topics: bool = False
    """A record's topic is then independent of its key, so every key crosses topics."""
    tenant: str = "tenant"
    tenants: int = 0
    headers: bool = False
    deliver_at: timedelta | None = None
    expires_at: datetime | None = None
    first: int = 1
    as_json: bool = False
    """Its payloads are small orders of the same size, with the label as two fields."""

    @property
    def numbers(self) -> range:
        return range(self.first, self.first + self.count)

    def topic_names(self) -> list[str]:
        return (
            [f"{self.topic}.{n}" for n in range(self.topics)] if self.topics > 1 else [self.topic]
        )

    def entry(self, number: int) -> tuple[str, str | None, str | None, bytes]:
        """The record's topic, tenant, key and payload."""
        topic = self.topic
        if self.topics > 1:
            topic = f"{topic}.{_draw(number, self.topics, self.zipf_topics, 0.4142135624)}"
        key = self.keys and 1 + _draw(number, self.keys, self.zipf_keys, 0.6180339887)
        return (
            topic,
            f"{self.tenant}-{number % self.tenants}" if self.tenants else None,
            f"{self.topic}-{key}" if key else None,
            (make_order if self.as_json else make_payload)(number, key, self.payload_bytes),
        )


def make_payload(number: int, key: int = 0, size: int = PAYLOAD_BYTES) -> bytes:
    return LABEL.pack(number, key) + _FILLER[: size - LABEL.size]


def make_order(number: int, key: int, size: int) -> bytes:
    fields = b'{"number":%d,"key":%d,"email":"ann@example.com","paid":true,"note":"' % (number, key)
    return fields.ljust(size - 2, b"x") + b'"}'


class WrongResultError(Exception):
    """A run lost, invented or reordered records, so its speed means nothing."""


def check_arrivals(labels: Iterable[tuple[int, int]], expected: range) -> None:
    """Raise unless exactly the expected records arrived, each key's first arrivals in order."""
    arrived = bytearray(len(expected))
    latest: dict[int, int] = {}
    for number, key in labels:
        if number not in expected:
            raise WrongResultError(f"Record {number} arrived, but was not expected.")
        if key and not arrived[number - expected.start]:
            if number < latest.get(key, 0):
                raise WrongResultError(f"Record {number} arrived after {latest[key]} of its key.")
            latest[key] = number
        arrived[number - expected.start] = 1
    if lost := arrived.count(0):
        raise WrongResultError(f"{lost:,} of {len(expected):,} records never arrived.")
