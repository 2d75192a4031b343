"""Adapters for the brokers that people run. Each lives in a module with its own extra."""

from aioutbox._public import adopt_exports
from aioutbox.brokers._from_url import broker_from_url
from aioutbox.brokers._router import Router

__all__ = ["Router", "broker_from_url"]
adopt_exports(__name__)
