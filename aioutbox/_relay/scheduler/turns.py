"""Who goes next: parties take turns, and within a party its flows do."""

from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import islice
from typing import Generic, Protocol, TypeVar


class _Member(Protocol):
    party: object


Member = TypeVar("Member", bound=_Member)


class Turns(Generic[Member]):
    def __init__(self) -> None:
        self.parties: OrderedDict[object, list[Member]] = OrderedDict()
        self.members: set[Member] = set()

    def place(self, member: Member, is_in_line: bool) -> None:
        """A newcomer goes to the back, and one that is in line already keeps its place."""
        if is_in_line == (member in self.members):
            return
        if is_in_line:
            self.members.add(member)
            self.parties.setdefault(member.party, []).append(member)
            return
        self.members.remove(member)
        self.parties[member.party].remove(member)
        if not self.parties[member.party]:
            del self.parties[member.party]

    def send_to_back(self, member: Member) -> None:
        if member in self.members:
            self.parties.move_to_end(member.party)
            if len(party := self.parties[member.party]) > 1:
                party.remove(member)
                party.append(member)

    def first(self) -> Member:
        return next(iter(self.parties.values()))[0]

    def in_order(self, most_parties: int) -> Iterator[Member]:
        """Each party's first member, then each party's second, and so on."""
        parties = deque(map(iter, islice(self.parties.values(), most_parties)))
        while parties:
            if (member := next(party := parties.popleft(), None)) is not None:
                yield member
                parties.append(party)
