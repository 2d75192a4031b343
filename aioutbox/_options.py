"""Checks of option values, with errors that name the option and the way out."""

import re
from datetime import timedelta

from aioutbox._durations import Duration as Duration
from aioutbox._durations import read_duration
from aioutbox._errors import ConfigurationError
from aioutbox._redact import without_credentials

DEFAULT_SCHEMA = "aioutbox"
# Keeps every sum of a time and a duration inside PostgreSQL's and Python's ranges.
MAX_SECONDS = 100 * 365 * 86400.0
_MAX_IDENTIFIER_BYTES = 63
_DATABASE_ADDRESS = re.compile(r"://|\b(host|dbname|user|password)\s*=", re.IGNORECASE)


def seconds(name: str, value: object, *, allow_zero: bool = False) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(value, str):
        number = read_duration(name, value, ConfigurationError)
    if (
        isinstance(number, bool)
        or not isinstance(number, int | float)
        or not 0 <= number <= MAX_SECONDS
        or (number == 0 and not allow_zero)
    ):
        least = "zero or more" if allow_zero else "more than zero"
        raise ConfigurationError(
            f"{name}={value!r} is not a usable duration. "
            f"Pass seconds, a timedelta or text such as '30s', {least} and at most 100 years."
        )
    return float(number)


def count(name: str, value: object, *, least: int = 1, most: int = 1_000_000) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise ConfigurationError(
            f"{name}={value!r} is not a usable count. Pass a whole number from {least} to {most}."
        )
    return value


def rate(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-5 <= value <= 1e6:
        raise ConfigurationError(
            f"{name}={value!r} is not a usable rate. Pass records a second, from one a day "
            "(1 / 86400) to a million, or None for no limit."
        )
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        # `listen` also takes a URL, which may come as bytes or as another library's object.
        shown = without_credentials(repr(value))
        raise ConfigurationError(f"{name}={shown} is not a flag. Pass True or False.")
    return value


def quoted_schema(schema: object) -> str:
    """The schema's name as an SQL identifier."""
    if not isinstance(schema, str) or _DATABASE_ADDRESS.search(schema):
        # The value is not shown, because it may hold a password.
        got = "a database's address" if isinstance(schema, str) else f"a {type(schema).__name__}"
        raise ConfigurationError(
            f"schema is {got}, and not the name of a PostgreSQL schema. Pass a name or leave it "
            "out. A writer or an inbox needs no database: you pass your connection to each call."
        )
    if (
        not schema.isprintable()
        or not 0 < len(schema.encode()) <= _MAX_IDENTIFIER_BYTES
        or schema.startswith("pg_")
        or schema == "$user"
    ):
        raise ConfigurationError(
            f"schema={schema!r} is not a usable schema name. Pass 1 to {_MAX_IDENTIFIER_BYTES} "
            "bytes of printable text that PostgreSQL does not reserve ('pg_...', '$user')."
        )
    return '"' + schema.replace('"', '""') + '"'
