"""What a schema is, and what it holds, in a form that can be compared."""

from pathlib import Path

_FACTS = Path(__file__).with_suffix(".sql").read_text("utf-8")


async def definitions(conn):
    return {line for (line,) in await conn.fetch(_FACTS)}


async def contents(conn):
    """The rows of each table and sequence, as JSON."""
    names = await conn.fetch(
        "SELECT oid::regclass::text FROM pg_class"
        " WHERE relnamespace = 'aioutbox'::regnamespace AND relkind IN ('r', 'S')"
    )
    rows = "SELECT array_agg(to_jsonb(r)::text ORDER BY r::text) FROM (TABLE {}) r"
    return {name: await conn.fetchval(rows.format(name)) for (name,) in names}
