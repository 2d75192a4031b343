"""Turns a payload into the bytes that are stored and published."""

import dataclasses
import json
import math
from collections import deque
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from enum import Enum
from uuid import UUID

from aioutbox._errors import InvalidRecordError

_BINARY = (bytes, bytearray, memoryview)


def _refuse_non_finite(value: object) -> None:
    if isinstance(value, dict | list | tuple | set | frozenset | deque):
        for item in value.values() if isinstance(value, dict) else value:
            _refuse_non_finite(item)
    elif (isinstance(value, float) and not math.isfinite(value)) or (
        isinstance(value, Decimal) and not value.is_finite()
    ):
        raise ValueError


def _to_jsonable(value: object) -> object:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, UUID | Decimal):
        _refuse_non_finite(value)
        return str(value)
    if not isinstance(value, type):
        if hasattr(value, "model_dump"):
            # In JSON mode pydantic may turn NaN into null or text. In Python mode it cannot dump
            # a set of models, which is good JSON.
            with suppress(TypeError):
                _refuse_non_finite(value.model_dump(warnings=False))
            return value.model_dump(mode="json")
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"it holds a {type(value).__name__}")


_to_json = json.JSONEncoder(
    allow_nan=False, ensure_ascii=False, separators=(",", ":"), default=_to_jsonable
).encode


def encode_payload(payload: object) -> tuple[bytes, str]:
    """The payload's bytes and the content type that they imply."""
    if isinstance(payload, _BINARY):
        return bytes(payload), "application/octet-stream"
    try:
        if isinstance(payload, str):
            return payload.encode(), "text/plain; charset=utf-8"
        return _to_json(payload).encode(), "application/json"
    except UnicodeEncodeError:
        cause = "it holds a lone surrogate, which is not UTF-8"
    except TypeError as error:
        cause = f"it is not JSON: {error}"
    except (ValueError, RecursionError) as error:
        cause = "it is not JSON: it holds NaN, an infinity, a cycle or too deep a nesting"
        if type(error).__name__ == "PydanticSerializationError":
            cause = "a model holds a value that pydantic cannot turn into JSON"
    # Raised out here so that the original error, which may quote the payload, is not chained.
    raise InvalidRecordError(
        f"The payload cannot be encoded: {cause}. Replace that value, or pass bytes."
    )
