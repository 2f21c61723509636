"""Covariance functions: the maths only."""
