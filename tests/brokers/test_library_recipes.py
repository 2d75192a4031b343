"""The Celery and FastStream recipes, on a real RabbitMQ."""

import asyncio
import json
from uuid import uuid4

import aio_pika
import pytest
from celery import Celery
from faststream.rabbit import RabbitMessage, RabbitQueue

from aioutbox import Record, RetryPolicy, Status
from tests.support.harness import PATIENCE
from tests.writing.pages import load

PAGE = "docs/recipes.md"
QUICKLY = RetryPolicy(delay=0.02, max_delay=0.1)


@pytest.fixture
def url(broker_server):
    return broker_server("rabbitmq").url


@pytest.fixture
async def channel(url):
    async with await aio_pika.connect(url) as connection:
        yield await connection.channel()


@pytest.fixture
def name():
    return f"queue-{uuid4()}"


async def refused(app, record, cause):
    """Waits for a failed attempt, which must leave the record undelivered."""
    async with asyncio.timeout(PATIENCE):
        while not (found := await app.admin.get(record.id)).last_error:
            assert found.status is not Status.DONE
            await asyncio.sleep(0.02)
    assert cause in found.last_error


async def test_a_celery_task_waits_until_rabbitmq_confirms_it(app, url, channel, name):
    full_at_one = {"x-max-length": 1, "x-overflow": "reject-publish"}
    queue = await channel.declare_queue(name, durable=True, arguments=full_at_one)
    celery = Celery(broker=url, set_as_current=False, fixups=[])
    celery.conf.task_queues = {name: {"queue_arguments": full_at_one}}
    celery.conf.task_default_queue = name
    ran = []

    @celery.task(name="shop.send_receipt", bind=True, shared=False)
    def send_receipt(self, order_id):
        ran.append((self.request.id, order_id))

    async def run_next_task():
        message = await queue.get(no_ack=True)
        assert message.delivery_mode == aio_pika.DeliveryMode.PERSISTENT
        args, kwargs, _ = json.loads(message.body)
        celery.tasks[message.headers["task"]].apply(args, kwargs, task_id=message.headers["id"])

    records = [Record("shop.send_receipt", {"order_id": n}, key="k") for n in (7, 8)]
    await app.write(*records)
    broker = load(PAGE, "class CeleryBroker").CeleryBroker(celery)
    await app.start(broker, publish_timeout=30, retry=QUICKLY)
    await refused(app, records[1], "OperationalError")
    await run_next_task()
    await app.events.delivered(2)
    await run_next_task()
    assert ran == [(str(records[0].id), 7), (str(records[1].id), 8)]


async def test_a_celery_task_that_no_queue_takes_waits(app, url, name):
    celery = Celery(broker=url, set_as_current=False, fixups=[])
    celery.conf.task_routes = {"lost": {"exchange": "amq.topic", "routing_key": name}}
    (record,) = await app.write(Record("lost", {}))
    await app.start(load(PAGE, "class CeleryBroker").CeleryBroker(celery), publish_timeout=30)
    await refused(app, record, "NO_ROUTE")


async def test_faststream_holds_a_record_until_its_subscriber_has_a_queue(app, url, name):
    recipe = load(PAGE, "class FastStreamBroker")
    rabbit, received = recipe.rabbit_broker(url), asyncio.Queue()

    @rabbit.subscriber(RabbitQueue(name, durable=True))
    async def handle(body: dict, message: RabbitMessage):
        mode = message.raw_message.delivery_mode
        received.put_nowait((body, message.message_id, message.headers["h"], mode))

    (record,) = await app.write(Record(name, {"id": 7}, headers={"h": "v"}))
    async with rabbit:
        async with app.outbox(recipe.FastStreamBroker(rabbit), retry=QUICKLY):
            await refused(app, record, "NO_ROUTE")
        # FastStream ignores a message that arrives while its subscriber is starting.
        await rabbit.start()
        async with app.outbox(recipe.FastStreamBroker(rabbit)):
            message = await asyncio.wait_for(received.get(), PATIENCE)
    assert message == ({"id": 7}, str(record.id), "v", aio_pika.DeliveryMode.PERSISTENT)
