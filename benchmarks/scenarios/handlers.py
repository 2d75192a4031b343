"""What `Handlers` costs, beside a broker that does nothing."""

from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import BaseModel

from aioutbox import Handlers
from benchmarks.bench import Bench
from benchmarks.drain import against_first
from benchmarks.report import Row
from benchmarks.scenarios.conditions import usual_drain
from benchmarks.sinks import Sink, journal_of
from benchmarks.workload import LABEL


class Order(BaseModel):
    number: int
    key: int
    email: str
    paid: bool
    note: str


class HandlerSink(Sink):
    async def __aenter__(self) -> Any:
        handlers = Handlers()

        @handlers.on("*")
        async def note(order: Order) -> None:
            self._note(LABEL.pack(order.number, order.key))

        return handlers


async def handlers(bench: Bench) -> AsyncIterator[list[Row]]:
    """A handler that takes a small pydantic model and does nothing. The target is 0.5x"""
    trials = {
        "a broker that does nothing": usual_drain(bench),
        "a handler": replace(
            usual_drain(bench, as_json=True), destination=partial(journal_of, HandlerSink)
        ),
    }
    yield against_first(await bench.interleave(trials))
