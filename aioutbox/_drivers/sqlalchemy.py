"""SQLAlchemy's sessions and connections."""

from importlib import import_module
from typing import Any

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import InvalidRequestError, StatementError
from sqlalchemy.orm import Session, scoped_session

from aioutbox._drivers.base import (
    Arguments,
    Statement,
    needs_transaction,
    no_transaction,
    require_postgresql,
)
from aioutbox._errors import NoTransactionError


def run(
    target: Connection | Session | scoped_session[Session],
    statement: Statement | None,
    arguments: Arguments,
) -> Any:
    if isinstance(target, scoped_session):
        target = target()
    conn = _connection_of(target) if isinstance(target, Session) else target
    require_postgresql(conn.dialect.name)
    if needs_transaction(statement):
        _require_transaction(conn)
    if statement is None:
        return 0
    if isinstance(target, Session):
        _flush(target)
    query = statement.numbered if conn.dialect.paramstyle == "numeric_dollar" else statement.percent
    try:
        # Go through SQLAlchemy, because it may not have sent BEGIN on the driver's connection yet.
        result = conn.exec_driver_sql(query, arguments)
    except StatementError as error:
        # Otherwise the error's text would quote the payload.
        error.hide_parameters = True
        raise
    return result.scalar_one() if statement.has_result else None


async def run_async(target: Any, statement: Statement | None, arguments: Arguments) -> Any:
    # Calling an async_scoped_session gives its session.
    return await (target if hasattr(target, "run_sync") else target()).run_sync(
        run, statement, arguments
    )


def _connection_of(session: Session) -> Connection:
    """A session has a transaction for each bind, and only two-phase commit ties them together."""
    binds = _possible_binds(session)
    if binds is not None and len(binds) == 1:
        return session.connection(bind_arguments={"bind": binds.pop()})
    if binds == set() or session.twophase:
        return session.connection()
    raise NoTransactionError(
        "The session has several binds or its own get_bind, so this might commit without your "
        "other changes. Flush it, and pass the connection that makes those changes: "
        'session.connection(bind_arguments={"bind": engine}), or engine.sync_engine if it is async.'
    )


def _possible_binds(session: Session) -> set[Engine | Connection] | None:
    """Return every engine or connection that the session might use, or None if we cannot tell."""
    get_bind = type(session).get_bind
    if get_bind.__module__.startswith("flask_sqlalchemy."):
        return set(import_module("flask").current_app.extensions["sqlalchemy"].engines.values())
    if get_bind is not Session.get_bind:
        return None
    default = set() if session.bind is None else {session.bind}
    if hasattr(session, "binds"):
        return default | set(session.binds.values())
    # SQLAlchemy 2.0 keeps `binds` private. But get_bind inspects its argument only if the session
    # has binds, so an unmapped class makes it raise exactly then.
    try:
        return {session.get_bind(object)}
    except InvalidRequestError:
        return None


def _require_transaction(conn: Connection) -> None:
    # Under AUTOCOMMIT, in_transaction() is true although the server has none.
    if conn.connection.autocommit:
        raise no_transaction(
            "The connection's isolation level is AUTOCOMMIT",
            "Use an engine or connection without that level",
        )


def _flush(session: Session) -> None:
    """Lock the business rows before the write, so that a key's records follow their commits."""
    try:
        session.flush()
    except InvalidRequestError as error:
        # The only public sign that we were called from a flush event.
        if "already flushing" not in str(error):
            raise
