"""The models that users call."""
