"""Each broker's own client, with our adapters' guarantees but only the payload in a message."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from typing import Any, ClassVar, Self, TypeVar

Item = TypeVar("Item")


class Client(ABC):
    concurrency: ClassVar[int] = 1000
    """How many calls in flight suit the client, bare or under txoutbox."""

    def __init__(self, address: str, **options: Any) -> None:
        self.address = address
        self.options = options
        self.cleanup = AsyncExitStack()

    async def __aenter__(self) -> Self:
        await self.connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.cleanup.aclose()

    @abstractmethod
    async def connect(self) -> None: ...

    @abstractmethod
    async def publish(self, topic: str, payload: bytes) -> None:
        """Return once the broker has acknowledged."""

    async def publish_all(self, topic: str, payloads: Sequence[bytes]) -> None:
        """Get them all acknowledged, in the fastest way that the client has."""
        await for_each(payloads, lambda payload: self.publish(topic, payload), self.concurrency)


async def for_each(
    items: Iterable[Item], action: Callable[[Item], Awaitable[object]], concurrency: int
) -> None:
    async def work() -> None:
        for item in remaining:
            await action(item)

    remaining = iter(items)
    await asyncio.gather(*(work() for _ in range(concurrency)))


def batches(payloads: Sequence[bytes], size: int) -> Iterable[Sequence[bytes]]:
    return (payloads[start : start + size] for start in range(0, len(payloads), size))
