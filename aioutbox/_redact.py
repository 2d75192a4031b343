"""Makes other people's error text safe to log and to store."""

import re

_MAX_LENGTH = 500
_URL_USER = re.compile(r"(?<=://)\S*@")
# A webhook's secret is often its path.
_URL_TAIL = re.compile(r"(://[^\s/?'\"]*[/?])[^\s'\"]+")
_NAMED_SECRET = re.compile(
    r"(?i)(password|passwd|secret|token|api[_-]?key|authorization)"
    r"(['\"]?\s*[=:]\s*(?:bearer\s+|basic\s+)?)(?:'[^']*'|\"[^\"]*\"|[^\s&,;]+)"
)
# Shorter runs match ordinary words by chance.
_QUOTE_LENGTH = 12
_SHORTEST_PAYLOAD = 4
_QUOTED_VALUE = re.compile(r"(?<=['\"])[^'\"]{4,}(?=['\"])|\d{4,}")
_SEARCHED_BYTES = 64 * 1024


class QuotesNoPayload:
    """Marks an error whose text we wrote, and that `describe` must not search for the payload."""


def printable(text: str) -> str:
    """Spell out control characters, so that text can forge no log line or terminal escape."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def without_credentials(text: str) -> str:
    text = _URL_TAIL.sub(r"\1***", _URL_USER.sub("***@", text))
    return _NAMED_SECRET.sub(r"\1\2***", text)


def _without_payload(text: str, head: bytes) -> str:
    """Blank every stretch of `text` that quotes the payload, in whole or in part."""
    decoded = head.decode(errors="replace")
    width = min(_QUOTE_LENGTH, len(decoded))
    if width < _SHORTEST_PAYLOAD:
        return text
    spellings = f"{decoded}\0{head!r}"
    pieces: list[str] = []
    kept_from = 0
    for start in range(len(text) - width + 1):
        if text[start : start + width] in spellings:
            if start > kept_from or not pieces:
                pieces += [text[kept_from:start], "<payload>"]
            kept_from = start + width
    text = "".join(pieces) + text[kept_from:]
    # An error may also quote a single short value, such as 'alice' or 4711, out of its context.
    return _QUOTED_VALUE.sub(lambda value: "<payload>" if value[0] in decoded else value[0], text)


def describe(error: BaseException, *payloads: bytes) -> str:
    """One bounded line that names an error, without credentials or quotes of the payloads."""
    try:
        # PostgreSQL's details can quote whole rows.
        text = str(error).partition("\nDETAIL:")[0]
    except Exception:
        text = ""
    text = without_credentials(text[: 8 * _MAX_LENGTH])[:_MAX_LENGTH]
    if isinstance(error, QuotesNoPayload):
        payloads = ()
    # Long payloads are joined and searched in one pass. Each short one needs its own `width`.
    long = [payload[:_SEARCHED_BYTES] for payload in payloads if len(payload) > 4 * _QUOTE_LENGTH]
    short = {payload for payload in payloads if len(payload) <= 4 * _QUOTE_LENGTH}
    for head in (b"\0".join(long), *short):
        text = _without_payload(text, head)
    text = printable(text)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
