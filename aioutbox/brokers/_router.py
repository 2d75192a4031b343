"""Picks a broker by topic."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Self

from aioutbox import Broker, ConfigurationError, Delivery, NoRouteError
from aioutbox._broker import inspect_broker, is_router
from aioutbox._loops import PerLoop
from aioutbox._topics import TopicTable


class Router:
    """A broker that sends each topic to one of several brokers.

    `async with router` also enters and closes its brokers. A record with no route waits for a relay
    that has one, so a rolling deploy can add topics.

    Args:
        routes: Topic patterns and their brokers, as in `{"orders.*": kafka, "mail.*": hook}`. A
            topic that is named exactly wins, and then the first pattern that matches. Patterns are
            those of `fnmatch`: `*` spans dots, `?` is one character, `[a-z]` is one of a set, and
            letter case counts.
    """

    def __init__(self, routes: Mapping[str, Broker]) -> None:
        if (
            not isinstance(routes, Mapping)
            or not routes
            or not all(isinstance(pattern, str) and pattern for pattern in routes)
        ):
            raise ConfigurationError(
                'Router needs topic patterns and their brokers, as in Router({"orders.*": broker}).'
            )
        self._routes: TopicTable[Broker] = TopicTable()
        for pattern, broker in routes.items():
            self._routes.add(pattern, broker)
        self._traits = {id(broker): inspect_broker(broker) for broker in routes.values()}
        self._entered: PerLoop[AsyncExitStack] = PerLoop(AsyncExitStack)

    def broker_for(self, topic: str, /) -> Broker:
        """Return the topic's broker, or raise `NoRouteError` if no pattern matches."""
        broker = self._match(topic)
        return broker.broker_for(topic) if is_router(broker) else broker

    async def publish(self, topic: str, payload: bytes, *, record: Delivery) -> None:
        """Send the record through the broker of its topic."""
        await self._traits[id(self._match(topic))].publish_one(topic, payload, record)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            brokers = self._routes.by_pattern.values()
            for broker in {id(broker): broker for broker in brokers}.values():
                if isinstance(broker, AbstractAsyncContextManager):
                    await stack.enter_async_context(broker)
            self._entered.get().push_async_exit(stack.pop_all())
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._entered.get().aclose()

    def _match(self, topic: str) -> Broker:
        if (broker := self._routes.match(topic)) is not None:
            return broker
        raise NoRouteError(
            f"This relay has no route for the topic {topic!r}. Add one to its Router, which has: "
            f"{', '.join(self._routes.by_pattern)}."
        )
