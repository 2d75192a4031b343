"""What `aioutbox run` answers on its port: /live, /health and /metrics."""

from collections.abc import Callable

from prometheus_client import REGISTRY
from prometheus_client.exposition import choose_encoder
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route, Router

from aioutbox import Health


def probes(health: Callable[[], Health]) -> Router:
    async def live(_: Request) -> Response:
        # There is nothing to check. If a relay ends, the process ends too, and if the event loop is
        # blocked, this request gets no answer.
        return JSONResponse({"ok": True})

    async def ready(_: Request) -> Response:
        found = health()
        return JSONResponse({"ok": found.ok, "reason": found.reason}, 200 if found.ok else 503)

    pages = {"/live": live, "/health": ready, "/healthz": ready, "/metrics": _metrics}
    routes = [Route(path + end, page) for path, page in pages.items() for end in ("", "/")]
    return Router(routes, default=PlainTextResponse("Ask for /live, /health or /metrics.", 404))


def _metrics(request: Request) -> Response:
    """Not async, so it runs in a thread and a slow collector does not hold up the relay."""
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(REGISTRY), media_type=content_type)
