"""Each role of an earlier release's least grants still does its work, with no new grant."""

from datetime import timedelta
from uuid import uuid4

import asyncpg
import pytest

from aioutbox import Admin, Inbox, Outbox, PermanentError, Record, Status, Writer, migration_sql
from aioutbox.testing import MemoryBroker
from tests.support.harness import numbered
from tests.upgrade import version_1, version_2
from tests.writing.pages import code_block

PRIVILEGES = """
SELECT concat_ws(' ', g.grantee::regrole, g.privilege_type, o.name)
FROM pg_class c, LATERAL (
    SELECT c.relname::text, c.relacl
    UNION ALL SELECT c.relname || '.' || attname, attacl FROM pg_attribute WHERE attrelid = c.oid
) o (name, acl), aclexplode(o.acl) g
WHERE c.relnamespace = 'aioutbox'::regnamespace AND g.grantee <> c.relowner
"""


@pytest.fixture(params=[version_1, version_2], ids=["0.1.0", "0.2.0"])
async def role(request, app, install_with_roles):
    """A pool for each role, which was granted before the upgrade."""
    pools = await install_with_roles(request.param)
    await app.pool.execute(migration_sql(from_version=request.param.VERSION))
    return pools


async def test_each_role_does_what_it_did(role):
    broker = MemoryBroker()

    async def drain(**options):
        return await Outbox(broker, role.relay, migrate=False, **options).drain()

    assert await drain() == 0
    first, *others = numbered(40, keys=1)
    bad, behind = Record("bad", 1, key="k"), Record("t", 2, key="k")
    async with role.writer.acquire() as conn, conn.transaction():
        await Writer().write(conn, first)
        await Writer().write_many(conn, [*others, bad, behind])
        await Writer().write(conn, Record("t", 3, deliver_at=timedelta(hours=1)))
        await conn.execute("SELECT aioutbox.write('t', 'x')")
    broker.fail(PermanentError("no"), topic="bad")
    assert await drain() == 41

    viewer, operator = Admin(role.viewer), Admin(role.operator)
    assert (await viewer.stats()).failed == 1
    assert (await viewer.get(first.id)).status is Status.DONE
    assert (await viewer.why(behind.id)).blocker.id == bad.id
    assert [record.id for record in await viewer.list(key="k")] == [bad.id, behind.id]
    assert await viewer.count(status="done") == 41
    assert len(await viewer.failures()) == 1
    await viewer.throughput()
    await viewer.relays()

    assert await operator.pause("t")
    assert await operator.fail(behind.id) == 1
    assert await operator.skip(bad.id) == 1
    assert await operator.requeue(behind.id, first.id) == 2
    assert await operator.resume("t")
    assert await drain(retention=0) == 2
    assert await viewer.get(first.id) is None

    async with role.consumer.acquire() as conn, conn.transaction():
        assert await Inbox().accept(conn, uuid4(), consumer="billing")


async def test_no_role_gains_anothers_work(role):
    for pool, statement in [
        (role.writer, "DELETE FROM aioutbox.claim"),
        (role.viewer, "DELETE FROM aioutbox.pause"),
        (role.viewer, "UPDATE aioutbox.subscription SET retention = 0"),
        (role.relay, "UPDATE aioutbox.log SET payload = ''"),
        (role.viewer, "DELETE FROM aioutbox.backfill"),
        (role.writer, "SELECT setval('aioutbox.seen_seq', 1)"),
        (role.consumer, "SELECT FROM aioutbox.trouble"),
    ]:
        with pytest.raises(asyncpg.InsufficientPrivilegeError):
            await pool.execute(statement)


@pytest.mark.parametrize("role", [version_1], indirect=True)
async def test_an_operator_of_0_1_0_does_not_gain_the_right_to_erase(role):
    with pytest.raises(asyncpg.InsufficientPrivilegeError):
        await role.operator.execute("UPDATE aioutbox.log SET payload = ''")


@pytest.mark.parametrize("role", [version_2], indirect=True)
async def test_the_roles_of_0_2_0_end_with_exactly_the_documented_grants(app, role):
    upgraded = {line for (line,) in await app.pool.fetch(PRIVILEGES)}
    for job in version_2.ROLES:
        await app.pool.execute(f"DROP OWNED BY {role.prefix}_{job}")
    grants = code_block("docs/migrations.md", "GRANT USAGE ON SCHEMA", "sql")
    await app.pool.execute(grants.replace("outbox_", f"{role.prefix}_"))
    assert upgraded == {line for (line,) in await app.pool.fetch(PRIVILEGES)}


async def test_a_relays_role_can_take_unrouted_and_shared_records(app, role):
    await app.admin.unsubscribe("default")
    records = await app.write(*numbered(3, keys=1))
    for name in ("first", "second"):
        outbox = Outbox(MemoryBroker(), role.relay, migrate=False, subscription=name, topics=["t"])
        assert await outbox.drain() == len(records)
