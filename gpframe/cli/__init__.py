"""The ``gpframe`` command."""
