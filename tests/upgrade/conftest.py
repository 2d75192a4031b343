import secrets
from types import SimpleNamespace

import asyncpg
import pytest
from sqlalchemy import make_url

from tests.support.own_server import app_on


@pytest.fixture
async def app(empty_dsn):
    """On an empty database, in which the test installs a release."""
    async with app_on(empty_dsn, migrate=False) as app:
        yield app


@pytest.fixture
async def install_with_roles(app):
    """Installs a release with its least grants, and returns a pool for each role."""
    url, prefix, pools = make_url(app.dsn), f"old_{secrets.token_hex(4)}", {}

    async def install(release):
        for job in release.ROLES:
            await app.pool.execute(f"CREATE ROLE {prefix}_{job} LOGIN PASSWORD '{url.password}'")
            dsn = url.set(username=f"{prefix}_{job}").render_as_string(False)
            pools[job] = await asyncpg.create_pool(dsn, min_size=0)
        await app.pool.execute(release.SCHEMA)
        await app.pool.execute(release.GRANTS.format(prefix=prefix))
        return SimpleNamespace(**pools, prefix=prefix)

    yield install
    for job, pool in pools.items():
        pool.terminate()
        await app.pool.execute(f"DROP OWNED BY {prefix}_{job}; DROP ROLE {prefix}_{job}")
