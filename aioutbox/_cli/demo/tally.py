"""Compares the orders table with what the broker received. It asks the outbox nothing."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True, slots=True)
class Tally:
    committed: int
    delivered: int
    lost: int
    phantom: int
    """Delivered, although its transaction rolled back."""
    repeated: int
    out_of_order: int
    """First arrived after a later order of the same customer."""

    @classmethod
    def of(cls, committed: Collection[int], payloads: Iterable[bytes]) -> Self:
        arrived: set[int] = set()
        latest: dict[str, int] = {}
        repeated = out_of_order = 0
        for order in map(json.loads, payloads):
            number, customer = order["number"], order["customer"]
            if number in arrived:
                repeated += 1
            elif number < latest.get(customer, 0):
                out_of_order += 1
            else:
                latest[customer] = number
            arrived.add(number)
        delivered = len(arrived.intersection(committed))
        lost, phantom = len(committed) - delivered, len(arrived) - delivered
        return cls(len(committed), delivered, lost, phantom, repeated, out_of_order)

    @property
    def ok(self) -> bool:
        """Repeats break no promise: delivery is at least once."""
        return not (self.lost or self.phantom or self.out_of_order)
