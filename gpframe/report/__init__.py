"""A fit as text, plots and ArviZ data."""
