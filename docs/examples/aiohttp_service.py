"""An order service on aiohttp and asyncpg. It reads DATABASE_URL, NATS_URL and PORT.

Run it with `python aiohttp_service.py`.
"""

import os
from collections.abc import AsyncIterator

import asyncpg
from aiohttp import web

from aioutbox import Outbox, Record
from aioutbox.brokers.nats import NatsBroker

POOL = web.AppKey("pool", asyncpg.Pool)
OUTBOX = web.AppKey("outbox", Outbox)
routes = web.RouteTableDef()


async def run_outbox(app: web.Application) -> AsyncIterator[None]:
    async with (
        asyncpg.create_pool(os.environ["DATABASE_URL"]) as pool,
        NatsBroker(os.environ["NATS_URL"]) as broker,
        Outbox(broker, pool) as outbox,
    ):
        await pool.execute("CREATE TABLE IF NOT EXISTS orders (id serial PRIMARY KEY, item text)")
        app[POOL], app[OUTBOX] = pool, outbox
        yield


@routes.post("/orders")
async def place_order(request: web.Request) -> web.Response:
    try:
        item = str((await request.json())["item"])
    except (ValueError, KeyError, TypeError):
        raise web.HTTPBadRequest(text='Send JSON such as {"item": "book"}.') from None
    async with request.app[POOL].acquire() as conn, conn.transaction():
        order_id = await conn.fetchval("INSERT INTO orders (item) VALUES ($1) RETURNING id", item)
        record = Record("orders.created", {"id": order_id, "item": item}, key=f"order-{order_id}")
        await request.app[OUTBOX].writer.write(conn, record)
    return web.json_response({"id": order_id}, status=201)


@routes.get("/health")
async def health(request: web.Request) -> web.Response:
    # Orders are safe while the relay is down, so its health is only reported, for alerts.
    relay = request.app[OUTBOX].health()
    return web.json_response({"relay_ok": relay.ok})


if __name__ == "__main__":
    app = web.Application()
    app.cleanup_ctx.append(run_outbox)
    app.add_routes(routes)
    web.run_app(app, host="127.0.0.1", port=int(os.environ.get("PORT", "8000")))
