import psycopg
import pytest

from aioutbox.testing import PostgresLaunchError, ThrowawayPostgres

# Imported again, or the session would reuse the template that it made on the other server.
from tests.core.conftest import migrated_template, outbox_dsn  # noqa: F401
from tests.support.servers import MissingServer
from tests.system.load.site import RELAY_ROLE


@pytest.fixture(scope="session")
def outbox_postgres():
    """A server that counts the buffers of each statement, with a role that only relays use."""
    settings = {"fsync": "off", "shared_preload_libraries": "pg_stat_statements"}
    try:
        with ThrowawayPostgres(settings) as server:
            with psycopg.connect(server.dsn) as conn:
                password = conn.info.password
                conn.execute(f"CREATE ROLE {RELAY_ROLE} SUPERUSER LOGIN PASSWORD '{password}'")
            yield server
    except PostgresLaunchError as error:
        if "pg_stat_statements" in str(error):
            raise MissingServer("this PostgreSQL was built without pg_stat_statements") from error
        raise
