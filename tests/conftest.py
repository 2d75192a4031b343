import asyncio
import os
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta

import pytest

from aioutbox.testing.fixtures import outbox_dsn, outbox_pool, outbox_postgres  # noqa: F401
from tests.support.harness import App
from tests.support.proxy import Proxy
from tests.support.servers import MissingServer


def pytest_addoption(parser):
    parser.addoption("--uvloop", action="store_true", help="run async tests on uvloop")
    parser.addoption("--seeds", type=int, default=20, help="runs of the random system test")


def pytest_asyncio_loop_factories(config):
    if config.getoption("--uvloop"):
        import uvloop

        return {"uvloop": uvloop.new_event_loop}
    return {"asyncio": asyncio.new_event_loop}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from _skip_without_server())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from _skip_without_server())


def _skip_without_server():
    try:
        return (yield)
    except MissingServer as missing:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(missing))


@pytest.fixture
async def app(outbox_dsn, outbox_pool):  # noqa: F811
    """A migrated database, a scripted broker, and outboxes that stop with the test."""
    async with AsyncExitStack() as stack:
        yield App(outbox_dsn, outbox_pool, stack)


@pytest.fixture
def empty_dsn(outbox_postgres):  # noqa: F811
    """A database with no schema in it."""
    dsn = outbox_postgres.create_database()
    yield dsn
    outbox_postgres.drop_database(dsn)


@pytest.fixture(params=[-3, 3], ids=["slow clock", "fast clock"])
def wrong_clock(request, time_machine):
    """This process's clock is days away from the database's."""
    time_machine.move_to(datetime.now(UTC) + timedelta(days=request.param))


@pytest.fixture
async def proxy(outbox_postgres):  # noqa: F811
    async with Proxy(outbox_postgres.port) as running:
        yield running
