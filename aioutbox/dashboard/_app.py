"""The routes. All pages are siblings and all links relative, so any prefix or proxy works."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeAlias

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route, Router
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

from aioutbox import ConfigurationError, InvalidRecordError, is_transient
from aioutbox._options import flag
from aioutbox._redact import describe
from aioutbox.admin import Admin
from aioutbox.dashboard import _changes, _pages
from aioutbox.dashboard._charts import BacklogHistory
from aioutbox.dashboard._guard import Authorize, Guard
from aioutbox.dashboard._visit import Visit

_Handler: TypeAlias = Callable[[Visit], Awaitable[Response]]

_FIRST_ANSWER_SECONDS = 3.5

_logger = logging.getLogger("aioutbox")


class Dashboard:
    """An ASGI app that shows what is stuck and why, and repairs it. Mount it under any prefix.

    FastAPI's `dependencies=` do not apply to a mounted app, so `authorize` is the only check.

    Args:
        admin: An `Admin`, or a function that takes the request and returns one, such as
            `lambda request: request.state.outbox.admin`. You can make `Admin(url)` at import time,
            because it connects only for a request.
        authorize: This function gets each Starlette request. It may be async, and a plain one runs
            in a thread. Only `True` lets the request in, and whoever gets in can read every
            payload. A `Response`, such as a redirect to your login page, is sent as it is. Anything
            else gives a 403.
        read_only: With True there are no buttons, and no routes that change anything.
        title: The name in the header and the browser's tab.
    """

    def __init__(
        self,
        admin: Admin | Callable[[Request], Admin],
        *,
        authorize: Authorize,
        read_only: bool = False,
        title: str = "aioutbox",
    ) -> None:
        if not isinstance(admin, Admin) and not callable(admin):
            raise ConfigurationError(
                f"admin is a {type(admin).__name__}. Pass Admin(dsn), outbox.admin, or a function "
                "that takes the request and returns one."
            )
        if not callable(authorize):
            raise ConfigurationError(
                "authorize is not a function. Pass one that takes the request and returns True "
                "for those who may see and change every record."
            )
        self._admin = admin
        self._read_only = flag("read_only", read_only)
        self._title = title
        self._history = BacklogHistory()
        routes: list[Route | Mount] = [
            self._route("/", _pages.overview),
            self._route("/records", _pages.records),
            self._route("/record", _pages.record),
            self._route("/payload", _pages.payload),
            Mount("/static", StaticFiles(directory=Path(__file__).parent / "static")),
        ]
        if not read_only:
            routes += [
                self._route("/confirm", _changes.confirm),
                self._route("/change", _changes.change, "POST"),
            ]
        self._app = Guard(Router(routes), authorize)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    def _route(self, path: str, handler: _Handler, method: str = "GET") -> Route:
        async def endpoint(request: Request) -> Response:
            admin = self._admin if isinstance(self._admin, Admin) else self._admin(request)
            visit = Visit(request, admin, self._history, self._title, self._read_only)
            # A slow first load would leave a blank tab. So it ends early in a page that says so,
            # and that page repeats the request with no deadline.
            is_first_load = (
                method == "GET"
                and handler is not _pages.payload
                and not ("x-refresh" in request.headers or visit.get("patient"))
            )
            deadline = asyncio.timeout(_FIRST_ANSWER_SECONDS if is_first_load else None)
            try:
                async with deadline, admin:
                    return await handler(visit)
            except (ConfigurationError, InvalidRecordError) as error:
                return visit.error_page(400, "That cannot be used", str(error))
            except Exception as error:
                if deadline.expired():
                    return visit.render(
                        "waiting", 503, again=request.url.include_query_params(patient=1).query
                    )
                cause = describe(error)
                _logger.warning("The dashboard could not answer %s: %s", path, cause)
                if is_transient(error):
                    cause = f"PostgreSQL does not answer. {cause}"
                if method == "POST":
                    return visit.error_page(503, "The change may be incomplete", cause)
                return visit.error_page(503, "The outbox cannot be read", cause)

        return Route(path, endpoint, methods=[method])
