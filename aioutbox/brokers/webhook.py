"""Webhooks. Acknowledged means a 2xx answer to a POST."""

import asyncio
import contextlib
import inspect
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from email.utils import mktime_tz, parsedate_tz
from time import monotonic
from typing import Any, TypeAlias

from aioutbox import (
    ConfigurationError,
    Delivery,
    Discard,
    OutboxError,
    PermanentError,
    ThrottledError,
    TransientError,
)
from aioutbox._extras import needs_extra
from aioutbox._options import Duration, count
from aioutbox._public import adopt_exports
from aioutbox.brokers._adapter import LazyBroker, was_closed
from aioutbox.brokers._addresses import AddressGuard, Network
from aioutbox.brokers._http_status import answer_start, status_in

with needs_extra("webhook"):
    import aiohttp
    from yarl import URL

    from aioutbox.brokers._endpoint import Endpoint, Secret, Target
    from aioutbox.brokers._http_pool import BoundedConnector

__all__ = ["Endpoint", "WebhookBroker"]

_Resolver: TypeAlias = Callable[[str, Delivery], Awaitable[Endpoint]]

# Not 400: it also answers a bad signature, an unknown host or plain HTTP sent to a TLS port.
_RECORDS_FAULT = frozenset({413, 415, 422, 431})
# Standard Webhooks takes a gateway's errors for signs of load.
_ASKS_FOR_LESS = frozenset({429, 502, 504})
_HEADER_BYTES = 32 * 1024
_BODY_BYTES = 64 * 1024
_BODY_SECONDS = 0.1
_MAX_RETRY_AFTER = 365 * 86400.0
# The relay caps a throttle likewise. Otherwise a wrong Retry-After could block a URL for months.
_LONGEST_THROTTLE = 3600.0


class WebhookBroker(LazyBroker[aiohttp.ClientSession]):
    """Sends each record as a POST request. Only a 2xx answer counts, and no redirect is followed.

    It needs the extra `webhook`.

    Args:
        url: Where every record goes. Pass either this or `resolve`. A user and password in the URL
            are sent as Basic authentication, in UTF-8.
        resolve: Use this when each customer has a URL of their own. Before each attempt,
            `await resolve(topic, record)` returns the `Endpoint`, or raises `Discard` to drop the
            record. After any other error the record is retried. These URLs are not trusted, so only
            public addresses are connected to. You cannot combine it with `secret`, `headers`,
            `session` or `proxy`.
        allow_networks: Private networks that the URLs from `resolve` may lead to all the same, such
            as `["10.1.0.0/16"]`, or `["127.0.0.1"]` in tests.
        secret: Signs each request as Standard Webhooks says. Pass `whsec_...`, the key's bytes, or
            a list of keys while you rotate them.
        headers: These are sent with every request. Use them for `Authorization`, for example.
        session: Your own aiohttp session, which is never closed. It keeps its own timeout,
            connection limit and cookies.
        max_concurrency: The most requests that run at once, and the most connections that stay
            open. The default is 64, or 512 with `resolve`.
        max_per_tenant: The most requests that one relay runs at once for a tenant. Records with no
            tenant are exempt. The default is no limit, or 16 with `resolve`.
        permanent_statuses: An answer with one of these statuses makes the record `FAILED`. Add 400
            only if your server means an invalid record by it, since many also answer 400 to a bad
            signature.
        ssl: How TLS is verified, as in aiohttp.
        proxy: The URL of an HTTP proxy. The variable `HTTPS_PROXY` is not read.
        ack_timeout: How long the relay waits for an answer. The retry is a new request, with the
            same `webhook-id`.
    """

    # There is no `publish_many`, because one request that hangs would repeat its whole batch.
    _name = "the webhook"

    def __init__(
        self,
        url: str | None = None,
        *,
        resolve: _Resolver | None = None,
        allow_networks: Iterable[Network] | None = None,
        secret: Secret | None = None,
        headers: Mapping[str, str] | None = None,
        session: aiohttp.ClientSession | None = None,
        max_concurrency: int | None = None,
        max_per_tenant: int | None = None,
        permanent_statuses: Collection[int] = _RECORDS_FAULT,
        ssl: Any = True,
        proxy: str | None = None,
        ack_timeout: Duration = 15.0,
    ) -> None:
        super().__init__(ack_timeout)
        self._destination: Target | _Resolver
        self._guard: AddressGuard | None = None
        if resolve is not None:
            _check_resolver(
                resolve, url=url, secret=secret, headers=headers, session=session, proxy=proxy
            )
            self._destination, self._guard = resolve, AddressGuard(allow_networks or ())
        elif url is None:
            raise ConfigurationError("WebhookBroker has nowhere to send. Pass a URL or resolve=.")
        elif allow_networks is not None:
            raise ConfigurationError(
                "allow_networks limits only the URLs that resolve= gives. Leave it out."
            )
        else:
            self._destination = Target(url, secret, headers, session.headers if session else ())
        if max_concurrency is None:
            max_concurrency = 64 if resolve is None else 512
        self.max_concurrency = count("max_concurrency", max_concurrency)
        if max_per_tenant is not None:
            count("max_per_tenant", max_per_tenant)
        self.max_per_tenant = max_per_tenant or (None if resolve is None else 16)
        self._permanent = {count("permanent_statuses", one) for one in permanent_statuses}
        self._borrowed, self._ssl, self._proxy = session, ssl, proxy
        self._throttled_until: dict[URL, float] = {}

    async def publish(self, topic: str, payload: bytes, *, record: Delivery) -> None:
        """Send one record, and return once the endpoint has answered 2xx. The call has no timer."""
        target = self._destination
        if not isinstance(target, Target):
            target = await _resolved(target, topic, record)
        url = target.url
        if self._throttled_until and (wait := self._throttled_until.get(url, 0) - monotonic()) > 0:
            raise ThrottledError(f"Not sent: the webhook at {url.raw_host} asked for a wait.", wait)
        headers = target.headers(topic, payload, record)
        session = (await self._connected()).connection
        answer_start.set(start := bytearray())
        try:
            response = await session.post(
                url,
                data=payload,
                headers=headers,
                ssl=self._ssl,
                proxy=self._proxy,
                allow_redirects=False,
                raise_for_status=False,
                auto_decompress=False,
                max_field_size=_HEADER_BYTES,
            )
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            status, retry_after = status_in(start), None
            if status is None:
                raise _no_status(url, error) from None
        except asyncio.CancelledError:
            # A session that closes cancels the requests that still wait for a connection.
            if session.closed and (task := asyncio.current_task()) and not task.cancelling():
                raise was_closed(self) from None
            raise
        else:
            if not response.content.is_eof():
                await _finish_reading(response)
            response.release()
            status, retry_after = response.status, response.headers.get("Retry-After")
        if not 200 <= status < 300:
            raise self._refusal(url, status, _retry_after(retry_after))

    async def _connect(self) -> aiohttp.ClientSession:
        return self._borrowed or aiohttp.ClientSession(
            connector=BoundedConnector(self.max_concurrency, self._guard),
            cookie_jar=aiohttp.DummyCookieJar(),
            # No timeout here, because the relay times the call out.
            timeout=aiohttp.ClientTimeout(),
        )

    async def _disconnect(self, connection: aiohttp.ClientSession) -> None:
        if self._borrowed is None:
            await connection.close()

    def _refusal(self, url: URL, status: int, wait: float | None) -> Exception:
        why = f"The webhook at {url.raw_host} answered {status}."
        if status in self._permanent:
            return PermanentError(why, code=status)
        # At a fixed URL a 410 is retried. If it were a mistake, every record would be discarded.
        if status == 410 and not isinstance(self._destination, Target):
            return Discard(why, code=status)
        if status in _ASKS_FOR_LESS or (status == 503 and wait is not None):
            if wait is not None:
                self._throttle(url, min(wait, _LONGEST_THROTTLE))
            return ThrottledError(why, wait, code=status)
        if 300 <= status < 400:
            why += " Redirects are not followed: configure the final URL."
        return TransientError(why, wait, code=status)

    def _throttle(self, url: URL, wait: float) -> None:
        """Send nothing to this URL for a while. The relay holds back only one topic and tenant."""
        now = monotonic()
        current = {one: until for one, until in self._throttled_until.items() if until > now}
        self._throttled_until = current | {url: max(now + wait, current.get(url, 0))}


def _no_status(url: URL, error: Exception) -> TransientError:
    # The client's words may quote the answer, or the URL, whose path may be a secret.
    if type(error) is aiohttp.ClientResponseError:
        return TransientError(
            f"The answer from {url.raw_host} was malformed: it is not valid HTTP."
        )
    detail = f": {error}" if isinstance(error, aiohttp.ClientConnectorError) else ""
    return TransientError(f"No answer from {url.raw_host}: {type(error).__name__}{detail}")


def _check_resolver(resolve: object, **others: object) -> None:
    if not callable(resolve):
        raise ConfigurationError(
            f"resolve is a {type(resolve).__name__}. Pass an `async def resolve(topic, record)`."
        )
    for name, value in others.items():
        if value is not None:
            why = (
                "It would bypass the check of the address that is dialled. Leave it out."
                if name in ("session", "proxy")
                else "Every customer would share it. Put it in each Endpoint."
            )
            raise ConfigurationError(f"{name} cannot be combined with resolve. {why}")


async def _resolved(resolve: _Resolver, topic: str, record: Delivery) -> Target:
    """Call the resolver. A bug in it must not fail a record, so its errors become transient."""
    try:
        pending = resolve(topic, record)
        if not inspect.isawaitable(pending):
            raise TransientError("resolve is not an async function. Define it with `async def`.")
        endpoint = await pending
    except (Discard, TransientError):
        raise
    except Exception as error:
        # Another library's message may quote the row that holds the secret.
        detail = f": {error}" if isinstance(error, OutboxError) else "."
        raise TransientError(f"resolve raised {type(error).__name__}{detail}") from error
    if not isinstance(endpoint, Endpoint):
        raise TransientError(
            f"resolve returned a {type(endpoint).__name__}. "
            "Return an Endpoint, or raise Discard to drop the record."
        )
    return endpoint._target


async def _finish_reading(response: aiohttp.ClientResponse) -> None:
    """The status is the answer. A short, prompt body is read only to keep the connection."""
    with contextlib.closing(response), contextlib.suppress(Exception):
        async with asyncio.timeout(_BODY_SECONDS):
            await response.content.readexactly(_BODY_BYTES)


def _retry_after(header: str | None) -> float | None:
    try:
        date = parsedate_tz(header or "")
        wait = mktime_tz(date) - time.time() if date else float(header or "")
    except (ValueError, OverflowError):
        return None
    return min(wait, _MAX_RETRY_AFTER) if wait > 0 else None


adopt_exports(__name__)
