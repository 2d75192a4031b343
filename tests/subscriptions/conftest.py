import pytest

from tests.support.harness import Events, ScriptedBroker


@pytest.fixture
def reader(app):
    """Starts a relay with a broker and a hook of its own."""

    async def start(name, topics=None, script=None, **options):
        broker, events = ScriptedBroker(script), Events()
        broker.events = events
        broker.outbox = await app.start(
            broker, subscription=name, topics=topics, hooks=[events], **options
        )
        return broker

    return start


@pytest.fixture
async def open_transaction(app):
    """Begins a transaction, and returns its connection. The test commits with SQL."""

    async def begin(isolation="READ COMMITTED"):
        conn = await app.stack.enter_async_context(app.pool.acquire())
        await conn.execute(f"BEGIN ISOLATION LEVEL {isolation}; SELECT 1")
        return conn

    return begin


@pytest.fixture
def drained(app):
    """Drains a subscription, and returns the broker that it published to."""

    async def drain(name, topics=None, **options):
        broker = ScriptedBroker()
        await app.outbox(broker, subscription=name, topics=topics, **options).drain()
        return broker

    return drain
