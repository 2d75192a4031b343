"""What the harness needs from aioutbox and from each peer.

Each has its own module, so that a relay's process imports only its own library.
"""

from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar

from benchmarks.workload import Workload

# aioutbox's first wait after a failure. Tuned peers get it too, in place of their longer ones.
RETRY_SECONDS = 0.2


class Contender(ABC):
    library: ClassVar[str]
    seed_sql: ClassVar[str]
    """Inserts the rows of `source` as the library's own writer would."""
    last_unsettled_sql: ClassVar[str]
    """The highest number that is not yet settled, found through an index."""

    @property
    def name(self) -> str:
        return self.library

    @abstractmethod
    async def install(self, dsn: str) -> None:
        """Create the library's tables."""

    @abstractmethod
    def relay(self, dsn: str, broker: Any, workload: Workload) -> AbstractAsyncContextManager[Any]:
        """Publish to `broker` while the context is open."""


class Peer(Contender):
    def __init__(self, *, tuned: bool = True, batch_size: int = 1000) -> None:
        self.tuned = tuned
        self.batch_size = batch_size

    @property
    def name(self) -> str:
        settings = f"tuned (batches of {self.batch_size:,})" if self.tuned else "defaults"
        return f"{self.library}, {settings}"
