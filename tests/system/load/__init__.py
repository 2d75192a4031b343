"""Runs under load: healthy streams go on while a seed picks what else the outbox has to bear."""
