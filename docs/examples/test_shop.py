"""The tests of shop.py. Install aioutbox[testing,pydantic], fastapi and httpx, and run pytest."""

from collections.abc import AsyncIterator

import asyncpg
import httpx
import pytest
import pytest_asyncio
import shop

from aioutbox.testing import advance

pytest_plugins = ["aioutbox.testing.fixtures"]
pytestmark = pytest.mark.asyncio


@pytest_asyncio.fixture
async def client(
    outbox_dsn: str, monkeypatch: pytest.MonkeyPatch
) -> AsyncIterator[httpx.AsyncClient]:
    monkeypatch.setenv("DATABASE_URL", outbox_dsn)
    async with (
        shop.lifespan(shop.app),
        httpx.AsyncClient(
            transport=httpx.ASGITransport(shop.app), base_url="http://shop"
        ) as client,
    ):
        yield client


async def test_a_paid_order_gets_a_receipt_and_no_reminder(
    client: httpx.AsyncClient, outbox_pool: asyncpg.Pool, capsys: pytest.CaptureFixture[str]
) -> None:
    await client.post("/orders?email=ann@example.com")
    await client.post("/orders/1/payment")
    async with outbox_pool.acquire() as conn:
        await advance(conn, "1d")
    await shop.app.state.outbox.drain(raise_errors=True)
    assert capsys.readouterr().out == "Mail to ann@example.com: Your receipt for order 1\n"


async def test_an_unpaid_order_gets_a_reminder_tomorrow(
    client: httpx.AsyncClient, outbox_pool: asyncpg.Pool, capsys: pytest.CaptureFixture[str]
) -> None:
    await client.post("/orders?email=bob@example.com")
    await shop.app.state.outbox.drain(raise_errors=True)
    assert capsys.readouterr().out == ""
    async with outbox_pool.acquire() as conn:
        await advance(conn, "1d")
    await shop.app.state.outbox.drain(raise_errors=True)
    assert "Order 1 is waiting for your payment" in capsys.readouterr().out
