"""Turns a payload into the bytes that are stored and published."""

import dataclasses
import json
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from importlib import import_module
from typing import Any
from uuid import UUID

from aioutbox._errors import InvalidRecordError

_BINARY = (bytes, bytearray, memoryview)
_JSON_SCALARS = (str, int, float, type(None))
_SECRET_MASK = "*" * 10


class _SecretError(Exception):
    pass


def encode_payload(payload: object) -> tuple[bytes, str]:
    """The payload's bytes and the content type that they imply."""
    if isinstance(payload, _BINARY):
        return bytes(payload), "application/octet-stream"
    remedy = "Replace that value, or pass bytes"
    try:
        if isinstance(payload, str):
            return payload.encode(), "text/plain; charset=utf-8"
        return _to_json(payload).encode(), "application/json"
    except _SecretError:
        cause = "it holds a secret, of which only the mask would be sent"
        remedy = "Leave it out, or pass its get_secret_value() to store and publish it in clear"
    except UnicodeEncodeError:
        cause = "it holds a lone surrogate, which is not UTF-8"
    except TypeError as error:
        cause = f"it is not JSON: {error}"
    except (ValueError, RecursionError) as error:
        cause = "it is not JSON: it holds NaN, an infinity, a cycle or too deep a nesting"
        if type(error).__name__ == "PydanticSerializationError":
            cause = "a model holds a value that pydantic cannot turn into JSON"
    # Raised out here so that the original error, which may quote the payload, is not chained.
    raise InvalidRecordError(f"The payload cannot be encoded: {cause}. {remedy}.")


def _to_json(payload: object) -> str:
    try:
        return _encode(payload)
    except TypeError:
        # The encoder has no hook for keys, such as UUIDs. Rebuilding is slow, so we try it second.
        return _encode(_rebuilt(payload))


def _scalar(value: object) -> object:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return _iso_duration(value)
    if isinstance(value, UUID | Decimal):
        _refuse_non_finite(value)
        return str(value)
    if _is_secret(value):
        raise _SecretError
    raise TypeError(f"it holds a {type(value).__name__}")


_encode = json.JSONEncoder(
    allow_nan=False, ensure_ascii=False, separators=(",", ":"), default=_scalar
).encode


def _iso_duration(span: timedelta) -> str:
    size = abs(span)
    days = f"{size.days}D" if size.days else ""
    seconds = f"{size.seconds}.{size.microseconds:06}".rstrip("0").rstrip(".")
    return f"{'-' if span.days < 0 else ''}P{days}T{seconds}S"


def _rebuilt(value: Any) -> object:
    """The same value in JSON's own types."""
    if isinstance(value, _JSON_SCALARS):
        return value
    if isinstance(value, list | tuple):
        return [_rebuilt(item) for item in value]
    if not isinstance(value, type):
        if hasattr(value, "model_dump"):
            return _dumped(value, value.model_dump)
        if dataclasses.is_dataclass(value):
            if hasattr(value, "__pydantic_serializer__"):
                return _dumped(value, partial(_adapter(value.__class__).dump_python, value))
            return {name: _rebuilt(item) for name, item in _fields(value).items()}
    if isinstance(value, Mapping):
        members = {_key(key): _rebuilt(item) for key, item in value.items()}
        if len(members) < len(value):
            raise TypeError("two keys of a mapping have the same text")
        return members
    return _rebuilt(_scalar(value))


def _key(key: object) -> str:
    plain = _rebuilt(key)
    if not isinstance(plain, _JSON_SCALARS):
        raise TypeError(f"a mapping's key is a {type(key).__name__}")
    return plain if isinstance(plain, str) else _encode(plain)


@lru_cache(maxsize=256)
def _adapter(kind: Any) -> Any:
    return import_module("pydantic").TypeAdapter(kind)


def _dumped(model: object, dump: Callable[..., object]) -> object:
    """pydantic's JSON. We refuse it if it turned NaN into null, or a secret into its mask."""
    try:
        original = dump(warnings=False)
    except TypeError:  # In Python mode it cannot dump a set of models, which is good JSON.
        original = model
    masks: list[str] = []
    for leaf in _leaves(original):
        _refuse_non_finite(leaf)
        if _is_secret(leaf) and leaf.get_secret_value() not in ("", b""):
            masks += _SECRET_MASK, str(leaf)
    dumped = dump(mode="json", by_alias=True)
    # The model's own serializer may have revealed the secret on purpose.
    if masks and not set(masks).isdisjoint(_leaves(dumped)):
        raise _SecretError
    return dumped


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, _JSON_SCALARS):
        yield value
    elif isinstance(value, Mapping):
        yield from _leaves([*value, *value.values()])
    elif isinstance(value, list | tuple | set | frozenset | deque):
        for item in value:
            yield from _leaves(item)
    elif dataclasses.is_dataclass(value):
        yield from _leaves(_fields(value))
    elif hasattr(value, "model_dump"):
        yield from _leaves(vars(value))
    else:
        yield value


def _fields(instance: Any) -> dict[str, object]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


def _is_secret(value: object) -> bool:
    return hasattr(value, "get_secret_value")


def _refuse_non_finite(value: object) -> None:
    if (isinstance(value, float) and not math.isfinite(value)) or (
        isinstance(value, Decimal) and not value.is_finite()
    ):
        raise ValueError
