"""Which functions may be handlers, what they are given, and which topics they get."""

import asyncio
import functools
import traceback
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any
from uuid import uuid4

import pydantic
import pytest

from aioutbox import ConfigurationError, Delivery, Handlers, NoRouteError, Record, TransientError
from tests.test_packaging import run_without_extras

if TYPE_CHECKING:
    from aioutbox import Delivery as OnlyForCheckers

RECORD = Delivery(uuid4(), None, {}, "application/json", datetime.now(UTC), 1, 0)


class Order(pydantic.BaseModel, extra="forbid"):
    id: int = pydantic.Field(alias="orderId")
    prices: dict[str, int] = {}
    email: str = "a@b"

    @pydantic.field_validator("email")
    @classmethod
    def has_an_at(cls, email):
        if "@" not in email:
            raise ValueError(f"{email} is no address")
        return email


@dataclass
class Point:
    x: int


async def decoded(annotation, payload):
    handlers, got = Handlers(), []

    async def handle(value):
        got.append(value)

    if annotation is not None:
        handle.__annotations__["value"] = annotation
    assert handlers.on("t")(handle) is handle
    await handlers.publish("t", Record("t", payload).payload, record=RECORD)
    return got[0]


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (bytes, b"\xff"),
        (str, "é"),
        (None, {"a": 1}),
        (Any, 7),
        (dict, {"a": [1]}),
        (list, [1, None]),
        (dict[str, Any], {"a": None}),
        (Order, Order(orderId=7)),
        ("Order", Order(orderId=7)),
        (list["Point"], [Point(1)]),
        (Point | None, None),
    ],
    ids=str,
)
async def test_the_annotation_says_how_to_decode(annotation, value):
    assert await decoded(annotation, value) == value


@pytest.mark.parametrize(
    ("annotation", "payload", "cause"),
    [
        (str, b"hunter2\xff", "not UTF-8"),
        (dict, "hunter2", "not JSON"),
        (None, b"[" * 100_000, "not JSON"),
        (dict, ["hunter2"], "list, not dict"),
        (Order, "hunter2", "the whole (json_invalid)"),
        (Order, {"orderId": "hunter2"}, "orderId (int_parsing)"),
        (Order, {"orderId": 1, "email": "hunter2"}, "email (value_error)"),
        (Order, {"orderId": 1, "prices": {"hunter2": "x"}}, "prices.* (int_parsing)"),
        (Order, {"orderId": 1, "hunter2": 1}, "* (extra_forbidden)"),
        (list[Point], [{}] * 7, "4.x (missing) and 2 more"),
        (Annotated[int, pydantic.Field(gt=0)], -1, "greater_than"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_misfit_names_fields_and_never_values(annotation, payload, cause):
    with pytest.raises(TransientError, match=r"does not fit handle \(.*\.py, line") as raised:
        await decoded(annotation, payload)
    assert cause in str(raised.value)
    assert raised.value.__context__ is None
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


async def test_an_exact_name_wins_and_then_the_first_pattern():
    handlers, got = Handlers(), []

    async def handle(payload, *, name, topic):
        got.append((name, topic))

    for patterns in [("orders.*", "[mail]"), ("*.paid",), ("orders.paid",)]:
        handlers.on(*patterns)(functools.partial(handle, name=patterns[0]))
    for topic in ["orders.paid", "orders.eu.paid", "fees.paid", "[mail]"]:
        await handlers.publish(topic, b"1", record=RECORD)
    assert got == [
        ("orders.paid", "orders.paid"),
        ("orders.*", "orders.eu.paid"),
        ("*.paid", "fees.paid"),
        ("orders.*", "[mail]"),
    ]
    with pytest.raises(NoRouteError, match="no handler"):
        await handlers.publish("Orders.new", b"1", record=RECORD)


async def test_methods_objects_and_decorated_functions_are_handlers():
    handlers, got = Handlers(), []

    class Mailer:
        async def __call__(self, point: "Point", record: "OnlyForCheckers"):
            got.append((point, record))

        send = __call__

    @functools.wraps(Mailer().send)
    def decorated(*args, **kwargs):
        return Mailer().send(*args, **kwargs)

    for number, function in enumerate([Mailer(), Mailer().send, decorated]):
        handlers.on(str(number))(function)
        await handlers.publish(str(number), b'{"x": 1}', record=RECORD)
    assert got == [(Point(1), RECORD)] * 3


def blocking(payload): ...
async def generator(payload):
    yield


async def nothing(): ...
async def like_a_broker(topic, payload): ...
async def misnamed(payload, delivery): ...
async def only_the_record(record: Delivery): ...
async def unknown_type(payload: "OnlyForCheckers"): ...
async def no_model(payload: asyncio.Lock): ...
async def sound(payload): ...


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (blocking, "async def"),
        (generator, "async def"),
        (None, "async def"),
        (nothing, "does not fit"),
        (like_a_broker, "does not fit"),
        (misnamed, "may also take `record`"),
        (only_the_record, "payload first"),
        (unknown_type, "TYPE_CHECKING"),
        (no_model, "cannot decode"),
    ],
)
def test_a_function_that_cannot_be_a_handler_is_refused(function, advice):
    with pytest.raises(ConfigurationError, match=advice):
        Handlers().on("t")(function)


@pytest.mark.parametrize("patterns", [(), (sound,), (["a", "b"],), ("",), ("x" * 256,)])
def test_unusable_patterns_are_refused(patterns):
    with pytest.raises(ConfigurationError, match="pattern"):
        Handlers().on(*patterns)


def test_a_pattern_has_one_handler():
    handlers = Handlers()
    handlers.on("a.*")(sound)
    with pytest.raises(ConfigurationError, match=r"has the handler sound .* own subscription"):
        handlers.on("b", "a.*")(sound)
    assert handlers.topics == ("a.*",)


async def test_a_context_variable_does_not_reach_the_next_call():
    handlers, tenant, seen = Handlers(), ContextVar("tenant", default=None), []

    @handlers.on("t")
    async def handle(name: str):
        seen.append(tenant.get())
        tenant.set(name)
        await asyncio.sleep(0)
        seen.append(tenant.get())

    for name in (b"acme", b"zenith"):
        await handlers.publish("t", name, record=RECORD)
    assert seen == [None, "acme", None, "zenith"]


def test_only_a_model_needs_pydantic():
    result = run_without_extras(
        "from typing import Any\nfrom aioutbox import Handlers\n"
        "@Handlers().on('t')\nasync def plain(payload: dict[str, Any]): ...\nprint('plain')\n"
        "@Handlers().on('t')\nasync def typed(payload: list[int]): ..."
    )
    assert result.stdout == "plain\n"
    assert result.stderr.endswith("install aioutbox[pydantic].\n")
