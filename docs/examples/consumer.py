"""Writes one invoice for each order, however often its event arrives.

It reads DATABASE_URL and NATS_URL. Run `aioutbox migrate` on that database for the inbox's table,
then `python consumer.py`.
"""

import asyncio
import json
import os

import asyncpg
import nats

from aioutbox import Inbox

inbox = Inbox()


async def main() -> None:
    conn = await asyncpg.connect(os.environ["DATABASE_URL"])
    await conn.execute("CREATE TABLE IF NOT EXISTS invoices (order_id integer NOT NULL)")
    jetstream = (await nats.connect(os.environ["NATS_URL"])).jetstream()
    await jetstream.add_stream(name="orders", subjects=["orders.>"])
    subscription = await jetstream.pull_subscribe("orders.created", durable="billing")
    while True:
        try:
            messages = await subscription.fetch(100, timeout=1)
        except TimeoutError:
            continue
        for message in messages:
            record_id = (message.headers or {})["aioutbox-id"]
            async with conn.transaction():
                if await inbox.accept(conn, record_id, consumer="billing"):
                    order = json.loads(message.data)
                    await conn.execute("INSERT INTO invoices VALUES ($1)", order["id"])
            # After the commit: a crash in between brings a repeat, which the inbox turns away.
            await message.ack()


if __name__ == "__main__":
    asyncio.run(main())
