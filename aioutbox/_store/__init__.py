"""All SQL, and the typed calls that run it."""
