"""The relay: it claims records, publishes them in key order, and settles them."""
