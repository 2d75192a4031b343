"""What happens in the demo, and when."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aioutbox import Outbox, OutboxError, events
from aioutbox._cli.demo.bulk_import import ImportReport
from aioutbox._cli.demo.destination import Destination
from aioutbox._cli.demo.screen import Screen
from aioutbox._cli.demo.shop import Shop
from aioutbox._cli.demo.tally import Tally
from aioutbox._store.connections import Pool

_SLOTS = 256
_FIRST_ORDER_PATIENCE = 6
_CATCH_UP_PATIENCE = 10
_ENCORE_RETENTION = 600
_ENCORE_CALM, _ENCORE_OUTAGE = 35, 10


class Story:
    def __init__(self, pool: Pool, destination: Destination, screen: Screen) -> None:
        self._pool = pool
        self._destination = destination
        self._screen = screen
        self._error = "It does not answer"
        self._narrating = True
        # The screen reports the same events, so the log stays silent.
        silent = logging.Logger("aioutbox.demo", logging.CRITICAL)
        self.outbox = Outbox(
            destination,
            pool,
            concurrency=_SLOTS,
            hooks=[self._notice],
            logger=silent,
            retention=_ENCORE_RETENTION,
        )
        self._shop = Shop(pool, self.outbox.writer, destination.topic)

    async def play(self, seconds: float) -> Tally:
        """Trade for `seconds`, through a bulk import and then an outage. The outbox must run."""
        shop, destination, tell = self._shop, self._destination, self._screen.tell
        await shop.create_table()
        await shop.place_order("customer-0", 100)
        if not await self._catch_up(_FIRST_ORDER_PATIENCE):
            raise OutboxError(
                f"The broker did not take the first order. {self._error.removesuffix('.')}. "
                f"Check --broker, and that it accepts the topic {shop.topic!r}."
            )
        async with self._screen.bars(shop, destination):
            async with self._trading():
                tell("A shop takes orders. Each commits with its event; one in ten rolls back.")
                await asyncio.sleep(0.1 * seconds)
                imported = await self._import_in_bulk(0.25 * seconds)
                destination.down = True
                tell("The broker goes down. The shop does not notice.", "red")
                await asyncio.sleep(0.35 * seconds)
                destination.down = False
                waiting = shop.committed - destination.acknowledged
                tell(f"The broker is back. {waiting:,} events wait in PostgreSQL.", "green")
                await asyncio.sleep(0.3 * seconds)
            tell("The shop closes.")
            if not await self._catch_up(_CATCH_UP_PATIENCE):
                tell(f"Time is up, with events still in the outbox. {self._error}", "red")
        tally = Tally.of(await shop.order_numbers(), await destination.received())
        source = "found in the broker" if destination.read_back else "acknowledged by the broker"
        self._screen.tally(tally, shop.rolled_back, imported, source)
        return tally

    async def _import_in_bulk(self, seconds: float) -> ImportReport:
        bulk, tell = self._destination.bulk_import, self._screen.tell
        bulk.plan(min(self._destination.max_concurrency or _SLOTS, _SLOTS), seconds)
        tell(f"Another tenant imports {bulk.size:,} products, to the same topic.", "yellow")
        report = await bulk.run(self._pool, self.outbox.writer, self._shop.topic)
        tell(f"The import took {report.seconds:.1f} s. Tenants take turns, so meanwhile")
        tell(
            f"{report.orders:,} orders went out: half within {report.median_wait * 1000:.0f} ms, "
            f"all within {report.longest_wait * 1000:.0f} ms.",
            "green",
        )
        return report

    async def encore(self) -> None:
        """Trade until cancelled, with enough trouble to give the dashboard something to show."""
        self._narrating = False
        self._destination.stop_keeping()
        # With one tenant, the dashboard would show the outage as only that tenant's trouble.
        self._shop.tenant = None
        async with self._trading():
            while True:
                if not (await self.outbox.admin.stats()).failed:
                    await self._shop.place_order(f"customer-{random.randrange(100)}", -1)
                await asyncio.sleep(_ENCORE_CALM)
                self._destination.down = True
                await asyncio.sleep(_ENCORE_OUTAGE)
                self._destination.down = False

    @asynccontextmanager
    async def _trading(self) -> AsyncIterator[None]:
        closing = asyncio.Event()
        trade = asyncio.create_task(self._shop.trade(closing))
        try:
            yield
        finally:
            closing.set()
            await trade

    async def _catch_up(self, patience: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while (stats := await self.outbox.admin.stats()).pending or stats.progress:
                    await asyncio.sleep(0.05)
                return not stats.failed
        return False

    def _notice(self, event: events.Event) -> None:
        match event:
            case events.Retrying() | events.Failed() | events.Trouble():
                self._error = event.error
            case events.TopicDown() if self._narrating:
                self._screen.tell("The relay sets the topic aside, and only probes it.", "yellow")
            case events.TopicUp() if self._narrating:
                self._screen.tell("A probe gets through, and the backlog follows in order.")
