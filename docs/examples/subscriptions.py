"""Each order goes to a stream, to a mailer that takes ten a second, and to its tenant's webhook.

It reads DATABASE_URL, BROKER_URL and MAILER_URL. Run it with
`aioutbox run subscriptions:outboxes`, and call `pay` from the application. A customer's page of
deliveries calls `deliveries` and `resend`, with the tenant that is logged in.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any, TypedDict
from uuid import UUID

import asyncpg

from aioutbox import Admin, Delivery, Discard, Outbox, Record, Writer
from aioutbox.brokers import broker_from_url
from aioutbox.brokers.webhook import Endpoint, WebhookBroker
from aioutbox.events import Discarded, Event, Expired

TABLES = """
CREATE TABLE IF NOT EXISTS orders (id integer PRIMARY KEY, tenant text NOT NULL);
CREATE TABLE IF NOT EXISTS webhooks (
    tenant text PRIMARY KEY, url text NOT NULL, secret text NOT NULL,
    enabled boolean NOT NULL DEFAULT true
)
"""
GIVE_UP_AFTER = timedelta(days=3)
# Customers' URLs may lead only to public addresses, and to these.
ALLOW_NETWORKS: list[str] = []

writer = Writer()


async def pay(conn: asyncpg.Connection, tenant: str, order_id: int) -> None:
    async with conn.transaction():
        await conn.execute("INSERT INTO orders VALUES ($1, $2)", order_id, tenant)
        paid = Record("orders.paid", {"id": order_id}, key=f"shop-{tenant}", tenant=tenant)
        await writer.write(conn, paid)


class Scope(TypedDict):
    tenant: str
    subscription: str


def webhooks_of(tenant: str) -> Scope:
    if not tenant:  # A filter of None would match every customer's records.
        raise ValueError("No tenant is logged in.")
    return {"tenant": tenant, "subscription": "webhooks"}


async def deliveries(admin: Admin, tenant: str) -> list[dict[str, Any]]:
    """The tenant's latest webhooks. Errors are left out, since they can name our own systems."""
    page = []
    for record in await admin.list(limit=20, newest_first=True, **webhooks_of(tenant)):
        if stored := await admin.get(record.id):
            history = [
                {"at": entry.at, "outcome": entry.outcome, "code": entry.code}
                for entry in stored.history
                if entry.subscription == "webhooks"
            ]
            state = record.outcome or "pending"
            page.append(
                {"id": record.id, "topic": record.topic, "state": state, "history": history}
            )
    return page


async def resend(admin: Admin, tenant: str, id: UUID) -> bool:
    """False if the record is another tenant's, was cancelled, or is already on its way."""
    return await admin.requeue(id, **webhooks_of(tenant)) > 0


class Webhooks:
    def __init__(self, pool: asyncpg.Pool) -> None:
        self._pool = pool
        self._admin = Admin(pool)

    async def endpoint_for(self, topic: str, record: Delivery) -> Endpoint:
        query = "SELECT url, secret FROM webhooks WHERE tenant = $1 AND enabled"
        if (row := await self._pool.fetchrow(query, record.tenant)) is None:
            raise Discard("The tenant has no webhook.")
        return Endpoint(row["url"], secret=row["secret"])

    async def disable_if_gone_or_dead(self, event: Event) -> None:
        if isinstance(event, Discarded) and event.code == 410:
            await self._disable(event.attempt.record.tenant)
        elif isinstance(event, Expired) and event.tenant and await self._is_dead(event.tenant):
            await self._disable(event.tenant)

    async def _is_dead(self, tenant: str) -> bool:
        """An expiry alone proves little: one record may be bad, or our own relay was down."""
        theirs = webhooks_of(tenant)
        if await self._admin.list(limit=1, outcome="delivered", since=GIVE_UP_AFTER, **theirs):
            return False
        # An expired record has a reason only if an attempt failed.
        expired = await self._admin.list(outcome="expired", since=2 * GIVE_UP_AFTER, **theirs)
        return any(record.reason for record in expired)

    async def _disable(self, tenant: str | None) -> None:
        """This is the place to tell the customer by mail."""
        await self._pool.execute("UPDATE webhooks SET enabled = false WHERE tenant = $1", tenant)


@asynccontextmanager
async def outboxes() -> AsyncIterator[list[Outbox]]:
    url = os.environ["DATABASE_URL"]
    async with asyncpg.create_pool(url, min_size=1) as pool:
        await pool.execute(TABLES)
        webhooks = Webhooks(pool)
        async with (
            broker_from_url(os.environ["BROKER_URL"]) as stream,
            WebhookBroker(os.environ["MAILER_URL"]) as mailer,
            WebhookBroker(resolve=webhooks.endpoint_for, allow_networks=ALLOW_NETWORKS) as tenants,
        ):
            yield [
                Outbox(stream, url),
                Outbox(mailer, url, subscription="mail", topics=["orders.paid"], rate_limit=10),
                Outbox(
                    tenants,
                    url,
                    subscription="webhooks",
                    topics=["orders.*"],
                    give_up_after=GIVE_UP_AFTER,
                    hooks=[webhooks.disable_if_gone_or_dead],
                ),
            ]
