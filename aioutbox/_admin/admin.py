"""The operator's view of an outbox."""

import json
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Self, Unpack
from uuid import UUID

from aioutbox._admin import decoding
from aioutbox._admin.calls import LONGEST_REACH, Progress, report
from aioutbox._admin.changing import ChangeCalls
from aioutbox._admin.diagnosis import diagnose
from aioutbox._admin.erasing import EraseCall
from aioutbox._admin.filters import Filters, Selection, checked_cursor, record_id
from aioutbox._admin.health import Stats
from aioutbox._admin.names import Names
from aioutbox._admin.pausing import PauseCalls
from aioutbox._admin.results import (
    Explanation,
    FailureGroup,
    Page,
    RecordInfo,
    RelayInfo,
    StoredRecord,
    Throughput,
)
from aioutbox._admin.subscriptions import SubscriptionCalls
from aioutbox._admin.why import MOST_AHEAD, explain, explain_absent, explain_unknown
from aioutbox._loops import PerLoop
from aioutbox._options import DEFAULT_SCHEMA, Duration, count, flag, seconds
from aioutbox._store.admin import AdminStore
from aioutbox._store.connections import EngineUrl, Pool, source_for
from aioutbox._store.database import Database

MAX_PAGE = 10_000
_MOST_TOPICS = 200
_MOST_OTHERS = 20
_GROUPED_FAILURES = 10_000
_MOST_GROUPS = 100
# How many records the first statement of a search looks at. Later statements look at more.
_FIRST_REACH = 1000


class Admin(ChangeCalls, PauseCalls, SubscriptionCalls, EraseCall):
    """Inspects and repairs an outbox. It needs no running relay, and its reads need only SELECT.

    A record has one delivery for each subscription that takes it. `list`, `count` and `select` give
    each record once. `stats`, `failures`, `throughput`, `requeue`, `skip` and `fail` count
    deliveries. `Filters` describes the `**filters` that several calls take. Where a call takes
    `on_progress`, that function is called with the running total after each batch.

    Args:
        database: A PostgreSQL URL, SQLAlchemy's `engine.url`, or an `asyncpg.Pool`, which is never
            closed. With a URL each call connects anew, unless it is made inside `async with admin`.
        schema: The PostgreSQL schema that holds the outbox.
    """

    def __init__(
        self, database: Pool | str | EngineUrl | Database, *, schema: str = DEFAULT_SCHEMA
    ) -> None:
        if not isinstance(database, Database):
            database = Database(source_for("database", database), schema)
        self.schema = database.schema
        self._store = AdminStore(database)
        self._names = Names(self._store)
        self._entered: PerLoop[list[ExitStack]] = PerLoop(list)

    async def __aenter__(self) -> Self:
        stack = ExitStack()
        stack.enter_context(self._connected())
        self._entered.get().append(stack)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._entered.get().pop().close()

    async def stats(self, *, exact: bool = False, subscription: str | None = None) -> Stats:
        """Return the backlog and what holds it up, for one `subscription` or for all.

        Beyond 10,000 undelivered records, the counts may come from a sample, which can miss a small
        tenant. The result's `estimated` then says so. With `exact`, every record is read.
        """
        flag("exact", exact)
        with self._connected():
            sub = await self._names.subscription_id(subscription)
            found = await self._store.read("health", sub, exact, _MOST_TOPICS, _MOST_OTHERS)
        return diagnose(found, self.schema)

    async def get(self, id: UUID | str) -> StoredRecord | None:
        """Return the record with its payload and history, or None if it is not stored."""
        found = await self._store.get(record_id(id))
        return found and decoding.stored_record(*found)

    async def why(self, id: UUID | str, *, subscription: str | None = None) -> Explanation:
        """Explain what the record is waiting for, and what to do about it.

        The answer is about the given `subscription`, or else about the one that is worst off.
        """
        asked = record_id(id)
        with self._connected():
            name = await self._names.subscription(subscription)
            situations = await self._situations(asked)
            if not situations:
                return explain_unknown(asked)
            explained = [
                explain(facts, await self._blocker(facts), self.schema)
                for facts in situations
                if name in (None, facts.record.subscription)
            ]
        if not explained:
            return explain_absent(situations[0].record, str(name))
        return replace(explained[0], others=tuple(explained[1:]))

    async def list(
        self,
        *,
        limit: int = 100,
        cursor: str | None = None,
        patience: Duration | None = None,
        newest_first: bool = False,
        **filters: Unpack[Filters],
    ) -> Page:
        """Return a page of the records that match the `filters`, without their payloads.

        Filters on the time, the key and the tenant are fast, and so are the status and the topic of
        undelivered records. Any other filter may search every retained record, so add `since`.

        Args:
            limit: The most records on the page, up to 10,000.
            cursor: The `cursor` of the page before, to go on from there.
            patience: The search stops after about this long. The page may then be short, or even
                empty, and still have a cursor. By default the search goes on until the page is
                full.
            newest_first: With True, the newest records come first, and otherwise the oldest.
        """
        count("limit", limit, most=MAX_PAGE)
        flag("newest_first", newest_first)
        cursor = checked_cursor(cursor)
        allowed = float("inf") if patience is None else seconds("patience", patience)
        deadline, reach = time.monotonic() + allowed, max(_FIRST_REACH, limit)
        records: tuple[RecordInfo, ...] = ()
        with self._connected():
            selection = await self._selection(filters)
            name = await self._names.subscription(selection.subscription)
            selection = replace(selection, subscription=name)
            wanted = await self._names.search_for(selection) | {"newest_first": newest_first}
            while True:
                want = limit - len(records)
                found, cursor = await self._store.find("find_records", wanted, cursor, reach, want)
                records += tuple(decoding.record_info(record, selection) for record in found)
                if cursor is None or len(records) == limit or time.monotonic() > deadline:
                    return Page(records, cursor)
                reach = min(4 * reach, LONGEST_REACH)

    async def count(self, *, on_progress: Progress = None, **filters: Unpack[Filters]) -> int:
        """Count the records that match the `filters`. The count is exact, so it can be slow."""
        total = 0
        with self._connected():
            async for found in self._search("find_count", await self._selection(filters)):
                total = report(total + found, on_progress)
        return total

    async def failures(
        self,
        *,
        subscription: str | None = None,
        topic: str | None = None,
        tenant: str | None = None,
    ) -> Sequence[FailureGroup]:
        """Return the failed deliveries in at most 100 groups by error, the largest group first.

        `subscription`, `topic` and `tenant` narrow the search, as they do in `Filters`. Beyond
        10,000 failed records, the groups of the larger topics are estimated from a sample.
        """
        selection = Selection.of({"subscription": subscription, "topic": topic, "tenant": tenant})
        with self._connected():
            wanted = json.dumps(await self._names.search_for(selection))
            found = await self._store.read(
                "failure_groups", wanted, _GROUPED_FAILURES, _MOST_GROUPS
            )
        return [decoding.failure_group(group) for group in found]

    async def relays(self) -> Sequence[RelayInfo]:
        """Return the running relays, and then those that died in about the last hour."""
        return [decoding.relay_info(relay) for relay in await self._store.read("relays")]

    async def throughput(
        self, window: Duration = 300, *, steps: int = 60, subscription: str | None = None
    ) -> Sequence[Throughput]:
        """Count the deliveries that became done in the last `window`, in equal `steps`.

        The oldest step comes first. With `subscription`, only its deliveries count.
        """
        step = seconds("window", window) / count("steps", steps, most=1000)
        with self._connected():
            sub = await self._names.subscription_id(subscription)
            found = await self._store.read("throughput", step, steps, sub)
        return [decoding.throughput(entry, step) for entry in found]

    async def _situations(self, id: UUID) -> Sequence[decoding.Situation]:
        found = await self._store.read("record_situation", str(id), MOST_AHEAD)
        return decoding.situations(found) if found else ()

    async def _blocker(self, facts: decoding.Situation) -> decoding.Situation | None:
        for ahead in await self._situations(facts.blocker) if facts.blocker else ():
            # It may have become done since the first look.
            if ahead.record.subscription == facts.record.subscription and not ahead.record.outcome:
                return ahead
        return None
