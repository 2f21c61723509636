"""What `fit` and `forecast` share: the file's inputs, the model's options, and the check of the outputs."""

import argparse
from pathlib import Path
from typing import Any

import pandas as pd

import gpframe as gp
from gpframe.cli import slopes
from gpframe.cli.cells import note
from gpframe.cli.tables import Table
from gpframe.errors import InputError, require_extra
from gpframe.text import listed


def read(args: argparse.Namespace, also: str | None = None) -> tuple[Table, list[str], pd.DataFrame]:
    """The table, the targets' names and the inputs. ``also`` is an input whether or not --columns lists it."""
    table = Table.read(args, [*args.target, *(args.columns or ())])
    table.refuse_totals()
    targets, categories = ([table.find(name) for name in names] for names in (args.target, args.categories))
    if len(set(targets)) < len(targets):
        raise InputError(f"--target names a column twice: {targets}")
    if len(targets) > 1 and classifies(args):
        raise InputError("A classifier has one --target")
    exposure, also = (None if name is None else table.find(name) for name in (args.exposure, also))
    if exposure is not None and classifies(args):
        raise InputError("Classes take no --exposure. For counts, use --likelihood negative_binomial")
    if exposure in targets:
        raise InputError(f"--exposure and --target must be different columns; both are {exposure!r}")
    taken = (*targets, exposure, *slopes.columns(args, table).values())
    others = [name for name in table.cells.columns if name not in taken]
    names = [table.find(name) for name in args.columns] if args.columns else others
    names = names if also is None or also in names else [also, *names]
    if {*targets} & {*names} or not names:
        raise InputError(
            f"The inputs must be one or more columns besides {listed([*map(repr, targets)])}; they are {names}"
        )
    # Row numbers are an input only if they are asked for, or if there is no other.
    for name in [] if args.columns else table.row_labels():
        if name in names and name not in (*categories, also) and len(names) > 1:
            names.remove(name)
            note(f"Column {name!r} has no name and seems to label the rows, so it is left out. Name it to use it")
    kinds = dict.fromkeys(categories, "category")
    if args.kernel:
        kinds |= {names[place]: "sequence" for place in gp.get_kernel(args.kernel).sequence_columns(names)}
    X = pd.DataFrame({name: table.input_column(name, kinds.get(name)) for name in names})
    return table, targets, X


def classifies(args: argparse.Namespace) -> bool:
    return str(args.likelihood).lower() == "classes"


def estimator(args: argparse.Namespace) -> Any:
    options = {name: getattr(args, name) for name in ("solver", "inference", "mean", "device")}
    options |= {"kernel_choice": args.kernel, "random_state": args.seed}
    return gp.GPClassifier(**options) if classifies(args) else gp.GPRegressor(likelihood=args.likelihood, **options)


def check_outputs(data: str, plot: str | None, out: str | None = None) -> None:
    """Before a long fit, and before an input could be overwritten."""
    outputs = [Path(path).resolve() for path in (out, plot) if path]
    if len({*outputs, Path(data).resolve()}) <= len(outputs):
        raise InputError(f"The data{', --out' * bool(out)} and --plot must be different files")
    for path in outputs:
        if not path.parent.is_dir() or (path.exists() and not path.is_file()):
            raise InputError(f"Cannot write {path}: it must be a regular file in a folder that exists")
    if plot:
        require_extra("matplotlib", "plot").use("agg")
        if Path(plot).suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg"):
            raise InputError(f"--plot must end in .png, .svg, .pdf or .jpg; got {plot!r}")
