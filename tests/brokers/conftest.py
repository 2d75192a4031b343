import contextlib

import pytest

from tests.brokers.rigs import MIB, Receiver, Rig
from tests.support.consumers import SnsConsumer, consumer_for
from tests.support.servers import KafkaMock, MotoServer, NatsServer, RabbitMQServer, RedisServer

# Every server takes at most 1 MiB, so one payload is too large for all.
SERVERS = {
    "nats": NatsServer,
    "redis": lambda: RedisServer("--proto-max-bulk-len", str(MIB)),
    "rabbitmq": lambda: RabbitMQServer(f"max_message_size = {MIB}"),
    "kafka": KafkaMock,
    "sqs": MotoServer,
    "sns": MotoServer,
}


@pytest.fixture(scope="session")
def broker_server():
    """Starts each server when a test first asks for it."""
    with contextlib.ExitStack() as stack:
        running = {}

        def get(kind):
            if SERVERS[kind] not in running:
                running[SERVERS[kind]] = stack.enter_context(SERVERS[kind]())
            return running[SERVERS[kind]]

        yield get


@pytest.fixture(params=[*SERVERS, "webhook"])
def kind(request):
    """Every adapter, unless a test or a module names its own."""
    return request.param


@pytest.fixture
async def unrouted_rig(kind, broker_server, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    if kind == "webhook":
        server = consumer = Receiver()
    else:
        server = broker_server(kind)
        consumer = SnsConsumer(server) if kind == "sns" else consumer_for(server)
    async with consumer:
        yield Rig(server, consumer)


@pytest.fixture
async def rig(unrouted_rig):
    await unrouted_rig.create_route()
    return unrouted_rig


@pytest.fixture
async def adapter(rig):
    async with rig.broker() as broker:
        yield broker
