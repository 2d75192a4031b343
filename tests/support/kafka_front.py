"""A proxy before Kafka's mock that does what the mock cannot: TLS, logins, quotas and a limit."""

import asyncio
import contextlib
import re
import struct

from tests.support.servers import HOST

PRODUCE, GET_PRODUCER_ID = 0, 22
_HANDSHAKE, _VERSIONS, _AUTHENTICATE = 17, 18, 36
_LOGIN_FAILED = 58
# A batch begins with its offset, length, leader epoch and format. Its producer follows later.
_PRODUCER = re.compile(rb"\0{8}.{4}\0{4}\x02.{26}(.{14})", re.S)


class KafkaFront:
    """Stands for all three brokers and forwards to the first, which must lead every partition."""

    def __init__(self, server, tls=None):
        self._mock, self._tls = server, tls
        self.batches = []  # The producer id, epoch and sequence number of each produce request.
        self.swallows = None  # A kind of request, after which its connection is silent.
        self.swallowed = asyncio.Event()
        self.throttle_ms = 0
        self.max_request_bytes = 2**31
        self.login = None
        self.session_ms = 0
        self.logins = 0
        self._sockets = []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, HOST, 0, ssl=self._tls)
        port = self._server.sockets[0].getsockname()[1]
        self.address = f"{HOST}:{port}"
        self._stack = contextlib.ExitStack()
        for broker in (1, 2, 3):
            self._stack.enter_context(self._mock.advertised(broker, port))
        return self

    async def __aexit__(self, *exc_info):
        self._stack.close()
        self._server.close()
        self.cut()

    def cut(self):
        for socket in self._sockets:
            if not socket.is_closing():
                socket.transport.abort()

    async def _serve(self, requests, client):
        self._sockets.append(client)
        answers, broker = await asyncio.open_connection(HOST, self._mock.port)
        with (
            contextlib.closing(client),
            contextlib.closing(broker),
            contextlib.suppress(EOFError, OSError),
        ):
            while len(request := await _read(requests)) <= self.max_request_bytes:
                kind, version = struct.unpack_from(">hh", request)
                if kind in (_HANDSHAKE, _AUTHENTICATE):
                    _write(client, request[4:8] + self._log_in(kind, request))
                    continue
                if kind == PRODUCE:
                    self.batches.append(struct.unpack(">qhi", _PRODUCER.search(request)[1]))
                if kind == self.swallows:
                    self.swallowed.set()
                    await requests.read()
                    return
                _write(broker, request)
                _write(client, self._amended(kind, version, await _read(answers)))

    def _log_in(self, kind, request):
        if kind == _HANDSHAKE:
            return struct.pack(">hih5s", 0, 1, 5, b"PLAIN")
        if not request.endswith("\0{}\0{}".format(*self.login).encode()):
            complaint = b"Invalid username or password"
            return struct.pack(">hh", _LOGIN_FAILED, len(complaint)) + complaint + bytes(12)
        self.logins += 1
        return struct.pack(">hhiq", 0, -1, 0, self.session_ms)

    def _amended(self, kind, version, answer):
        if kind == PRODUCE:
            return answer[:-5] + struct.pack(">ib", self.throttle_ms, 0)
        if kind == _VERSIONS and version == 0:
            count = int.from_bytes(answer[6:10]) + 2
            logins = struct.pack(">6h", _HANDSHAKE, 0, 1, _AUTHENTICATE, 0, 1)
            return answer[:6] + count.to_bytes(4) + logins + answer[10:]
        return answer


async def _read(stream):
    return await stream.readexactly(int.from_bytes(await stream.readexactly(4)))


def _write(stream, frame):
    stream.write(len(frame).to_bytes(4) + frame)
