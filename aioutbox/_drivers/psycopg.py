"""psycopg 3's connections."""

from typing import Any

from psycopg import AsyncConnection, AsyncRawCursor, Connection, RawCursor
from psycopg.pq import TransactionStatus
from psycopg.rows import scalar_row

from aioutbox._drivers.base import Arguments, Statement, needs_transaction, no_transaction


def _transaction_is_confirmed(conn: Connection[Any] | AsyncConnection[Any]) -> bool:
    """Raise if a connection in autocommit mode has no transaction.

    Return False if we cannot tell, because another task or thread is running a query. The caller
    then sends an empty query, which waits for that query to end. A pipeline also hides the status
    until it is synced, so the caller first syncs it by entering and leaving a nested pipeline.
    """
    status = conn.info.transaction_status
    if status == TransactionStatus.IDLE:
        raise no_transaction(
            "The connection is in autocommit mode", "Call inside a `conn.transaction()` block"
        )
    return status != TransactionStatus.ACTIVE


def run(conn: Connection[Any], statement: Statement | None, arguments: Arguments) -> Any:
    while conn.autocommit and needs_transaction(statement):
        if conn.info.pipeline_status:
            with conn.pipeline():
                pass
        if _transaction_is_confirmed(conn):
            break
        conn.execute("", prepare=False)
    if statement is None:
        return 0
    cursor = conn.cursor(row_factory=scalar_row)
    query = statement.numbered if isinstance(cursor, RawCursor) else statement.percent
    cursor.execute(query, arguments)
    return cursor.fetchone() if statement.has_result else None


async def run_async(
    conn: AsyncConnection[Any], statement: Statement | None, arguments: Arguments
) -> Any:
    while conn.autocommit and needs_transaction(statement):
        if conn.info.pipeline_status:
            async with conn.pipeline():
                pass
        if _transaction_is_confirmed(conn):
            break
        await conn.execute("", prepare=False)
    if statement is None:
        return 0
    cursor = conn.cursor(row_factory=scalar_row)
    query = statement.numbered if isinstance(cursor, AsyncRawCursor) else statement.percent
    await cursor.execute(query, arguments)
    return await cursor.fetchone() if statement.has_result else None
