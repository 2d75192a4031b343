import asyncio
import json

import asyncpg

from aioutbox import Record, RetryPolicy
from aioutbox._store.doctor import TableHealth
from aioutbox.events import TopicDown
from tests.support.harness import numbered, poll, raising
from tests.support.pgbouncer import PgBouncer


async def examine(cli, *arguments):
    result = await cli("doctor", "--json", *arguments)
    report = json.loads(result.out)
    assert result.code == (0 if report["ok"] else 1)
    # The worst of a check comes first.
    return {finding["check"]: finding for finding in reversed(report["findings"])}


def unwell(findings):
    return {check: found["level"] for check, found in findings.items() if found["level"] != "ok"}


async def test_a_healthy_outbox_passes(app, cli):
    await app.start_registered()
    assert unwell(await examine(cli)) == {}
    assert (await cli("doctor")).code == 0


async def test_a_missing_schema_is_trouble(bare_cli, empty_dsn):
    assert unwell(await examine(bare_cli, "-d", empty_dsn)) == {"schema": "trouble"}


async def test_no_relay_and_an_old_record_are_trouble(app, cli):
    await app.write(Record("t", 0))
    await app.pool.execute("UPDATE aioutbox.queue SET ready_at = now() - interval '1 hour'")
    no_relay = {"relays": "trouble", "topics": "warning"}
    assert unwell(await examine(cli)) == no_relay | {"lag": "trouble"}
    assert unwell(await examine(cli, "--max-lag", "2h")) == no_relay


async def test_records_with_no_subscription_are_said_to_have_no_taker(app, cli):
    await app.write(*numbered(16))
    assert "Nothing takes the records of 't'" in (await examine(cli))["topics"]["detail"]
    await app.admin.subscribe("gone", ["*"])
    await app.admin.unsubscribe("gone")
    await app.write(*numbered(16))
    assert "takes the topic 't'" in (await examine(cli))["topics"]["detail"]


async def test_a_pause_is_a_warning_and_an_outage_is_trouble(app, cli):
    async def refuse(_):
        raise ConnectionRefusedError

    app.broker.script = refuse
    await app.start_registered()
    await app.admin.pause("paused")
    assert unwell(await examine(cli)) == {"topics": "warning"}
    await app.write(*numbered(200))
    await app.events.seen(TopicDown)
    assert unwell(await examine(cli)) == {"topics": "trouble"}


async def test_a_transaction_that_holds_back_vacuum_is_named(app, cli):
    report = await asyncpg.connect(app.dsn, server_settings={"application_name": "report"})
    async with report.transaction(isolation="repeatable_read"):
        await report.execute("SELECT 1")
        assert "vacuum" not in unwell(await examine(cli))
        found = (await examine(cli, "--max-transaction", "1ms"))["vacuum"]
        assert found["level"] == "trouble"
        assert f"session {report.get_server_pid()} (report)" in found["detail"]
    await report.close()


async def test_dead_rows_and_a_disabled_autovacuum_are_trouble(app, cli):
    await app.pool.execute("ALTER TABLE aioutbox.queue SET (autovacuum_enabled = off)")
    assert "Autovacuum is off" in (await examine(cli))["bloat"]["detail"]

    conn = await asyncpg.connect(app.dsn)
    await conn.execute(
        "INSERT INTO aioutbox.queue (subscription, seq, turn, id, topic)"
        " SELECT 0, n, n, gen_random_uuid(), 't' FROM generate_series(1, 60000) n;"
        "DELETE FROM aioutbox.queue"
    )
    await conn.close()  # A session reports its counters when it ends.
    while "60,000 dead rows" not in (found := (await examine(cli))["bloat"])["detail"]:
        await asyncio.sleep(0.05)
    assert found["level"] == "trouble"


async def test_a_pooler_that_swallows_listen_is_found(app, cli):
    with PgBouncer(app.dsn, pool_size=4) as pooler:
        assert unwell(await examine(cli, "-d", pooler.dsn))["wake-ups"] == "warning"
        async with app.outbox(database=pooler.dsn):
            await app.eventually("SELECT count(*) FROM aioutbox.relay WHERE wakeups = 'pooler'")
            assert unwell(await examine(cli)) == {"wake-ups": "trouble"}
        async with app.outbox(database=pooler.dsn, listen=app.dsn):
            await app.eventually("SELECT count(*) FROM aioutbox.relay WHERE wakeups = 'listening'")
            assert unwell(await examine(cli, "-d", pooler.dsn)) == {}


async def test_it_says_what_retention_is_stored(app, cli):
    assert "Nothing is pruned" in (await examine(cli))["history"]["detail"]
    await app.outbox(retention=90 * 86400).drain()
    assert "90" in (await examine(cli))["history"]["detail"]
    await app.outbox(retention=None).drain()
    assert "for ever" in (await examine(cli))["history"]["detail"]


async def test_a_sequence_that_is_behind_or_cached_is_trouble(app, cli):
    await app.write(*numbered(5))
    for change, cause in {"RESTART": "behind", "RESTART 6 CACHE 20": "CACHE 1"}.items():
        await app.pool.execute(f"ALTER SEQUENCE aioutbox.queue_seq {change}")
        finding = (await examine(cli))["sequence"]
        assert finding["level"] == "trouble"
        assert cause in finding["detail"] + finding["next_step"]
    await app.pool.execute("ALTER SEQUENCE aioutbox.queue_seq CACHE 1")
    assert "sequence" not in unwell(await examine(cli))


async def test_an_outage_of_many_topics_hides_no_failed_record_and_no_pause(app, cli):
    (failed,) = await app.write(Record("mail", 0))
    await app.admin.fail(failed.id)
    await app.admin.pause("mail")
    app.broker.script = raising(ConnectionRefusedError())
    await app.write(*(Record(f"hook.{n}", 0) for n in range(60)))
    await app.start(retry=RetryPolicy(delay=0.1, max_delay=0.3))
    stats = await poll(app.admin.stats, lambda now: sum(bool(t.since) for t in now.topics) > 55)

    assert (await examine(cli))["failed"]["level"] == "trouble"
    # The dashboard's only button to resume is beside this problem.
    assert "paused" in {problem.kind for problem in stats.problems}


async def test_a_warning_about_one_table_hides_no_trouble_with_another(app, cli, monkeypatch):
    async def tables(_):
        return [
            TableHealth("queue", 0, 60_000, 0, vacuumed_ago=1, autovacuum=True),
            TableHealth("log", 0, 0, 0, vacuumed_ago=None, autovacuum=False),
        ]

    monkeypatch.setattr("aioutbox._store.doctor.table_health", tables)
    assert (await examine(cli))["bloat"]["level"] == "trouble"
