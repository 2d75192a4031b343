"""The one rule by which flows share anything scarce: slots for calls, and bytes of memory."""

from collections.abc import Iterator
from enum import IntEnum
from itertools import chain
from math import ceil


class Standing(IntEnum):
    """How likely a flow is to give back what it takes, from best to worst."""

    ANSWERING = 0
    QUIET = 1
    """Its last call succeeded, but not just now, so it may have begun to hang."""
    DOUBTFUL = 2
    """Untried, or refusing."""
    HANGING = 3


# Flows of a standing, together with all worse ones, may hold this much of the whole. So however
# many flows hang, something is left for those that are known to be better.
_PART = (1, 7 / 8, 1 / 2, 1 / 8)
# A party may take more only while it holds less than this many times what is still free. So it ends
# with 80% or 20% of what the other parties leave.
_GREED = (4, 1 / 4, 1 / 4, 1 / 4)
_THIS_AND_BETTER = [tuple(range(standing + 1)) for standing in Standing]


class Shares:
    def __init__(self, size: int) -> None:
        self._free = [ceil(size * part) for part in _PART]
        self._held: list[dict[object, dict[object, int]]] = [{} for _ in Standing]
        """By standing, party and flow."""

    def free(self, standing: Standing) -> int:
        return min(self._free[: standing + 1]) if standing else self._free[0]

    def holders(self) -> Iterator[object]:
        """The parties that hold anything."""
        return chain.from_iterable(self._held)

    def admits(self, party: object, flow: object, standing: Standing) -> bool:
        """One flow must not use up its party's share for the others.

        So for a flow that holds nothing, each other flow of the party counts as holding one.
        """
        if (by_flow := self._held[standing].get(party)) is None:
            return self.free(standing) > 0
        held = sum(by_flow.values()) if flow in by_flow else len(by_flow)
        return held < _GREED[standing] * self.free(standing)

    def add(self, party: object, flow: object, standing: Standing, amount: int) -> None:
        """A negative amount gives back."""
        for better in _THIS_AND_BETTER[standing]:
            self._free[better] -= amount
        by_party = self._held[standing]
        if (by_flow := by_party.get(party)) is None:
            by_party[party] = {flow: amount}
        elif held := by_flow.get(flow, 0) + amount:
            by_flow[flow] = held
        elif len(by_flow) == 1:
            del by_party[party]
        else:
            del by_flow[flow]
