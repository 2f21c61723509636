"""Tables from any library as pandas frames."""

import sys
from typing import Any

import numpy as np

from gpframe.errors import InputError


def is_frame(table: Any) -> bool:
    return hasattr(table, "columns")


def is_pandas_frame(table: Any) -> bool:
    return "pandas" in sys.modules and isinstance(table, sys.modules["pandas"].DataFrame)


def is_temporal(table: Any) -> bool:
    return getattr(getattr(table, "dtype", None), "kind", "") in ("m", "M")


def is_coded_column(table: Any) -> bool:
    """Whether it is a lone column of dates, durations, categories or text. A numpy array's text is numbers."""
    return is_temporal(table) or (hasattr(table, "isna") and table.dtype.kind not in "biufc")


def as_pandas(table: Any) -> Any:
    """An Arrow or polars table as pandas, with its categories and time zones. Anything else stays as it is."""
    if not hasattr(type(table), "to_pandas"):
        return table
    if (library := type(table).__module__.partition(".")[0]) not in ("pyarrow", "polars"):
        return table
    if library == "pyarrow":
        return table.to_pandas()
    import pandas as pd

    # polars' own to_pandas needs pyarrow, which its users may not have.
    if is_frame(table):
        return pd.DataFrame({name: as_pandas(table[name]) for name in table.columns})
    series = pd.Series(table.to_numpy())
    if getattr(table.dtype, "time_zone", None):
        return series.dt.tz_localize("UTC").dt.tz_convert(table.dtype.time_zone)
    return series.astype("category") if type(table.dtype).__name__ in ("Categorical", "Enum") else series


def as_frame(table: Any, what: str) -> Any:
    import pandas as pd

    if is_frame(table) and not isinstance(table, pd.DataFrame):
        table = {name: np.asarray(table[name]) for name in table.columns}
    frame = pd.DataFrame(table)
    if frame.columns.has_duplicates:
        raise InputError(f"{what} has more than one column named {frame.columns[frame.columns.duplicated()][0]!r}")
    return frame


def with_usual_dtype(series: Any) -> Any:
    """Arrow's types become pandas' own, and a period becomes the date on which it starts."""
    import pandas as pd

    if isinstance(series.dtype, pd.ArrowDtype):
        series = series.array.__arrow_array__().to_pandas()
    series = series.infer_objects()
    return series.dt.to_timestamp() if isinstance(series.dtype, pd.PeriodDtype) else series
