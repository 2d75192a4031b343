"""The webhook's connections: how many stay open, and where they may go."""

import asyncio
import contextlib
import errno
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from aiohttp.connector import Connection

from aioutbox.brokers._addresses import AddressGuard
from aioutbox.brokers._http_status import Tap

# We try only a few addresses, because each silent one holds a socket while the next is tried.
_ADDRESSES_PER_FAMILY = 2


class BoundedConnector(aiohttp.TCPConnector):
    """Holds at most `limit` connections, and opens only those that the `guard` allows.

    aiohttp's own limit is not enough. It does not count the idle connections that it keeps for each
    host, or those that it is closing, which can wait for ever on a server that no longer reads.
    """

    def __init__(self, limit: int, guard: AddressGuard | None) -> None:
        self._guard = guard
        self._lookups = _Lookups(limit) if guard else None
        self._connecting = 0
        self._in_use: set[asyncio.Transport] = set()
        self._idle: dict[asyncio.Transport, None] = {}  # The longest idle comes first.
        super().__init__(limit=limit, resolver=self._lookups, socket_factory=self._new_socket)

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        self._connecting += 1
        try:
            connection = await super().connect(*args, **kwargs)
        finally:
            self._connecting -= 1
        if (transport := connection.transport) is not None:
            Tap.watch(transport)
            self._idle.pop(transport, None)
            self._in_use.add(transport)
            connection.add_callback(partial(self._given_back, transport))
        return connection

    async def close(self, **options: Any) -> None:
        for transport in [*self._in_use, *self._idle]:
            _abort(transport)
        if self._lookups is not None:
            await self._lookups.close()
        await super().close(**options)

    def _new_socket(self, address_info: aiohttp.AddrInfoType) -> socket.socket:
        """Every connection starts here, with the very address that is then dialled."""
        family, kind, protocol, _, (host, *_) = address_info
        if self._guard is not None and not self._guard.allows(host):
            raise OSError(
                errno.EACCES,
                f"{host!r} is not a public address. To send there, list it in allow_networks",
            )
        while self._idle and self._connecting + len(self._in_use) + len(self._idle) > self.limit:
            self._discard(next(iter(self._idle)))
        return socket.socket(family, kind, protocol)

    def _given_back(self, transport: asyncio.Transport) -> None:
        self._in_use.discard(transport)
        self._idle[transport] = None
        # aiohttp has yet to decide whether it keeps the connection.
        asyncio.get_running_loop().call_soon(self._discard_if_closing, transport)

    def _discard_if_closing(self, transport: asyncio.Transport) -> None:
        if transport.is_closing():
            self._discard(transport)

    def _discard(self, transport: asyncio.Transport) -> None:
        self._idle.pop(transport, None)
        _abort(transport)


def _abort(transport: asyncio.Transport) -> None:
    # Some of asyncio's transports raise this once they are closed.
    with contextlib.suppress(AttributeError):
        transport.abort()


class _Lookups(AbstractResolver):
    """Looks names up in threads of its own.

    The event loop has only a few. Names whose servers are silent would fill them, and hold up
    every other name, the application's too.
    """

    def __init__(self, limit: int) -> None:
        self._threads = ThreadPoolExecutor(limit, "aioutbox-dns")

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        look_up = partial(
            socket.getaddrinfo, host, port, family, socket.SOCK_STREAM, flags=socket.AI_ADDRCONFIG
        )
        found = await asyncio.get_running_loop().run_in_executor(self._threads, look_up)
        results: list[ResolveResult] = []
        for its_family, _, protocol, _, (address, *_) in found:
            if sum(one["family"] == its_family for one in results) < _ADDRESSES_PER_FAMILY:
                results.append(
                    ResolveResult(
                        hostname=host,
                        host=str(address),
                        port=port,
                        family=its_family,
                        proto=protocol,
                        flags=socket.AI_NUMERICHOST,
                    )
                )
        return results

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
