"""A write takes its place in a key's order after the ORM's pending changes."""

import pytest
from sqlalchemy import NullPool, create_engine, event, exc, orm
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from aioutbox import ConfigurationError, Record, SyncWriter, Writer


class Base(orm.DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)


@pytest.fixture
async def url(conn, outbox_dsn):
    await conn.execute("CREATE TABLE orders (id serial PRIMARY KEY)")
    return outbox_dsn.replace("postgresql:", "postgresql+psycopg:")


async def test_the_session_is_flushed_before_the_record_is_written(url):
    engine = create_async_engine(url, poolclass=NullPool)
    statements = []
    event.listen(engine.sync_engine, "before_cursor_execute", lambda *a: statements.append(a[2]))
    async with AsyncSession(engine, autoflush=False) as session:
        session.add(Order())
        await Writer().write(session, Record("t", b""))
        assert "INSERT INTO orders" in statements[-2]
        assert "aioutbox" in statements[-1]


async def test_a_flush_event_can_write(url, conn):
    with orm.Session(create_engine(url, poolclass=NullPool)) as session:

        @event.listens_for(session, "after_flush")
        def announce(session, context):
            SyncWriter().write_many(session, [Record("t", order.id) for order in session.new])

        session.add(Order())
        session.commit()
    assert await conn.fetchval("SELECT payload FROM aioutbox.log") == b"1"


def test_an_error_in_the_applications_flush_gets_no_advice_about_the_schema(outbox_dsn):
    url = outbox_dsn.replace("postgresql:", "postgresql+psycopg:")
    with orm.Session(create_engine(url, poolclass=NullPool)) as session:
        session.add(Order())
        with pytest.raises(exc.ProgrammingError, match='"orders" does not exist') as raised:
            SyncWriter().write(session, Record("t", b""))
    assert not hasattr(raised.value, "__notes__")


def test_another_database_is_refused():
    with (
        orm.Session(create_engine("sqlite://", poolclass=NullPool)) as session,
        pytest.raises(ConfigurationError, match="leads to sqlite"),
    ):
        SyncWriter().write(session, Record("t", b""))
