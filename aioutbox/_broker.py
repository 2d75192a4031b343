"""What the relay asks of a broker."""

import inspect
import re
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from types import MethodType
from typing import Any, Protocol, TypeAlias, TypeGuard, TypeVar, runtime_checkable
from uuid import UUID

from aioutbox._errors import ConfigurationError
from aioutbox._options import count, flag, seconds

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Delivery:
    """What a broker or a handler is told about a record, if it has a parameter named `record`.

    `key`, `headers`, `content_type` and `tenant` are those of the `Record` that was written.
    """

    id: UUID
    """The same in every attempt. Send it with the message, so that consumers can drop repeats."""
    key: str | None
    headers: Mapping[str, str] = field(repr=False, hash=False)
    content_type: str
    created_at: datetime
    attempt: int
    """The number of this attempt, counted from 1."""
    replay: int
    """How often the record was deliberately sent again after its delivery."""
    tenant: str | None = None


class PayloadBroker(Protocol):
    async def publish(self, topic: str, payload: bytes, /) -> object: ...


class RecordBroker(Protocol):
    async def publish(self, topic: str, payload: bytes, /, *, record: Delivery) -> object: ...


Broker: TypeAlias = PayloadBroker | RecordBroker
"""Any object with `async def publish(self, topic, payload)`, which sends one record.

`publish` must return only after the destination has durably acknowledged the record. It raises
`PermanentError` if no retry can help, `ThrottledError` if the destination asks for less, and
`Discard` if nobody wants the record. After any other exception the record is retried. If `publish`
has a parameter named `record`, it also gets the record's `Delivery`. Expect many calls at once, and
cancellation at any `await`, which is how the relay times a call out.

A broker may also be a `BatchBroker`, and may have these attributes:

- `max_concurrency` is the most calls that one relay runs at once. It counts calls, not records.
- `max_per_tenant` is the most calls that one relay runs at once for a tenant, over all its topics.
  Records with no tenant are exempt. Declare it where each tenant is a destination of its own. Such
  a destination may be gone for months, so the relay then tries a failing tenant less and less
  often, down to once in five minutes. Requeueing one of the tenant's records tries it at once.
- `publish_timeout` is how long one call may take, unless the `Outbox` is given its own timeout.
"""


class BatchBroker(Protocol):
    """A broker that takes many records in one call. The relay then calls only `publish_many`.

    Inherit from this class to have a type checker verify both methods. A broker that does not
    inherit works as well, and may leave out `record` and `records`. If a subclass overrides only
    `publish`, the relay calls that method, with one record at a time.

    Besides the attributes of any `Broker`, it may have these two:

    - `max_batch` is the most records in one call. The default is 500. A call also holds at most
      about 4 MiB, or else one larger record.
    - `keeps_order = True` lets one call hold several records of a key, so that a busy key need not
      wait a round trip for each. It promises that the destination stores them in order, and stores
      none after one that it refused. If the destination breaks that promise, the key's order breaks
      and the relay cannot tell. The records behind a refused one are sent again later, with no
      attempt counted. A `Discard` does not count as a refusal.
    """

    # Abstract, because an inherited method that returned None would acknowledge every record.
    @abstractmethod
    async def publish(self, topic: str, payload: bytes, /, *, record: Delivery) -> object:
        """Send one record, and return only after the destination has durably acknowledged it."""

    @abstractmethod
    async def publish_many(
        self, topic: str, payloads: list[bytes], /, *, records: list[Delivery]
    ) -> Sequence[Exception | None] | None:
        """Send several records, which all have the same topic and tenant, and share one timeout.

        Return one item for each record, in order: None if it was acknowledged, or else its error. A
        list of the wrong length acknowledges nothing. Returning None in place of the list
        acknowledges every record, so mind a forgotten `return`.

        If the call raises `PermanentError` or `Discard`, the relay sends the records again one at a
        time, to find the one that was meant. Any other error counts for all the records.
        """


@runtime_checkable
class RoutingBroker(Protocol):
    """A broker made of others, such as `Router`. Each keeps its own batches, limits and timeout."""

    def broker_for(self, topic: str, /) -> Broker:
        """Return the topic's broker, always the same one, or raise `NoRouteError`."""
        ...


@dataclass(frozen=True, slots=True)
class BrokerTraits:
    """How to call one broker, and the limits that it declares. `Broker` describes them."""

    publish: Callable[..., Awaitable[object]]
    takes_record: bool
    max_concurrency: int | None = None
    publish_timeout: float | None = None
    max_per_tenant: int | None = None
    publish_many: Callable[..., Awaitable[object]] | None = None
    takes_records: bool = False
    max_batch: int = 1
    keeps_order: bool = False

    async def publish_one(self, topic: str, payload: bytes, record: Delivery) -> None:
        await self.publish(topic, payload, **({"record": record} if self.takes_record else {}))


_DEFAULT_MAX_BATCH = 500


# These clients look like brokers, but their `publish` returns before anything is stored.
_LOSSY_CLIENTS = {
    "redis.": "aioutbox.brokers.redis.RedisBroker",
    "valkey.": "aioutbox.brokers.redis.RedisBroker",
    "nats.aio.": "aioutbox.brokers.nats.NatsBroker",
}

# Both arguments are passed by position, so only the parameters' names and types show their order.
_MESSAGE_NAME = re.compile(r"(message|msg|payload|body|data|content|value)s?_*$", re.IGNORECASE)
_TOPIC_NAME = re.compile(
    r"(topic|channel|subject|queue|stream|exchange|destination|routing_?key)s?"
    r"_?(name|arn|url|id)?$",
    re.IGNORECASE,
)


def _takes_message_first(broker: object, publish: Callable[..., object]) -> bool:
    """If an override takes `*args`, look at the method that it overrides instead."""
    inherited = (vars(ancestor).get("publish") for ancestor in type(broker).__mro__)
    methods = [publish]
    methods += (MethodType(each, broker) for each in inherited if inspect.isfunction(each))
    for method in methods:
        parameters = list(inspect.signature(method).parameters.values())
        if not parameters or parameters[0].kind is inspect.Parameter.VAR_POSITIONAL:
            continue
        first, second = parameters[0], parameters[1].name if parameters[1:] else ""
        if _TOPIC_NAME.search(first.name) or _MESSAGE_NAME.search(second):
            return False
        types = set(re.findall(r"\w+", str(first.annotation)))
        only_bytes = "bytes" in types and "str" not in types
        return bool(only_bytes or _MESSAGE_NAME.search(first.name) or _TOPIC_NAME.search(second))
    return False


def _declared(broker: object, name: str) -> Any:
    """Read an optional attribute, but ignore one that a mock makes up on request."""
    return None if inspect.getattr_static(broker, name, None) is None else getattr(broker, name)


def is_router(broker: object) -> TypeGuard[RoutingBroker]:
    return _declared(broker, "broker_for") is not None


def inspect_broker(broker: object) -> BrokerTraits:
    """Learn how to call a broker, or raise `ConfigurationError` if it is not one."""
    name = type(broker).__name__
    for ancestor in type(broker).__mro__:
        for package, adapter in _LOSSY_CLIENTS.items():
            if ancestor.__module__.startswith(package):
                raise ConfigurationError(
                    f"broker is a bare {name} client, whose publish() returns before anything "
                    f"is stored, so records would be lost. Give its URL to {adapter}."
                )
    expected = "Pass an object with `async def publish(self, topic, payload)`."
    publish = getattr(broker, "publish", None)
    if not callable(publish):
        raise ConfigurationError(f"broker is a {name}, which has no publish method. {expected}")
    takes_record = _check_method(name, "publish", publish, "record", expected)
    if _takes_message_first(broker, publish):
        raise ConfigurationError(
            f"{name}.publish takes the message first, so each topic would be sent as the message "
            f"and records would be lost. {expected} It may call this one, and must return only "
            "once the message is stored."
        )

    def declared(attribute: str, check: Callable[[str, object], T]) -> T | None:
        value = _declared(broker, attribute)
        return None if value is None else check(f"{name}.{attribute}", value)

    traits = BrokerTraits(
        publish,
        takes_record,
        declared("max_concurrency", count),
        declared("publish_timeout", seconds),
        declared("max_per_tenant", count),
    )
    if (publish_many := _declared(broker, "publish_many")) is None or _overrides_publish(broker):
        return traits
    expected = "Make it `async def publish_many(self, topic, payloads)`, or remove it."
    return replace(
        traits,
        publish_many=publish_many,
        takes_records=_check_method(name, "publish_many", publish_many, "records", expected),
        max_batch=declared("max_batch", count) or _DEFAULT_MAX_BATCH,
        keeps_order=bool(declared("keeps_order", flag)),
    )


def is_async_function(function: Any) -> bool:
    """A decorator's plain wrapper round an async function counts as async too."""
    return any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function))))


def _check_method(owner: str, name: str, method: Any, optional: str, expected: str) -> bool:
    """Raise if the method cannot be called. Return whether it has the parameter `optional`."""
    if not is_async_function(method):
        raise ConfigurationError(f"{owner}.{name} is not an async function. {expected}")
    signature = inspect.signature(method)
    takes_optional = optional in signature.parameters
    try:
        signature.bind("topic", b"", **({optional: None} if takes_optional else {}))
    except TypeError as error:
        raise ConfigurationError(f"{owner}.{name} does not fit: {error}. {expected}") from None
    return takes_optional


def _overrides_publish(broker: object) -> bool:
    """Whether a subclass replaced only `publish`. Calling `publish_many` would bypass it."""
    for level in (getattr(broker, "__dict__", {}), *map(vars, type(broker).__mro__)):
        if "publish_many" in level or "publish" in level:
            return "publish_many" not in level
    return False


class BrokerFinder:
    """Gives the traits of each topic's broker, and the same object for the same broker."""

    def __init__(self, broker: Broker | RoutingBroker) -> None:
        self._root = broker
        # We keep each broker alive, or Python could give its `id()` to another object.
        self._known: dict[int, tuple[object, BrokerTraits]] = {}
        self._without_route = BrokerTraits(self._route_and_publish, takes_record=True)

    def __call__(self, topic: str) -> BrokerTraits:
        try:
            return self._traits_for(topic)
        except Exception:
            return self._without_route

    def _traits_for(self, topic: str) -> BrokerTraits:
        broker = self._root.broker_for(topic) if is_router(self._root) else self._root
        if id(broker) not in self._known:
            self._known[id(broker)] = broker, inspect_broker(broker)
        return self._known[id(broker)][1]

    async def _route_and_publish(self, topic: str, payload: bytes, *, record: Delivery) -> None:
        """Stands in for the broker of a topic that the router could not route.

        It asks the router again, so that the router's error becomes the error of the attempt.
        """
        await self._traits_for(topic).publish_one(topic, payload, record)
