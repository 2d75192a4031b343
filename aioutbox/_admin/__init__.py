"""Inspecting and repairing an outbox."""

from aioutbox._admin.admin import Admin

__all__ = ["Admin"]
