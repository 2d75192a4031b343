"""An erased record's content is gone from every table, and it is never sent again."""

import asyncio
from datetime import timedelta

import pytest

from aioutbox import ConfigurationError, Discard, PermanentError, Record, RetryPolicy, Writer
from aioutbox.admin import EraseIncompleteError
from tests.life.steps import PATIENT, emptied, hold, in_state, outcomes, replace, subscribe
from tests.support.harness import numbered

MARK = "lovelace"


def personal(topic, **options):
    return Record(topic, f"ada {MARK}", headers={"name": MARK}, tenant="acme", **options)


async def tables_with_mark(app):
    tables = await app.pool.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'aioutbox'")
    search = "SELECT true FROM aioutbox.{} t WHERE t::text ~ $1"
    pattern = f"{MARK}|{MARK.encode().hex()}"
    return {name for (name,) in tables if await app.pool.fetchval(search.format(name), pattern)}


async def test_filters_match_every_status_and_no_table_keeps_a_trace(app):
    errors = {"failed": PermanentError, "discarded": Discard, "down": OSError}

    async def script(call):
        if call.topic in errors:
            raise errors[call.topic](f"No user {MARK}")

    app.broker.script = script
    await app.start(retry=RetryPolicy(delay=600, max_delay=600))
    records = await app.write(
        *(personal(topic, key=f"{MARK}-{topic}") for topic in ("done", "discarded", "failed")),
        personal("parked", key=f"{MARK}-failed"),
        personal("scheduled", deliver_at=timedelta(days=1)),
        *(personal("down") for _ in range(20)),
    )
    (kept,) = await app.write(Record("t", "kept", key=f"{MARK}-failed"[::-1], tenant="other"))
    await app.eventually("SELECT true FROM aioutbox.trouble")
    await app.eventually("SELECT true FROM aioutbox.done WHERE reason IS NOT NULL")
    await in_state(app, "failed")
    await app.events.delivered(2)
    assert await tables_with_mark(app) == {"log", "queue", "done", "trouble"}

    assert await app.admin.erase(tenant="acme") == len(records)
    assert await tables_with_mark(app) == set()
    assert await app.admin.erase(tenant="acme") == 0
    assert (await app.admin.get(kept.id)).payload == b"kept"
    assert [await outcomes(app, record) for record in records[:5]] == [
        ["delivered"],
        ["discarded"],
        *[["erased"]] * 3,
    ]
    assert await app.admin.prune(0) == len(records) + 1


async def test_its_id_is_remembered_and_nothing_brings_it_back(app):
    await subscribe(app, "default", "search")
    (record,) = await app.write(personal("t", key="k"))
    assert await app.admin.erase(key="k") == 1
    assert await outcomes(app, record) == ["erased"] * 2
    await app.write(record)
    assert not await replace(app, record)
    assert await app.admin.requeue(record.id) == 0
    assert await app.admin.requeue(status="done") == 0
    assert await app.pool.fetch("SELECT FROM aioutbox.queue") == []
    stored = await app.admin.get(record.id)
    assert (stored.payload, stored.headers, stored.key) == (b"", {}, None)


async def test_its_key_flows_on(app):
    await app.admin.pause("paused")
    first, _ = await app.write(Record("paused", 0, key="k"), Record("t", 1, key="k"))
    await app.start(**PATIENT)
    await in_state(app, "behind")
    assert await app.admin.erase(first.id, str(first.id)) == 1
    await emptied(app)
    assert app.broker.values == [1]


async def test_it_waits_out_a_lease_or_names_what_remains(app):
    release = hold(app, 0)
    held, _ = await app.write(*numbered(2))
    await app.start(**PATIENT)
    await app.events.delivered(1)
    with pytest.raises(EraseIncompleteError, match=f"Erased 1, but not {held.id}") as raised:
        await app.admin.erase(topic="t", patience=0.1)
    assert (raised.value.erased, raised.value.remaining) == (1, [held.id])
    assert (await app.admin.get(held.id)).payload == b"0"

    assert await app.admin.erase(topic="t", on_progress=lambda _: release.set()) == 1
    assert (await app.admin.get(held.id)).payload == b""


async def test_it_takes_the_record_that_an_open_replace_leaves(app, conn):
    (record,) = await app.write(personal("t"))
    looked = asyncio.Event()
    async with conn.transaction():
        assert await Writer().write(conn, personal("t", id=record.id), replace=True)
        erasing = asyncio.create_task(
            app.admin.erase(record.id, on_progress=lambda _: looked.set())
        )
        await looked.wait()
    assert await erasing == 1
    assert await tables_with_mark(app) == set()


async def test_it_takes_many_batches_and_a_result_of_select(app):
    await app.write(*numbered(2500, keys=7), *numbered(3, "other"))
    assert await app.admin.erase(topic="t") == 2500
    assert await app.admin.erase(await app.admin.select(status="pending")) == 3


async def test_it_must_be_told_which_records(app):
    (record,) = await app.write(*numbered(1))
    for filters in ({}, {"tenant": None}):
        with pytest.raises(ConfigurationError, match="ids or at least one filter"):
            await app.admin.erase(**filters)
    with pytest.raises(TypeError, match="not a filter"):
        await app.admin.erase(topic="t", tennant="acme")
    assert (await app.admin.get(record.id)).payload == b"0"
