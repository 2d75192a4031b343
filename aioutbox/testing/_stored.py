"""Reads, empties and ages the outbox on the test's own connection, whichever its driver."""

import json
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, TypeVar, overload
from uuid import UUID

from aioutbox._drivers.base import Arguments, Statement
from aioutbox._drivers.dispatch import is_async, run, run_async
from aioutbox._drivers.shapes import AsyncConnectionLike, SyncConnectionLike
from aioutbox._options import DEFAULT_SCHEMA, Duration, flag, quoted_schema, seconds
from aioutbox._store.migrate import TABLES
from aioutbox._store.sql import template

_T = TypeVar("_T")
# Not read from the catalog, because the schema may hold a user's tables too.
_OWN_TABLES = set(re.findall(r"(?m)^CREATE (?:UNLOGGED )?TABLE (\w+)", TABLES))
# These describe the outbox and its running relays, and hold nothing that a test wrote.
_KEPT_TABLES = {"backfill", "subscription", "removed_subscription", "installed", "boot", "relay"}


@dataclass(frozen=True, slots=True)
class WrittenRecord:
    """A stored record, as `written` returns it. The fields are those of `Record`."""

    id: UUID
    topic: str
    payload: bytes
    key: str | None
    headers: Mapping[str, str]
    content_type: str
    tenant: str | None
    deliver_at: datetime | None
    expires_at: datetime | None

    def json(self) -> Any:
        """Return the payload, decoded as JSON."""
        return json.loads(self.payload)


@overload
def written(  # type: ignore[overload-overlap]
    conn: SyncConnectionLike, *, committed: bool = ..., schema: str = ...
) -> list[WrittenRecord]: ...
@overload
def written(
    conn: AsyncConnectionLike, *, committed: bool = ..., schema: str = ...
) -> Awaitable[list[WrittenRecord]]: ...
def written(conn: object, *, committed: bool = False, schema: str = DEFAULT_SCHEMA) -> object:
    """List the records that the open transaction of `conn` wrote, in order.

    Await it if `conn` is async. Scheduled records are included. If the code under test commits,
    pass `committed=True`. Committed records are then listed too, whether or not they were
    delivered, and no transaction need be open. `schema` names the outbox.
    """
    statement = Statement.from_template(template("written"), schema)
    statement = replace(statement, needs_transaction=not flag("committed", committed))
    return _call(conn, statement, (committed,), _records)


@overload
def clear(conn: SyncConnectionLike, *, schema: str = ...) -> None: ...  # type: ignore[overload-overlap]
@overload
def clear(conn: AsyncConnectionLike, *, schema: str = ...) -> Awaitable[None]: ...
def clear(conn: object, *, schema: str = DEFAULT_SCHEMA) -> object:
    """Delete every record, pause and inbox id of the outbox in `schema`. Subscriptions stay.

    Await it if `conn` is async. It waits for other transactions that have changed the outbox, and
    it never commits.
    """
    return _with_tables_locked(conn, schema, template("clear"))


@overload
def advance(  # type: ignore[overload-overlap]
    conn: SyncConnectionLike, duration: Duration, *, schema: str = ...
) -> None: ...
@overload
def advance(
    conn: AsyncConnectionLike, duration: Duration, *, schema: str = ...
) -> Awaitable[None]: ...
def advance(conn: object, duration: Duration, *, schema: str = DEFAULT_SCHEMA) -> object:
    """Bring every future time of the outbox in `schema` nearer, as if `duration` had passed.

    That covers scheduled times, retries, expiries, `give_up_after`, throttles and rate limits. Time
    jumps, so a record that would have become due and then expired is only expired. Times in the
    past stay as they are, so nothing is pruned sooner.

    Await it if `conn` is async. It never commits, and relays stand still until you do, so commit
    before you call `Outbox.drain`.
    """
    steps = template("advance").format(seconds=seconds("duration", duration, allow_zero=True))
    return _with_tables_locked(conn, schema, steps)


def _with_tables_locked(conn: object, schema: str, steps: str) -> object:
    quoted_schema(schema)
    tables = ", ".join(f"'{name}'" for name in sorted(_OWN_TABLES - _KEPT_TABLES))
    block = template("with_tables_locked")
    sql = block.format(schema_hex=schema.encode().hex(), tables=tables, steps=steps)
    statement = Statement(schema, sql, sql, needs_transaction=False, has_result=False)
    return _call(conn, statement, (), lambda _: None)


def _call(
    conn: object, statement: Statement, arguments: Arguments, decode: Callable[[Any], _T]
) -> _T | Awaitable[_T]:
    async def later() -> _T:
        return decode(await run_async(conn, statement, arguments))

    return later() if is_async(conn) else decode(run(conn, statement, arguments))


def _records(text: str) -> list[WrittenRecord]:
    records = []
    for row in json.loads(text):
        row["id"] = UUID(row["id"])
        row["payload"] = bytes.fromhex(row["payload"])
        row["headers"] = row["headers"] or {}
        for name in ("deliver_at", "expires_at"):
            row[name] = row[name] and datetime.fromisoformat(row[name])
        records.append(WrittenRecord(**row))
    return records
