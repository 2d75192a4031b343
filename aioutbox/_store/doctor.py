"""What `doctor` reads besides the outbox's health: the server's state, and pruning's settings."""

import json
from dataclasses import dataclass
from datetime import datetime

from aioutbox._store.connections import is_behind_pooler
from aioutbox._store.database import Database


@dataclass(frozen=True, slots=True)
class VacuumHolder:
    kind: str
    name: str
    application: str | None
    seconds: float | None
    transactions: int
    """How many transactions have begun since the holder did."""


@dataclass(frozen=True, slots=True)
class TableHealth:
    name: str
    live: int
    dead: int
    bytes: int
    vacuumed_ago: float | None
    autovacuum: bool


@dataclass(frozen=True, slots=True)
class SequenceHealth:
    problem: str | None
    """What is wrong with the sequence's options, such as a `CACHE`."""
    behind: bool


async def sequence_health(database: Database) -> SequenceHealth:
    return SequenceHealth(*(await database.run("sequence_health"))[0])


async def vacuum_holders(database: Database) -> list[VacuumHolder]:
    """What keeps vacuum from removing dead rows, the oldest first."""
    return [VacuumHolder(**row) for row in json.loads(await database.value("vacuum_holders"))]


async def table_health(database: Database) -> list[TableHealth]:
    rows = json.loads(await database.value("table_health", database.schema))
    return [TableHealth(**row) for row in rows]


async def retentions(database: Database) -> dict[str, float | None]:
    """Seconds, by subscription. Infinity keeps all. So does None, which means none was given."""
    return {row[0]: row[1] for row in await database.run("stored_retentions")}


async def shared_topics(database: Database) -> dict[str, datetime]:
    """Each with the time until which a subscription that comes to match it gets its records."""
    return {row[0]: row[1] for row in await database.run("shared_topics")}


async def goes_through_pooler(database: Database) -> bool:
    async with database.connection() as connection:
        return await is_behind_pooler(connection)
