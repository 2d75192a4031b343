"""A loopback TCP proxy that cuts, silences and delays the connections through it."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

LOOPBACK = "127.0.0.1"
CHUNK_BYTES = 256 * 1024
REMEMBERED_BYTES = 64 * 1024


@dataclass
class _Trap:
    marker: bytes
    reaches_server: bool
    sprung: asyncio.Event


class Connection:
    """One client's connection through the proxy."""

    def __init__(self, client: asyncio.StreamWriter) -> None:
        self.statements = 0  # How many PostgreSQL statements the client ran.
        self.sent = b""  # The start of what the client sent, to tell connections apart.
        self.silent = False
        self.loses_answer: _Trap | None = None
        self.sockets = [client]
        self._prepared: dict[bytes, bytes] = {}

    def silence(self) -> None:
        """Forward nothing ever again, not even a close: both ends are left half open."""
        self.silent = True

    def cut(self) -> None:
        for socket in self.sockets:
            socket.transport.abort()

    def requests_in(self, chunk: bytes) -> list[bytes]:
        """The chunk's requests. A prepared statement's text counts when it runs, and not before."""
        if len(self.sent) < REMEMBERED_BYTES:
            self.sent += chunk
        messages = list(_postgres_messages(chunk))
        requests = [] if messages and messages[0][0] == b"P" else [chunk]
        for kind, body in messages:
            self.statements += kind in (b"Q", b"E")
            if kind == b"P":
                name, _, text = body.partition(b"\0")
                self._prepared[name] = text
            elif kind == b"B":
                _portal, name, *_ = *body.split(b"\0", 2), b""
                requests += [self._prepared.get(name, b""), body]
        return requests


def _postgres_messages(chunk: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The kind and body of each message; nothing for a chunk in another protocol."""
    start = 0
    while 4 <= (length := int.from_bytes(chunk[start + 1 : start + 5])) < 2**24:
        yield chunk[start : start + 1], chunk[start + 5 : start + 1 + length]
        start += 1 + length


class Proxy:
    """Forwards `port` to `target_port`, adding `delay` seconds in each direction."""

    port: int

    def __init__(self, target_port: int, *, delay: float = 0) -> None:
        self.connections: list[Connection] = []
        self._target_port = target_port
        self._delay = delay
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._traps: list[_Trap] = []
        self._statements_of_closed = 0
        self._tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        self._server = await asyncio.start_server(self._accept, LOOPBACK, 0, limit=CHUNK_BYTES)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        self.cut()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    @property
    def statements(self) -> int:
        """How many PostgreSQL statements have passed through so far."""
        return self._statements_of_closed + sum(each.statements for each in self.connections)

    def reroute(self, url: str) -> str:
        """The target's URL, changed to go through the proxy."""
        return url.replace(f":{self._target_port}", f":{self.port}")

    def cut(self) -> None:
        """Drop every open connection. New ones are still accepted."""
        for connection in self.connections:
            connection.cut()

    def silence(self) -> None:
        """Hold back all traffic, on new connections too, until `resume`. Nothing is closed."""
        self._flowing.clear()

    def resume(self) -> None:
        self._flowing.set()

    def silence_existing(self, that_sent: bytes = b"") -> int:
        """Silence for good the open connections that sent these bytes, and return how many."""
        chosen = [connection for connection in self.connections if that_sent in connection.sent]
        for connection in chosen:
            connection.silence()
        return len(chosen)

    def retarget(self, port: int) -> None:
        """Send new connections to another port. Open ones stay where they are."""
        self._target_port = port

    def cut_before(self, marker: bytes) -> asyncio.Event:
        """Cut the next request that contains `marker` off from the server; sets the event then.

        Running a prepared PostgreSQL statement counts as containing that statement's text.
        """
        return self._set_trap(marker, reaches_server=False)

    def cut_after(self, marker: bytes) -> asyncio.Event:
        """As `cut_before`, but the server carries the request out and only its answer is lost."""
        return self._set_trap(marker, reaches_server=True)

    def _set_trap(self, marker: bytes, *, reaches_server: bool) -> asyncio.Event:
        self._traps.append(_Trap(marker, reaches_server, asyncio.Event()))
        return self._traps[-1].sprung

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = Connection(writer)
        self.connections.append(connection)
        task = asyncio.create_task(self._serve(connection, reader, writer))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve(
        self, connection: Connection, requests: asyncio.StreamReader, client: asyncio.StreamWriter
    ) -> None:
        try:
            await self._flowing.wait()
            answers, server = await asyncio.open_connection(
                LOOPBACK, self._target_port, limit=CHUNK_BYTES
            )
            connection.sockets.append(server)
            await asyncio.gather(
                self._forward_requests(connection, requests, server),
                self._forward_answers(connection, answers, client, server),
            )
        except OSError:
            pass  # The target is down: the client sees its connection dropped.
        finally:
            for socket in connection.sockets:
                socket.close()
            self.connections.remove(connection)
            self._statements_of_closed += connection.statements

    async def _forward_requests(
        self, connection: Connection, source: asyncio.StreamReader, server: asyncio.StreamWriter
    ) -> None:
        while chunk := await self._read(connection, source):
            if trap := self._take_trap(connection.requests_in(chunk)):
                if not trap.reaches_server:
                    connection.cut()
                    trap.sprung.set()
                    return
                connection.loses_answer = trap
            await self._send(server, chunk)
        await self._close(connection, server)

    async def _forward_answers(
        self,
        connection: Connection,
        source: asyncio.StreamReader,
        client: asyncio.StreamWriter,
        server: asyncio.StreamWriter,
    ) -> None:
        while chunk := await self._read(connection, source):
            if trap := connection.loses_answer:
                # A long answer starts before the commit, so let the server finish and hang up.
                connection.silence()
                await asyncio.sleep(self._delay)  # Lets requests that are on their way arrive.
                with contextlib.suppress(OSError):
                    server.write_eof()
                    await source.read()
                connection.cut()
                trap.sprung.set()
                return
            await self._send(client, chunk)
        await self._close(connection, client)

    def _take_trap(self, requests: list[bytes]) -> _Trap | None:
        for trap in self._traps:
            if any(trap.marker in request for request in requests):
                self._traps.remove(trap)
                return trap
        return None

    async def _read(self, connection: Connection, source: asyncio.StreamReader) -> bytes:
        """The next chunk to forward, or nothing once that end has closed."""
        while True:
            try:
                chunk = await source.read(CHUNK_BYTES)
            except OSError:
                chunk = b""
            await self._flowing.wait()
            if not (chunk and connection.silent):
                return chunk

    async def _send(self, sink: asyncio.StreamWriter, chunk: bytes) -> None:
        def write() -> None:
            if not sink.is_closing():
                sink.write(chunk)

        if self._delay:
            # A timer per chunk, as on a long wire: sleeping here would cap the bandwidth too.
            asyncio.get_running_loop().call_later(self._delay, write)
        else:
            write()
        with contextlib.suppress(OSError):
            await sink.drain()

    async def _close(self, connection: Connection, sink: asyncio.StreamWriter) -> None:
        if not connection.silent:
            await asyncio.sleep(self._delay)
            sink.close()
