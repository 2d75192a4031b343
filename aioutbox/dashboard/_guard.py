"""Decides who gets in. Every request passes here, before any route or query."""

import inspect
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

Authorize: TypeAlias = Callable[[Request], bool | Response | Awaitable[bool | Response]]

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "cache-control": "no-store",
    "cross-origin-resource-policy": "same-origin",
    # With "no-referrer", browsers would blank the Origin of our own forms.
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}
_CROSS_SITE = (
    "Refused: this request did not come from the dashboard's own pages. "
    "If it did, make your proxy pass on the browser's Host and Origin headers."
)


class Guard:
    def __init__(self, app: ASGIApp, authorize: Authorize) -> None:
        self._app = app
        self._authorize = authorize

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                # Copy the headers, because `authorize` may return the same response many times.
                message = {**message, "headers": list(message["headers"])}
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        if scope["type"] == "http":
            refusal = await self._refusal(Request(scope, receive))
            await (refusal or self._app)(scope, receive, send_with_headers)
        else:
            app = self._app if scope["type"] == "lifespan" else WebSocketClose()
            await app(scope, receive, send)

    async def _refusal(self, request: Request) -> Response | None:
        if _is_cross_site(request):
            return PlainTextResponse(_CROSS_SITE, 403)
        # A plain function may block, so it runs in a thread. An async function only makes its
        # coroutine there.
        verdict: object = await run_in_threadpool(self._authorize, request)
        if inspect.isawaitable(verdict):
            verdict = await verdict
        # Require exactly True. An anonymous user object, or a forgotten await, is truthy too.
        if verdict is True:
            return None
        if isinstance(verdict, Response):
            return verdict
        return PlainTextResponse("Refused: the dashboard's authorize did not return True.", 403)


def _is_cross_site(request: Request) -> bool:
    """Other sites may link to a page. They may not read one, whatever the application's CORS."""
    headers = request.headers
    only_reads = request.method in ("GET", "HEAD")
    if (site := headers.get("sec-fetch-site")) is not None:
        follows_link = only_reads and headers.get("sec-fetch-dest") == "document"
        return site != "same-origin" and not follows_link
    # Browsers send the headers above only to HTTPS and to loopback.
    if (origin := headers.get("origin")) is not None:
        return origin.partition("://")[2].lower() != headers.get("host", "?").lower()
    return not only_reads
