"""How long done records are kept. That is stored with the outbox, so that all relays agree."""

from typing import NamedTuple

from aioutbox._store.database import Database

DEFAULT_RETENTION = 7 * 86400.0
# Relays that pruned by the default have left nothing older, even after a day's outage.
_OLDEST_UNDER_DEFAULT = DEFAULT_RETENTION + 86400.0


class History(NamedTuple):
    """In seconds."""

    retention: float | None
    """Infinite keeps all. None if nothing is stored."""
    oldest: float | None

    @property
    def outlasts_default(self) -> bool:
        return (self.oldest or 0) > _OLDEST_UNDER_DEFAULT


async def read_history(database: Database) -> History:
    return History(*(await database.run("stored_retention"))[0])
