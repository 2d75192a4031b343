"""All that a relay keeps in memory. It does no I/O, and the time is always an argument."""
