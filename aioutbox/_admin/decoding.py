"""Builds results from the store's JSON."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeAlias
from uuid import UUID

from aioutbox._admin.results import (
    BlockedKey,
    FailureGroup,
    RecordInfo,
    RelayInfo,
    Stats,
    StoredRecord,
    Throughput,
    TopicStats,
)
from aioutbox._record import Status

Json: TypeAlias = dict[str, Any]

_TIMES = {"at", "now", "lease_until"}
_IDS = {"id", "example", "blocker"}


@dataclass(frozen=True, slots=True)
class Situation:
    """The facts from which `why` explains a record."""

    record: RecordInfo
    now: datetime
    ahead: int
    blocker: UUID | None
    scheduled: bool | None
    lease_until: datetime | None
    holder: str | None
    relays: int
    paused_at: datetime | None
    down_at: datetime | None
    unrouted: bool
    last_error: str | None
    """The topic's."""


def _typed(fields: Json) -> Json:
    return {name: _typed_value(name, value) for name, value in fields.items()}


def _typed_value(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if name in _TIMES or name.endswith("_at"):
        try:
            return datetime.fromisoformat(value).astimezone(UTC)
        except (ValueError, OverflowError):  # Such as 'infinity', in a row edited by hand.
            return datetime.max.replace(tzinfo=UTC)
    return UUID(value) if name in _IDS else Status(value) if name == "status" else value


def record_info(fields: Json) -> RecordInfo:
    return RecordInfo(**_typed(fields))


def stored_record(fields: Json, headers: str | None, payload: bytes) -> StoredRecord:
    # A row that was put in by hand can hold any JSON, and is the one that people will look at.
    found = json.loads(headers or "{}")
    pairs = found.items() if isinstance(found, dict) else [("", headers)]
    return StoredRecord(
        **_typed(fields), headers={name: str(value) for name, value in pairs}, payload=payload
    )


def situation(fields: Json) -> Situation:
    record, topic = record_info(fields.pop("record")), fields.pop("topic")
    return Situation(record, **_typed(fields | topic))


def _counts(fields: Json) -> Json:
    age = fields["oldest_pending_age"]
    counts = {name: int(fields[name]) for name in ("pending", "progress", "failed", "scheduled")}
    return counts | {"oldest_pending_age": None if age is None else float(age)}


def stats(fields: Json) -> Stats:
    return Stats(
        **_counts(fields),
        estimated=fields["estimated"],
        topics=tuple(
            TopicStats(
                **_counts(topic["counts"]),
                **_typed(topic["condition"]),
                topic=topic["counts"]["topic"],
            )
            for topic in fields["topics"]
        ),
        blocked_keys=tuple(
            BlockedKey(key["blocker"]["key"] or "", record_info(key["blocker"]), key["waiting"])
            for key in fields["blocked_keys"]
            if key["blocker"]
        ),
    )


def relay_info(fields: Json) -> RelayInfo:
    return RelayInfo(**_typed(fields))


def failure_group(fields: Json) -> FailureGroup:
    return FailureGroup(**_typed(fields | {"topics": tuple(fields["topics"])}))


def throughput(fields: Json, step: float) -> Throughput:
    count = int(fields["count"])
    return Throughput(_typed(fields)["at"], count, count / step)
