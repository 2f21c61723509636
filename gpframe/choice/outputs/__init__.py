"""A fit of several outputs: which of them belong together, and their joint model."""
