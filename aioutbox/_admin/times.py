"""Times and ages as people type and read them."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from typing import TypeAlias

from aioutbox._durations import LONGEST_TEXT, is_duration
from aioutbox._errors import ConfigurationError
from aioutbox._options import seconds

Moment: TypeAlias = datetime | date | timedelta | str

_DATE = re.compile(r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?!\d)")
_DAYS_BACK = {"TODAY": 0, "YESTERDAY": 1}


def moment(name: str, value: object, now: datetime) -> datetime:
    """A duration means that long before `now`. Text with no time zone is in this machine's.

    `now` is the database's time, because its clock wrote the times that the result is compared to.
    """
    given = _read_moment(name, value, now) if isinstance(value, str) else value
    if isinstance(given, timedelta):
        return now - timedelta(seconds=seconds(name, abs(given), allow_zero=True))
    if isinstance(value, datetime) and value.utcoffset() is None:
        raise ConfigurationError(
            f"{name} is a naive datetime, so its time zone is unknown. "
            "Give it one, as in datetime.now(UTC), or pass a timedelta."
        )
    if isinstance(given, date):
        with suppress(ValueError, OverflowError):
            exact = given if isinstance(given, datetime) else datetime.combine(given, time())
            return exact.astimezone(UTC)
    raise ConfigurationError(
        f"{name}={value!r:.70} is not a time. Give an age (15m, 2h, 7d), a time today (14:30), "
        "or a date with the year first (2026-03-01, 2026-03-01 14:30, 2026-03-01T14:30Z)."
    )


def is_whole_day(value: object) -> bool:
    """Whether a value that `moment` accepts names a day, and no time of it."""
    if isinstance(value, str):
        day = r"(?:today|yesterday|\d{4}[-/.]?\d\d?[-/.]?\d\d?)\s*(?:utc|gmt|z|[+-][\d:]+)?"
        return bool(re.fullmatch(day, value.strip(), re.IGNORECASE))
    return isinstance(value, date) and not isinstance(value, datetime)


def _read_moment(name: str, text: str, now: datetime) -> datetime | timedelta | None:
    if len(text) > LONGEST_TEXT:
        return None
    if is_duration(age := re.sub(r"(?i)^\s*-|\s*ago\s*$", "", text)):
        return timedelta(seconds=seconds(name, age, allow_zero=True))
    words = " ".join(text.upper().split())
    if words == "NOW":
        return timedelta(0)
    if re.match(r"\d\d?:", words):
        words = f"TODAY {words}"
    day, _, rest = words.partition(" ")
    if day in _DAYS_BACK:
        words = f"{now.astimezone().date() - timedelta(_DAYS_BACK[day])} {rest}".strip()
    words = _DATE.sub(lambda match: "{}-{:0>2}-{:0>2}".format(*match.groups()), words)
    words = re.sub(r"(?<=[ T])(?=\d:)", "0", words)
    words = re.sub(r" ?(?:UTC|GMT|Z)$", "+00:00", words).replace(" +", "+").replace(" -", "-")
    # fromisoformat would read the zone after a bare date as a time of day.
    words = re.sub(r"^([\d-]{10})(?=[+-])", r"\1T00:00", words)
    try:
        return datetime.fromisoformat(words)
    except ValueError:
        return None


def spell_age(age: float) -> str:
    """The two largest units, as in "2h 5m"."""
    if age < 10:
        return f"{max(age, 0):.1f}s"
    minutes, secs = divmod(round(age), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (secs, "s")]
    while not parts[0][0]:
        del parts[0]
    return " ".join(f"{number}{unit}" for number, unit in parts[:2] if number)


def spell_time(at: datetime) -> str:
    """In this machine's zone, and in a form that `moment` reads back."""
    with suppress(ValueError, OverflowError):
        at = at.astimezone()
    return at.isoformat(" ", "seconds").replace("+00:00", " UTC")
