"""Outcomes that wait for their settle, and the keys and topics that they put in doubt."""

from dataclasses import dataclass, field

from aioutbox._relay.signal import Signal
from aioutbox._store.leases import KEY_HASH, Outcomes, Returned, Verdict


@dataclass(frozen=True, slots=True)
class FailedPublish:
    """To be reported once it is settled."""

    returned: Returned
    error_type: str
    started: float
    ended: float
    was_probe: bool


@dataclass(slots=True)
class Batch(Outcomes):
    starts: list[float] = field(default_factory=list)
    ends: list[float] = field(default_factory=list)
    """When each publish in `done` began and ended; kept only for hooks and debugging."""
    failures: list[FailedPublish] = field(default_factory=list)
    doubts: set[int | str] = field(default_factory=set)


class Ledger:
    """A claim that overlaps a settle may not see it, and so return the followers of a row that has
    just failed. Such a key or topic stays in doubt until a claim starts after the settle ended.
    """

    def __init__(self) -> None:
        self.open = Batch()
        self.settling: Batch | None = None
        self.changed = Signal()
        self._settled_during_claim: set[int | str] = set()

    @property
    def rows(self) -> int:
        batches = (self.open, self.settling) if self.settling else (self.open,)
        return sum(len(batch.done) + len(batch.returned) for batch in batches)

    def give_back(self, returned: Returned) -> None:
        self.open.returned.append(returned)
        if returned.row[KEY_HASH] is not None:
            self.open.doubts.add(returned.row[KEY_HASH])
        self.changed.set()

    def judge(self, topic: str, verdict: Verdict) -> None:
        self.open.verdicts[topic] = verdict
        if verdict.kind != "up":
            self.open.doubts.add(topic)
        self.changed.set()

    def begin_settle(self) -> Batch:
        """The same batch until `end_settle`, because only an identical settle is safe to repeat."""
        if self.settling is None:
            self.settling, self.open = self.open, Batch()
        return self.settling

    def end_settle(self) -> None:
        assert self.settling is not None
        self._settled_during_claim |= self.settling.doubts
        self.settling = None

    def begin_claim(self) -> None:
        self._settled_during_claim = set()

    def doubts(self) -> set[int | str]:
        """Key hashes and topics whose rows the claim that has just returned may not keep."""
        settling = self.settling.doubts if self.settling else ()
        return self._settled_during_claim.union(self.open.doubts, settling)
