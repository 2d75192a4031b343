"""Django's `connection` and `connections[alias]`."""

from typing import Any

from aioutbox._drivers.base import Arguments, Statement, no_transaction, require_postgresql


def run(conn: Any, statement: Statement | None, arguments: Arguments) -> int:
    require_postgresql(conn.vendor)
    if not conn.in_atomic_block and conn.get_autocommit():
        raise no_transaction(
            "The connection is outside an atomic block", "Call inside `transaction.atomic()`"
        )
    if statement is None:
        return 0
    with conn.cursor() as cursor:
        cursor.execute(statement.percent, arguments)
        result: int = cursor.fetchone()[0]
    return result
