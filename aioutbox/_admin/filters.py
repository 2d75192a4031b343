"""Which records a call is about."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime, time, timedelta
from typing import Any, Self, TypedDict
from uuid import UUID

from aioutbox._admin.results import Outcome
from aioutbox._admin.times import Moment, is_whole_day, moment, spell_time
from aioutbox._errors import ConfigurationError, InvalidRecordError
from aioutbox._record import (
    MAX_KEY_BYTES,
    MAX_TENANT_BYTES,
    MAX_TOPIC_BYTES,
    Status,
    check_text,
    parse_id,
)

_TEXT_LIMITS = {
    "topic": MAX_TOPIC_BYTES,
    "tenant": MAX_TENANT_BYTES,
    "key": MAX_KEY_BYTES,
    "subscription": 255,
    "error": 4096,
}
_REPLAYED_IN_BULK = (Outcome.DELIVERED, Outcome.SKIPPED, Outcome.DISCARDED, Outcome.EXPIRED)
_STATUS_SPELLINGS = {status.value: status for status in Status} | {
    "delivered": Status.DONE,
    "inprogress": Status.PROGRESS,
}


class Filters(TypedDict, total=False):
    """The filters that calls of `Admin` take as keywords. A record must match all that are given.

    None is the same as leaving a filter out. Spaces around a topic, tenant or key are dropped,
    unless some record has them.

    A time is an aware `datetime`, a `date`, a `timedelta` that means so long ago, or text such as
    "2h", "1h 30m ago", "14:30", "yesterday 22:00", "2026-03-01" or "2026-03-01T14:30Z". Ages,
    "now" and "today" follow the database's clock. Text with no zone is in this machine's zone.
    Text with two meanings, such as "03/01/2026", "7" or "1M", is refused.
    """

    status: Status | str | None
    """A `Status`, or its name in any letter case."""
    topic: str | None
    """A topic, or a pattern as in `Router`, such as "orders.*"."""
    tenant: str | None
    """The exact name of a tenant."""
    key: str | None
    """The exact text of a key."""
    subscription: str | None
    """The other filters then look only at this subscription's deliveries. Without it, a record has
    a status if any of its deliveries has it, but is done only if all are."""
    since: Moment | None
    """The record was written at or after this time."""
    until: Moment | None
    """The record was written before this time. If this is the same day as `since`, it means the end
    of that day."""
    error: str | None
    """The `code` of a `FailureGroup`, or the whole text of one of its errors. No done record
    matches."""
    skipped: str | None
    """Whether skipped records match: "only", "include" or "exclude". The last two need
    `status="done"`. By default, reads include skipped records and a replay excludes them."""
    outcome: Outcome | str | None
    """The record is done, with this `Outcome`."""


@dataclass(frozen=True, slots=True)
class Selection:
    """Filters that have been checked."""

    status: Status | None = None
    topic: str | None = None
    key: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    error: str | None = None
    skipped: str | None = None
    tenant: str | None = None
    subscription: str | None = None
    outcome: Outcome | None = None
    to_replay: bool = False
    """Leave out the records that are cancelled, erased or past their `expires_at`."""

    @classmethod
    def of(cls, filters: Filters, now: datetime | None = None) -> Self:
        """Check the filters. `now` is the database's time, which `since` and `until` need."""
        # A misspelt filter must not widen a change.
        if unknown := filters.keys() - Filters.__optional_keys__:
            raise TypeError(
                f"{min(unknown)!r} is not a filter. "
                f"Use {', '.join(sorted(Filters.__optional_keys__))}."
            )
        texts: dict[str, Any] = {name: filters.get(name) for name in _TEXT_LIMITS}
        for name, text in texts.items():
            if text is not None:
                check_text(name, text, _TEXT_LIMITS[name])
        given = filters.get("status")
        status = None if given is None else _parse_status(given)
        skipped = _parse_skipped(filters.get("skipped"), status)
        outcome = _parse_outcome(filters.get("outcome"), status, skipped)
        if texts["error"] and (skipped or outcome or status is Status.DONE):
            raise ConfigurationError(
                "error chooses among undelivered records, so no done one can match. Leave it out, "
                "and choose by topic or time."
            )
        since, until = _parse_period(filters.get("since"), filters.get("until"), now)
        return cls(
            Status.DONE if skipped or outcome else status,
            **texts,
            since=since,
            until=until,
            skipped=skipped,
            outcome=outcome,
        )

    def for_a_change(self, *, beside_ids: bool = False) -> Self:
        """Add a change's cautious defaults: only failed records, and no replay of skipped ones."""
        if self.outcome and self.outcome not in _REPLAYED_IN_BULK:
            raise ConfigurationError(
                f"A change by filters never takes {self.outcome} records. "
                + (
                    "Their content is gone."
                    if self.outcome is Outcome.ERASED
                    else "Name their ids, with no filter."
                )
            )
        if beside_ids:
            # A status and a subscription only say which delivery is meant. With no other filter,
            # the id still sends a record that has expired.
            of_the_delivery = Selection(self.status, subscription=self.subscription)
            return replace(self, to_replay=self != of_the_delivery)
        if self.status is Status.DONE:
            skipped = self.skipped or (None if self.outcome else "exclude")
            return replace(self, skipped=skipped, to_replay=True)
        return replace(self, status=self.status or Status.FAILED)

    @property
    def outcomes(self) -> tuple[Outcome, ...] | None:
        """The outcomes that match, or None if the outcome does not matter."""
        if self.outcome or self.skipped == "only":
            return (self.outcome or Outcome.SKIPPED,)
        if not self.to_replay and self.skipped != "exclude":
            return None
        possible = _REPLAYED_IN_BULK if self.to_replay else Outcome
        return tuple(o for o in possible if o is not Outcome.SKIPPED or self.skipped != "exclude")


def _parse_period(
    since: object, until: object, now: datetime | None
) -> tuple[datetime | None, datetime | None]:
    if since is None and until is None:
        return None, None
    assert now is not None
    start = None if since is None else moment("since", since, now)
    end = None if until is None else moment("until", until, now)
    if start is None or end is None or start < end:
        return start, end
    if is_whole_day(until) and start - end < timedelta(days=1):
        # Adding 36 hours lands in the next day, even when the clocks change.
        in_next_day = (end + timedelta(hours=36)).astimezone()
        is_local = end.astimezone().time() == time()
        next_day = moment("until", in_next_day.date(), now)
        return start, next_day if is_local else end + timedelta(days=1)
    if start == end:
        raise ConfigurationError(
            f"since and until are both {spell_time(start)}, so nothing can match. Make until later."
        )
    raise ConfigurationError(
        f"since ({spell_time(start)}) is later than until ({spell_time(end)}), "
        "so nothing can match. Swap them."
    )


def _parse_outcome(value: object, status: Status | None, skipped: str | None) -> Outcome | None:
    if value is None:
        return None
    spelling = str(value).strip().lower().removeprefix("outcome.").replace("canceled", "cancelled")
    if spelling not in [*Outcome]:
        raise ConfigurationError(
            f"outcome={value!r:.60} is not an outcome. Use {', '.join(Outcome)}."
        )
    if skipped or status not in (None, Status.DONE):
        raise ConfigurationError(
            "outcome chooses among done records. Give it without skipped, and with no other status."
        )
    return Outcome(spelling)


def _parse_status(value: object) -> Status:
    spelling = re.sub(r"^status\.|[\s_-]", "", str(value).lower())
    if spelling not in _STATUS_SPELLINGS:
        raise ConfigurationError(f"status={value!r:.60} is not a status. Use {', '.join(Status)}.")
    return _STATUS_SPELLINGS[spelling]


def _parse_skipped(value: object, status: Status | None) -> str | None:
    if value is None:
        return None
    choice = str(value).strip().lower()
    if choice not in ("only", "include", "exclude"):
        raise ConfigurationError(
            f"skipped={value!r:.60} is not a choice. Use only, include or exclude."
        )
    # Without a status, "include" could be read as failed and skipped ones, and would replay all.
    if status is not Status.DONE and (status or choice != "only"):
        raise ConfigurationError(
            f"skipped={choice!r} chooses among done records. Give the status done with it."
        )
    return choice


def record_id(value: object) -> UUID:
    """Read an id, even if it was pasted from a log or from JSON with its quotes or a comma."""
    try:
        return parse_id(value.strip(" \t\r\n\"',.") if isinstance(value, str) else value)
    except InvalidRecordError:
        several = isinstance(value, Iterable) and not isinstance(value, str | bytes)
        raise InvalidRecordError(
            f"{value!r:.60} is not a record's id. "
            + ("Pass ids one by one, as in *ids." if several else "Give the whole UUID.")
        ) from None


def checked_cursor(cursor: object) -> str | None:
    match = re.fullmatch(r"-?\d{1,17}\.(\d{1,19})", str(cursor).strip(), re.ASCII)
    if cursor is not None and (match is None or int(match[1]) >= 2**63):
        raise ConfigurationError(
            f"cursor={cursor!r:.60} is not from a page. Pass the previous page's cursor."
        )
    return match[0] if match else None
