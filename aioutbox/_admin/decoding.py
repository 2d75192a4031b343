"""Builds results from the store's JSON."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeAlias
from uuid import UUID

from aioutbox._admin.filters import Selection
from aioutbox._admin.health import Pause
from aioutbox._admin.results import (
    DeliveryInfo,
    FailureGroup,
    HistoryEntry,
    Outcome,
    Reason,
    RecordInfo,
    RelayInfo,
    StoredRecord,
    Throughput,
)
from aioutbox._record import Status

Json: TypeAlias = dict[str, Any]

_TIMES = {"at", "now", "since", "lease_until", "rest_until"}
_PARSERS: dict[str, Any] = {
    **dict.fromkeys(("id", "example", "blocker"), UUID),
    **dict.fromkeys(("kind", "trouble"), Reason),
    "status": Status,
    "outcome": lambda text: text if text in ("failed", "throttled") else Outcome(text),
}
_WORST_FIRST = (Status.FAILED, Status.PENDING, Status.PROGRESS, Status.DONE)


@dataclass(frozen=True, slots=True)
class FlowCondition:
    pause: Pause | None
    relays: int
    filling: bool
    trouble: Reason | None
    since: datetime | None
    error: str | None
    rest_until: datetime | None


@dataclass(frozen=True, slots=True)
class Situation:
    """The facts from which `why` explains one delivery. A done delivery has only three of them."""

    record: RecordInfo
    now: datetime
    is_wanted: bool
    """Its subscription still exists and takes its topic."""
    flow: FlowCondition | None = None
    ahead: int = 0
    blocker: UUID | None = None
    scheduled: bool = False
    lease_until: datetime | None = None
    holder: str | None = None
    deaths: int = 0


def typed(fields: Json) -> Json:
    return {name: _typed_value(name, value) for name, value in fields.items()}


def _typed_value(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if name in _TIMES or name.endswith("_at"):
        try:
            return datetime.fromisoformat(value).astimezone(UTC)
        except (ValueError, OverflowError):  # Such as 'infinity', in a row edited by hand.
            return datetime.max.replace(tzinfo=UTC)
    return _PARSERS.get(name, str)(value)


def _views(fields: Json) -> list[Json]:
    """The record's fields as each of its deliveries has them, the worst off first."""
    each = [typed(delivery) for delivery in fields["deliveries"]]
    common = typed(fields) | {"deliveries": tuple(DeliveryInfo(**one) for one in each)}
    each.sort(
        key=lambda one: (
            _WORST_FIRST.index(one["status"]),
            one["outcome"] is Outcome.DELIVERED,
            not one["attempts"],
        )
    )
    return [common | one for one in each]


def record_info(fields: Json, asked: Selection) -> RecordInfo:
    """The record, with the fields of the delivery that fits the search best."""

    def misfit(view: Json) -> tuple[bool, ...]:
        return (
            asked.subscription not in (None, view["subscription"]),
            asked.status not in (None, view["status"]),
            view["outcome"] not in (asked.outcomes or [view["outcome"]]),
        )

    return RecordInfo(**min(_views(fields), key=misfit))


def stored_record(
    fields: Json, history: list[Json], headers: str | None, payload: bytes
) -> StoredRecord:
    # A row that was inserted by hand can hold any JSON, and people need to see just such a row.
    found = json.loads(headers or "{}")
    pairs = found.items() if isinstance(found, dict) else [("", headers)]
    return StoredRecord(
        **_views(fields)[0],
        headers={name: str(value) for name, value in pairs},
        payload=payload,
        history=tuple(HistoryEntry(**typed(entry)) for entry in history),
    )


def pause(fields: Json) -> Pause:
    return Pause(**typed(fields))


def flow_condition(fields: Json) -> FlowCondition:
    return FlowCondition(**typed(fields | {"pause": fields["pause"] and pause(fields["pause"])}))


def situations(fields: Json) -> list[Situation]:
    """A situation for each of the record's deliveries, the worst off first."""
    now = typed(fields)["now"]
    waits = {
        wait.pop("subscription"): typed(wait | {"flow": flow_condition(wait["flow"])})
        for wait in fields["waits"]
    }
    return [
        Situation(
            RecordInfo(**view),
            now,
            view["subscription"] not in fields["unwanted"],
            **waits.get(view["subscription"], {}),
        )
        for view in _views(fields["record"])
    ]


def relay_info(fields: Json) -> RelayInfo:
    return RelayInfo(**typed(fields))


def failure_group(fields: Json) -> FailureGroup:
    lists = {name: tuple(fields[name]) for name in ("topics", "subscriptions")}
    return FailureGroup(**typed(fields | lists))


def throughput(fields: Json, step: float) -> Throughput:
    count = int(fields["count"])
    return Throughput(typed(fields)["at"], count, count / step)
