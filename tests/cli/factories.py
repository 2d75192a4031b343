"""Brokers and outboxes for `aioutbox run`."""

import asyncio
import os
import time
from contextlib import asynccontextmanager

import asyncpg

from aioutbox import Outbox, PermanentError, RetryPolicy, events
from aioutbox.brokers import Router
from aioutbox.telemetry.prometheus import PrometheusHook


class PrintingBroker:
    async def publish(self, topic, payload):
        if payload == b"poison":
            raise PermanentError("the schema registry rejects it")
        if payload == b"refused":
            raise ConnectionRefusedError("the broker is away")
        if payload == b"blocking":
            print("blocking the loop", flush=True)
            while not os.path.exists(os.environ["GO_ON"]):
                time.sleep(0.02)
        if payload == b"slow":
            print("publishing slowly", flush=True)
            while not os.path.exists(os.environ["GO_ON"]):
                await asyncio.sleep(0.02)
        print(f"published {payload.decode()}", flush=True)


@asynccontextmanager
async def opened():
    yield PrintingBroker()
    print("broker closed", flush=True)


async def awaited():
    return PrintingBroker()


def broken():
    raise RuntimeError("cannot reach amqp://user:hunter2@broker.invalid")


instance = PrintingBroker()


def router():
    return Router({"t": PrintingBroker()})


def outbox(**options):
    return Outbox(PrintingBroker(), os.environ["DATABASE_URL"], **options)


async def awaited_outboxes():
    return [outbox(), outbox(schema="second")]


async def started_outbox():
    async with outbox() as started:
        yield started


def measured_outbox():
    return outbox(hooks=[PrometheusHook(outbox="mine")])


def impatient_outbox():
    def hook(event):
        if isinstance(event, events.Failed):
            print("the hook saw a failure", flush=True)

    return outbox(retry=RetryPolicy(is_transient=lambda _: False), hooks=[hook])


def self_stopping_outboxes():
    async def hook(event):
        if isinstance(event, events.Delivered):
            await first.stop()

    first = outbox(hooks=[hook])
    return first, outbox(schema="second")


@asynccontextmanager
async def named_outboxes():
    patient = {"publish_timeout": 60, "stop_timeout": 60}
    async with opened() as broker:
        pool = await asyncpg.create_pool(os.environ["DATABASE_URL"], min_size=0)
        yield {
            "orders": Outbox(broker, pool, **patient),
            "mail": Outbox(broker, pool, schema="second", **patient),
        }
        await pool.close()


def subscribed_outboxes():
    return {
        "audit": outbox(subscription="audit", topics=["audit.*"], retention=None, migrate=False),
        "codes": outbox(subscription="codes", topics=["codes"], retention=3600, migrate=False),
        "other": outbox(schema="second"),
    }


def five_subscriptions():
    return {name: outbox(subscription=name) for name in "abcde"} | {"own": outbox(schema="second")}


def no_outboxes():
    return []
