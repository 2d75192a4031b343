"""Turns a payload into the type that a handler asks for."""

import json
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeAlias

from aioutbox._errors import ConfigurationError
from aioutbox._extras import needs_extra

Decoder: TypeAlias = Callable[[bytes], Any]

_MOST_FIELDS = 5


class Misfit(Exception):
    """Says why a payload does not fit, and quotes none of its values."""


def decoder_for(kind: Any) -> Decoder:
    if kind is bytes:
        return bytes
    if kind is str:
        return _text
    if kind in (Any, object):
        return partial(_plain_json, object)
    if kind in (dict, dict[str, Any]):
        return partial(_plain_json, dict)
    if kind in (list, list[Any]):
        return partial(_plain_json, list)
    return _through_pydantic(kind)


def _text(payload: bytes) -> str:
    try:
        return payload.decode()
    except UnicodeDecodeError:
        raise Misfit("it is not UTF-8, and needs the annotation bytes") from None


def _plain_json(kind: type, payload: bytes) -> object:
    try:
        value = json.loads(payload)
    except (ValueError, RecursionError):
        raise Misfit("it is not JSON, and needs the annotation str or bytes") from None
    if not isinstance(value, kind):
        raise Misfit(f"it is of the type {type(value).__name__}, not {kind.__name__}")
    return value


def _through_pydantic(kind: Any) -> Decoder:
    with needs_extra("pydantic"):
        import pydantic
    try:
        adapter = pydantic.TypeAdapter(kind)
    except pydantic.PydanticUserError as error:
        raise ConfigurationError(
            f"pydantic cannot decode a payload into {kind!r}. Annotate the handler's first "
            "parameter with a model, a dataclass, dict, list, str or bytes."
        ) from error
    schema = cache(lambda: repr(adapter.core_schema))

    def name_of(step: int | str) -> str:
        # An error's path may hold a mapping's keys, which are payload. Show only declared fields.
        return str(step) if isinstance(step, int) or repr(step) in schema() else "*"

    def decode(payload: bytes) -> object:
        try:
            return adapter.validate_json(payload)
        except pydantic.ValidationError as error:
            # pydantic's messages can quote values, so only each error's type is given.
            faults = [
                f"{'.'.join(map(name_of, fault['loc'])) or 'the whole'} ({fault['type']})"
                for fault in error.errors()[:_MOST_FIELDS]
            ]
            more = error.error_count() - len(faults)
        raise Misfit(", ".join(faults) + f" and {more} more" * (more > 0))

    return decode
