"""How far a relay has read, so that each claim looks only at rows that are new to it.

Turns are drawn in order but commit in any order, so a row can appear below the last turn that was
seen. The bookmark therefore lists the transactions that were open, each with the lowest turn that
it can have drawn. A claim that finds one ended reads again from there. Nothing is rescanned on a
timer, and nothing is missed.
"""

from dataclasses import dataclass, field
from typing import Any, Self


@dataclass
class Bookmark:
    since: int = 0
    """Every row below this turn has been seen, except those of the `open` transactions."""
    open: dict[str, int] = field(default_factory=dict)
    top: int = -1
    """The last turn drawn before the last claim took its transaction id."""
    epoch: int | None = None
    """The subscription's. When that changes, a claim looks at everything again."""

    # While an old snapshot is open, deleted rows stay in every index, and a scan from the start
    # would walk them all. So each scan has a lower bound. Rows that are new to a claim lower it.
    lowest: int = 0
    """No keyed row is below this seq."""
    floor: int = 0
    """No keyed row that is fresh is below this seq."""
    recheck: int | None = None
    """The turn of the first key in `recheck`, if there is one."""
    due: str | None = None
    """No row is due before this time. None if no row waits for a time."""
    expiry: str | None = None
    """No row expires before this time."""

    def as_sent(self) -> dict[str, Any]:
        return vars(self) | {"open_ids": list(self.open), "open_since": list(self.open.values())}

    def after(self, snapshot: str, own_id: str, top: int, **bounds: Any) -> Self:
        """The bookmark once a claim with this snapshot and transaction id has committed."""
        _, first_unlisted, running = snapshot.split(":")
        # A snapshot does not list open transactions whose id is at or above its xmax. If that is
        # below our own id, an unlisted one may hold a turn below `top`. It began after the claim
        # before, so the next claim reads again from that earlier claim's `top`.
        complete = int(first_unlisted) >= int(own_id)
        return type(self)(
            since=(top if complete else self.top) + 1,
            open={id: self.open.get(id, self.since) for id in running.split(",") if id},
            top=top,
            **bounds,
        )
