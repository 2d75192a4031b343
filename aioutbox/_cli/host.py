"""Runs one or several outboxes as a process of their own."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple, NoReturn
from uuid import UUID

from prometheus_client import REGISTRY

from aioutbox import Health, Outbox, OutboxError, events
from aioutbox._cli.logs import logger
from aioutbox._relay.startup import patiently
from aioutbox.telemetry.prometheus import PrometheusHook


class Drained(NamedTuple):
    published: int
    failed: int
    """Records that were tried and not delivered, whether or not they will be retried."""
    last_error: str | None


class Host:
    def __init__(self) -> None:
        self._outboxes: dict[str, Outbox] = {}
        self._schemas: set[tuple[str, str]] = set()

    async def adopt(self, given: Mapping[str, Outbox] | Sequence[Outbox], *, metrics: bool) -> None:
        named = isinstance(given, Mapping)
        for name, outbox in given.items() if isinstance(given, Mapping) else enumerate(given, 1):
            # The factory may have started the outbox, and new hooks apply only from a start.
            await outbox.stop()
            if metrics and not any(map(_feeds_metrics, outbox._hooks)):
                hook = PrometheusHook(outbox=str(name) if named else "default")
                # Gauges describe a whole schema, so only one of its outboxes reports them.
                # Otherwise one failed record would fire an alert under each outbox's name.
                hook.wants_backlog = not named or await self._is_first_of_its_schema(outbox)
                outbox._hooks += (hook,)
            outbox._hooks += (partial(_log_life, name),)
            self._outboxes[f"outbox {name}"] = outbox

    async def _is_first_of_its_schema(self, outbox: Outbox) -> bool:
        database = outbox._database
        schema = await patiently(partial(database.value, "which_database")), database.schema
        is_first = schema not in self._schemas
        self._schemas.add(schema)
        return is_first

    def health(self) -> Health:
        each = {name: outbox.health() for name, outbox in self._outboxes.items()}
        if len(each) <= 1:
            return next(iter(each.values()), Health(False, "starting"))
        reasons = [f"{name}: {found.reason}" for name, found in each.items() if found.reason]
        return Health(all(each.values()), "; ".join(reasons) or None)

    async def run(self) -> NoReturn:
        """Run until cancelled. If one outbox ends, stop all, so that a supervisor notices."""
        names = {asyncio.create_task(one.run()): name for name, one in self._outboxes.items()}
        try:
            ended, _ = await asyncio.wait(names, return_when=asyncio.FIRST_COMPLETED)
        finally:
            # Stop them all at once, so that their stop timeouts do not add up.
            for task in names:
                task.cancel()
            await asyncio.gather(*names, return_exceptions=True)
        first = ended.pop()
        first.result()
        raise OutboxError(f"The application stopped {names[first]}, so the process ends.")

    async def drain(self) -> Drained:
        published = 0
        errors: list[str] = []
        for outbox in self._outboxes.values():
            failures = _Failures()
            outbox._hooks += (failures,)
            published += await outbox.drain()
            errors += failures.errors.values()
        return Drained(published, len(errors), errors[-1] if errors else None)


def _log_life(name: object, event: events.Event) -> None:
    if isinstance(event, events.Started | events.Stopped):
        logger.info("%s relay %s for outbox %s", type(event).__name__, event.relay, name)


def _feeds_metrics(hook: events.Hook) -> bool:
    return isinstance(hook, PrometheusHook) and hook.registry is REGISTRY


class _Failures:
    """A hook that keeps the error of each record whose last attempt failed."""

    def __init__(self) -> None:
        self.errors: dict[UUID, str] = {}

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.Retrying | events.Failed):
            self.errors[event.attempt.record.id] = event.error
        elif isinstance(event, events.Delivered) and self.errors:
            for attempt in event:
                self.errors.pop(attempt.record.id, None)
