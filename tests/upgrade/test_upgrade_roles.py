"""Each role of release 0.1.0's least grants still does its work, with no new grant."""

import secrets
from datetime import timedelta
from types import SimpleNamespace
from uuid import uuid4

import asyncpg
import pytest
from sqlalchemy import make_url

from aioutbox import Admin, Inbox, Outbox, PermanentError, Record, Status, Writer, migration_sql
from aioutbox.testing import MemoryBroker
from tests.support.harness import numbered
from tests.upgrade import version_1


@pytest.fixture
async def role(app):
    """A pool for each role, which was granted before the upgrade."""
    url, prefix, pools = make_url(app.dsn), f"old_{secrets.token_hex(4)}", {}
    for job in version_1.ROLES:
        await app.pool.execute(f"CREATE ROLE {prefix}_{job} LOGIN PASSWORD '{url.password}'")
        dsn = url.set(username=f"{prefix}_{job}").render_as_string(False)
        pools[job] = await asyncpg.create_pool(dsn, min_size=0)
    await app.pool.execute(version_1.SCHEMA)
    await app.pool.execute(version_1.GRANTS.format(prefix=prefix))
    await app.pool.execute(migration_sql(from_version=1))
    yield SimpleNamespace(**pools)
    for job, pool in pools.items():
        pool.terminate()
        await app.pool.execute(f"DROP OWNED BY {prefix}_{job}; DROP ROLE {prefix}_{job}")


async def test_each_role_does_what_it_did(role):
    broker = MemoryBroker()

    async def drain(**options):
        return await Outbox(broker, role.relay, migrate=False, **options).drain()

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
        (role.viewer, "UPDATE aioutbox.setting SET retention = 0"),
        (role.operator, "UPDATE aioutbox.log SET payload = ''"),
        (role.consumer, "SELECT FROM aioutbox.trouble"),
    ]:
        with pytest.raises(asyncpg.InsufficientPrivilegeError):
            await pool.execute(statement)
