"""The example programs and the README's, as real processes, over HTTP."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
from contextlib import suppress

import httpx
import nats
import pytest

from aioutbox import Admin, Status
from tests.support.servers import NatsServer, free_port
from tests.writing.pages import ROOT, code_block, code_blocks

EXAMPLES = ROOT / "docs/examples"


async def until(condition):
    """Other processes send no events, so this polls."""
    async with asyncio.timeout(60):
        while True:
            with suppress(httpx.TransportError, nats.js.errors.NotFoundError):
                if result := await condition():
                    return result
            await asyncio.sleep(0.05)


@pytest.fixture
def nats_url():
    with NatsServer() as server:
        yield server.url


@pytest.fixture
async def jetstream(nats_url):
    client = await nats.connect(nats_url)
    yield client.jetstream()
    await client.close()


@pytest.fixture
async def http():
    async with httpx.AsyncClient(
        base_url=f"http://127.0.0.1:{free_port()}", trust_env=False, timeout=30
    ) as client:
        yield client


def kill(process):
    if process.returncode is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def spawn(outbox_dsn, nats_url, http):
    port = str(http.base_url.port)
    env = os.environ | {"DATABASE_URL": outbox_dsn, "NATS_URL": nats_url}
    env |= {"PORT": port, "UVICORN_PORT": port, "PYTHONDONTWRITEBYTECODE": "1"}
    processes = []

    def spawn(*arguments, cwd=EXAMPLES, **options):
        command = [sys.executable, *arguments]
        processes.append(
            subprocess.Popen(command, cwd=cwd, env=env, start_new_session=True, **options)
        )
        return processes[-1]

    yield spawn
    for process in processes:
        kill(process)


@pytest.fixture
async def billing(spawn, jetstream, outbox_pool):
    """The tutorial's consumer."""
    await outbox_pool.execute("CREATE TABLE invoices (order_id integer NOT NULL)")
    spawn("-c", code_block("docs/tutorial.md", "# billing.py"))
    await until(lambda: jetstream.consumer_info("orders", "billing"))


async def consumer_is_done(jetstream, pool):
    if await pool.fetchval("SELECT count(*) FROM aioutbox.queue"):
        return False
    info = await jetstream.consumer_info("orders", "billing")
    return info.num_pending == info.num_ack_pending == 0


async def test_a_killed_service_yields_one_invoice_for_each_order(
    spawn, billing, http, jetstream, outbox_pool
):
    service_command = "-m uvicorn fastapi_service:app --workers 2 --log-level warning".split()  # noqa: SIM905
    service = spawn(*service_command)
    await until(lambda: http.get("/health"))
    confirmed = []

    async def place_orders():
        for number in itertools.count():
            try:
                response = await http.post("/orders", json={"item": f"book {number}"})
                confirmed.append(response.raise_for_status().json()["id"])
            except httpx.TransportError:
                await asyncio.sleep(0.05)

    async def confirm(count):
        target = len(confirmed) + count
        await until(lambda: asyncio.sleep(0, len(confirmed) >= target))

    async with asyncio.TaskGroup() as group:
        load = [group.create_task(place_orders()) for _ in range(8)]
        await confirm(150)
        kill(service)
        # Spares the test the wait for the dead workers' leases.
        await outbox_pool.execute("UPDATE aioutbox.relay SET expires_at = now()")
        spawn(*service_command)
        await confirm(150)
        for task in load:
            task.cancel()

    # A kill repeats records only by chance, so some are also repeated on purpose.
    replayed = await Admin(outbox_pool).requeue(status=Status.DONE)
    assert replayed > 0

    async def orders_and_invoices():
        return await outbox_pool.fetchrow(
            "SELECT ARRAY(SELECT id FROM orders ORDER BY 1),"
            " ARRAY(SELECT order_id FROM invoices ORDER BY 1)"
        )

    async def settled():
        # A request that was cancelled above may commit at any moment.
        before = await orders_and_invoices()
        done = await consumer_is_done(jetstream, outbox_pool)
        return done and before == await orders_and_invoices() and before

    orders, invoices = await until(settled)
    assert invoices == orders
    assert set(confirmed) <= set(orders)
    assert (await jetstream.stream_info("orders")).state.messages >= len(orders) + replayed


async def test_the_aiohttp_service_publishes_and_stops_cleanly(
    spawn, billing, http, jetstream, outbox_pool
):
    service = spawn("aiohttp_service.py")
    assert (await until(lambda: http.get("/health"))).status_code == 200
    assert (await http.post("/orders", json={})).status_code == 400
    order = (await http.post("/orders", json={"item": "book"})).json()
    await until(lambda: consumer_is_done(jetstream, outbox_pool))
    assert await outbox_pool.fetchval("SELECT array_agg(order_id) FROM invoices") == [order["id"]]
    service.terminate()
    assert await asyncio.to_thread(service.wait, 30) == 0


@pytest.mark.parametrize("command", ["aiohttp_service.py", "-m uvicorn fastapi_service:app"])
async def test_a_service_stays_ready_when_its_relay_stops(spawn, http, outbox_pool, command):
    async def relay_is_ok(expected):
        answer = await http.get("/health")
        assert answer.status_code == 200
        return answer.json() == {"relay_ok": expected}

    spawn(*command.split())
    await until(lambda: relay_is_ok(True))
    await Admin(outbox_pool).unsubscribe("default")
    await until(lambda: relay_is_ok(False))
    assert (await http.post("/orders", json={"item": "book"})).status_code == 201


async def test_the_readmes_service_handles_an_order(spawn, http, tmp_path):
    (tmp_path / "readme.py").write_text(code_blocks("README.md", "python")[0])
    with (output := tmp_path / "output").open("w") as stdout:
        service = spawn("-u", "-m", "uvicorn", "readme:app", cwd=tmp_path, stdout=stdout)
    await until(lambda: http.get("/openapi.json"))
    (await http.post("/orders", params={"item": "book"})).raise_for_status()
    await until(lambda: asyncio.sleep(0, "Confirming order 1: book" in output.read_text()))
    service.send_signal(signal.SIGINT)
    assert await asyncio.to_thread(service.wait, 30) == 0
