"""Building blocks for hand-written Pyro models."""
