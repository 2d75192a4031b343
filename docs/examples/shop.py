"""A shop that sends mail after its commits, with no broker. It reads DATABASE_URL.

Run it with `uvicorn shop:app`, and then: curl -X POST 'localhost:8000/orders?email=ann@example.com'
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import asyncpg
from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel

from aioutbox import Handlers, Outbox, Record, Writer, record_id

TABLE = "CREATE TABLE IF NOT EXISTS orders (id serial, email text, paid boolean DEFAULT false)"

handlers = Handlers()
writer = Writer()


class Order(BaseModel):
    id: int
    email: str


async def send_mail(to: str, subject: str) -> None:
    """Call your mail service here."""
    print(f"Mail to {to}: {subject}", flush=True)


@handlers.on("orders.paid")
async def send_receipt(order: Order) -> None:
    await send_mail(order.email, f"Your receipt for order {order.id}")


@handlers.on("orders.unpaid")
async def send_reminder(order: Order) -> None:
    await send_mail(order.email, f"Order {order.id} is waiting for your payment")


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with (
        asyncpg.create_pool(os.environ["DATABASE_URL"]) as pool,
        Outbox(handlers, pool, subscription="mail") as outbox,
    ):
        await pool.execute(TABLE)
        app.state.pool, app.state.outbox = pool, outbox
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/orders", status_code=201)
async def place_order(email: str, request: Request) -> Order:
    async with request.app.state.pool.acquire() as conn, conn.transaction():
        id = await conn.fetchval("INSERT INTO orders (email) VALUES ($1) RETURNING id", email)
        order = Order(id=id, email=email)
        reminder = Record("orders.unpaid", order, id=record_id("reminder", id), deliver_at="1d")
        await writer.write(conn, reminder)
    return order


@app.post("/orders/{id}/payment", status_code=204)
async def pay(id: int, request: Request) -> None:
    async with request.app.state.pool.acquire() as conn, conn.transaction():
        email = await conn.fetchval(
            "UPDATE orders SET paid = true WHERE id = $1 AND NOT paid RETURNING email", id
        )
        if email is None:
            raise HTTPException(404, "There is no such unpaid order.")
        await writer.cancel(conn, record_id("reminder", id))
        await writer.write(conn, Record("orders.paid", Order(id=id, email=email)))
