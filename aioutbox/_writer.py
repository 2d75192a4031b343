"""Writes records in the application's own transaction."""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from itertools import islice
from uuid import UUID

from aioutbox._drivers.base import Arguments, Statement
from aioutbox._drivers.dispatch import run, run_async
from aioutbox._drivers.shapes import AsyncConnectionLike, SyncConnectionLike
from aioutbox._errors import ConfigurationError, InvalidRecordError
from aioutbox._options import DEFAULT_SCHEMA, flag
from aioutbox._record import Record, checked_headers, parse_id
from aioutbox._redact import describe
from aioutbox._store.packing import pack_batches, pack_one
from aioutbox._store.sql import template
from aioutbox.events import HeaderSource

_logger = logging.getLogger("aioutbox")
# How many records a generator may build before the event loop gets a turn.
_RECORDS_PER_TURN = 1000


class _BaseWriter:
    def __init__(self, schema: str = DEFAULT_SCHEMA, *, hooks: Iterable[object] = ()) -> None:
        if not isinstance(hooks, Iterable):
            raise ConfigurationError(f"hooks is a {type(hooks).__name__}. Pass a list of hooks.")
        self.schema = schema
        self._write_one = Statement.from_template(template("write_one"), schema)
        self._write_batch = Statement.from_template(template("write_batch"), schema)
        self._replace_one = Statement.from_template(template("replace_one"), schema)
        self._cancel = Statement.from_template(template("cancel"), schema)
        self._header_sources = [hook for hook in hooks if isinstance(hook, HeaderSource)]
        self._reported_sources: set[int] = set()

    def _call_for(self, record: Record, replace: bool) -> tuple[Statement, Arguments]:
        statement = self._replace_one if flag("replace", replace) else self._write_one
        return statement, pack_one(_checked(record), self._added_headers())

    def _calls_for(self, records: list[Record]) -> Iterator[tuple[Statement, Arguments]]:
        if len(records) == 1:
            yield self._call_for(records[0], replace=False)
        else:
            for arguments in pack_batches(records, self._added_headers()):
                yield self._write_batch, arguments

    def _added_headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        for source in self._header_sources:
            try:
                headers |= checked_headers(source.write_headers())
            except Exception as error:
                if id(source) not in self._reported_sources:
                    self._reported_sources.add(id(source))
                    _logger.warning(
                        "%s.write_headers failed, so its headers are left out (logged once): %s",
                        type(source).__name__,
                        describe(error),
                    )
        return headers


class Writer(_BaseWriter):
    """Adds records to your open transaction, and never commits it. It needs no running outbox.

    Each call takes the connection or session that makes your other changes. `AsyncConnectionLike`
    lists the kinds. A session is flushed first. Errors from the database arrive as your driver's
    own exceptions.

    A call raises `NoTransactionError` if the record would not commit together with your changes.
    That is so for a pool or an engine, for an asyncpg connection or an autocommit connection
    outside `conn.transaction()`, and for a SQLAlchemy session with several binds and no
    `twophase=True`.

    Args:
        schema: The PostgreSQL schema of the outbox. Give the relay the same name.
        hooks: Each hook that is a `HeaderSource` adds its headers to every record.
    """

    async def write(
        self, conn: AsyncConnectionLike, record: Record, *, replace: bool = False
    ) -> bool:
        """Write one record. Return False if its id is already stored, and nothing was written.

        If another open transaction has written the same id, this call waits for it to end.

        With `replace`, the record takes the place of any stored record with its id, and goes to the
        end of its key's order. The call then returns False, and changes nothing, if the stored
        record may have been published, or was erased or sent again by an operator.
        """
        return await run_async(conn, *self._call_for(record, replace)) == 1

    async def cancel(self, conn: AsyncConnectionLike, id: UUID | str) -> bool:
        """Stop the record with this id from being published, once the transaction commits.

        Return False, and change nothing, if the record is unknown, was erased, or may have been
        published. That includes any record that a relay has fetched, even if its attempt failed. A
        relay fetches a due record within milliseconds, so use this call for records that are
        scheduled, paused, or behind a failed record.
        """
        return bool(await run_async(conn, self._cancel, (parse_id(id).hex,)))

    async def write_many(self, conn: AsyncConnectionLike, records: Iterable[Record]) -> int:
        """Write records in the order given, and return how many had a new id.

        All the records are gathered before any is written, so a bad one leaves none written. Each
        statement then sends up to 10,000 records or about 4 MiB.
        """
        gathered: list[Record] = []
        for part in _checked_parts(records):
            if gathered:
                await asyncio.sleep(0)
            gathered += part
        if not gathered:
            return await run_async(conn)
        written = 0
        for call in self._calls_for(gathered):
            written += await run_async(conn, *call)
        return written


class SyncWriter(_BaseWriter):
    """A `Writer` for blocking code. It adds records to your transaction, and never commits it.

    `SyncConnectionLike` lists the connections that it takes. With Django, call it inside
    `transaction.atomic()`. A connection with no transaction raises `NoTransactionError`.

    Args:
        schema: The PostgreSQL schema of the outbox. Give the relay the same name.
        hooks: Each hook that is a `HeaderSource` adds its headers to every record.
    """

    def write(self, conn: SyncConnectionLike, record: Record, *, replace: bool = False) -> bool:
        """Write one record. Return False if its id is already stored, and nothing was written.

        `replace` works as in `Writer.write`.
        """
        return run(conn, *self._call_for(record, replace)) == 1

    def cancel(self, conn: SyncConnectionLike, id: UUID | str) -> bool:
        """Stop the record with this id from being published, as `Writer.cancel` does."""
        return bool(run(conn, self._cancel, (parse_id(id).hex,)))

    def write_many(self, conn: SyncConnectionLike, records: Iterable[Record]) -> int:
        """Write records in the order given, and return how many had a new id."""
        gathered = [record for part in _checked_parts(records) for record in part]
        if not gathered:
            return run(conn)
        return sum(run(conn, *call) for call in self._calls_for(gathered))


def _checked(record: object) -> Record:
    if not isinstance(record, Record):
        raise InvalidRecordError(
            f"Expected a Record and got a {type(record).__name__}. "
            "Pass Record(topic, payload) to write, or several of them to write_many."
        )
    return record


def _checked_parts(records: Iterable[Record]) -> Iterator[list[Record]]:
    if not isinstance(records, Iterable):
        raise InvalidRecordError(
            f"write_many got a {type(records).__name__}. Pass a list of records, or call write."
        )
    remaining = iter(records)
    while part := list(map(_checked, islice(remaining, _RECORDS_PER_TURN))):
        yield part
