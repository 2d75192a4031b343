"""What decides how long done records are kept, for `doctor`."""

from datetime import datetime
from typing import NamedTuple

from aioutbox._store.database import Database


class History(NamedTuple):
    retentions: dict[str, float | None]
    """Seconds, by subscription. Infinite keeps all. So does None, which nobody has chosen."""
    shared_topics: dict[str, datetime]
    """Each with the time until which a subscription that comes to match it gets its records."""


async def read_history(database: Database) -> History:
    retentions = await database.run("stored_retentions")
    shared = await database.run("shared_topics")
    return History({row[0]: row[1] for row in retentions}, {row[0]: row[1] for row in shared})
