"""Runs one statement in the caller's transaction, on whichever driver the caller uses.

Each driver's module has `run`, `run_async` or both. Given no statement, they only check that there
is a transaction.
"""
