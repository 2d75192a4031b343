"""Hooks whose cost is measured. They are built inside the relay's process."""

from prometheus_client import CollectorRegistry

from aioutbox.events import Hook
from aioutbox.telemetry.prometheus import PrometheusHook


def idle_hook() -> list[Hook]:
    return [lambda event: None]


def prometheus_hook() -> list[Hook]:
    return [PrometheusHook(registry=CollectorRegistry())]
