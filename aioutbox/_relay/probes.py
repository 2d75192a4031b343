"""How often topics that are down get a probe."""

from math import inf
from time import monotonic

from aioutbox._relay.gates import Gates
from aioutbox._relay.holdings import Holdings
from aioutbox._store.leases import Claimed

_INTERVAL = 0.25
_MOST_IN_FLIGHT = 4
_MOST_PER_CLAIM = 256


class Probes:
    """A few a second. Each topic that comes back earns two more, so recovery spreads fast."""

    def __init__(self, holdings: Holdings, gates: Gates, *, paced: bool) -> None:
        self.wanted = False
        self._holdings = holdings
        self._interval = _INTERVAL if paced else 0.0
        self._gates = gates
        self._in_flight: list[tuple[int, int]] = []
        self._next_at = 0.0
        self._earned = 0

    def allowance(self) -> int:
        return min(self._earned, _MOST_PER_CLAIM) or int(self.due_in() <= 0)

    def due_in(self) -> float:
        leases = self._holdings.leases
        self._in_flight = [
            (token, seq)
            for token, seq in self._in_flight
            if token in leases and seq in leases[token].seqs
        ]
        if self._earned:
            return 0.0
        most = max(1, min(_MOST_IN_FLIGHT, self._gates.narrowest_window // 8))
        return inf if len(self._in_flight) >= most else self._next_at - monotonic()

    def observe(self, token: int, claimed: Claimed, allowed: int) -> None:
        self.wanted = claimed.probe_wanted
        self._in_flight += [(token, seq) for seq in claimed.probes]
        self._earned = max(0, self._earned - allowed)
        if allowed and claimed.probe_wanted:
            self._next_at = monotonic() + self._interval

    def topic_came_back(self) -> None:
        self._earned += 2
