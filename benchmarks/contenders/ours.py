"""aioutbox, at its defaults unless a scenario names an option."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any
from uuid import UUID

import asyncpg

from aioutbox import Outbox, Record, Writer
from aioutbox.events import Hook
from aioutbox.testing import MemoryBroker
from benchmarks.contenders import Contender
from benchmarks.workload import HEADERS, Workload

# A record's id is its number, so ids rise with time as those of `Record` do.
NUMBER_SQL = "('x' || right(id::text, 8))::bit(32)::int"
WRITER = Writer()


class Aioutbox(Contender):
    library = "aioutbox"
    last_unsettled_sql = (
        f"SELECT {NUMBER_SQL} FROM aioutbox.queue ORDER BY subscription DESC, seq DESC LIMIT 1"
    )

    def __init__(self, make_hooks: Callable[[], Sequence[Hook]] = tuple, **options: Any) -> None:
        self._make_hooks = make_hooks
        self._options = options

    async def install(self, dsn: str) -> None:
        async with Outbox(MemoryBroker(), dsn):
            pass

    def batch(self, workload: Workload, numbers: range) -> list[Record]:
        options: dict[str, Any] = {
            "headers": HEADERS if workload.headers else None,
            "deliver_at": workload.deliver_at,
            "expires_at": workload.expires_at,
        }
        options = {name: value for name, value in options.items() if value}
        records = []
        for number in numbers:
            topic, tenant, key, payload = workload.entry(number)
            if tenant:
                options["tenant"] = tenant
            records.append(Record(topic, payload, id=UUID(int=number), key=key, **options))
        return records

    async def write(self, connection: asyncpg.Connection, batch: list[Record]) -> None:
        if len(batch) == 1:
            await WRITER.write(connection, batch[0])
        else:
            await WRITER.write_many(connection, batch)

    def relay(self, dsn: str, broker: Any, workload: Workload) -> AbstractAsyncContextManager[Any]:
        return Outbox(broker, dsn, hooks=self._make_hooks(), **self._options)
