"""Ways to hold another session's statement at a chosen point."""

import asyncio
from contextlib import asynccontextmanager

from tests.support.harness import poll

_WAITING = """SELECT EXISTS (SELECT FROM pg_stat_activity
                             WHERE $1 = ANY (pg_blocking_pids(pid)))"""
_LOCK = 4711


class Hold:
    def __init__(self, app, conn):
        self._app = app
        self._pid = conn.get_server_pid()

    async def reached(self, unless_done: asyncio.Task | None = None):
        """Wait until a statement is held, or until the task has ended without being held."""

        async def look():
            ended = unless_done is not None and unless_done.done()
            return ended or await self._app.pool.fetchval(_WAITING, self._pid)

        await poll(look)


@asynccontextmanager
async def holding_table(app, table, mode="EXCLUSIVE"):
    """Holds each statement that changes the table. ACCESS EXCLUSIVE also holds those that read."""
    async with app.pool.acquire() as conn, conn.transaction():
        await conn.execute(f"LOCK TABLE aioutbox.{table} IN {mode} MODE")
        yield Hold(app, conn)


@asynccontextmanager
async def holding_rows(app, event, table, when="true"):
    """Holds each statement once it has changed a row. `event` is a trigger's, such as INSERT."""
    async with app.pool.acquire() as conn:
        await conn.execute(f"""
            CREATE FUNCTION public.hold() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_advisory_xact_lock_shared({_LOCK}); RETURN NULL; END';
            CREATE TRIGGER hold AFTER {event} ON aioutbox.{table}
            FOR EACH ROW WHEN ({when}) EXECUTE FUNCTION public.hold()""")
        async with conn.transaction():
            await conn.execute(f"SELECT pg_advisory_xact_lock({_LOCK})")
            yield Hold(app, conn)
