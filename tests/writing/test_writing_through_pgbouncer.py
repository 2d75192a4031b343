"""A write keeps no session state, so it works behind a transaction pooler."""

import os

import asyncpg
import pytest
from sqlalchemy import make_url

from aioutbox import Inbox, Record, Writer
from tests.support.servers import HOST, Server, _program


class OneConnectionPooler(Server):
    _greeting = b"\x00\x00\x00\x08\x04\xd2\x16\x2f"  # SSLRequest
    _reply = b"N"

    def __init__(self, dsn):
        super().__init__()
        self._target = make_url(dsn)
        self.dsn = self._target.set(port=self.port).render_as_string(False)

    def _command(self):
        target = self._target
        (self.folder / "users").write_text(f'"{target.username}" "{target.password}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={HOST} port={target.port}\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 1\n"
        )
        as_user = ["-u", "nobody"] if os.geteuid() == 0 else []
        return [_program("pgbouncer", "pgbouncer"), *as_user, "pgbouncer.ini"]


@pytest.fixture
def pooled_dsn(outbox_dsn):
    with OneConnectionPooler(outbox_dsn) as pooler:
        yield pooler.dsn


async def test_clients_that_share_a_server_connection_all_write(pooled_dsn, conn):
    for _ in range(3):
        client = await asyncpg.connect(pooled_dsn, statement_cache_size=0)
        record = Record("t", b"")
        async with client.transaction():
            assert await Writer().write(client, record)
            assert await Writer().write_many(client, [Record("t", n) for n in range(50)]) == 50
            assert await Inbox().accept(client, record.id, consumer="billing")
        held = (
            "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
        )
        assert await client.fetchval(held) == 0
        await client.close()
    assert await conn.fetchval("SELECT count(*) FROM aioutbox.queue") == 3 * 51
