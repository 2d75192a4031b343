"""A relay's statements, one at a time and under a test's control."""

import json
from itertools import chain, count, islice

from aioutbox._store.relay import RelayStore
from aioutbox._store.rows import Claimant, Demand, Outcomes, Parking
from aioutbox._store.sql import statement
from aioutbox._topics import for_postgresql

LEASE = 10**6
MEMORY = 2**23
_tokens = count(1)


def runner(connection):
    """Runs statements on one connection, so a test can hold their transaction open."""

    async def run(name, *args):
        return await connection.fetch(statement(name, "aioutbox"), *args)

    return run


async def join(connection, subscription="default", topics=None):
    """Stores a subscription, as the start of an Outbox does."""
    wanted = {
        "name": subscription,
        "patterns": topics and for_postgresql(topics),
        "routed": False,
        "is_application": True,
    }
    await runner(connection)("join_subscription", json.dumps(wanted))


class ManualRelay:
    """Has no scheduler: the test says how much to claim, and what becomes of each row."""

    def __init__(self, connection):
        self.connection = connection
        limits = Claimant(rate=None, tenant_rate=None, burst=0, grace=0)
        self.store = RelayStore("manual", "default", LEASE, limits, draining=False)
        self.run = runner(connection)
        self.held = []
        self.last = None
        self._lines = {}

    @classmethod
    async def started(cls, connection):
        relay = cls(connection)
        await join(connection)
        await relay.store.heartbeat(relay.run, "disabled", [], 0, None)
        return relay

    async def claim(self, want=100, *, flows=1, resting=()):
        """Equal shares of the first so many lines in turn, but for those of `resting` topics."""
        quota = want // flows
        waiting = (line for line in self._lines.values() if line.topic not in resting)
        lines = [line._replace(quota=quota, lane=1) for line in islice(waiting, flows)]
        demand = Demand(
            next(_tokens),
            recent=list({row.claim for row in self.held}),
            bytes=MEMORY,
            known_flows=len(self._lines),
            rows=want,
            lines=lines,
            quota_of_new=0 if self._lines else quota,
            followers=want,
        )
        demand.lane_rows.append(want)
        self.last, _ = await self.store.claim(self.run, demand, Outcomes())
        for line in lines:
            del self._lines[line[:3]]
        for line in chain(self.last.lines, *self.last.more_lines):
            known = self._lines.get(line[:3], line)
            self._lines[line[:3]] = line._replace(first=min(line.first, known.first))
        self.held += self.last.rows
        return self.last.rows

    async def park(self):
        """All that the last claim found blocked. With no grace, none of it counts as young."""
        old = [seq for flow in self.last.blocked for seq in flow.old]
        stuck = [seq for flow in self.last.blocked for seq in flow.stuck]
        return await self.store.park(self.run, Parking(old, stuck))

    async def claim_all(self):
        """Claim and park until that finds nothing more."""
        rows = []
        for _ in range(100):
            rows += (claimed := await self.claim(2000))
            if not await self.park() and not claimed and not self._lines:
                return rows
        raise AssertionError("Claims and parkings keep reporting that there is more to do.")

    async def settle(self, done=(), returned=()):
        outcomes = Outcomes(list(done), list(returned))
        gone = {row.seq for row in outcomes.rows()}
        self.held = [row for row in self.held if row.seq not in gone]
        live = {row.claim for row in self.held}
        outcomes.finished = list({row.claim for row in outcomes.rows()} - live)
        return await self.store.settle(self.run, outcomes)
