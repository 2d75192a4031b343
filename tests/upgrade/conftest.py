import pytest

from tests.support.own_server import app_on


@pytest.fixture
async def app(empty_dsn):
    """On an empty database, in which the test installs a release."""
    async with app_on(empty_dsn, migrate=False) as app:
        yield app
