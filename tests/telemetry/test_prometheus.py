import asyncio
import os
import subprocess
import sys
import time
from datetime import UTC, datetime
from uuid import uuid4

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.parser import text_string_to_metric_families

from aioutbox import (
    ConfigurationError,
    Delivery,
    Discard,
    Outbox,
    PermanentError,
    Record,
    RetryPolicy,
    events,
)
from aioutbox.telemetry.prometheus import PrometheusHook
from aioutbox.testing import MemoryBroker


@pytest.fixture
def registry():
    return CollectorRegistry()


def read(registry, name, outbox="default", **labels):
    """As in Prometheus, an empty label is no label."""
    for family in registry.collect():
        for sample in family.samples:
            filled = {label: value for label, value in sample.labels.items() if value}
            if (sample.name, filled) == (f"aioutbox_{name}", {"outbox": outbox, **labels}):
                return sample.value
    return None


def delivered(topics, lags=None):
    return events.Delivered(topics, [0.002] * len(topics), lags or [0.02] * len(topics), iter)


def failed(topic, error_type):
    record = Delivery(uuid4(), None, {}, "text/plain", datetime.now(UTC), 1, 0)
    return events.Failed(events.Attempt(topic, record, time.time(), 0.5), "no", error_type)


def backlog(failed=0, age=0.0):
    return events.Backlog(
        pending=7, progress=2, failed=failed, oldest_pending_age=age, topics_down=1
    )


async def test_a_running_outbox_fills_the_metrics(outbox_pool, registry):
    broker = MemoryBroker()
    broker.fail(ConnectionError(), times=1, topic="orders")
    broker.fail(PermanentError(), topic="mail")
    records = [Record("orders", n) for n in range(3)] + [Record("mail", n, key="k") for n in (1, 2)]
    stuck = asyncio.Event()

    def watch(event):
        if isinstance(event, events.Backlog) and (event.failed, event.pending) == (1, 1):
            stuck.set()

    hooks = [PrometheusHook(registry), watch]
    async with Outbox(broker, outbox_pool, hooks=hooks, retry=RetryPolicy(delay=0.01)) as outbox:
        async with outbox_pool.acquire() as conn, conn.transaction():
            await outbox.writer.write_many(conn, records)
        await broker.wait_for(3)
        await asyncio.wait_for(stuck.wait(), 30)
    assert read(registry, "delivered_total", topic="orders") == 3
    assert read(registry, "retries_total", topic="orders", error="ConnectionError") == 1
    assert read(registry, "failures_total", topic="mail", error="PermanentError") == 1
    assert read(registry, "publish_duration_seconds_count") == 5
    assert read(registry, "delivery_lag_seconds_count") == 3
    assert read(registry, "failed_records") == read(registry, "pending_records") == 1
    assert read(registry, "oldest_pending_age_seconds") > 0


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(0, 1e5) | st.sampled_from([0.0, 0.005, 1.0, 14400.0]), min_size=1))
def test_a_batch_fills_the_buckets_as_single_observations_would(lags):
    registry = CollectorRegistry()
    PrometheusHook(registry)(delivered(["t"] * len(lags), lags))
    (family,) = (m for m in registry.collect() if m.name == "aioutbox_delivery_lag_seconds")
    buckets = {s.labels["le"]: s.value for s in family.samples if "le" in s.labels}
    oracle = Histogram("oracle", "", buckets=list(buckets), registry=registry)
    for lag in lags:
        oracle.observe(lag)
    assert buckets == {le: registry.get_sample_value("oracle_bucket", {"le": le}) for le in buckets}
    assert read(registry, "delivery_lag_seconds_sum") == pytest.approx(sum(lags))


def test_a_negative_lag_counts_as_none(registry):
    PrometheusHook(registry)(delivered(["t", "t"], [-600.0, 1.0]))
    assert read(registry, "delivery_lag_seconds_sum") == 1
    assert read(registry, "delivery_lag_seconds_count") == 2


def test_labels_stay_bounded_and_no_record_goes_uncounted(registry):
    hook = PrometheusHook(registry, max_topics=3)
    hook(delivered([f"user.{n}" for n in range(1000)]))
    for n in range(1000):
        hook(failed(f"user.{n}", f"Error{n}"))
    hook(delivered(["user.0"]))
    assert read(registry, "delivered_total", topic="user.0") == 2
    assert read(registry, "delivered_total", topic="(other)") == 997
    assert read(registry, "failures_total", topic="(other)", error="(other)") == 990
    assert sum(len(family.samples) for family in registry.collect()) < 100


def test_gauges_stay_bounded_and_fall_to_zero_when_a_topic_drains(registry):
    def waiting(numbers):
        topics = [events.TopicBacklog("hooks", f"user.{n}", "down", 2, 0, n, 0) for n in numbers]
        return events.Backlog(2 * len(topics), 0, 0, 0.0, 0, {"hooks": 9.0}, topics)

    hook = PrometheusHook(registry, max_topics=3)
    for start in range(0, 1000, 100):
        hook(waiting([0, *range(start + 1, start + 100)]))

    def gauge(name, topic):
        return read(registry, f"topic_{name}", subscription="hooks", topic=topic)

    assert gauge("pending_records", "user.0") == 2
    assert gauge("pending_records", "user.1") == gauge("failing", "user.1") == 0
    assert gauge("pending_records", "(other)") == 198
    assert gauge("lateness_seconds", "(other)") == 999
    assert read(registry, "lateness_seconds", subscription="hooks") == 9
    assert sum(len(family.samples) for family in registry.collect()) < 40


def test_a_topic_stays_one_label_value(registry):
    topic = 'a"} 1\nforged{x="\\'
    PrometheusHook(registry)(delivered([topic]))
    families = {
        f.name: f for f in text_string_to_metric_families(generate_latest(registry).decode())
    }
    assert families["aioutbox_delivered"].samples[0].labels["topic"] == topic
    assert "forged" not in families


def test_outboxes_share_a_registry(registry):
    PrometheusHook(registry, outbox="orders")(delivered(["t"]))
    PrometheusHook(registry, outbox="mail")(delivered(["t", "t"]))
    PrometheusHook(registry, outbox="mail")(delivered(["t"]))
    assert read(registry, "delivered_total", "orders", topic="t") == 1
    assert read(registry, "delivered_total", "mail", topic="t") == 3


def test_a_healthy_outbox_does_not_hide_a_stuck_one_under_the_same_label(registry):
    stuck, healthy = PrometheusHook(registry), PrometheusHook(registry)
    stuck(events.Started("a"))
    healthy(events.Started("b"))
    stuck(backlog(failed=3, age=900))
    healthy(backlog())
    assert read(registry, "failed_records") == 3
    assert read(registry, "oldest_pending_age_seconds") == 900
    stuck(backlog())
    assert read(registry, "failed_records") == 0


def test_no_backlog_is_claimed_before_one_was_read(registry):
    hook = PrometheusHook(registry)
    assert read(registry, "pending_records") is None
    before = time.time()
    hook(backlog())
    assert read(registry, "pending_records") == 7
    assert read(registry, "progress_records") == 2
    assert read(registry, "topics_down") == 1
    assert read(registry, "backlog_timestamp_seconds") >= before


async def test_records_that_end_unsent_are_counted(app, registry):
    async def discard(_call):
        raise Discard("the endpoint is gone")

    app.broker.script = discard
    await app.write(Record("hooks", 0))
    hook = PrometheusHook(registry)
    await app.outbox(hooks=[hook]).drain()
    hook(events.Expired(3, "t"))
    assert read(registry, "discarded_total", topic="hooks") == 1
    assert read(registry, "expired_total") == 3
    assert read(registry, "delivered_total", topic="hooks") is None


def test_the_relays_own_work_is_counted(registry):
    hook = PrometheusHook(registry)
    for event in events.Trouble("claim", "no"), events.Pruned(40), events.Idle(True):
        hook(event)
    assert read(registry, "relay_errors_total", part="claim") == 1
    assert read(registry, "pruned_total") == 40


def test_worker_processes_add_up_counts_but_not_the_backlog(registry, tmp_path):
    worker = """
from aioutbox import events
from aioutbox.telemetry.prometheus import PrometheusHook
hook = PrometheusHook()
hook(events.Delivered(["t"], [0.1], [0.1], iter))
hook(events.Backlog(7, 0, 0, 0.0, 0))
"""
    environment = {**os.environ, "PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    for _ in range(2):
        subprocess.run([sys.executable, "-c", worker], env=environment, check=True)
    MultiProcessCollector(registry, str(tmp_path))
    assert read(registry, "delivered_total", topic="t") == 2
    assert read(registry, "delivery_lag_seconds_count") == 2
    assert read(registry, "pending_records") == 7


@pytest.mark.parametrize("option", [{"registry": None}, {"outbox": object()}, {"max_topics": -1}])
def test_a_bad_option_is_named(option):
    with pytest.raises(ConfigurationError, match=next(iter(option))):
        PrometheusHook(**option)


def test_bucket_bounds_are_spelt_as_the_client_spells_them(registry):
    PrometheusHook(registry)(delivered(["t"]))
    for bound in "0.0025", "1.0", "+Inf":
        assert read(registry, "publish_duration_seconds_bucket", le=bound) == 1
    assert read(registry, "delivery_lag_seconds_bucket", le="14400.0") == 1
