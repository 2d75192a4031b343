"""Key order in memory: of each key, one row or one run at a time is ready or in flight."""

from collections import deque
from collections.abc import Iterable

from aioutbox._store.rows import Row


class Keys:
    def __init__(self) -> None:
        self._followers: dict[int | None, deque[Row] | None] = {}
        """Has an entry for each key whose first row is ready or in flight."""

    def add(self, rows: list[Row]) -> list[Row]:
        """Takes rows in seq order, and returns those that follow no other."""
        followers, firsts = self._followers, []
        for row in rows:
            key = row.key_hash
            if key is None:
                firsts.append(row)
            elif key not in followers:
                followers[key] = None
                firsts.append(row)
            elif (line := followers[key]) is None:
                followers[key] = deque((row,))
            else:
                line.append(row)
        return firsts

    def after(self, acknowledged: list[Row]) -> list[Row]:
        """The rows that are now first in their keys."""
        followers, firsts = self._followers, []
        for key in {row.key_hash: None for row in acknowledged} if followers else ():
            if line := followers.get(key):
                firsts.append(line.popleft())
            else:
                followers.pop(key, None)
        return firsts

    def runs_after(self, firsts: list[Row], most: int, room: int, most_deaths: int) -> list[Row]:
        """Take each key's next rows, up to a suspect or another flow's row, in `room` bytes."""
        topic, tenant = firsts[0].topic, firsts[0].tenant
        taken: list[Row] = []
        for first in firsts:
            line = self._followers.get(first.key_hash)
            while line and len(taken) < most:
                row = line[0]
                if row.topic != topic or row.tenant != tenant or row.deaths >= most_deaths:
                    break
                if (room := room - row.size) < 0:
                    return taken
                taken.append(line.popleft())
        return taken

    def drop(self, first: Row) -> Iterable[Row]:
        """Forgets the key of a row that is given back, and returns its followers."""
        return self._followers.pop(first.key_hash, None) or ()

    def take_all_followers(self) -> list[Row]:
        rows = [row for line in self._followers.values() for row in line or ()]
        self._followers = dict.fromkeys(self._followers)
        return rows
