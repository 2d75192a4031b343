"""The records of a run, and the check that they all arrived."""

import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass

# Every payload starts with its record's number and its key's number (0 for none).
LABEL = struct.Struct(">II")
PAYLOAD_BYTES = 250
TOPIC = "bench"
HEADERS = (
    '{"traceparent":"00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",'
    '"tenant":"north","type":"order.created","version":"3"}'
)
# Random, so that PostgreSQL cannot compress large payloads away.
_FILLER = os.urandom(256 * 1024)

# Each contender's seeding statement goes on from this one. A key drawn as (keys + 1) ^ uniform
# follows Zipf's law with exponent 1; the golden ratio supplies uniform values that repeat exactly.
_ROWS = """
WITH source AS (
    SELECT n,
           CASE WHEN $5::int > 1 THEN $4::text || '.' || n % $5 ELSE $4 END AS topic,
           'key-' || nullif(k, 0) AS key,
           int4send(n) || int4send(k) || $3::bytea AS payload,
           $8::text AS headers
    FROM generate_series($1::int, $2::int) AS n,
         LATERAL (SELECT CASE
             WHEN $6::int = 0 THEN 0
             WHEN $7::bool THEN floor(($6 + 1) ^ (n * 0.6180339887 % 1)::float8)::int
             ELSE 1 + n % $6 END) AS drawn (k)
)
"""


@dataclass(frozen=True)
class Workload:
    count: int
    payload_bytes: int = PAYLOAD_BYTES
    keys: int = 0
    zipf: bool = False
    topic: str = TOPIC
    topics: int = 1
    headers: bool = False
    first: int = 1

    @property
    def numbers(self) -> range:
        return range(self.first, self.first + self.count)

    def topic_names(self) -> list[str]:
        return (
            [f"{self.topic}.{n}" for n in range(self.topics)] if self.topics > 1 else [self.topic]
        )

    def statement(self, insert: str) -> tuple[str, list[object]]:
        """SQL and arguments that run `insert` over `source (n, topic, key, payload, headers)`."""
        return _ROWS + insert, [
            self.numbers[0],
            self.numbers[-1],
            _FILLER[: self.payload_bytes - LABEL.size],
            self.topic,
            self.topics,
            self.keys,
            self.zipf,
            HEADERS if self.headers else None,
        ]


def make_payload(number: int, key: int = 0) -> bytes:
    return LABEL.pack(number, key) + _FILLER[: PAYLOAD_BYTES - LABEL.size]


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
