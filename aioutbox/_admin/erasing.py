"""`Admin.erase`."""

import asyncio
import time
from collections.abc import Sequence
from typing import Unpack
from uuid import UUID

from aioutbox._admin.calls import BATCH, Calls, Progress, report
from aioutbox._admin.filters import Filters, Selection, record_id
from aioutbox._admin.matches import Matches, pack, unpack
from aioutbox._errors import ConfigurationError, OutboxError
from aioutbox._options import Duration, seconds

_LOOK_AGAIN = 0.05
_MOST_NAMED = 10


class EraseIncompleteError(OutboxError):
    """`Admin.erase` ran out of patience. Call it again.

    `erased` is how many records it erased. `remaining` has the ids of those that still have their
    content, because a relay or an open transaction is using them.
    """

    def __init__(self, erased: int, remaining: Sequence[UUID]) -> None:
        super().__init__(erased, remaining)
        self.erased = erased
        self.remaining = remaining

    def __str__(self) -> str:
        named = ", ".join(map(str, self.remaining[:_MOST_NAMED]))
        if (more := len(self.remaining) - _MOST_NAMED) > 0:
            named += f" and {more:,} more"
        return (
            f"Erased {self.erased:,}, but not {named}. A relay still holds each, and may publish "
            "it, or an open transaction has cancelled or replaced it. Erase again."
        )


class EraseCall(Calls):
    async def erase(
        self,
        *ids: UUID | str | Matches,
        patience: Duration = 60,
        on_progress: Progress = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Remove records' payload, headers, key and errors, and never send them again.

        Return how many records were erased. Each record's id, topic, tenant and times stay until it
        is pruned. An erase cannot reach what brokers and consumers have, logs, backups and archived
        WAL, or the old versions of rows, which stay in PostgreSQL's files until vacuum reuses their
        space.

        Args:
            *ids: The records' ids, or a result of `select`.
            patience: How long to wait for records that a relay is publishing. After that, this
                raises `EraseIncompleteError`.
            **filters: They match records of every status. Beside ids, a record must match both.
        """
        allowed = seconds("patience", patience, allow_zero=True)
        erased, deadline = 0, None
        with self._connected():
            packed = await self._ids_to_erase(ids, filters)
            while packed:
                if deadline is not None:
                    await asyncio.sleep(_LOOK_AGAIN)
                remaining = bytearray()
                for batch in unpack(packed, BATCH):
                    result = await self._store.read("erase", batch)
                    remaining += pack(result["remaining"])
                    erased = report(erased + result["erased"], on_progress)
                packed, deadline = remaining, deadline or time.monotonic() + allowed
                if packed and time.monotonic() >= deadline:
                    raise EraseIncompleteError(erased, [UUID(id) for (id,) in unpack(packed, 1)])
        return erased

    async def _ids_to_erase(
        self, ids: Sequence[UUID | str | Matches], filters: Filters
    ) -> bytearray:
        """The ids are packed, at 16 bytes each."""
        selection = await self._selection(filters)
        if not ids and selection == Selection():
            raise ConfigurationError(
                "erase needs ids or at least one filter, such as tenant or key."
            )
        named, packed = bytearray(), bytearray()
        for given in ids:
            for id in given if isinstance(given, Matches) else [record_id(given)]:
                named += id.bytes
        for batch in unpack(named, BATCH):
            packed += pack(await self._among(batch, selection))
        if not ids:
            # The search stops at the present, or a busy writer would keep it going for ever.
            now = await self._store.now()
            async for found in self._search("find_ids", selection, now):
                packed += pack(found)
        return packed
