"""`Handlers`: a broker that calls the application's own functions."""

import asyncio
import inspect
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from contextlib import ExitStack
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, get_type_hints

from aioutbox._broker import Delivery, is_async_function
from aioutbox._decoding import Decoder, Misfit, decoder_for
from aioutbox._errors import ConfigurationError, NoRouteError, TransientError
from aioutbox._options import Duration, count, seconds
from aioutbox._redact import QuotesNoPayload
from aioutbox._topics import TopicTable, topic_patterns
from aioutbox.events import HandlerWrapper

_Function = TypeVar("_Function", bound=Callable[..., Awaitable[object]])

_OPTIONAL_PARAMETERS = ("record", "topic")
_wrappers: ContextVar[tuple[HandlerWrapper, ...]] = ContextVar("handler wrappers", default=())


class PayloadError(TransientError, QuotesNoPayload):
    """The payload does not fit its handler. A newer release may understand it."""


class Handlers:
    """A broker that calls your own async functions after the commit, at least once.

        handlers = Handlers()

        @handlers.on("orders.paid")
        async def send_receipt(order: OrderPaid, record: Delivery) -> None: ...

        async with Outbox(handlers, pool, subscription="mail"): ...

    A handler that raises is retried. It can raise the same errors as any `Broker`.

    Args:
        timeout: A call that takes longer is cancelled, and then retried. A `publish_timeout` on the
            `Outbox` overrides it.
        max_concurrency: The most calls that one relay runs at once. Some are held back from each
            topic and tenant, so that a slow one cannot stop the others.
    """

    def __init__(self, *, timeout: Duration = 60, max_concurrency: int = 64) -> None:
        self.publish_timeout = seconds("timeout", timeout)
        self.max_concurrency = count("max_concurrency", max_concurrency)
        self._table: TopicTable[_Handler] = TopicTable()

    @property
    def topics(self) -> tuple[str, ...]:
        """The patterns that have a handler, in the order of their registration."""
        return tuple(self._table.by_pattern)

    def on(self, *patterns: str) -> Callable[[_Function], _Function]:
        """Register the decorated function for topics that match `patterns`, such as "orders.*".

        A topic has one handler: the one that names it exactly, or else the first that matches. The
        function's first parameter gets the payload, decoded as its annotation says:

        - `bytes` gets the payload as it is stored, and `str` gets it as UTF-8 text.
        - `dict`, `dict[str, Any]`, `list`, `list[Any]`, `Any` or no annotation gets plain JSON.
        - Any other type, such as a model, a dataclass or `list[int]`, is validated by pydantic.

        A payload that does not fit is retried, since a newer release may understand it. A parameter
        named `record` gets the `Delivery`, and one named `topic` gets the topic.
        """
        if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
            raise ConfigurationError(
                'on() takes one or more patterns, as in @handlers.on("orders.paid", "mail.*").'
            )
        topic_patterns(patterns)

        def register(function: _Function) -> _Function:
            handler = _inspect_handler(function)
            for pattern in patterns:
                if taken := self._table.by_pattern.get(pattern):
                    raise ConfigurationError(
                        f"{pattern!r} already has the handler {taken.name}. A topic has one "
                        "handler, so that a failure never runs another function again. For two, "
                        "use a second Handlers, in an Outbox with its own subscription."
                    )
            for pattern in patterns:
                self._table.add(pattern, handler)
            return function

        return register

    async def publish(self, topic: str, payload: bytes, *, record: Delivery) -> None:
        """Call the topic's handler. The relay does this for each record."""
        if (handler := self._table.match(topic)) is None:
            raise NoRouteError(
                f"This relay has no handler for the topic {topic!r}. Add one, or start a relay "
                "that has it."
            )
        call = handler.call_wrapped if _wrappers.get() else handler.call
        await _in_own_context(call(topic, payload, record))


def context_for_handlers(hooks: Iterable[object]) -> Context:
    """Return the context in which a relay runs. It holds only the hooks that wrap handlers.

    The hooks cannot be stored on `Handlers`, which may be behind a `Router`, or shared by several
    outboxes with different hooks.
    """
    context = Context()
    if wrappers := tuple(hook for hook in hooks if isinstance(hook, HandlerWrapper)):
        context.run(_wrappers.set, wrappers)
    return context


@dataclass(frozen=True, slots=True)
class _Handler:
    function: Callable[..., Awaitable[object]]
    name: str
    """The function's name, file and line."""
    decode: Decoder
    takes_record: bool
    takes_topic: bool

    async def call(self, topic: str, payload: bytes, record: Delivery) -> None:
        extras: dict[str, object] = {"record": record} if self.takes_record else {}
        if self.takes_topic:
            extras["topic"] = topic
        try:
            await self.function(self.decode(payload), **extras)
        except Misfit as misfit:
            why = str(misfit)
        except asyncio.CancelledError as cancellation:
            # If the cause was the relay's timeout, the relay adds this note to its error.
            cancellation.add_note(
                "The handler was cancelled. If it needs longer, raise Handlers(timeout=)."
            )
            raise
        else:
            return
        # Raised out here, so that it is not chained to an error that quotes the payload.
        raise PayloadError(f"The payload does not fit {self.name}: {why}.")

    async def call_wrapped(self, topic: str, payload: bytes, record: Delivery) -> None:
        failure = None
        with ExitStack() as stack:
            for wrapper in _wrappers.get():
                stack.enter_context(wrapper.around_handler(topic, record))
            try:
                await self.call(topic, payload, record)
            except BaseException as error:
                failure = error
                raise
        # A wrapper that swallows the error must not make the record count as delivered.
        if failure is not None:
            raise failure


@types.coroutine
def _in_own_context(call: Coroutine[Any, Any, None]) -> Generator[Any, Any, None]:
    """Await `call` in a copy of the context variables.

    One task publishes many records, so a tenant or a log field that one handler sets would
    otherwise reach the next. A task for each call would cost more than the rest of the delivery.
    """
    run = copy_context().run
    resume: Callable[[Any], Any] = call.send
    value: Any = None
    while True:
        try:
            awaited = run(resume, value)
        except StopIteration:
            return
        try:
            resume, value = call.send, (yield awaited)
        except BaseException as error:
            resume, value = call.throw, error


def _inspect_handler(function: Any) -> _Handler:
    written = _as_written(function)
    name = getattr(written, "__name__", type(function).__name__)
    if not is_async_function(written) and not is_async_function(function):
        raise ConfigurationError(
            f"The handler {name} is not an async function. Define it with `async def`, and run "
            "blocking code in it with `await asyncio.to_thread(...)`."
        )
    expected = f"Make it `async def {name}(payload)`. It may also take `record` and `topic`."
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())
    extras = {each.name: None for each in parameters[1:] if each.name in _OPTIONAL_PARAMETERS}
    try:
        signature.bind(b"", **extras)
    except TypeError as error:
        raise ConfigurationError(f"The handler {name} does not fit: {error}. {expected}") from None
    kind = _annotation_of(parameters[0], written, name)
    if kind is Delivery or parameters[0].name == "topic":
        raise ConfigurationError(f"The handler {name} must take the payload first. {expected}")
    if code := getattr(written, "__code__", None):
        name += f" ({code.co_filename}, line {code.co_firstlineno})"
    return _Handler(function, name, decoder_for(kind), "record" in extras, "topic" in extras)


def _as_written(function: Any) -> Any:
    """The function inside any partials, decorators and callable objects."""
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _as_written(function.func)
    is_object = callable(function) and not inspect.isroutine(function)
    return inspect.unwrap(type(function).__call__) if is_object else function


def _annotation_of(parameter: inspect.Parameter, written: Any, name: str) -> Any:
    """Resolve only this annotation. The others may use names from under `TYPE_CHECKING`."""
    if parameter.annotation is parameter.empty:
        return Any
    alone = types.SimpleNamespace(__annotations__={"payload": parameter.annotation})
    names = getattr(written, "__globals__", {})
    try:
        return get_type_hints(alone, names, include_extras=True)["payload"]
    except NameError as error:
        raise ConfigurationError(
            f"The payload type of the handler {name} is unknown: {error}. Define or import it at "
            "the top level of the module, above the handler and not under TYPE_CHECKING."
        ) from None
