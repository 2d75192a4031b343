"""Webhooks. Acknowledged means a 2xx answer to a POST to the configured URL."""

import asyncio
import base64
import contextlib
import hmac
import re
import time
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeAlias

from aioutbox import ConfigurationError, Delivery, PermanentError, TransientError
from aioutbox._extras import needs_extra
from aioutbox.brokers import _headers
from aioutbox.brokers._batching import BatchingBroker, Send
from aioutbox.brokers._settings import check_count, split_url

with needs_extra("webhook"):
    import aiohttp
    from yarl import URL

__all__ = ["WebhookBroker"]

_Message: TypeAlias = tuple[bytes, dict[str, str]]
_Secret: TypeAlias = str | bytes

# They frame, route, authenticate or sign the request.
_CONTROL_HEADERS = (
    "(webhook|svix)-.*",
    "host|content-length|transfer-encoding|connection|keep-alive|upgrade|te|trailer|expect",
    "authorization|cookie|proxy-.*|forwarded|x-forwarded-.*|x-real-ip|x-(original|rewrite)-ur[il]",
    "x-(http-)?method(-override)?",
)
# Not 400: it also answers a bad signature, an unknown host or plain HTTP sent to a TLS port.
_RECORDS_FAULT = frozenset({413, 415, 422, 431})
_BODY_BYTES = 64 * 1024
_BODY_SECONDS = 0.1
_MAX_RETRY_AFTER = 365 * 86400.0


class WebhookBroker(BatchingBroker[aiohttp.ClientSession, _Message]):
    """POSTs every topic to one URL, and follows no redirect.

    `secret` signs each request as Standard Webhooks says: `whsec_...`, the key's bytes, or a list
    during a rotation. `headers` go with every request. `session` is the application's own, which
    is never closed. An answer in `permanent_statuses` fails the record; any other is retried.
    """

    _name = "the webhook"
    _batch_size = 1

    def __init__(
        self,
        url: str,
        *,
        secret: _Secret | Sequence[_Secret] | None = None,
        headers: Mapping[str, str] | None = None,
        session: aiohttp.ClientSession | None = None,
        max_concurrency: int = 64,
        permanent_statuses: Collection[int] = _RECORDS_FAULT,
        ssl: Any = True,
        proxy: str | None = None,
        ack_timeout: float | timedelta = 15.0,
    ) -> None:
        super().__init__(ack_timeout)
        self._url = URL(split_url(url, "https", "http").geturl())
        self._keys = _signing_keys(secret)
        self._headers = _checked_headers(headers or {})
        fixed = [*self._headers, *(session.headers if session else ())]
        self._reserved = _headers.reserved_names(*_CONTROL_HEADERS, *map(re.escape, fixed))
        self._borrowed, self._ssl, self._proxy = session, ssl, proxy
        self._max_batches = self.max_concurrency = check_count("max_concurrency", max_concurrency)
        self._permanent = {check_count("permanent_statuses", one) for one in permanent_statuses}

    def _encode(self, topic: str, payload: bytes, record: Delivery) -> _Message:
        headers = _headers.user_headers(record.headers, self._reserved)
        headers["Content-Type"] = record.content_type
        for name, value in headers.items():
            _headers.check_line(name, value)
        headers["webhook-id"] = _headers.dedupe_id(record)
        headers[_headers.ID] = str(record.id)
        headers[_headers.TOPIC] = _headers.percent_encoded(topic)
        if record.key is not None:
            headers[_headers.KEY] = _headers.percent_encoded(record.key)
        return payload, headers | self._headers

    async def _connect(self) -> aiohttp.ClientSession:
        return self._borrowed or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=self.max_concurrency),
            cookie_jar=aiohttp.DummyCookieJar(),
            # `ack_timeout` is the one deadline.
            timeout=aiohttp.ClientTimeout(),
        )

    async def _send(self, connection: aiohttp.ClientSession, batch: list[Send[_Message]]) -> None:
        (send,) = batch
        payload, headers = send.message
        self._sign(payload, headers)
        try:
            response = await connection.post(
                self._url,
                data=payload,
                headers=headers,
                ssl=self._ssl,
                proxy=self._proxy,
                allow_redirects=False,
                raise_for_status=False,
                auto_decompress=False,
            )
        except aiohttp.ClientError as error:
            # Other errors quote the URL, whose path may be a secret, or what was answered.
            detail = f": {error}" if isinstance(error, aiohttp.ClientConnectorError) else ""
            why = f"No answer from {self._url.host}: {type(error).__name__}{detail}"
            send.fail(TransientError(why))
            return
        async with response:
            await _finish_reading(response)
        if 200 <= response.status < 300:
            send.succeed()
        else:
            send.fail(self._refusal(response))

    def _sign(self, payload: bytes, headers: dict[str, str]) -> None:
        headers["webhook-timestamp"] = now = str(int(time.time()))
        if self._keys:
            signed = f"{headers['webhook-id']}.{now}.".encode() + payload
            headers["webhook-signature"] = " ".join(
                f"v1,{base64.b64encode(hmac.digest(key, signed, 'sha256')).decode()}"
                for key in self._keys
            )

    def _refusal(self, response: aiohttp.ClientResponse) -> PermanentError | TransientError:
        why = f"The webhook at {self._url.host} answered {response.status}."
        if response.status in self._permanent:
            return PermanentError(why)
        if 300 <= response.status < 400:
            why += " Redirects are not followed: configure the final URL."
        return TransientError(why, retry_after=_retry_after(response.headers.get("Retry-After")))

    def _on_failure(self, connection: aiohttp.ClientSession) -> None:
        """Each request has a connection of its own, which the session replaces."""

    async def _disconnect(self, connection: aiohttp.ClientSession) -> None:
        if self._borrowed is None:
            await connection.close()


async def _finish_reading(response: aiohttp.ClientResponse) -> None:
    """The status is the answer. A short body is read only so that the connection can be kept."""
    if not response.content.is_eof():
        with contextlib.suppress(Exception):
            async with asyncio.timeout(_BODY_SECONDS):
                await response.content.readexactly(_BODY_BYTES)


def _retry_after(header: str | None) -> float | None:
    try:
        date = parsedate_tz(header or "")
        wait = mktime_tz(date) - time.time() if date else float(header or "")
    except (ValueError, OverflowError):
        return None
    return min(wait, _MAX_RETRY_AFTER) if wait > 0 else None


def _checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    own = _headers.reserved_names("webhook-.*")
    for name, value in headers.items():
        try:
            _headers.check_line(name, value)
        except (PermanentError, TypeError):
            raise ConfigurationError(
                f"headers[{name!r:.60}] cannot be sent. Pass a plain name and one line of text."
            ) from None
        if own.fullmatch(name):
            raise ConfigurationError(f"headers[{name!r}] is set for each record. Leave it out.")
    return dict(headers)


def _signing_keys(secret: _Secret | Sequence[_Secret] | None) -> list[bytes]:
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


def _key(secret: _Secret) -> bytes:
    if isinstance(secret, bytes):
        return secret
    text = secret.strip().removeprefix("whsec_").rstrip("=")
    return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
