"""Schema version 2, and the statements that release 0.2.0 sends to it."""

import json
from datetime import timedelta
from itertools import accumulate, count
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID

from aioutbox import Record
from tests.support.harness import numbered
from tests.upgrade import version_1

VERSION = 2
_TEXT = Path(__file__).with_suffix(".sql").read_text("utf-8")
_SEARCH_PATH = 'SET LOCAL search_path = "aioutbox", pg_temp;\n'
_RESET = "RESET search_path;"

MIGRATION = _TEXT.partition("-- The functions.")[0]
UPGRADE = _SEARCH_PATH + _TEXT + _RESET
"""From version 1."""
SCHEMA = version_1.SCHEMA.partition("CREATE OR REPLACE FUNCTION")[0] + UPGRADE

# As its manual gave them.
ROLES = ("writer", "canceller", "relay", "viewer", "operator", "consumer")
GRANTS = """
GRANT USAGE ON SCHEMA aioutbox TO {prefix}_writer, {prefix}_canceller, {prefix}_relay,
    {prefix}_viewer, {prefix}_operator, {prefix}_consumer;
GRANT INSERT ON aioutbox.log, aioutbox.queue TO {prefix}_writer;
GRANT SELECT (id, seq) ON aioutbox.log TO {prefix}_writer;
GRANT USAGE ON SEQUENCE aioutbox.queue_seq TO {prefix}_writer;
GRANT SELECT (replay, tried, erased), UPDATE (tried), DELETE ON aioutbox.log TO {prefix}_canceller;
GRANT SELECT, UPDATE (tried), DELETE ON aioutbox.queue TO {prefix}_canceller;
GRANT SELECT, INSERT, UPDATE (tried) ON aioutbox.done TO {prefix}_canceller;
GRANT INSERT ON aioutbox.recheck TO {prefix}_canceller;
GRANT SELECT ON aioutbox.log, aioutbox.queue, aioutbox.done, aioutbox.claim, aioutbox.relay,
    aioutbox.pause, aioutbox.rest, aioutbox.trouble, aioutbox.recheck, aioutbox.forgotten,
    aioutbox.setting, aioutbox.boot, aioutbox.queue_seq TO {prefix}_viewer, {prefix}_relay,
    {prefix}_operator;
GRANT UPDATE (tried), DELETE ON aioutbox.log TO {prefix}_relay, {prefix}_operator;
GRANT UPDATE, DELETE ON aioutbox.queue TO {prefix}_relay, {prefix}_operator;
GRANT INSERT, UPDATE, DELETE ON aioutbox.done, aioutbox.rest, aioutbox.trouble, aioutbox.recheck,
    aioutbox.forgotten TO {prefix}_relay, {prefix}_operator;
GRANT INSERT, UPDATE ON aioutbox.subscription TO {prefix}_relay, {prefix}_operator;
GRANT USAGE ON SEQUENCE aioutbox.queue_seq TO {prefix}_relay, {prefix}_operator;
GRANT INSERT, UPDATE, DELETE ON aioutbox.claim, aioutbox.relay TO {prefix}_relay;
GRANT INSERT, UPDATE ON aioutbox.setting TO {prefix}_relay;
GRANT INSERT ON aioutbox.boot TO {prefix}_relay;
GRANT UPDATE (replay, replays, skipped) ON aioutbox.log TO {prefix}_operator;
GRANT INSERT ON aioutbox.queue, aioutbox.removed_subscription TO {prefix}_operator;
GRANT INSERT, DELETE ON aioutbox.pause TO {prefix}_operator;
GRANT DELETE ON aioutbox.subscription TO {prefix}_operator;
GRANT UPDATE (erased, payload, headers, key) ON aioutbox.log TO {prefix}_operator;
GRANT SELECT, INSERT, UPDATE, DELETE ON aioutbox.inbox, aioutbox.inbox_retention TO
    {prefix}_consumer;
GRANT {prefix}_writer TO {prefix}_canceller;
"""

_ADMIT = "aioutbox.admit(2)"
_numbers = count(1)


def _time(delay):
    return None if delay is None else f"+{delay.total_seconds():f}"


def _columns(record):
    headers = json.dumps(dict(record.headers)) if record.headers else None
    texts = record.topic, record.tenant, record.key, record.content_type, headers
    return record.id.hex, *texts, record.payload, _time(record.deliver_at), _time(record.expires_at)


def _array(values):
    return "{" + ",".join(map(str, values)) + "}"


async def write(conn, record, *, replace=False):
    function = "replace_one" if replace else "write_one"
    call = f"SELECT aioutbox.{function}($1, $2, $3, $4, $5, $6, $7, $8, $9)"
    return await conn.fetchval(call, *_columns(record)) == 1


async def write_many(conn, records):
    ids, *texts, payloads, schedule, expiries = zip(*map(_columns, records), strict=True)
    columns = ["\x1f".join(text or "" for text in each) for each in (*texts, schedule, expiries)]
    lengths = list(map(len, payloads))
    return await conn.fetchval(
        "SELECT aioutbox.write_batch($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)",
        *(_array(ids), "\x1f", *columns),
        *(_array(accumulate(lengths[:-1], initial=1)), _array(lengths), b"".join(payloads)),
    )


async def cancel(conn, record):
    return await conn.fetchval("SELECT aioutbox.cancel($1::text::uuid)", record.id.hex)


async def accept(conn, id, consumer="billing", retention=3600.0):
    call = "SELECT aioutbox.inbox_accept($1, $2, $3, $4)"
    return await conn.fetchval(call, consumer, id.hex, retention, 500) == 1


async def prune_inbox(conn, consumer="billing", retention=3600.0):
    await conn.execute("SELECT aioutbox.inbox_prune($1, $2, NULL)", consumer, retention)
    await conn.execute("SELECT aioutbox.inbox_shorten($1, $2)", consumer, retention)


def _patterns(topics):
    """Only for "*" and for plain words."""
    return {topic: "" if topic == "*" else f"^{topic}$" for topic in topics}


class OldRelay:
    def __init__(self, pool, subscription="default"):
        self._pool = pool
        self._name = subscription
        self._id = next(_numbers)
        self._held = {}
        self._sub, self._boot = 0, None

    async def start(self, topics=("*",), *, retention=None, give_up_after=None):
        wanted = {"name": self._name, "patterns": _patterns(topics), "routed": False}
        wanted |= {"give_up_after": give_up_after, "is_application": True}
        await self._call("join_subscription", json.dumps(wanted))
        if retention is not None:
            await self.store_retention(retention)
        await self.heartbeat()
        while await self.adopt():
            pass
        return self

    async def store_retention(self, seconds):
        await self._pool.execute("SELECT aioutbox.store_retention($1, $2)", self._name, seconds)

    async def heartbeat(self, lease=600.0):
        beat = {"id": self._id, "name": "old", "subscription": self._name, "lease": lease}
        beat |= {"wakeups": "disabled", "keep": self._live(), "next_token": 0}
        answer = json.loads(await self._call("heartbeat", json.dumps(beat)))
        self._sub, self._boot = answer["subscription"], answer["boot"]

    async def claim(self):
        """Take all that it can, park what is blocked, and return the ids taken, in order."""
        request = {"subscription": self._sub, "relay": self._id, "boot": self._boot}
        request |= {"token": next(_numbers), "live": self._live(), "patience": "60000"}
        request |= {"since": 0, "floor": 0, "many": 20000, "last_seq": 2**63 - 1, "bytes": 2**23}
        request |= dict.fromkeys(("quota_of_new", "rows", "followers", "batch"), 1000)
        request |= dict.fromkeys(("open_ids", "open_since", "finished", "full_keys"), ())
        request |= {"lines": [], "newest": []}
        *rows, last = await self._pool.fetch(
            f"SELECT * FROM aioutbox.claim({_ADMIT}, $1, $2::text::bigint[])",
            *(json.dumps(request), "{}"),
        )
        if blocked := json.loads(last["report"])["blocked"]:
            await self.park(blocked)
        taken = {UUID(bytes=row["id"]): row for row in sorted(rows, key=itemgetter("seq"))}
        self._held |= taken
        return list(taken)

    async def acknowledge(self, *ids):
        rows = [self._held.pop(id) for id in ids]
        seqs, claims = [row["seq"] for row in rows], [row["claim"] for row in rows]
        await self.settle(claims, done=_array(map(_array, (seqs, seqs, claims) if ids else ())))

    async def deliver(self):
        await self.acknowledge(*(ids := await self.claim()))
        return ids

    async def give_back(self, id, state, *, wait=0, error=None):
        back = {"state": state, "wait": wait, "error": error, "firm": False, "timed_out": False}
        back |= self._release(id) | dict.fromkeys(("tried", "charged"), bool(error))
        await self.settle([back["claim"]], returned=[back])

    async def discard(self, id, reason):
        dropped = self._release(id) | {"outcome": "discarded", "reason": reason}
        await self.settle([dropped["claim"]], dropped=[dropped])

    async def settle(self, claims=(), *, done="{}", returned=(), dropped=(), notes=()):
        await self._pool.execute(
            f"SELECT aioutbox.settle({_ADMIT}, $1, $2, $3, $4, $5::text::bigint[], $6, $7, $8, $9)",
            *(self._sub, self._id, self._boot, 0, done, list({*claims} - {*self._live()})),
            *map(json.dumps, (returned, dropped, notes)),
        )

    async def prune(self, retention=None):
        await self._pool.execute(
            "SELECT CASE WHEN kept < 'Infinity' THEN aioutbox.prune(kept) END, kept"
            " FROM greatest($1::float8, (SELECT retention FROM aioutbox.setting WHERE $2)) kept"
            f" WHERE {_ADMIT}",
            *(retention, True),
        )

    async def park(self, seqs=()):
        await self._call("park", self._sub, seqs, 0)

    async def adopt(self):
        return await self._call("adopt", self._sub)

    async def expire(self):
        return await self._call("expire", self._sub, 0)

    async def leave(self):
        await self._call("leave", self._id)

    def _live(self):
        return list({row["claim"] for row in self._held.values()})

    def _release(self, id):
        row = self._held.pop(id)
        return {"seq": row["seq"], "claim": row["claim"]}

    async def _call(self, function, *args):
        places = ", ".join(f"${number + 1}" for number in range(len(args)))
        return await self._pool.fetchval(f"SELECT aioutbox.{function}({_ADMIT}, {places})", *args)


class OldAdmin:
    def __init__(self, pool):
        self._pool = pool

    async def set_status(self, verb, *records):
        return await self._ask(
            "s.records FROM aioutbox.set_status("
            "$1, $2::text[]::uuid[], $3, $4, $5::text[]::aioutbox.outcome[], $6) s",
            *(verb, [record.id.hex for record in records], None, None, None, None),
        )

    async def pause(self, topic="", tenant=""):
        await self._ask("aioutbox.set_paused($1, $2, $3, $4)", -1, topic, tenant, True)

    async def health(self):
        await self._ask("aioutbox.health($1, $2, $3, $4)::text", None, False, 10, 10)

    async def erase(self, record):
        await self._ask("aioutbox.erase($1::text[]::uuid[])", [record.id.hex])

    async def prune(self):
        """All that is done."""
        return await self._ask(
            "aioutbox.prune(extract(epoch FROM now() - $1::text::timestamptz)::float8)", "now"
        )

    async def subscribe(self, name, topics=("*",), since=None):
        """Only the first step. `fill` and `end_fill` take its answer, and give the history."""
        call = "aioutbox.subscribe($1, $2, $3::text::timestamptz)"
        return json.loads(await self._ask(call, name, json.dumps(_patterns(topics)), since))

    async def fill(self, wanted, reach=5000):
        await self._ask(
            "to_json(f)::text FROM aioutbox.fill("
            "$1, $2, $3::text::timestamptz, $4::text::timestamptz, $5) f",
            *(wanted["id"], wanted["pattern"], wanted["since"], "now", reach),
        )

    async def end_fill(self, wanted):
        call = "aioutbox.end_fill($1, $2, $3::text::timestamptz)"
        await self._ask(call, wanted["id"], wanted["pattern"], wanted["since"])

    async def unsubscribe(self, name):
        """Only the first step. `abandon` ends its deliveries."""
        await self._ask("to_json(aioutbox.unsubscribe($1))::text", name)

    async def abandon(self):
        await self._ask("aioutbox.abandon()::text")

    async def _ask(self, selected, *args):
        return await self._pool.fetchval(f"SELECT {selected} WHERE {_ADMIT}", *args)


async def fill(pool):
    """Each group has one key, and its first record is in the state that names it."""
    relay, admin, had = await OldRelay(pool).start(), OldAdmin(pool), SimpleNamespace()

    async def line(topic, count=1, start=0):
        await write_many(pool, records := numbered(count, topic, keys=1, start=start))
        return records

    async def alone(*args, **fields):
        await write(pool, record := Record(*args, **fields))
        return [record]

    had.done, had.replayed, had.erased = [await line(t, 2) for t in ("done", "replayed", "erased")]
    await relay.deliver()
    for record in had.erased:
        await admin.erase(record)
    had.skipped, had.cancelled = await line("skipped"), await line("cancelled")
    await admin.set_status("skip", *had.skipped)
    await cancel(pool, *had.cancelled)
    had.expired = await alone("expired", 0, expires_at=timedelta(0))
    await relay.expire()

    had.failed, had.retrying = await line("failed"), await line("retrying")
    had.discarded = await line("discarded")
    await relay.claim()
    await relay.give_back(had.failed[0].id, "failed", error="too large")
    await relay.give_back(had.retrying[0].id, "due", wait=3600, error="timed out")
    await relay.discard(had.discarded[0].id, "unwanted")
    had.failed += await line("failed", 2, start=1)
    had.retrying += await line("retrying", 2, start=1)

    await admin.pause("paused")
    had.paused, had.leased = await line("paused", 3), await line("leased", 2)
    had.returned = await line("returned")
    assert await relay.claim() == [record.id for record in (*had.leased, *had.returned)]
    await relay.give_back(had.returned[0].id, "ready")
    had.leased += await line("leased", start=2)
    trouble = {"topic": "leased", "tenant": "", "kind": "throttled", "error": "429", "rest": 0.1}
    await relay.settle(notes=[trouble])

    had.scheduled = await alone("scheduled", 0, deliver_at=timedelta(days=1))
    had.due = await alone("due", 0, deliver_at=timedelta(milliseconds=1))
    had.fresh = await line("fresh", 3)
    had.fresh += await alone(
        "fresh", bytes(range(256)), headers={"a": "é"}, tenant="acme", expires_at=timedelta(days=1)
    )
    await admin.set_status("requeue", *had.replayed)
    await relay.heartbeat(lease=0.5)

    states = await pool.fetchval("SELECT array_agg(DISTINCT state::text) FROM aioutbox.queue")
    assert states == ["behind", "due", "failed", "fresh", "ready"]
    outcomes = await pool.fetchval("SELECT array_agg(DISTINCT outcome::text) FROM aioutbox.done")
    assert outcomes == ["cancelled", "delivered", "discarded", "expired", "skipped"]
    return had
