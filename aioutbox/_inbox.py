"""Turns repeated deliveries into one effect at the consumer."""

from collections import Counter
from datetime import timedelta
from uuid import UUID

from aioutbox._drivers.base import Arguments, Statement
from aioutbox._drivers.dispatch import run, run_async
from aioutbox._options import DEFAULT_SCHEMA, Duration, seconds
from aioutbox._record import check_text, parse_id
from aioutbox._store.sql import template

# Well past the outbox's own retention, within which a record can be sent again.
DEFAULT_RETENTION = timedelta(days=30)
_MAX_CONSUMER_BYTES = 255
# Pruning outpaces accepting, so the table also shrinks after a burst.
_ACCEPTS_PER_PRUNE = 100
_IDS_PER_PRUNE = 500


class _BaseInbox:
    def __init__(
        self, schema: str = DEFAULT_SCHEMA, *, retention: Duration | None = DEFAULT_RETENTION
    ) -> None:
        self.schema = schema
        self._retention = None if retention is None else seconds("retention", retention)
        self._accept = Statement.from_template(template("inbox_accept"), schema)
        self._prune = Statement.from_template(template("inbox_prune"), schema)
        self._accepts: Counter[str] = Counter()

    def _accept_arguments(self, record_id: UUID | str | bytes, consumer: str) -> Arguments:
        _, retention = self._prune_arguments(consumer)
        if self._accepts[consumer] % _ACCEPTS_PER_PRUNE:
            retention = None
        self._accepts[consumer] += 1
        return consumer, parse_id(record_id).hex, retention, _IDS_PER_PRUNE

    def _prune_arguments(self, consumer: str) -> Arguments:
        check_text("consumer", consumer, _MAX_CONSUMER_BYTES)
        return consumer, self._retention


class Inbox(_BaseInbox):
    """Remembers the ids that each consumer has handled, for at least `retention` (None: for good).

    It takes the same connections as `Writer`.
    """

    async def accept(self, conn: object, record_id: UUID | str | bytes, *, consumer: str) -> bool:
        """True if `consumer` is to handle this record, in the transaction of `conn`.

        While another transaction has accepted the same id, this waits for its end.
        """
        return await run_async(conn, self._accept, self._accept_arguments(record_id, consumer)) == 1

    async def prune(self, conn: object, *, consumer: str) -> int:
        """Forget all of the consumer's expired ids, and return how many there were."""
        return await run_async(conn, self._prune, self._prune_arguments(consumer))


class SyncInbox(_BaseInbox):
    """`Inbox` for the connections that `SyncWriter` takes."""

    def accept(self, conn: object, record_id: UUID | str | bytes, *, consumer: str) -> bool:
        """True if `consumer` is to handle this record, in the transaction of `conn`."""
        return run(conn, self._accept, self._accept_arguments(record_id, consumer)) == 1

    def prune(self, conn: object, *, consumer: str) -> int:
        """Forget all of the consumer's expired ids, and return how many there were."""
        return run(conn, self._prune, self._prune_arguments(consumer))
