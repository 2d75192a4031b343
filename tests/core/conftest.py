import pytest

from tests.support.proxy import Proxy


@pytest.fixture
async def proxy(outbox_postgres):
    async with Proxy(outbox_postgres.port) as running:
        yield running
