"""Schema version 1, and the statements by which release 0.1.0 filled it."""

import json
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

from aioutbox import Record
from tests.support.harness import numbered

VERSION = 1
SCHEMA = Path(__file__).with_suffix(".sql").read_text("utf-8")

# As its manual gave them.
ROLES = ("writer", "relay", "viewer", "operator", "consumer")
GRANTS = """
GRANT USAGE ON SCHEMA aioutbox
    TO {prefix}_writer, {prefix}_relay, {prefix}_viewer, {prefix}_operator, {prefix}_consumer;
GRANT INSERT ON aioutbox.log, aioutbox.queue TO {prefix}_writer;
GRANT USAGE ON SEQUENCE aioutbox.queue_seq TO {prefix}_writer;
GRANT SELECT (seq, id, topic, key, headers, payload) ON aioutbox.log TO {prefix}_writer;
GRANT SELECT, DELETE ON aioutbox.log TO {prefix}_relay;
GRANT SELECT, UPDATE, DELETE ON aioutbox.queue TO {prefix}_relay;
GRANT SELECT, INSERT, UPDATE, DELETE ON aioutbox.done, aioutbox.topic, aioutbox.relay
    TO {prefix}_relay;
GRANT SELECT, INSERT ON aioutbox.boot TO {prefix}_relay;
GRANT SELECT ON SEQUENCE aioutbox.queue_seq TO {prefix}_relay;
GRANT SELECT ON aioutbox.log, aioutbox.queue, aioutbox.done, aioutbox.topic, aioutbox.relay,
    aioutbox.queue_seq TO {prefix}_viewer, {prefix}_operator;
GRANT UPDATE (seq, replay, skipped) ON aioutbox.log TO {prefix}_operator;
GRANT INSERT, UPDATE, DELETE ON aioutbox.queue TO {prefix}_operator;
GRANT INSERT ON aioutbox.done TO {prefix}_operator;
GRANT INSERT, UPDATE ON aioutbox.topic TO {prefix}_operator;
GRANT USAGE ON SEQUENCE aioutbox.queue_seq TO {prefix}_operator;
GRANT SELECT, INSERT, UPDATE, DELETE ON aioutbox.inbox TO {prefix}_consumer;
"""


async def write_one(conn, record):
    due = record.deliver_at and f"+{record.deliver_at.total_seconds():f}"
    headers = json.dumps(dict(record.headers)) if record.headers else None
    await conn.execute(
        "SELECT aioutbox.write_one($1, $2, $3, $4, $5, $6, $7)",
        *(str(record.id), record.topic, record.key, record.content_type, headers),
        *(record.payload, due),
    )


async def accept(conn, consumer):
    """A new id, which the inbox has taken."""
    id = uuid4()
    assert await conn.fetchval(
        "SELECT aioutbox.inbox_accept($1, $2, $3, $4)", consumer, str(id), None, 100
    )
    return id


class OldRelay:
    def __init__(self, pool):
        self._pool = pool
        self._number = 7
        self._token = 0
        self._held = {}

    async def claim(self, lease=600.0):
        """Returns how many records it took."""
        self._token += 1
        live = list({row["claim"] for row in self._held.values()})
        *rows, _ = await self._pool.fetch(
            "SELECT * FROM aioutbox.claim($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)",
            *(self._number, self._token, live, 100, 2**23, lease, [], 0, False, "{}"),
        )
        self._held |= {row["id"]: row for row in rows}
        return len(rows)

    async def acknowledge(self, record):
        row = self._held.pop(record.id.bytes)
        await self._settle(done=[row["seq"]], claims=[row["claim"]])

    async def give_back(self, record, state, *, wait=0, error=None):
        row = self._held.pop(record.id.bytes)
        back = {"seq": row["seq"], "claim": row["claim"], "state": state, "wait": wait}
        await self._settle(
            returned=[back | {"firm": False, "charged": bool(error), "error": error}]
        )

    async def mark_down(self, topic):
        await self._settle(verdicts=[{"topic": topic, "kind": "down", "error": "refused"}])

    async def _settle(self, done=(), claims=(), returned=(), verdicts=()):
        await self._pool.execute(
            "SELECT aioutbox.settle($1, $2, $3, $4, $5)",
            *(self._number, done, claims, json.dumps(returned), json.dumps(verdicts)),
        )


async def fill(pool):
    """Each group has one key, and its first record is in the state that names it."""
    relay = OldRelay(pool)

    async def write(*records):
        for record in records:
            await write_one(pool, record)
        return records

    async def line(topic, count=3):
        return await write(*numbered(count, topic, keys=1))

    async def operate(verb, record):
        assert await pool.fetchval("SELECT aioutbox.set_status($1, $2, NULL)", verb, [record.id])

    had = SimpleNamespace()
    had.done, had.replayed = await line("done", 2), await line("replayed", 1)
    await relay.claim()
    for record in (*had.done, *had.replayed):
        await relay.acknowledge(record)
    had.skipped = await line("skipped", 1)
    await operate("skip", had.skipped[0])

    had.failed, had.retrying = await line("failed", 1), await line("retrying", 1)
    await relay.claim()
    await relay.give_back(had.failed[0], "failed", error="too large")
    await relay.give_back(had.retrying[0], "due", wait=3600, error="timed out")
    had.failed += await write(*numbered(2, "failed", keys=1, start=1))
    had.retrying += await write(*numbered(2, "retrying", keys=1, start=1))

    await pool.execute("SELECT aioutbox.set_paused('paused', true)")
    await relay.mark_down("down")
    had.paused, had.down = await line("paused"), await line("down")
    # Its key spans two topics, so this waits for the pause as well.
    had.paused += await write(Record("open", 3, key="paused-0"))
    assert await relay.claim() == 0

    had.leased = await line("leased", 2)
    assert await relay.claim(lease=0.5) == 2
    had.leased += await write(Record("leased", 2, key="leased-0"))

    had.scheduled = await write(Record("scheduled", 0, deliver_at=timedelta(days=1)))
    had.due = await write(Record("due", 0, deliver_at=timedelta(milliseconds=1)))
    had.fresh = await line("fresh")
    had.fresh += await write(Record("fresh", bytes(range(256)), headers={"trace": "é"}))
    await operate("requeue", had.replayed[0])

    states = await pool.fetchval("SELECT array_agg(DISTINCT state::text) FROM aioutbox.queue")
    assert states == ["behind", "due", "failed", "fresh", "held"]
    return had
