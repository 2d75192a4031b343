"""Hooks that turn events into metrics and traces. Each module needs the extra of its name."""
