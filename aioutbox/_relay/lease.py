"""The heartbeat, which is the lease on all that the relay has claimed."""

from collections.abc import Callable
from math import inf
from time import monotonic

from aioutbox._relay.scheduler.scheduler import Scheduler
from aioutbox._relay.settings import Settings
from aioutbox._relay.signal import Signal
from aioutbox._relay.waker import Waker
from aioutbox._store.relay import RelayStore, Runner

# How soon to look again at rows that nobody works on, but that were locked or not yet settled.
_SOON = 0.25


class Lease:
    def __init__(
        self,
        settings: Settings,
        store: RelayStore,
        scheduler: Scheduler,
        waker: Waker,
        run: Runner,
        after_beat: Callable[[bool], None],
    ) -> None:
        """`after_beat` is told whether the lease has only just been gained."""
        self._settings = settings
        self._store = store
        self._scheduler = scheduler
        self._waker = waker
        self._run = run
        self._after_beat = after_beat
        self._beat_now = waker.mode_changed
        self._renewed = Signal()
        self._on_trial: int | None = None
        self._stored_trial: int | None = None
        self._in_doubt = True
        """We may hold rows that we do not know of. Claims wait until a heartbeat frees them."""
        self._next_beat = -inf

    @property
    def is_held(self) -> bool:
        return not self._in_doubt and self._scheduler.has_lease(monotonic())

    def doubt(self) -> None:
        """A claim that fails may have leased rows all the same. The next heartbeat frees them."""
        self._in_doubt = True
        self._beat_now.set()

    async def put_on_trial(self, seq: int | None) -> None:
        """Returns once the database knows which row is in flight alone, or the lease is over."""
        self._on_trial = seq
        self._beat_now.set()
        while self._stored_trial != seq and self._scheduler.has_lease(monotonic()):
            await self._renewed.wait_until(lambda: self._stored_trial == seq, _SOON)

    async def step(self) -> None:
        scheduler = self._scheduler
        await self._beat_now.wait_up_to(self._next_beat - monotonic())
        self._next_beat = -inf
        self._beat_now.clear()
        requested_at, on_trial = monotonic(), self._on_trial
        keep, next_token, has_void_claims = scheduler.holdings()
        beat = await self._store.heartbeat(self._run, self._waker.mode, keep, next_token, on_trial)
        was_lost = beat.restarted or not scheduler.has_lease(monotonic())
        is_gained = was_lost or self._in_doubt
        if was_lost:
            scheduler.void_claims(monotonic())
        # Counted from before the request, our end of the lease is never later than the server's.
        scheduler.renewed(requested_at + self._settings.lease, beat.has_peers)
        self._stored_trial = on_trial
        # If a claim failed during this heartbeat, the doubt lasts until the next one.
        self._in_doubt = self._in_doubt and self._beat_now.is_set()
        self._renewed.set()
        self._after_beat(is_gained)

        self._next_beat = monotonic() + min(
            self._settings.upkeep_interval,
            self._settings.lease / 3,
            inf if beat.again_in is None else max(beat.again_in, 0) + 0.01,
            _SOON if beat.orphans or has_void_claims or (was_lost and keep) else inf,
        )
