"""The port on which `aioutbox run` answers /health and /metrics."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from threading import Thread

from prometheus_client import MetricsHandler

from aioutbox import ConfigurationError, Outbox

_PATIENCE = 2


@asynccontextmanager
async def serve_probes(outbox: Outbox, host: str, port: int) -> AsyncIterator[str]:
    """Yields the URL. Requests are answered in threads, so a blocked event loop shows as ill."""
    loop, host = asyncio.get_running_loop(), host.strip("[]")

    async def health() -> dict[str, object]:
        found = outbox.health()
        return {"ok": found.ok, "reason": found.reason}

    class Handler(MetricsHandler):
        timeout = _PATIENCE

        def do_GET(self) -> None:
            path = self.path.partition("?")[0].rstrip("/")
            if path == "/metrics":
                super().do_GET()
            elif path in ("/health", "/healthz"):
                self._send_health()
            else:
                self.send_error(HTTPStatus.NOT_FOUND, explain="Ask for /health or /metrics")

        def _send_health(self) -> None:
            try:
                answer = asyncio.run_coroutine_threadsafe(health(), loop).result(_PATIENCE)
            except TimeoutError:
                answer = {"ok": False, "reason": "The event loop is blocked."}
            self.send_response(HTTPStatus.OK if answer["ok"] else HTTPStatus.SERVICE_UNAVAILABLE)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise ConfigurationError(
            f"Cannot listen on --host {host!r}, --port {port}: {error.strerror}. "
            "Choose an address of this machine and a free port."
        ) from None
    with server:
        Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        try:
            yield f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}"
        finally:
            await asyncio.to_thread(server.shutdown)
