"""What to do about rows that a claim found behind an earlier row of their key.

A blocked row at the front of a line is in the way of the rows behind it. Parking takes it out of
the line, but costs more than delivering it, and most such rows would be free in a moment. So:

- A row behind one that is retrying, failed or slow is parked at once.
- A row that was only just written stays in line, and claims read past it.
- Older rows are parked a few at a time. Say that each order follows a mail of the same key, and the
  mails are slower. Asking for many orders would only find them blocked. So the relay asks for
  little more than it got last time, which keeps the two flows in step.
- A relay whose claims are well filled has no time to spare. It parks older rows only in flows that
  got nothing.
"""

from collections.abc import Mapping
from itertools import chain, islice, zip_longest
from math import ceil, inf

from aioutbox._relay.scheduler.flow import Flow
from aioutbox._relay.scheduler.window import FIRST_WINDOW
from aioutbox._store.rows import Blocked, Parking

_PARKED_A_CLAIM = 32
# A flow may read this many times what it got through, so one that is held back soon speeds up.
_GROWTH = 1.25


def deal_with_blocked(
    blocked: Mapping[Flow, Blocked], leased: Mapping[Flow, int], is_flat_out: bool
) -> Parking:
    for flow in leased:
        flow.most_while_blocked, flow.look_past = inf, 0
    by_flow = (rows.old for flow, rows in blocked.items() if not (is_flat_out and flow in leased))
    by_turns = filter(None, chain.from_iterable(zip_longest(*by_flow)))
    old = set(islice(by_turns, _PARKED_A_CLAIM))
    for flow, rows in blocked.items():
        passed = rows.young + len(rows.stuck) + len(old.intersection(rows.old))
        flow.look_past = ceil(_GROWTH * passed)
        flow.most_while_blocked = FIRST_WINDOW + _GROWTH * leased.get(flow, 0) if rows.old else inf
    return Parking(sorted(old), [seq for rows in blocked.values() for seq in rows.stuck])
