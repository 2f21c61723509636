"""What the summary says of missing cells."""

from gpframe.data.dataset import Data


def describe(data: Data) -> str:
    """A paragraph, or nothing for a complete table."""
    if data.missing is None:
        return ""
    text = (
        f"{int(data.missing.any(1).sum()):,} of {len(data):,} rows have missing cells, which were estimated from the "
        "row's other cells." + " Those rows count as noisier." * (data.gap_var is not None)
    )
    columns = enumerate(data.layout.columns)
    if flagged := [f"column {i}" if c.name is None else repr(c.name) for i, c in columns if c.flag]:
        text += f"\nIn {', '.join(flagged)}, being missing says something about y, and the model uses that."
    return text
