"""The outbox that `aioutbox run --broker` builds, beside an application or in its absence."""

from typing import Any

import anyio

from aioutbox import Broker, ConfigurationError, Outbox
from aioutbox._broker import is_router
from aioutbox._store.subscriptions import is_routed


class GuestOutbox(Outbox):
    """An outbox that stores no settings, and refuses to run if the application has a `Router`."""

    _is_application = False

    def __init__(self, broker: Broker, url: str, *, one_broker: bool, **options: Any) -> None:
        super().__init__(broker, url, **options)
        self._could_misroute = not (one_broker or is_router(broker))

    async def run(self) -> None:
        """Run, and keep checking, because a deploy may add a `Router` at any time."""
        async with self:
            service = self._service
            assert service is not None
            while not service.ended:
                with anyio.move_on_after(self._settings.tick):
                    await service.wait_until_ended()
                    break
                try:
                    await self._check_database()
                except ConfigurationError:
                    raise
                except Exception:
                    continue  # The relay reports a database that it cannot reach.
            service.result()

    async def _check_database(self) -> None:
        if self._could_misroute and await is_routed(self._database, self.subscription):
            raise ConfigurationError(
                "This outbox's topics are routed to their brokers by a Router, and --broker would "
                "send them all to one. Run the application's own outboxes with `aioutbox run "
                "module:factory`, or pass --one-broker if this broker is right for every topic."
            )
