"""Key order in memory: of each key, one row at a time is ready or in flight."""

from collections import deque

from aioutbox._relay.ledger import Ledger
from aioutbox._store.database import Rows
from aioutbox._store.leases import KEY_HASH, TOPIC, Returned, Row


class Lanes:
    def __init__(self, ledger: Ledger) -> None:
        self.ready: deque[Row] = deque()
        self.followers: dict[int, deque[Row] | None] = {}
        """Has an entry for each key whose first row is ready or in flight."""
        self._ledger = ledger

    def add(self, rows: Rows) -> None:
        if doubts := self._ledger.doubts():
            rows = [row for row in rows if not self._refuse(row, doubts)]
        ready, followers = self.ready, self.followers
        for row in rows:
            key = row[KEY_HASH]
            if key is None:
                ready.append(row)
            elif key not in followers:
                followers[key] = None
                ready.append(row)
            elif (lane := followers[key]) is None:
                followers[key] = deque((row,))
            else:
                lane.append(row)

    def give_back(self, first: Returned, *, park_followers: bool = True) -> None:
        """Return a key's first row, and so all that follow it."""
        self._ledger.give_back(first)
        for row in self.followers.pop(first.row[KEY_HASH], None) or ():
            self._ledger.give_back(Returned(row, "behind" if park_followers else "due"))

    def shed_followers(self) -> None:
        """Park the rows that wait for slow keys, so that claims get past them."""
        for lane in self.followers.values():
            while lane:
                self._ledger.give_back(Returned(lane.popleft(), "behind"))

    def _refuse(self, row: Row, doubts: set[int | str]) -> bool:
        key = row[KEY_HASH]
        if key in doubts:
            self._ledger.give_back(Returned(row, "behind"))
        elif row[TOPIC] in doubts:
            self._ledger.give_back(Returned(row, "due"))
            if key is not None:
                doubts.add(key)
        else:
            return False
        return True
