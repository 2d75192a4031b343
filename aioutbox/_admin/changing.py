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
        """Find the records that `requeue`, `skip` or `fail` would change, given these `filters`.

        A `count` and a later change are two searches, which can find different records. To change
        only the records that you counted, select them and pass the result to the change.

        Records that are written, or that fail, after `as_of` are left out. By default that is the
        start of the search. Pass the `as_of` of an earlier result to repeat its search.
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

        A failed record keeps its place in its key's order, and its attempts are reset. A scheduled
        record keeps its time. A done record is replayed: it goes to the end of its key's order with
        the same id, and gets a new deadline from `give_up_after`. Records that are in progress
        are left alone, so pause their topic first to include them.

        A record that was left unsent on purpose should not go out by accident. So a skipped record
        is replayed only by its id, or if the filter `skipped` or `outcome` asks for it. A record
        past its own `expires_at` is replayed only by its id, with no filter but `status` and
        `subscription`. A cancelled record needs its id and no filter, and an erased record is never
        replayed.

        Records change in the order written, 1,000 to a transaction. If the call is interrupted, the
        finished batches stay, and running a replay again repeats them.

        Args:
            *ids: The records' ids, or one result of `select`.
            **filters: Without ids, filters match only failed records, unless `status` or `outcome`
                says otherwise. With ids, a record must match both, and may have any status. A call
                with neither ids nor filters is refused.
        """
        return await self._change("requeue", ids, filters, on_progress)

    async def skip(
        self, *ids: UUID | str | Matches, on_progress: Progress = None, **filters: Unpack[Filters]
    ) -> int:
        """Make pending or failed records done without publishing them. Return how many changed.

        Later records of their keys then go on. `ids` and `filters` work as they do for `requeue`.
        """
        return await self._change("skip", ids, filters, on_progress)

    async def fail(
        self, *ids: UUID | str | Matches, on_progress: Progress = None, **filters: Unpack[Filters]
    ) -> int:
        """Make pending records `FAILED`, so that each holds up its key. Return how many changed.

        `ids` and `filters` work as they do for `requeue`.
        """
        return await self._change("fail", ids, filters, on_progress)

    async def prune(self, retention: Retention, *, on_progress: Progress = None) -> int:
        """Delete done records and forget their ids. Return how many there were.

        Args:
            retention: Records go if they have been done for longer than this duration, or since
                before this `datetime`. The retentions of the subscriptions are ignored, and so is
                the hour for which a record that no subscription took is kept for new subscriptions.
        """
        total = 0
        with self._connected():
            # Fix the cutoff now. If it moved, a busy relay could keep this call going for ever.
            cutoff = await self._cutoff(retention)
            async for pruned in self._store.prune(cutoff):
                total = report(total + pruned, on_progress)
        return total

    async def count_prunable(self, retention: Retention) -> int:
        """Return an upper bound on how many records `prune` would delete with this `retention`."""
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
        """Yields the ids to change, oldest first, so that replays keep key order.

        The search must end before the first change. A change frees keys, whose next records may
        then fail in the same way, and a search that was still running would take those too.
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
    """Counts records as well as deliveries, for a caller that reports both to a person."""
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
