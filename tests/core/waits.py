"""Lets a test tell a relay that waits from one that spins, however busy the machine is.

A count of statements in a second would not do, because a spinning relay that gets little processor
time sends few. So tests count statements against the waits that the relay itself asks for.
"""

from aioutbox._relay.pacing import RelayPacing
from tests.support.harness import Watched

_LONG = 0.05


class Waits(Watched):
    """Counts how often the relays that start from now on wait for work between their rounds."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.begun = 0
        self._long_and_unbroken = 0
        create = RelayPacing.__init__

        def create_watched(pacing, scheduler, waker, *others):
            waker.work.wait_up_to = self._counting(waker.work.wait_up_to)
            create(pacing, scheduler, waker, *others)

        monkeypatch.setattr(RelayPacing, "__init__", create_watched)

    async def long_ones(self, count):
        """Return once the relay has sat out so many more long waits, with nothing waking it."""
        wanted = self._long_and_unbroken + count
        await self.until(lambda: self._long_and_unbroken >= wanted)

    def _counting(self, wait_up_to):
        async def counted(seconds):
            self.begun += 1
            woken = await wait_up_to(seconds)
            self._long_and_unbroken += seconds >= _LONG and not woken
            self._changed.set()
            return woken

        return counted
