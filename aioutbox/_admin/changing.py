"""`Admin.requeue`, `skip`, `fail` and `prune`."""

from collections.abc import AsyncIterator, Callable, Sequence
from datetime import datetime
from typing import TypeAlias, Unpack
from uuid import UUID

from aioutbox._admin.calls import BATCH, Calls, Progress, report
from aioutbox._admin.filters import Filters, Selection, record_id
from aioutbox._admin.matches import Matches, pack
from aioutbox._admin.times import moment
from aioutbox._errors import ConfigurationError
from aioutbox._options import Duration, seconds
from aioutbox._record import Status
from aioutbox._store.admin import Changed, Verb

Retention: TypeAlias = Duration | datetime

CHANGEABLE = {
    "requeue": {Status.PENDING, Status.FAILED, Status.DONE},
    "skip": {Status.PENDING, Status.FAILED},
    "fail": {Status.PENDING},
}


class ChangeCalls(Calls):
    async def select(
        self,
        *,
        as_of: datetime | str | None = None,
        on_progress: Progress = None,
        **filters: Unpack[Filters],
    ) -> Matches:
        """Find the records that a change with these `filters` would take. Pass the result to one.

        Records that are written, or that fail, after `as_of` are left out. That is the start of the
        search, unless you pass the `as_of` of an earlier result. `on_progress` is called with the
        running total after each batch.
        """
        packed, total = bytearray(), 0
        with self._connected():
            selection = (await self._selection(filters)).for_a_change()
            now = await self._store.now()
            began = now if as_of is None else moment("as_of", as_of, now)
            async for ids in self._search("find_ids", selection, began):
                packed += pack(ids)
                total = report(total + len(ids), on_progress)
        return Matches(selection, began, packed)

    async def requeue(
        self, *ids: UUID | str | Matches, on_progress: Progress = None, **filters: Unpack[Filters]
    ) -> int:
        """Retry failed or retrying records now, or send done ones again. Return how many changed.

        The count is of deliveries. Records that a relay holds are left alone. A skipped record is
        sent again only by its id, or if the filter `skipped` or `outcome` asks for it.

        Args:
            *ids: The records' ids, or one result of `select`.
            on_progress: It is called with the running total after each batch.
            **filters: Alone, they match failed records unless `status` or `outcome` says otherwise.
                Beside ids they match any status, a record must match both, and a cancelled record
                is not sent.
        """
        return await self._change("requeue", ids, filters, on_progress)

    async def skip(
        self, *ids: UUID | str | Matches, on_progress: Progress = None, **filters: Unpack[Filters]
    ) -> int:
        """Make records done without publishing them, so that their keys go on. Return how many.

        Args:
            *ids: The records' ids, or one result of `select`.
            on_progress: It is called with the running total after each batch.
            **filters: These select records as they do for `requeue`.
        """
        return await self._change("skip", ids, filters, on_progress)

    async def fail(
        self, *ids: UUID | str | Matches, on_progress: Progress = None, **filters: Unpack[Filters]
    ) -> int:
        """Make pending records `FAILED`, so that each holds up its key. Return how many changed.

        Args:
            *ids: The records' ids, or one result of `select`.
            on_progress: It is called with the running total after each batch.
            **filters: These select records as they do for `requeue`.
        """
        return await self._change("fail", ids, filters, on_progress)

    async def prune(self, retention: Retention, *, on_progress: Progress = None) -> int:
        """Forget done records and their ids, and return how many there were.

        Args:
            retention: Records go if they have been done for longer than this, or since before this
                `datetime`. The retentions of the subscriptions are ignored.
            on_progress: It is called with the running total after each batch.
        """
        total = 0
        with self._connected():
            # The cutoff stands still, or a busy relay would keep this going for ever.
            cutoff = await self._cutoff(retention)
            async for pruned in self._store.prune(cutoff):
                total = report(total + pruned, on_progress)
        return total

    async def count_prunable(self, retention: Retention) -> int:
        """How many records `prune` would forget, at most: one that was replayed since stays."""
        with self._connected():
            cutoff = await self._cutoff(retention)
            return int(await self._store.read("count_prunable", cutoff.isoformat()))

    async def _change(
        self, verb: Verb, ids: Sequence[object], filters: Filters, on_progress: Progress
    ) -> int:
        changed = await change_status(
            self, verb, ids, filters, lambda so_far: report(so_far.deliveries, on_progress)
        )
        return changed.deliveries

    async def _batches(
        self, ids: Sequence[object], filters: Filters
    ) -> AsyncIterator[Sequence[str]]:
        """Oldest first, so that replays keep key order.

        The search ends before the first change. A change frees keys, whose next records may then
        fail alike, and a search that was still going would take those too.
        """
        first = ids[0] if ids else await self.select(**filters)
        if isinstance(first, Matches):
            for batch in first.batches(BATCH):
                yield batch
            return
        distinct = [*{str(record_id(id)) for id in ids}]
        if len(distinct) > BATCH:
            distinct = await self._store.oldest_first(distinct)
        selection = await self._selection(filters)
        for start in range(0, len(distinct), BATCH):
            yield await self._among(distinct[start : start + BATCH], selection)

    async def _cutoff(self, retention: Retention) -> datetime:
        if isinstance(retention, datetime):
            return moment("retention", retention, await self._store.now())
        return await self._store.time_ago(seconds("retention", retention, allow_zero=True))


async def change_status(
    admin: ChangeCalls,
    verb: Verb,
    ids: Sequence[object],
    filters: Filters,
    on_batch: Callable[[Changed], object] = lambda _: None,
) -> Changed:
    """Also counts the records, for a caller that tells a person how many of theirs changed."""
    total = Changed()
    with admin._connected():
        selection = await selection_to_change(admin, verb, ids, filters)
        if selection.status not in {None, *CHANGEABLE[verb]}:
            return total
        sub = await admin._names.subscription_id(selection.subscription)
        async for batch in admin._batches(ids, filters):
            changed = await admin._store.set_status(
                verb, batch, selection.status, sub, selection.outcomes, selection.error
            )
            total = Changed(total.deliveries + changed.deliveries, total.records + changed.records)
            on_batch(total)
    return total


async def selection_to_change(
    admin: Calls, verb: Verb, ids: Sequence[object], filters: Filters
) -> Selection:
    """Refuses a change that does not say clearly which records it is about."""
    selection = await admin._selection(filters)
    if matches := [one for one in ids if isinstance(one, Matches)]:
        if len(ids) > 1 or selection != Selection():
            raise ConfigurationError(
                f"{verb} takes a result of select by itself. Give the filters to select."
            )
        return matches[0].selection
    if not ids and selection == Selection():
        raise ConfigurationError(
            f"{verb} needs ids or at least one filter, such as status, topic, tenant or key."
        )
    return selection.for_a_change(beside_ids=bool(ids))
