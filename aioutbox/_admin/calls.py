"""What the parts of `Admin` share."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from typing import Any, TypeAlias

from aioutbox._admin.filters import Filters, Selection
from aioutbox._admin.names import Names
from aioutbox._admin.times import moment
from aioutbox._store.admin import AdminStore, Search

Progress: TypeAlias = Callable[[int], object] | None

# Records per change, which bounds how long their locks keep a relay waiting.
BATCH = 1000
# The most records that one statement of a search looks at.
LONGEST_REACH = 50_000


class Calls:
    schema: str
    _store: AdminStore
    _names: Names

    def _connected(self) -> AbstractContextManager[None]:
        return self._store.database.source.kept_open()

    async def _selection(self, filters: Filters) -> Selection:
        times = {name: filters.get(name) for name in ("since", "until")}
        # Parse the times once before connecting, so that a typo is refused at once. The real values
        # need the database's clock.
        local = datetime.now(UTC)
        given = [moment(name, value, local) for name, value in times.items() if value is not None]
        return Selection.of(filters, await self._store.now() if given else None)

    async def _among(self, ids: Sequence[str], selection: Selection) -> Sequence[str]:
        """Return the ids of this batch that match the selection."""
        if selection == Selection():
            return ids
        return await self._store.find_among(ids, await self._names.search_for(selection))

    async def _search(
        self, search: Search, selection: Selection, as_of: datetime | None = None
    ) -> AsyncIterator[Any]:
        """Search in short statements, and yield what each statement found."""
        wanted, cursor = await self._names.search_for(selection) | {"as_of": as_of}, None
        while True:
            found, cursor = await self._store.find(
                search, wanted, cursor, LONGEST_REACH, LONGEST_REACH
            )
            yield found
            if cursor is None:
                return


def report(total: int, on_progress: Progress) -> int:
    if on_progress:
        on_progress(total)
    return total
