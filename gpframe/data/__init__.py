"""Checks on input, the encoding of columns, the training set, and streams."""
