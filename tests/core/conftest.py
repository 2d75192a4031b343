import secrets

import psycopg
import pytest

from aioutbox import migration_sql
from tests.core.waits import Waits


@pytest.fixture(scope="session")
def migrated_template(outbox_postgres):
    """A connection to the server, and the name of a database to copy."""
    dsn = outbox_postgres.create_database()
    with psycopg.connect(dsn) as conn:
        conn.execute(migration_sql())
    with psycopg.connect(outbox_postgres.dsn, autocommit=True) as conn:
        yield conn, dsn.rpartition("/")[2]


@pytest.fixture
def outbox_dsn(outbox_postgres, migrated_template):
    """As the packaged fixture, but a copy is quicker than a migration for each test."""
    (conn, template), name = migrated_template, f"test_{secrets.token_hex(6)}"
    conn.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
    yield f"{outbox_postgres.dsn.rpartition('/')[0]}/{name}"
    conn.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def waits(monkeypatch):
    return Waits(monkeypatch)
