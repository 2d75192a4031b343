"""Helpers for an application's tests. The pytest fixtures are in `aioutbox.testing.fixtures`."""

from aioutbox._public import adopt_exports
from aioutbox.testing._binaries import PostgresLaunchError
from aioutbox.testing._broker import MemoryBroker, Message
from aioutbox.testing._postgres import ThrowawayPostgres
from aioutbox.testing._stored import WrittenRecord, advance, clear, written

__all__ = [
    "MemoryBroker",
    "Message",
    "PostgresLaunchError",
    "ThrowawayPostgres",
    "WrittenRecord",
    "advance",
    "clear",
    "written",
]
adopt_exports(__name__)
