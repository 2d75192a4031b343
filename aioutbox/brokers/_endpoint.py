"""Where a webhook's request goes, and the headers and signature that it carries."""

import base64
import contextlib
import hmac
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias
from urllib.parse import quote, unquote_to_bytes

from yarl import URL

from aioutbox import ConfigurationError, Delivery, PermanentError
from aioutbox.brokers import _headers
from aioutbox.brokers._settings import split_url

Secret: TypeAlias = str | bytes | Sequence[str | bytes]

_FRAMING = "content-length|transfer-encoding"
# A record's headers must not frame, route, authenticate or sign the request.
_CONTROL_HEADERS = (
    _FRAMING,
    "(webhook|svix)-.*",
    "host|connection|keep-alive|upgrade|te|trailer|expect",
    "authorization|cookie|proxy-.*|forwarded|x-forwarded-.*|x-real-ip|x-(original|rewrite)-ur[il]",
    "x-(http-)?method(-override)?",
)
_SET_FOR_EACH_RECORD = _headers.reserved_names(_FRAMING, "webhook-.*")
_HOST = re.compile(r"[\w.:%-]{1,255}", re.ASCII)
_LEGAL_IN_URL = "%/?:@!$&'()*+,;=[]"


@dataclass(frozen=True, slots=True)
class Endpoint:
    """Where one record goes. The `resolve` function of a `WebhookBroker` returns it.

    Build it as `Endpoint(url, secret=None, headers=None)`, with values as for `WebhookBroker`. A
    value that cannot be used raises `ConfigurationError`, so also build one when a customer saves
    their settings. Whether the address is allowed is judged only when a request is sent.
    """

    url: str = field(repr=False)
    secret: Secret | None = field(default=None, repr=False)
    headers: Mapping[str, str] | None = field(default=None, repr=False)
    _target: "Target" = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_target", Target(self.url, self.secret, self.headers))


class Target:
    """A checked URL, secret and headers. `taken` names the headers that the user's session adds."""

    def __init__(
        self,
        url: str,
        secret: Secret | None,
        headers: Mapping[str, str] | None,
        taken: Iterable[str] = (),
    ) -> None:
        self.url, login = _as_written(url)
        self._keys = _signing_keys(secret)
        self._fixed = _checked_headers(headers or {})
        names = [*self._fixed, *taken]
        if login is not None:
            if "authorization" in map(str.lower, names):
                raise ConfigurationError(
                    "The webhook has credentials in its URL and an Authorization header. Keep one."
                )
            # aiohttp would send it in Latin-1.
            self._fixed["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        self._reserved = _headers.reserved_names(*_CONTROL_HEADERS, *map(re.escape, names))

    def headers(self, topic: str, payload: bytes, record: Delivery) -> dict[str, str]:
        """The headers of one attempt. Raises `PermanentError` if HTTP cannot carry one of them."""
        headers = _headers.user_headers(record.headers, self._reserved)
        headers["Content-Type"] = record.content_type
        for name, value in headers.items():
            _headers.check_line(name, value)
        headers |= _headers.identity(topic, record)
        headers["webhook-id"] = message_id = _headers.dedupe_id(record)
        headers["webhook-timestamp"] = now = str(int(time.time()))
        if self._keys:
            signed = f"{message_id}.{now}.".encode() + payload
            headers["webhook-signature"] = " ".join(
                f"v1,{base64.b64encode(hmac.digest(key, signed, 'sha256')).decode()}"
                for key in self._keys
            )
        return headers | self._fixed


def _as_written(url: str) -> tuple[URL, bytes | None]:
    """Return the URL without its login, and that login.

    A path or query may be signed, so we must not change its spelling. We encode only the characters
    that no URL can hold, and decode nothing.
    """
    parts = split_url(url, "https", "http")
    with contextlib.suppress(ValueError):
        login = unquote_to_bytes(f"{parts.username or ''}:{parts.password or ''}")
        origin = URL(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}")
        rest = quote(f"{parts.path}?{parts.query}" if parts.query else parts.path, _LEGAL_IN_URL)
        if _HOST.fullmatch(origin.raw_host or ""):
            return URL(f"{origin}{rest}", encoded=True), None if login == b":" else login
    raise ConfigurationError(
        "The webhook's URL has a character that it cannot hold. Check its host's spelling."
    )


def _checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(headers, Mapping):
        raise ConfigurationError(f"headers is a {type(headers).__name__}. Pass a dict.")
    for name, value in headers.items():
        try:
            _headers.check_line(name, value)
        except (PermanentError, TypeError):
            raise ConfigurationError(
                f"headers[{name!r:.60}] cannot be sent. Pass a plain name and one line of text."
            ) from None
        if _SET_FOR_EACH_RECORD.fullmatch(name):
            raise ConfigurationError(f"headers[{name!r:.60}] is set for each record. Leave it out.")
    return dict(headers)


def _signing_keys(secret: Secret | None) -> list[bytes]:
    if secret is None:
        return []
    try:
        keys = [_key(one) for one in ([secret] if isinstance(secret, str | bytes) else secret)]
    except (ValueError, TypeError, AttributeError):
        keys = []
    if not keys or not all(keys):
        raise ConfigurationError(
            "secret is empty or is not base64. Pass 'whsec_' and the key in base64, or its bytes."
        )
    return keys


def _key(secret: str | bytes) -> bytes:
    if isinstance(secret, bytes):
        return secret
    text = secret.strip().removeprefix("whsec_").rstrip("=")
    return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
