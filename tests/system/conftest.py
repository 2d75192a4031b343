import psycopg
import pytest

from aioutbox.testing import ThrowawayPostgres
from tests.core.conftest import migrated_template, outbox_dsn  # noqa: F401
from tests.system.load.site import RELAY_ROLE


@pytest.fixture(scope="session")
def outbox_postgres():
    """A server that counts the buffers of each statement, with a role that only relays use."""
    settings = {"fsync": "off", "shared_preload_libraries": "pg_stat_statements"}
    with ThrowawayPostgres(settings) as server:
        with psycopg.connect(server.dsn) as conn:
            password = conn.info.password
            conn.execute(f"CREATE ROLE {RELAY_ROLE} SUPERUSER LOGIN PASSWORD '{password}'")
        yield server


def pytest_generate_tests(metafunc):
    seeds = metafunc.config.getoption("--seeds")
    # A run under load takes longer, so it gets fewer.
    for name, count in {"seed": seeds, "load_seed": seeds * 2 // 5}.items():
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, range(count))
