"""The headers that every adapter adds, and how a record's own are kept apart from them."""

import re
from collections.abc import Mapping
from urllib.parse import quote

from aioutbox import Delivery, PermanentError

ID = "aioutbox-id"
KEY = "aioutbox-key"
TENANT = "aioutbox-tenant"
TOPIC = "aioutbox-topic"
CONTENT_TYPE = "content-type"

_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_NOT_PLAIN = re.compile(r"[^ -$&-~]+|^ | \Z")


def reserved_names(*patterns: str) -> re.Pattern[str]:
    """Matches our own headers' names and a broker's, in any letter case."""
    return re.compile("|".join(["aioutbox-.*", CONTENT_TYPE, *patterns]), re.I | re.S)


def user_headers(headers: Mapping[str, str], reserved: re.Pattern[str]) -> dict[str, str]:
    """A record's headers. A reserved name gets a prefix, so that it cannot steer the broker."""
    return {
        f"aioutbox-header-{name.lower()}" if reserved.fullmatch(name) else name: value
        for name, value in headers.items()
    }


def check_line(name: str, value: str) -> None:
    """Refuse a header that would not stay one `name: value` line in a text protocol."""
    if not _TOKEN.fullmatch(name):
        raise PermanentError(
            f"The header name {name!r:.60} cannot be sent. Use ASCII letters, digits and '-'."
        )
    if _CONTROL.search(value):
        raise PermanentError(
            f"The header {name!r:.60} holds a line break or another control character, "
            "which cannot be sent. Encode the value, or move it into the payload."
        )


def percent_encoded(text: str) -> str:
    """Any key, tenant or topic as a header line's value. `urllib.parse.unquote` gives it back."""
    if _NOT_PLAIN.search(text) is None:
        return text
    return _NOT_PLAIN.sub(lambda found: quote(found[0]), text)


def identity(topic: str, record: Delivery) -> dict[str, str]:
    """Our own headers, for a destination that takes every topic and only plain text."""
    headers = {ID: str(record.id), TOPIC: percent_encoded(topic)}
    if record.key is not None:
        headers[KEY] = percent_encoded(record.key)
    if record.tenant is not None:
        headers[TENANT] = percent_encoded(record.tenant)
    return headers


def dedupe_id(record: Delivery) -> str:
    """The same for every retry, and new for a deliberate replay, which must not be dropped."""
    return f"{record.id}-{record.replay}" if record.replay else str(record.id)
