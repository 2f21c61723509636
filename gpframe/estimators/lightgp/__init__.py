"""LightGP's calls, as thin fronts on :class:`GPRegressor`."""
