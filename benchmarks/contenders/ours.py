"""aioutbox, at its defaults unless a scenario names an option."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import asyncpg

import aioutbox
from aioutbox.events import Hook
from benchmarks.contenders import Contender
from benchmarks.workload import Workload


class Aioutbox(Contender):
    library = "aioutbox"
    # Ids rise with time, as those of `Record` do.
    seed_sql = """
        , logged AS (
            INSERT INTO aioutbox.log (id, seq, topic, key, content_type, headers, payload)
            SELECT lpad(to_hex(n), 32, '0')::uuid, aioutbox.next_seq(), topic, key,
                   'application/octet-stream', headers::json, payload
            FROM source
            RETURNING id, seq, topic, key, aioutbox.record_size(payload, headers::text) AS size
        )
        INSERT INTO aioutbox.queue (seq, id, topic, key_hash, size)
        SELECT seq, id, topic, aioutbox.key_hash(key), size FROM logged
    """
    last_unsettled_sql = "SELECT max(seq) FROM aioutbox.queue"

    def __init__(self, make_hooks: Callable[[], Sequence[Hook]] = tuple, **options: Any) -> None:
        self._make_hooks = make_hooks
        self._options = options

    async def install(self, dsn: str) -> None:
        async with asyncpg.create_pool(dsn, min_size=1) as pool:
            await pool.execute(aioutbox.migration_sql())

    def relay(self, dsn: str, broker: Any, workload: Workload) -> AbstractAsyncContextManager[Any]:
        return aioutbox.Outbox(broker, dsn, hooks=self._make_hooks(), **self._options)
