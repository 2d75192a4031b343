"""An order service on FastAPI and SQLAlchemy. It reads DATABASE_URL and NATS_URL.

Run it with `uvicorn fastapi_service:app --workers 2`.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from pydantic import BaseModel
from sqlalchemy import func, make_url, select
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from aioutbox import Outbox, Record, Writer
from aioutbox.brokers.nats import NatsBroker

DATABASE_URL = os.environ["DATABASE_URL"]
engine = create_async_engine(make_url(DATABASE_URL).set(drivername="postgresql+asyncpg"))
sessions = async_sessionmaker(engine, expire_on_commit=False)
writer = Writer()


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str]


class NewOrder(BaseModel):
    item: str


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Outbox]]:
    async with engine.begin() as conn:
        # Workers start together, so they take turns to create the table.
        await conn.execute(select(func.pg_advisory_xact_lock(1)))
        await conn.run_sync(Base.metadata.create_all)
    async with (
        NatsBroker(os.environ["NATS_URL"]) as broker,
        Outbox(broker, DATABASE_URL) as outbox,
    ):
        yield {"outbox": outbox}
    await engine.dispose()


app = FastAPI(lifespan=lifespan)


@app.post("/orders", status_code=201)
async def place_order(new: NewOrder) -> dict[str, int]:
    async with sessions.begin() as session:
        order = Order(item=new.item)
        session.add(order)
        await session.flush()  # gives the order its id
        event = {"id": order.id, "item": order.item}
        await writer.write(session, Record("orders.created", event, key=f"order-{order.id}"))
    return {"id": order.id}


@app.get("/health")
async def health(request: Request) -> dict[str, bool]:
    # Orders are safe while the relay is down, so its health is only reported, for alerts.
    return {"relay_ok": request.state.outbox.health().ok}
