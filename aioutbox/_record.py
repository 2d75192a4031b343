"""A record as the application writes it."""

import json
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum
from math import inf
from uuid import UUID

from aioutbox._durations import read_duration
from aioutbox._errors import InvalidRecordError
from aioutbox._options import MAX_SECONDS
from aioutbox._payload import encode_payload

MAX_PAYLOAD_BYTES = 16 * 1024 * 1024
MAX_TOPIC_BYTES = 255
MAX_TENANT_BYTES = 255
MAX_KEY_BYTES = 1024
MAX_HEADERS_BYTES = 64 * 1024
MAX_CONTENT_TYPE_BYTES = 255


class Status(StrEnum):
    """Where a record stands with a subscription.

    It is `PENDING` while it waits, in `PROGRESS` while a relay holds it, and `DONE` once it was
    delivered or dropped. A `FAILED` record holds up its key until someone requeues or skips it.
    """

    PENDING = "pending"
    PROGRESS = "progress"
    DONE = "done"
    FAILED = "failed"


@dataclass(frozen=True, slots=True, init=False)
class Record:
    """An event to publish. A bad value raises `InvalidRecordError` here, before any SQL.

    Topics, tenants, keys and ids are shown to operators and may be logged, so keep secrets and
    personal data out of them. The options can be read back as attributes, with `payload` as bytes.

    Args:
        topic: Where the broker sends the record, in at most 255 bytes.
        payload: Bytes are stored as they are, text as UTF-8, and anything else as JSON. The result
            may have up to 16 MiB.
        id: A UUID or its text. The default is a new, time-ordered UUID. A record whose id is
            already stored is ignored, even if its topic or payload differs. Use `record_id` to
            derive an id from an idempotency key.
        key: Records that share a key are published in the order written, whatever their topics and
            tenants. So a record that fails holds up the rest of its key. At most 1 KiB.
        headers: A mapping of text to text that travels beside the payload, at most 64 KiB in all.
        content_type: The payload's media type, in at most 255 bytes. The default is
            `application/octet-stream` for bytes, `text/plain; charset=utf-8` for text, and
            `application/json` for anything else.
        deliver_at: No publish starts before this time, which must be within 100 years. Pass an
            aware `datetime`, or a `timedelta` or text such as "2h", which counts from the write on
            the database's clock. A time that has passed means now. You cannot combine it with
            `key`.
        tenant: Whose record it is, in at most 255 bytes. Tenants take turns, so that one tenant's
            backlog does not delay the others.
        expires_at: No publish starts after this time. It takes the same values as `deliver_at`.

    In a JSON payload, Python's other types are converted like this:

    - A mapping or a dataclass becomes an object. A pydantic model or dataclass becomes what
      pydantic dumps, under the fields' aliases.
    - A `UUID` or `Decimal` becomes text, and an `Enum` becomes its value. A `datetime`, `date`,
      `time` or `timedelta` becomes ISO 8601 text, such as `PT90S`. These can all be keys too.
    - NaN and the infinities are refused. So is a `SecretStr` or another of pydantic's secrets,
      unless its model excludes or reveals it, because only the mask would be sent.
    """

    topic: str
    payload: bytes = field(repr=False)
    id: UUID
    key: str | None
    headers: Mapping[str, str] = field(repr=False, hash=False)
    content_type: str
    deliver_at: datetime | timedelta | None
    tenant: str | None
    expires_at: datetime | timedelta | None

    def __init__(
        self,
        topic: str,
        payload: object,
        *,
        id: UUID | str | None = None,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
        content_type: str | None = None,
        deliver_at: datetime | timedelta | str | None = None,
        tenant: str | None = None,
        expires_at: datetime | timedelta | str | None = None,
    ) -> None:
        check_text("topic", topic, MAX_TOPIC_BYTES)
        if tenant is not None:
            check_text("tenant", tenant, MAX_TENANT_BYTES)
        if key is not None:
            check_text("key", key, MAX_KEY_BYTES)
        if content_type is not None:
            check_text("content_type", content_type, MAX_CONTENT_TYPE_BYTES)
        if deliver_at is not None or expires_at is not None:
            deliver_at = _parse_if_text("deliver_at", deliver_at)
            expires_at = _parse_if_text("expires_at", expires_at)
            _check_times(deliver_at, expires_at, key)
        data, implied_type = encode_payload(payload)
        if len(data) > MAX_PAYLOAD_BYTES:
            raise InvalidRecordError(
                f"The payload is {len(data):,} bytes, over the limit of 16 MiB. "
                "Store it elsewhere and send a reference."
            )
        fill = object.__setattr__
        fill(self, "topic", topic)
        fill(self, "payload", data)
        fill(self, "id", _time_ordered_id() if id is None else parse_id(id))
        fill(self, "key", key)
        fill(self, "headers", {} if headers is None else checked_headers(headers))
        fill(self, "content_type", content_type or implied_type)
        fill(self, "deliver_at", deliver_at)
        fill(self, "tenant", tenant)
        fill(self, "expires_at", expires_at)


def parse_id(value: object) -> UUID:
    if isinstance(value, UUID):
        return value
    # Some brokers hand headers over as bytes.
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    try:
        return UUID(text.strip().lower())
    except ValueError:
        raise InvalidRecordError(
            f"The id {value!r:.60} is not a UUID. Pass a UUID or its text; "
            "record_id() derives one from any text."
        ) from None


def check_text(name: str, value: object, limit: int, *, allow_empty: bool = False) -> None:
    """Refuse what PostgreSQL cannot store as text. Errors never quote the value."""
    if not isinstance(value, str):
        problem = f"is a {type(value).__name__}, not text. Convert it with str()"
    elif not value and not allow_empty:
        problem = "is empty. Pass at least one character"
    elif "\0" in value:
        problem = "holds a NUL character, which PostgreSQL cannot store. Remove it"
    else:
        try:
            if len(value) <= limit and (value.isascii() or len(value.encode()) <= limit):
                return
            problem = f"is over the limit of {limit:,} bytes. Shorten it"
        except UnicodeEncodeError:
            problem = "holds a lone surrogate, which is not UTF-8. Remove it"
    raise InvalidRecordError(f"The {name} {problem}.")


encode_headers = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def headers_size(headers: Mapping[str, str]) -> int:
    return sum(len(name.encode()) + len(value.encode()) for name, value in headers.items())


def checked_headers(headers: object) -> dict[str, str]:
    if not isinstance(headers, Mapping):
        raise InvalidRecordError(
            f"The headers are a {type(headers).__name__}. Pass a mapping of text to text."
        )
    for name, value in headers.items():
        check_text("name of a header", name, MAX_HEADERS_BYTES)
        check_text(f"value of header {name!r:.60}", value, MAX_HEADERS_BYTES, allow_empty=True)
    if headers_size(headers) > MAX_HEADERS_BYTES:
        raise InvalidRecordError(
            "The headers are over the limit of 64 KiB. Move the bulk into the payload."
        )
    return dict(headers)


def _parse_if_text(
    name: str, when: datetime | timedelta | str | None
) -> datetime | timedelta | None:
    if not isinstance(when, str):
        return when
    # A huge duration would overflow `timedelta`. Capped like this, `_check_times` still refuses it.
    return timedelta(seconds=min(read_duration(name, when, InvalidRecordError), 2 * MAX_SECONDS))


def _check_times(deliver_at: object, expires_at: object, key: str | None) -> None:
    if deliver_at is not None and key is not None:
        raise InvalidRecordError(
            "deliver_at cannot be combined with a key: it would stall the key or break its "
            "order. Drop one of the two."
        )
    due = -inf if deliver_at is None else _seconds_until("deliver_at", deliver_at)
    expiry = inf if expires_at is None else _seconds_until("expires_at", expires_at)
    if isinstance(expires_at, timedelta) and expiry <= due:
        raise InvalidRecordError(
            "The record would expire before it is due: expires_at counts from the write, not "
            "from deliver_at. Add the delay to it, or pass a datetime."
        )


def _seconds_until(name: str, when: object) -> float:
    if isinstance(when, timedelta):
        distance = when.total_seconds()
    elif not isinstance(when, datetime):
        raise InvalidRecordError(
            f"{name} has the type {type(when).__name__}. Pass an aware datetime, a timedelta, or "
            'text with a unit, such as "30s".'
        )
    elif when.utcoffset() is None:
        raise InvalidRecordError(
            f"{name} is a naive datetime, so its time zone is unknown. "
            "Give it one, as in datetime.now(UTC), or pass a timedelta."
        )
    else:
        distance = when.timestamp() - time.time()
    if abs(distance) > MAX_SECONDS:
        raise InvalidRecordError(f"{name} is more than 100 years away. Pass a nearer time.")
    return distance


def _time_ordered_id() -> UUID:
    """A version 7 UUID whose first 12 spare bits are the fraction of the millisecond."""
    millis, nanos = divmod(time.time_ns(), 1_000_000)
    high = millis << 16 | 0x7000 | nanos * 4096 // 1_000_000
    return UUID(int=high << 64 | 1 << 63 | int.from_bytes(os.urandom(8)) >> 2)
