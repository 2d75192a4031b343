"""Django's `connection` and `connections[alias]`."""

from typing import Any

from aioutbox._drivers.base import (
    Arguments,
    Statement,
    needs_transaction,
    no_transaction,
    require_postgresql,
)


def run(conn: Any, statement: Statement | None, arguments: Arguments) -> Any:
    require_postgresql(conn.vendor)
    # An atomic block turns autocommit off for as long as it lasts.
    if needs_transaction(statement) and conn.get_autocommit():
        raise no_transaction(
            "The connection is outside an atomic block", "Call inside `transaction.atomic()`"
        )
    if statement is None:
        return 0
    with conn.cursor() as cursor:
        cursor.execute(statement.percent, arguments)
        return cursor.fetchone()[0] if statement.has_result else None
