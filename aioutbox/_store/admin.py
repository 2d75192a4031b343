"""The statements behind `Admin`."""

import json
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple, TypeAlias
from uuid import UUID

import asyncpg

from aioutbox._errors import OutboxError, SchemaError
from aioutbox._retry import RetryPolicy
from aioutbox._store.database import Database, sqlstate
from aioutbox._store.migrate import ensure_schema

Verb: TypeAlias = Literal["requeue", "skip", "fail"]
Search: TypeAlias = Literal["find_records", "find_ids", "find_count"]

# Retry only errors that prove a rollback. After any other, a replay may already have committed.
_ROLLED_BACK = (asyncpg.DeadlockDetectedError, asyncpg.LockNotAvailableError)
_RETRY = RetryPolicy(backoff_retries=3, is_transient=lambda error: isinstance(error, _ROLLED_BACK))
_NOT_ADMITTED = ("AO002", "AO003")


class Changed(NamedTuple):
    deliveries: int = 0
    records: int = 0


class AdminStore:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._schema_checked = False

    async def read(self, name: str, *args: object) -> Any:
        """Run a statement whose answer is one JSON text."""
        return json.loads((await self._run(name, *args))[0][0] or "null")

    async def get(self, id: UUID) -> tuple[Any, Any, str | None, bytes] | None:
        """The record's description, its history, its headers as JSON, and its payload."""
        rows = await self._run("get_record", str(id))
        described, history, headers, payload = rows[0]
        if payload is None:
            return None
        return json.loads(described), json.loads(history), headers, payload

    async def find(
        self,
        search: Search,
        filters: Mapping[str, object],
        after: str | None,
        reach: int,
        want: int,
    ) -> tuple[Any, str | None]:
        """Up to `want` matches among the next `reach` records, and where to go on."""
        encoded = json.dumps(filters, default=datetime.isoformat)
        found, cursor = (await self._run(search, encoded, after, reach, want))[0]
        return json.loads(found), cursor

    async def find_among(self, ids: Sequence[str], filters: Mapping[str, object]) -> list[str]:
        encoded = json.dumps(filters, default=datetime.isoformat)
        return list(await self.read("find_among", ids, encoded))

    async def now(self) -> datetime:
        return await self.time_ago(0)

    async def time_ago(self, seconds: float) -> datetime:
        """The time that was so many seconds ago, by the database's clock."""
        return datetime.fromisoformat(await self.read("time_ago", seconds))

    async def oldest_first(self, ids: Sequence[str]) -> list[str]:
        return [row[0] for row in await self._run("oldest_first", ids)]

    async def set_status(
        self,
        verb: Verb,
        ids: Sequence[str],
        expected: str | None,
        subscription: int | None,
        outcomes: Sequence[str] | None,
        error: str | None,
    ) -> Changed:
        try:
            rows = await self._run("set_status", verb, ids, expected, subscription, outcomes, error)
        except asyncpg.LockNotAvailableError as cause:
            raise OutboxError(
                "An open transaction holds one of the records, as a cancel or a replace does, so "
                "its batch was left alone. Try again once that has ended."
            ) from cause
        return Changed(*rows[0])

    async def set_paused(self, subscription: int, topic: str, tenant: str, paused: bool) -> bool:
        """-1 and "" stand for any."""
        return bool((await self._run("set_paused", subscription, topic, tenant, paused))[0][0])

    async def prune(self, cutoff: datetime) -> AsyncIterator[int]:
        """Prune batch after batch, and give the number of records in each."""
        floors = "{}"
        while True:
            floors, pruned = (await self._run("prune_before", cutoff.isoformat(), floors))[0]
            if pruned is None:
                return
            yield pruned

    async def _run(self, name: str, *args: object) -> list[asyncpg.Record]:
        with self.database.source.kept_open():
            if not self._schema_checked:
                await ensure_schema(self.database, migrate=False)
                self._schema_checked = True
            try:
                return await _RETRY.call(self.database.run, name, *args)
            except asyncpg.PostgresError as error:
                if sqlstate(error) in _NOT_ADMITTED:
                    raise SchemaError(str(error)) from None
                raise
