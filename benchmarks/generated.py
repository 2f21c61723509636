"""Generated tables of any size, each with a character that a Gaussian process finds hard in its own way."""

import numpy as np
from common import Split

KINDS = ("smooth", "rough", "noisy", "clustered", "irrelevant")
# The function depends on at most this many columns, and in an "irrelevant" table on at most the second number.
_RELEVANT, _FEW = 30, 4
_WAVES, _CLUSTERS = 200, 12


def table(kind: str, rows: int, columns: int, test_rows: int = 1000, seed: int = 0) -> Split:
    """A sum of random waves, plus noise. Later columns matter less. A smaller table is part of a larger one."""
    function, places, inputs, errors = np.random.default_rng(seed).spawn(4)
    X = inputs.normal(size=(test_rows + rows, columns))
    if kind == "clustered":
        X = 0.3 * X + function.normal(size=(_CLUSTERS, columns))[places.integers(_CLUSTERS, size=len(X))]
    used = min(columns, _FEW if kind == "irrelevant" else _RELEVANT)
    relevance = 1 / np.arange(1, used + 1)
    frequencies = function.normal(size=(used, _WAVES)) * (1.5 * relevance / np.linalg.norm(relevance))[:, None]
    if kind == "rough":  # Cauchy frequencies are those of a Matérn 1/2.
        frequencies *= 0.3 / np.abs(function.normal(size=_WAVES))
    phases = function.uniform(0, 2 * np.pi, _WAVES)
    parts = np.array_split(X[:, :used], len(X) // 10_000 + 1)
    f = np.concatenate([np.cos(part @ frequencies + phases).sum(1) for part in parts]) * np.sqrt(2 / _WAVES)
    y = f + (1.0 if kind == "noisy" else 0.1) * errors.normal(size=len(X))
    return Split(X[test_rows:], y[test_rows:], X[:test_rows], y[:test_rows])


def with_gaps(rows: int, columns: int) -> Split:
    """The smooth table, with a tenth of the training cells missing from every column but the first."""
    whole = table("smooth", rows, columns)
    whole.X[:, 1:][np.random.default_rng(0).random((rows, columns - 1)) < 0.1] = np.nan
    return whole


def series(rows: int, _columns: int, test_rows: int = 24) -> Split:
    """Hours with a daily season, a wandering level and noise. The test rows are the next day."""
    level, errors = np.random.default_rng(0).spawn(2)
    t = np.arange(rows + test_rows, dtype=float)
    y = np.sin(2 * np.pi * t / 24) + 0.02 * level.normal(size=len(t)).cumsum() + 0.1 * errors.normal(size=len(t))
    return Split(t[:rows, None], y[:rows], t[rows:, None], y[rows:])
