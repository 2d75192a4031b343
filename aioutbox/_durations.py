"""Durations as people type them, such as "7d" or "1h 30m"."""

import re
from datetime import timedelta
from typing import TypeAlias

Duration: TypeAlias = float | timedelta | str

LONGEST_TEXT = 64
_UNITS = {
    spelling: length
    for length, spellings in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w wk wks week weeks",
    }.items()
    for spelling in spellings.split()
}
_PART = r"(\d+(?:\.\d+)?|\.\d+)\s*([a-z]+)"


def is_duration(text: str) -> bool:
    lowered = text.strip().lower()
    if len(text) > LONGEST_TEXT or not re.fullmatch(rf"(?:{_PART}[\s,]*)+", lowered):
        return False
    return all(unit in _UNITS for _, unit in re.findall(_PART, lowered))


def read_duration(name: str, text: str, error: type[Exception]) -> float:
    """The seconds that `text` stands for. If it is no duration, `error` is raised."""
    if text.strip() == "0":
        return 0.0
    if not is_duration(text):
        raise error(
            f"{name}={text!r:.70} is not a duration. Give a unit, as in 30s, 15m, 2h or 7d."
        )
    if re.search(r"\d\s*M\s*$", text):
        raise error(
            f"{name}={text!r} could mean minutes or months. Write 'min', or a number of days."
        )
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text.lower()))
