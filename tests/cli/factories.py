"""Brokers for `aioutbox run --broker module:factory`."""

import asyncio
import os
from contextlib import asynccontextmanager

from aioutbox import PermanentError


class PrintingBroker:
    async def publish(self, topic, payload):
        if payload == b"poison":
            raise PermanentError("the schema registry rejects it")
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
