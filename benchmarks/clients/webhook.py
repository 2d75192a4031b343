"""aiohttp's client, and a receiver for it."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
from aiohttp import web

from benchmarks.clients import Client
from benchmarks.sinks import SharedSink
from benchmarks.workload import LABEL


class WebhookClient(Client):
    """It sends the headers that our adapter does, since a receiver needs them to drop repeats."""

    concurrency = 64

    async def connect(self) -> None:
        session = aiohttp.ClientSession(raise_for_status=True, cookie_jar=aiohttp.DummyCookieJar())
        self._session = await self.cleanup.enter_async_context(session)

    async def publish(self, topic: str, payload: bytes) -> None:
        id = f"00000000-0000-0000-0000-{LABEL.unpack_from(payload)[0]:012x}"
        headers = {
            "Content-Type": "application/octet-stream",
            "aioutbox-id": id,
            "aioutbox-topic": topic,
            "webhook-id": id,
            "webhook-timestamp": str(int(time.time())),
        }
        async with self._session.post(
            self.address, data=payload, headers=headers, allow_redirects=False
        ):
            pass


@asynccontextmanager
async def receive(host: str, port: int, journal: Path) -> AsyncIterator[None]:
    async def handle(request: web.BaseRequest) -> web.Response:
        await sink.publish("", await request.read())
        return web.Response(status=204)

    async with SharedSink(journal) as sink:
        runner = web.ServerRunner(web.Server(handle, access_log=None))
        await runner.setup()
        await web.TCPSite(runner, host, port).start()
        yield
        await runner.cleanup()
