"""What a failed publish means for its record, its topic and its broker."""

from time import monotonic

from aioutbox._errors import NoRouteError, PermanentError, TransientError
from aioutbox._redact import describe
from aioutbox._relay.gates import TopicGate
from aioutbox._relay.lanes import Lanes
from aioutbox._relay.ledger import FailedPublish, Ledger
from aioutbox._relay.reporter import Reporter
from aioutbox._relay.settings import Settings
from aioutbox._retry import RetryPolicy
from aioutbox._store.leases import (
    ATTEMPTS,
    FAILING_FOR,
    PAYLOAD,
    SEQ,
    Returned,
    Row,
    Verdict,
)

# A topic is down after so many failures, of so many records, with no success since they began.
_DOWN_FAILURES = 32
_DOWN_RECORDS = 10
# A timeout has cost a slot for long, so it counts for more.
_TIMEOUT_WEIGHT = 4
# After so many records on a whole broker, one failure is enough for each further topic.
_OUTAGE_FAILURES = 200
# A topic that has just come back takes more failures to go down again: it may only hold a long
# run of bad records.
_FLAP_SECONDS = 5.0
_FLAP_FACTOR = 8
_MOST_TOLERANCE = 512
_RECENT_SECONDS = 120.0

_DEFAULT_POLICY = RetryPolicy()


class PublishTimeoutError(TimeoutError):
    pass


class Failures:
    def __init__(
        self, settings: Settings, ledger: Ledger, lanes: Lanes, reporter: Reporter
    ) -> None:
        self.halted: set[TopicGate] = set()
        """Topics that look down. Nothing starts until their publishes in flight have ended."""
        self._policy = settings.retry
        self._ledger = ledger
        self._lanes = lanes
        self._reporter = reporter
        self._latest: tuple[TopicGate, float, str] | None = None

    @property
    def latest(self) -> str | None:
        """The last failure, while it is recent and its topic has had no success since."""
        if self._latest is None:
            return None
        gate, at, text = self._latest
        current = gate.ok_at < at and monotonic() < at + _RECENT_SECONDS
        return f"publishing to {gate.name!r} fails: {text}" if current else None

    def failed(
        self, row: Row, gate: TopicGate, error: Exception, started: float, ended: float
    ) -> None:
        text = describe(error, row[PAYLOAD] or b"")
        was_probe, gate.probed = gate.probed, False
        if isinstance(error, NoRouteError):
            self._ledger.judge(gate.name, Verdict("unrouted", text))
            self._lanes.give_back(Returned(row, "due", error=text))
            return

        wait = self._next_delay(row, error)
        firm = isinstance(error, TransientError) and error.retry_after is not None
        returned = Returned(
            row, "failed" if wait is None else "due", wait or 0.0, firm, charged=True, error=text
        )
        self._lanes.give_back(returned)
        self._ledger.open.failures.append(
            FailedPublish(returned, type(error).__name__, started, ended, was_probe)
        )
        if wait is not None:
            self._latest = gate, ended, text
        if was_probe or isinstance(error, PermanentError):
            return
        timed_out = isinstance(error, PublishTimeoutError)
        if timed_out:
            gate.broker.timed_out(started, ended)
        # A record that was already failing while others succeeded says nothing about the topic.
        failing_since = started - (row[FAILING_FOR] + ended - started if row[FAILING_FOR] else 0)
        gate.broker.failures += not row[ATTEMPTS] and started > gate.broker.ok_at
        if failing_since > gate.ok_at:
            gate.last_error = text
            self._count(gate, row[SEQ], _TIMEOUT_WEIGHT if timed_out else 1)

    def succeeded(self, gate: TopicGate) -> None:
        """Called for an ailing topic only."""
        if gate.probed:
            self._ledger.judge(gate.name, Verdict("up"))
            gate.tolerance = min(gate.tolerance * _FLAP_FACTOR, _MOST_TOLERANCE)
            gate.back_at = monotonic()
        self._forget(gate)

    def topics_gone_down(self) -> set[str]:
        down = [gate for gate in self.halted if not gate.busy]
        for gate in down:
            self._ledger.judge(gate.name, Verdict("down", gate.last_error))
            self._forget(gate)
        return {gate.name for gate in down}

    def _count(self, gate: TopicGate, seq: int, weight: int) -> None:
        gate.ailing = True
        gate.failures += weight
        if len(gate.failed_seqs) < _DOWN_RECORDS:
            gate.failed_seqs |= {seq}
        if monotonic() > gate.back_at + _FLAP_SECONDS:
            gate.tolerance = 1
        if gate.broker.failures >= _OUTAGE_FAILURES * gate.tolerance or (
            gate.failures >= _DOWN_FAILURES * gate.tolerance
            and len(gate.failed_seqs) >= _DOWN_RECORDS
        ):
            gate.halted = True
            self.halted.add(gate)

    def _forget(self, gate: TopicGate) -> None:
        gate.ailing = gate.probed = gate.halted = False
        gate.failures = 0
        gate.failed_seqs = frozenset()
        self.halted.discard(gate)

    def _next_delay(self, row: Row, error: Exception) -> float | None:
        arguments = error, row[ATTEMPTS] + 1, row[FAILING_FOR] or 0.0
        try:
            return self._policy.next_delay(*arguments)
        except Exception as broken:
            self._reporter.mishap("the retry policy", describe(broken, row[PAYLOAD] or b""))
            return _DEFAULT_POLICY.next_delay(*arguments)
