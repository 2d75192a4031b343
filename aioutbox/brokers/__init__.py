"""Adapters for the brokers that people run. Each lives in a module with its own extra."""
