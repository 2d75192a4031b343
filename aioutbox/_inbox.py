"""Turns repeated deliveries into one effect at the consumer."""

import math
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from uuid import UUID

from aioutbox import _ids
from aioutbox._drivers.base import Arguments, Statement
from aioutbox._drivers.dispatch import run, run_async
from aioutbox._drivers.shapes import AsyncConnectionLike, SyncConnectionLike
from aioutbox._errors import InvalidRecordError
from aioutbox._options import DEFAULT_SCHEMA, Duration, flag, seconds
from aioutbox._record import check_text, parse_id
from aioutbox._store.sql import template

# Well past the outbox's own retention, within which a record can be sent again.
DEFAULT_RETENTION = timedelta(days=30)
_MAX_CONSUMER_BYTES = 255
_MAX_ID_BYTES = 255
# Accepts prune more ids than they add, so the table also shrinks after a burst.
_ACCEPTS_PER_PRUNE = 100
_IDS_PER_PRUNE = 500


def _stored_id(value: object) -> UUID:
    """A UUID is stored as itself, however it is spelled. Other text is stored as a digest."""
    with suppress(InvalidRecordError):
        return parse_id(value)
    if not isinstance(value, str | bytes):
        problem = f"is a {type(value).__name__}. Pass a UUID or text"
    else:
        data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
        if not data.strip():
            problem = "is empty. Pass the id that came with the message"
        elif len(data) > _MAX_ID_BYTES:
            problem = f"is over the limit of {_MAX_ID_BYTES} bytes. Pass it through record_id()"
        else:
            return _ids.record_id("aioutbox.inbox", data)
    raise InvalidRecordError(f"The id {problem}.")


class _BaseInbox:
    def __init__(
        self, schema: str = DEFAULT_SCHEMA, *, retention: Duration | None = DEFAULT_RETENTION
    ) -> None:
        self.schema = schema
        self._retention = math.inf if retention is None else seconds("retention", retention)
        self._accept = Statement.from_template(template("inbox_accept"), schema)
        self._prune = Statement.from_template(template("inbox_prune"), schema)
        self._shorten = Statement.from_template(template("inbox_shorten"), schema)
        self._accepts: Counter[str] = Counter()

    def _accept_arguments(self, record_id: UUID | str | bytes, consumer: str) -> Arguments:
        check_text("consumer", consumer, _MAX_CONSUMER_BYTES)
        stored = _stored_id(record_id)
        to_prune = 0 if self._accepts[consumer] % _ACCEPTS_PER_PRUNE else _IDS_PER_PRUNE
        self._accepts[consumer] += 1
        return consumer, stored.hex, self._retention, to_prune

    def _prune_call(self, consumer: str, shorten: bool) -> tuple[Statement, Arguments]:
        check_text("consumer", consumer, _MAX_CONSUMER_BYTES)
        statement = self._shorten if flag("shorten", shorten) else self._prune
        return statement, (consumer, self._retention)


class Inbox(_BaseInbox):
    """Remembers the ids that a consumer has handled, so that a repeated record has one effect.

    Call `accept` in the transaction that makes the effect, on any connection that `Writer` takes.

    Args:
        schema: The PostgreSQL schema of the outbox, which also holds the inbox's table. Migrate the
            consumer's database to create it. No relay has to run there.
        retention: An id is remembered for at least this long, and None keeps every id. Choose a
            time longer than any repeat can take, including a rewind of the broker. The longest
            retention that a consumer has ever used applies to all its ids.
    """

    async def accept(
        self, conn: AsyncConnectionLike, record_id: UUID | str | bytes, *, consumer: str
    ) -> bool:
        """Return True the first time that this consumer sees the id. A rollback forgets the id.

        If another open transaction has accepted the same id, this call waits for it to end.

        Args:
            conn: The connection whose transaction makes the effect.
            record_id: A UUID in any spelling, or any other text or bytes, up to 255 bytes. Other
                text must match exactly, and is stored as a digest.
            consumer: The name of the effect, such as "billing". Replicas of a service share one
                name. Handlers that must each see the record use different names.
        """
        return await run_async(conn, self._accept, self._accept_arguments(record_id, consumer)) == 1

    async def prune(
        self, conn: AsyncConnectionLike, *, consumer: str, shorten: bool = False
    ) -> int:
        """Forget the expired ids of `consumer`, and return how many there were.

        At READ COMMITTED, `accept` prunes by itself. Call this now and then if the consumer uses a
        stricter level, or once it is retired. To shorten a consumer's retention, deploy the new
        `retention` everywhere, and then call this once with `shorten=True`.
        """
        return await run_async(conn, *self._prune_call(consumer, shorten))


class SyncInbox(_BaseInbox):
    """An `Inbox` for blocking code, on any connection that `SyncWriter` takes.

    It remembers the ids that a consumer has handled, so that a repeated record has one effect.
    `schema` and `retention` are the same as for `Inbox`.
    """

    def accept(
        self, conn: SyncConnectionLike, record_id: UUID | str | bytes, *, consumer: str
    ) -> bool:
        """Return True the first time that `consumer` sees the id. A rollback forgets the id."""
        return run(conn, self._accept, self._accept_arguments(record_id, consumer)) == 1

    def prune(self, conn: SyncConnectionLike, *, consumer: str, shorten: bool = False) -> int:
        """Forget the expired ids of `consumer`. `shorten` works as in `Inbox.prune`."""
        return run(conn, *self._prune_call(consumer, shorten))
