"""What the end of a call teaches about its flow's destination."""

from aioutbox._errors import Discard, NoRouteError, PermanentError, ThrottledError
from aioutbox._relay.scheduler.breaker import State
from aioutbox._relay.scheduler.failures import (
    ExpiredError,
    Failure,
    NotSentError,
    PublishTimeoutError,
)
from aioutbox._relay.scheduler.flow import Call, Flow
from aioutbox._relay.scheduler.flows import Flows
from aioutbox._relay.scheduler.ledger import Ledger
from aioutbox._relay.scheduler.window import FIRST_WINDOW
from aioutbox._store.rows import FlowNote


class Lessons:
    """Updates the flow's window and breaker, and notes changes for operators and other relays."""

    def __init__(self, flows: Flows, ledger: Ledger) -> None:
        self._flows = flows
        self._ledger = ledger

    def answered(self, call: Call, count: int, now: float) -> None:
        flow, breaker, link = call.flow, call.flow.breaker, call.flow.lane.link
        flow.window.answered(count, flow.in_flight, now - call.started, link.timeout)
        link.failed_flows = 0
        if breaker.state is State.SOUND:
            breaker.answered(now)
            return
        was_down, trouble = breaker.was_down, breaker.trouble
        breaker.answered(now)
        if was_down:
            flow.window.size = FIRST_WINDOW
        if breaker.trouble != trouble:
            note = FlowNote(flow.topic, flow.tenant, None, recovered=was_down)
            self._ledger.open.notes.append(note)
        self._flows.note_state(flow)

    def failed(self, call: Call, failures: list[Failure], now: float) -> None:
        flow, breaker, link = call.flow, call.flow.breaker, call.flow.lane.link
        was_sound, was_probing, trouble = (
            breaker.state is State.SOUND,
            breaker.only_probes,
            breaker.trouble,
        )
        rest = 0.0
        for error, text, rows in failures:
            # These say nothing of the destination.
            if isinstance(error, NotSentError | ExpiredError | Discard | PermanentError):
                continue
            breaker.error = text
            is_timeout = isinstance(error, PublishTimeoutError)
            was_silent = call.started > breaker.answered_at
            if is_timeout:
                flow.window.timed_out(call.started, was_silent, now)
            if is_timeout and was_silent and link.timeout_grows:
                flow.window.lengthen_timeout(call.timeout)
            if isinstance(error, ThrottledError):
                rest = max(rest, breaker.throttled(error.retry_after, now))
            elif isinstance(error, NoRouteError):
                breaker.found_no_route(now)
            elif was_silent:
                breaker.failed_on(rows, call.started, is_timeout, now)

        self._flows.note_state(flow)
        if was_sound and breaker.state is not State.SOUND:
            link.failed_flows += 1
            link.failed_at = now
        if breaker.only_probes and not was_probing:
            breaker.await_next_probe(self._flows.longest_probe_wait(flow), now)
        if rest:
            self.told_to_rest(flow, rest, now)
        if rest or breaker.trouble != trouble:
            note = FlowNote(flow.topic, flow.tenant, breaker.trouble, breaker.error, rest)
            self._ledger.open.notes.append(note)

    @staticmethod
    def told_to_rest(flow: Flow, seconds: float, now: float) -> None:
        """Obey a row of the table `rest`. A requeue stores one with no time left, for a probe."""
        if seconds <= 0:
            flow.breaker.probe_at_once()
        elif flow.breaker.rest(seconds, now):
            flow.window.throttled()
