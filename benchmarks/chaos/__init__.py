"""Writers and relays on real servers under seeded faults, with an independent checker."""
