"""Reads the status of an answer that aiohttp cannot parse.

aiohttp gives no status for an answer with an oversized or misspelt header, or with more body than
it announced. The endpoint has taken the record all the same, and would be sent it for ever.
"""

import asyncio
import re
from contextvars import ContextVar
from typing import cast

answer_start: ContextVar[bytearray] = ContextVar("answer_start")
"""Where the first bytes of the answer to this task's request go."""

_KEPT_BYTES = 4096
# Interim answers, such as 100 Continue, come before the real one.
_STATUS = re.compile(rb"(?>HTTP/1\.\d 1\d\d.*?\n\r?\n)*HTTP/1\.\d ([2-9]\d\d)\s", re.DOTALL)


def status_in(start: bytearray) -> int | None:
    found = _STATUS.match(start)
    return int(found[1]) if found else None


class Tap(asyncio.Protocol):
    """Stands between a connection and aiohttp, and copies the start of each answer."""

    def __init__(self, inner: asyncio.Protocol) -> None:
        self._inner = inner
        self._start = bytearray()

    @classmethod
    def watch(cls, transport: asyncio.Transport) -> None:
        """Call this before each request."""
        if not isinstance(tap := transport.get_protocol(), cls):
            transport.set_protocol(tap := cls(cast(asyncio.Protocol, tap)))
        tap._start = answer_start.get()

    def data_received(self, data: bytes) -> None:
        self._start += data[: _KEPT_BYTES - len(self._start)]
        self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._inner.connection_lost(exc)

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()
