"""Each scenario is an async generator of rows. Its docstring is the heading of its table."""
