"""A broker that keeps what it is sent in a list."""

import asyncio
import json
from dataclasses import dataclass
from typing import Any

from aioutbox._broker import Delivery
from aioutbox._errors import TransientError
from aioutbox._options import Duration, count, seconds


@dataclass(frozen=True, slots=True)
class Message:
    """A record that a `MemoryBroker` acknowledged."""

    topic: str
    payload: bytes
    record: Delivery

    def json(self) -> Any:
        """Return the payload, decoded as JSON."""
        return json.loads(self.payload)


@dataclass(slots=True)
class _Fault:
    topic: str | None
    error: Exception | None = None
    """None stalls."""
    times_left: int | None = None


class MemoryBroker:
    """A broker for tests, which keeps what it is sent, and fails or stalls on demand.

    Use it only from the event loop that runs the relay.
    """

    def __init__(self) -> None:
        self.messages: list[Message] = []
        """What was acknowledged, in order of arrival."""
        self.attempts = 0
        """How often `publish` was called, including the calls that failed or stalled."""
        self._faults: list[_Fault] = []
        self._waiters: set[asyncio.Event] = set()
        self._stalled: set[asyncio.Event] = set()

    async def publish(self, topic: str, payload: bytes, *, record: Delivery) -> None:
        """Add the record to `messages`, unless this broker was told to fail or stall."""
        self.attempts += 1
        while fault := self._fault_for(topic):
            if fault.error is None:
                await _wait_among(self._stalled)
                continue
            if fault.times_left is not None:
                fault.times_left -= 1
            # Each raise would otherwise lengthen the one traceback.
            raise fault.error.with_traceback(None)
        self.messages.append(Message(topic, payload, record))
        _wake(self._waiters)

    def fail(
        self, error: Exception | None = None, *, times: int | None = None, topic: str | None = None
    ) -> None:
        """Make publishes raise `error`, which by default is a `TransientError`.

        That lasts for `times` publishes, or else until `recover`. With `topic`, only the records of
        that topic fail.
        """
        if error is None:
            error = TransientError("MemoryBroker was told to fail")
        self._faults.append(_Fault(topic, error, None if times is None else count("times", times)))

    def stall(self, *, topic: str | None = None) -> None:
        """Make publishes, of one `topic` or of all, hang until `recover` or until they time out."""
        self._faults.append(_Fault(topic))

    def recover(self) -> None:
        """End every failure and stall."""
        self._faults.clear()
        _wake(self._stalled)

    async def wait_for(
        self, count: int = 1, *, topic: str | None = None, timeout: Duration = 10
    ) -> list[Message]:
        """Wait until at least `count` messages have arrived, and return them all.

        With `topic`, only its messages count. After `timeout`, this raises `TimeoutError`.
        """
        found: list[Message] = []
        seen = 0
        try:
            async with asyncio.timeout(seconds("timeout", timeout)):
                while True:
                    found += [new for new in self.messages[seen:] if topic in (None, new.topic)]
                    if len(found) >= count:
                        return found
                    seen = len(self.messages)
                    await _wait_among(self._waiters)
        except TimeoutError:
            topics = sorted({message.topic for message in self.messages})
            raise TimeoutError(
                f"{len(found)} of {count} messages arrived in time, after {self.attempts} "
                f"attempts. Topics seen: {topics}. Check that the transaction committed and that "
                "the outbox is running."
            ) from None

    def _fault_for(self, topic: str) -> _Fault | None:
        for fault in self._faults:
            if fault.topic in (None, topic) and fault.times_left != 0:
                return fault
        return None


async def _wait_among(waiters: set[asyncio.Event]) -> None:
    # A new event for each wait, because an event stays bound to its first loop.
    woken = asyncio.Event()
    waiters.add(woken)
    try:
        await woken.wait()
    finally:
        waiters.remove(woken)


def _wake(waiters: set[asyncio.Event]) -> None:
    for waiter in waiters:
        waiter.set()
