"""Ids derived from names. Users store them, so no result of this module may ever change."""

from datetime import UTC, date, datetime
from enum import Enum
from hashlib import sha256
from uuid import UUID

from aioutbox._errors import InvalidRecordError


def record_id(*parts: str | bytes | int | UUID | date | Enum) -> UUID:
    """Derive a record's id from `parts`. The same parts give the same id in every release.

    Use it so that a retried request writes only once, as in `record_id("paid", tenant, key)`. Name
    everything that sets the event apart, since two tenants may send the same key.

    A part counts as its text in UTF-8, so `7` and `"7"` are the same, but `("a", "bc")` and
    `("ab", "c")` differ. An `Enum` counts as its value. A `datetime` must be aware, and counts as
    its time in UTC, as in `2030-01-02T03:00:00.000000+00:00`. An empty part or None raises
    `InvalidRecordError`, because all requests that lack a key would share one id.

    To derive the id in another language, join the parts as netstrings (`4:paid,1:7,`), take the
    first 16 bytes of the SHA-256, and set the version and variant bits of a version 8 UUID.
    """
    if not parts:
        raise InvalidRecordError('record_id got no parts. Pass some, as in ("paid", order_id).')
    spelled = (_spelling(part, position) for position, part in enumerate(parts, 1))
    digest = bytearray(sha256(b"".join(b"%d:%b," % (len(s), s) for s in spelled)).digest()[:16])
    # Version 8 and the standard variant.
    digest[6] = digest[6] & 0x0F | 0x80
    digest[8] = digest[8] & 0x3F | 0x80
    return UUID(bytes=bytes(digest))


def _spelling(part: object, position: int) -> bytes:
    match part:
        case Enum():
            return _spelling(part.value, position)
        case None | "" | b"":
            # Every request that lacks its idempotency key would get one id, and be dropped.
            problem = "is missing or empty. Pass a value, or leave the part out"
        case bytes():
            return part
        case str():
            try:
                return part.encode()
            except UnicodeEncodeError:
                problem = "holds a lone surrogate, which is not UTF-8. Remove it"
        case int() if not isinstance(part, bool):
            return b"%d" % part
        case UUID():
            return str(part).encode()
        case datetime() if part.utcoffset() is None:
            problem = "is a naive datetime, so its time zone is unknown. Give it one"
        case datetime():
            return part.astimezone(UTC).isoformat(timespec="microseconds").encode()
        case date():
            return part.isoformat().encode()
        case _:
            problem = f"is a {type(part).__name__}, which has no one spelling. Pass it as text"
    raise InvalidRecordError(f"Part {position} of the id {problem}.")
