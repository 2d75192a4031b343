import httpx
import pytest
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

from aioutbox import Admin, PermanentError, Record
from aioutbox.dashboard import Dashboard
from aioutbox.events import Failed


@pytest.fixture
def site(app):
    """An application with the dashboard under a prefix, and CORS as open as it can be."""
    site = FastAPI()
    site.add_middleware(
        CORSMiddleware,
        allow_origin_regex=".*",
        allow_credentials=True,
        allow_methods=["*"],
        allow_headers=["*"],
    )

    async def is_staff(request):
        return request.cookies.get("user") == "staff"

    site.mount("/ops/outbox", Dashboard(Admin(app.dsn), authorize=is_staff))
    return site


@pytest.fixture
def visit():
    """Makes an in-process client that acts like a browser on the dashboard's own pages."""

    def visit(asgi_app, prefix=""):
        return httpx.AsyncClient(
            transport=httpx.ASGITransport(asgi_app),
            base_url=f"http://shop.test{prefix}",
            headers={"origin": "http://shop.test"},
            cookies={"user": "staff"},
            follow_redirects=True,
        )

    return visit


@pytest.fixture
async def client(site, visit):
    async with visit(site, "/ops/outbox") as client:
        yield client


@pytest.fixture
async def poison(app):
    """A failed record, with three more behind it on its key and a relay running."""

    async def refuse_poison(call):
        if call.payload == b"poison pill":
            raise PermanentError("the broker refused it")

    app.broker.script = refuse_poison
    record = Record("orders", "poison pill", key="order-7")
    await app.write(record, *(Record("orders", n, key="order-7") for n in range(3)))
    await app.start()
    await app.events.seen(Failed)
    return record
