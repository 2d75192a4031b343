"""Handlers behind a real relay: their subscription, their failures, and what is logged."""

import asyncio
import inspect
from contextlib import contextmanager, suppress

import pydantic
import pytest

from aioutbox import (
    ConfigurationError,
    Discard,
    Handlers,
    PermanentError,
    Record,
    RetryPolicy,
    Status,
    ThrottledError,
    TransientError,
    events,
)
from aioutbox.brokers import Router
from aioutbox.testing import advance
from tests.support.harness import numbered, poll


def handlers_of(function, *patterns, **options):
    handlers = Handlers(**options)
    handlers.on(*patterns or ["t"])(function)
    return handlers


async def ignore(payload): ...


def place(function, offset):
    return f"({__file__}, line {inspect.getsourcelines(function)[1] + offset})"


async def stored_topics(app):
    return {each.name: sorted(each.topics) for each in await app.admin.subscriptions()}


@pytest.mark.parametrize("begin", ["prepare", "drain", "start"])
async def test_the_patterns_at_the_start_become_the_topics(app, begin):
    outbox = app.outbox(handlers := Handlers())
    with pytest.raises(ConfigurationError, match="no handler"):
        await getattr(outbox, begin)()
    handlers.on("a.*", "b")(ignore)
    await getattr(outbox, begin)()
    await outbox.stop()
    assert await stored_topics(app) == {"default": ["a.*", "b"]}


async def test_a_subscription_of_every_topic_is_refused_and_left_as_it_is(app):
    await app.outbox(retention="30d").prepare()
    with pytest.raises(ConfigurationError, match='subscription="handlers"'):
        await app.start(handlers_of(ignore), retention="1h")
    assert (await app.admin.subscriptions())[0].retention == 30 * 86400
    await app.outbox(handlers_of(ignore), topics=["t"]).prepare()
    await app.outbox(handlers_of(ignore, "*")).prepare()
    await app.outbox(handlers_of(ignore), subscription="mail").prepare()
    assert await stored_topics(app) == {"default": ["*"], "mail": ["t"]}


async def test_a_topic_with_no_handler_waits_for_a_relay_that_has_one(app):
    old = app.outbox(handlers_of(ignore), topics=["t", "new"])
    await old.prepare()
    _, new = await app.write(Record("t", 1), Record("new", 2))
    assert await old.drain() == 1
    assert (await app.admin.get(new.id)).attempts == 0
    assert await app.outbox(handlers_of(ignore, "t", "new")).drain() == 1


async def test_removing_a_handler_as_the_guide_says(app, caplog):
    await app.outbox(handlers_of(ignore, "t", "old")).prepare()
    new = app.outbox(handlers_of(ignore))
    await new.prepare()
    assert "'old' are left to other relays" in caplog.text
    caplog.clear()
    await app.admin.subscribe("default", ["t"])
    await new.prepare()
    assert (await stored_topics(app), caplog.text) == ({"default": ["t"]}, "")


async def test_a_slow_handler_runs_once(app):
    calls = []

    async def slow(payload):
        calls.append(payload)
        await asyncio.sleep(2.2)

    await app.write(Record("t", 1))
    assert (await app.outbox(handlers_of(slow)).drain(), calls) == (1, [1])


async def test_keys_keep_their_order_within_max_concurrency(app):
    running, peak, done = set(), 0, []

    async def handle(number: int):
        nonlocal peak
        running.add(number)
        peak = max(peak, len(running))
        await asyncio.sleep(0.002 * (number % 3))
        running.remove(number)
        done.append(number)

    await app.write(*numbered(200, keys=20))
    assert await app.outbox(handlers_of(handle, max_concurrency=4)).drain() == 200
    assert 1 < peak <= 4
    assert sorted(done, key=lambda n: n % 20) == sorted(range(200), key=lambda n: n % 20)


@pytest.mark.parametrize(
    ("error", "status", "attempts"),
    [
        (TransientError("no", 60), Status.PENDING, 1),
        (ThrottledError("no", 60), Status.PENDING, 0),
        (PermanentError("no"), Status.FAILED, 1),
        (Discard("no"), Status.DONE, None),
        (SystemExit(), Status.PENDING, 1),
    ],
    ids=repr,
)
async def test_a_handler_raises_what_a_broker_may(app, error, status, attempts):
    async def handle(payload):
        raise error

    (record,) = await app.write(Record("t", 1))
    assert await app.outbox(handlers_of(handle)).drain() == 0
    stored = await app.admin.get(record.id)
    assert (stored.status, stored.attempts) == (status, attempts)


async def test_each_kind_of_failure_is_logged_once_with_its_place(app, caplog):
    async def handle(order, topic):
        if topic == "busy":
            raise TransientError("Later.")
        return {}[order["card"]]

    secret = {"card": "4111-1111"}
    record, *_ = await app.write(*(Record("t", secret) for _ in range(10)), Record("busy", 1))
    await app.outbox(handlers_of(handle, "*")).drain()
    lines = sorted(line.partition("attempt 1: ")[2] for line in caplog.messages)
    bug = f"KeyError: '<payload>' {place(handle, 3)}"
    assert lines == [bug, f"TransientError: Later. {place(handle, 2)}"]
    assert (await app.admin.get(record.id)).last_error == bug


async def test_the_log_is_bounded_however_many_topics_fail(app, caplog):
    await app.write(*(Record(f"t{n}", "not JSON") for n in range(50)))
    await app.outbox(handlers_of(ignore, "*")).drain()
    assert len(caplog.messages) == 10


async def test_an_error_in_a_task_group_is_named(app, caplog):
    async def divide():
        return 1 / 0

    async def handle(payload):
        async with asyncio.TaskGroup() as group:
            group.create_task(divide())

    await app.write(Record("t", 1))
    await app.outbox(handlers_of(handle)).drain()
    assert f"ZeroDivisionError: division by zero {place(divide, 1)}" in caplog.text


async def test_a_timeout_is_logged_with_the_line_that_waited(app, caplog):
    async def handle(payload):
        await asyncio.sleep(60)

    await app.write(Record("t", 1))
    await app.outbox(handlers_of(handle, timeout="50ms")).drain()
    (line,) = caplog.messages
    assert line.endswith(f"raise Handlers(timeout=). {place(handle, 1)}")
    assert "within 0.05 s" in line


async def test_a_plain_brokers_bug_is_logged_with_its_place(app, caplog):
    async def script(call):
        raise OSError("https://ann:hunter2@example.com")

    app.broker.script = script
    await app.write(Record("t", 1))
    await app.outbox().drain()
    assert caplog.messages[0].endswith(f"OSError: https://***@example.com {place(script, 1)}")


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("/app", "/app/shop.py, line 2"),
        ("/lib/site-packages", "/lib/site-packages/shop.py, line 2"),
    ],
)
async def test_the_place_is_in_the_application_and_not_in_a_library(app, caplog, folder, expected):
    names = {"__name__": "shop", "pydantic": pydantic}
    code = "async def handle(payload):\n    pydantic.TypeAdapter(int).validate_python('x')"
    exec(compile(code, f"{folder}/shop.py", "exec"), names)
    await app.write(Record("t", 1))
    await app.outbox(handlers_of(names["handle"])).drain()
    assert caplog.messages[0].endswith(f"({expected})")


async def test_a_misfit_waits_for_a_release_that_understands_it(app, caplog):
    class Old(pydantic.BaseModel):
        shipping_address: int

    async def old(order: Old): ...

    (record,) = await app.write(Record("t", {"shipping_address": "Elm Street"}))
    assert await app.outbox(handlers_of(old)).drain() == 0
    for text in (caplog.text, (await app.admin.get(record.id)).last_error):
        assert f"old {place(old, 0)}: shipping_address (int_parsing)" in text
        assert "Elm" not in text
    async with app.pool.acquire() as conn:
        await advance(conn, "1m")
    assert await app.outbox(handlers_of(ignore)).drain() == 1


async def test_why_shows_the_line_and_does_not_blame_only_the_broker(app):
    async def handle(order):
        return order["email"]

    (record,) = await app.write(Record("t", {}))
    await app.start(handlers_of(handle), retry=RetryPolicy(delay=0.1, max_delay=0.1))
    why = await poll(lambda: app.admin.why(record.id), lambda why: why.reason == "failing")
    assert f"KeyError: 'email' {place(handle, 1)}" in str(why)
    assert "handler" in why.next_step


async def test_a_hook_sees_a_handlers_error_and_cannot_swallow_it(app):
    seen = []

    class Tracker:
        def __call__(self, event): ...

        @contextmanager
        def around_handler(self, topic, record):
            with suppress(KeyError):
                seen.append((topic, record.id))
                yield

    async def handle(order):
        return order["email"]

    (record,) = await app.write(Record("t", {}))
    outbox = app.outbox(Router({"*": handlers_of(handle)}), hooks=[Tracker(), app.events])
    assert await outbox.drain() == 0
    assert seen == [("t", record.id)]
    assert app.events.of(events.Retrying)[0].error_type == "KeyError"
