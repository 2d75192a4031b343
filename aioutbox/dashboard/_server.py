"""Serves the dashboard by itself, to whoever first opens a one-time link."""

import secrets
from collections.abc import Callable

import anyio
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route, Router

from aioutbox._http import serve_http
from aioutbox.admin import Admin
from aioutbox.dashboard._app import Dashboard

_COOKIE = "aioutbox_session"
_LOCKED_OUT = (
    "Open the link that was printed when the dashboard started. It works once, in one browser: "
    "start the dashboard again for a new one."
)


class _OneTimeLogin:
    def __init__(self) -> None:
        self.token = secrets.token_urlsafe(24)
        # Browsers send a cookie to every port of its host. A path that no other local server
        # knows keeps it from them.
        self.path = f"/{secrets.token_hex(8)}"
        self._session = secrets.token_urlsafe(24)
        self._used = False

    async def authorize(self, request: Request) -> bool | Response:
        has_session = _same(request.cookies.get(_COOKIE), self._session)
        if has_session and "token" not in request.query_params:
            return True
        has_token = request.method == "GET" and _same(request.query_params.get("token"), self.token)
        if not has_session and (self._used or not has_token):
            return _locked_out()
        self._used = True
        response = RedirectResponse(f"{self.path}/", 303)
        response.set_cookie(_COOKIE, self._session, path=self.path, httponly=True, samesite="lax")
        return response


def _same(given: str | None, secret: str) -> bool:
    return secrets.compare_digest((given or "").encode(), secret.encode())


def _locked_out(_: Request | None = None) -> Response:
    return PlainTextResponse(_LOCKED_OUT, 403)


async def serve(
    admin: Admin,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    read_only: bool = False,
    on_ready: Callable[[str], object],
) -> None:
    """Serve the dashboard over plain HTTP until cancelled. No signal handler is installed.

    Args:
        admin: The outbox to show. It is left open.
        host: The address to listen on.
        port: The port to listen on. With 0, a free one is picked.
        read_only: With True there are no buttons, and no routes that change anything.
        on_ready: It is called with a link that lets one browser in.
    """
    login = _OneTimeLogin()
    dashboard = Dashboard(admin, authorize=login.authorize, read_only=read_only)
    app = Router([Mount(login.path, dashboard), Route("/{rest:path}", _locked_out)])
    async with serve_http(app, host, port) as url:
        on_ready(f"{url}{login.path}/?token={login.token}")
        await anyio.sleep_forever()
