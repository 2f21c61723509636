"""The commands. Each imports only what it needs."""

import argparse
import dataclasses
import json
import re
import sys
import textwrap
from pathlib import Path
from typing import Any

import gpframe as gp
from gpframe.errors import InputError, require_extra


def describe(args: argparse.Namespace) -> None:
    """The commands ``kernels``, ``likelihoods``, ``means`` and ``solvers``."""
    from gpframe.plugins.catalogue import HEADINGS, describe_all
    from gpframe.plugins.registry import registry
    from gpframe.text import table

    heading = "Description" if args.kind == "solver" else "Formula"
    if args.name is None:
        rows = [[d.name, d.provider, _opening(d.formula)] for d in describe_all(args.kind)]
        print(table([["Name", "Provider", heading], *rows]))
        return
    cls = registry.find(args.kind, args.name)
    found = next(description for description in describe_all(args.kind) if description.cls is cls)
    sections = [found.name, table([("Provider", found.provider), (heading, found.formula), *found.facts.items()])]
    if found.hyperparameters:
        sections.append(table([HEADINGS, *found.hyperparameters]))
    if found.schema:
        sections += ["Settings, as JSON Schema:", json.dumps(found.schema, indent=2)]
    print(*sections, sep="\n\n")


def _opening(formula: str) -> str:
    """The text up to its first colon or full stop, short enough for one line of a table."""
    return textwrap.shorten(re.split(r"[:.](?: |$)", formula)[0], 80, placeholder=" ...")


def check(args: argparse.Namespace) -> int:
    from gpframe.testing.runner import read_subject

    subject, failures = read_subject(args.name, args.kind), 0
    print(f"Checking the {subject.kind} {args.name}", file=sys.stderr)
    for name in subject.checks:
        try:
            subject.run([name])
            print(f"ok      {name}")
        except AssertionError as error:
            failures += 1
            print(f"FAILED  {name}. {error}")
    return int(failures > 0)


def fit(args: argparse.Namespace) -> None:
    import pandas as pd

    from gpframe.cli.cells import note
    from gpframe.cli.tables import Table
    from gpframe.report.plots import usual_kind

    _check_outputs(args)
    table = Table.read(args, [args.target, *(args.columns or ())])
    table.refuse_totals()
    target, categories = table.find(args.target), [table.find(name) for name in args.categories]
    names = [table.find(name) for name in args.columns] if args.columns else list(table.cells.columns.drop(target))
    exposure = _training_exposure(args, table, target)
    names = [name for name in names if args.columns or name != table.style.exposure]
    if target in names or not names:
        raise InputError(f"The inputs must be one or more columns besides {target!r}; they are {names}")
    # Row numbers are an input only if they are asked for, or if there is no other.
    for name in [] if args.columns else table.row_labels():
        if name in names and name not in categories and len(names) > 1:
            names.remove(name)
            note(f"Column {name!r} has no name and seems to label the rows, so it is left out. Name it to use it")
    X = pd.DataFrame({name: table.input_column(name, "category" if name in categories else None) for name in names})
    if args.forecast and not (args.plot and len(names) == 1 and args.forecast > 0):
        raise InputError("--forecast takes a positive span, and needs --plot and exactly one input column")
    options = {name: getattr(args, name) for name in ("solver", "inference", "mean", "device")}
    options |= {"kernel_choice": args.kernel, "random_state": args.seed}
    model: Any
    if classes := str(args.likelihood).lower() == "classes":
        model = gp.GPClassifier(**options).fit(X, table.column(target, "category").astype(str))
    else:
        y = table.column(target, "number")
        model = gp.GPRegressor(likelihood=args.likelihood, **options).fit(X, y, exposure=exposure)
    model.csv_style_ = dataclasses.asdict(table.style)
    model.save(args.out)
    print(model.summary())
    print(f"Saved {args.out}", file=sys.stderr)
    if args.plot:
        ahead = X.max().to_frame().T if args.forecast else None
        if ahead is not None:
            ahead += pd.Timedelta(days=args.forecast) if X.dtypes.iloc[0].kind == "M" else args.forecast
        figure = model.plot(kind := usual_kind(model), ahead)
        if kind == "map":
            figure.suptitle(target, x=0.01, horizontalalignment="left", parse_math=False)
        elif not classes:
            figure.axes[0].set_ylabel(
                target if exposure is None else f"{target} per unit of {table.style.exposure}", parse_math=False
            )
        figure.savefig(args.plot)
        print(f"Saved {args.plot}", file=sys.stderr)


def _training_exposure(args: argparse.Namespace, table: Any, target: str) -> Any:
    if args.exposure is None:
        return None
    if str(args.likelihood).lower() == "classes":
        raise InputError("Classes take no --exposure. For counts, use --likelihood negative_binomial")
    if table.find(args.exposure) == target:
        raise InputError(f"--exposure and --target must be different columns; both are {target!r}")
    return table.exposure(args.exposure)


def _new_exposure(args: argparse.Namespace, table: Any, model: Any) -> Any:
    """From the column that is named, or else from the one that training used, if the file has it."""
    from gpframe.cli.cells import note

    if args.exposure is not None:
        if isinstance(model, gp.GPClassifier):
            raise InputError("A classifier takes no --exposure")
        return table.exposure(args.exposure)
    if (trained := table.trained.exposure) and trained.casefold() in map(str.casefold, table.cells.columns):
        return table.exposure(trained)
    if model._fitted.model.data.log_exposure is not None:
        note("The predictions are per unit of exposure. For each row's own, name its column with --exposure")
    return None


def _check_outputs(args: argparse.Namespace) -> None:
    """Before a long fit, and before an input could be overwritten."""
    outputs = [Path(path).resolve() for path in (args.out, args.plot) if path]
    if len({*outputs, Path(args.data).resolve()}) <= len(outputs):
        raise InputError("The data, --out and --plot must be different files")
    for path in outputs:
        if not path.parent.is_dir() or (path.exists() and not path.is_file()):
            raise InputError(f"Cannot write {path}: it must be a regular file in a folder that exists")
    if args.plot:
        require_extra("matplotlib", "plot").use("agg")
        if Path(args.plot).suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg"):
            raise InputError(f"--plot must end in .png, .svg, .pdf or .jpg; got {args.plot!r}")


def predict(args: argparse.Namespace) -> None:
    import pandas as pd

    from gpframe.cli import cells
    from gpframe.cli.tables import Style, Table

    model = gp.load(args.model, args.device)
    layout = model._fitted.model.data.layout
    names = [str(name) for name in layout.names or ()]
    table = Table.read(args, names, Style(**getattr(model, "csv_style_", {})))
    labels, exposure = table.row_labels(), _new_exposure(args, table, model)
    if not names:  # Fitted to an array, so the columns go by position.
        names = [name for name in table.cells.columns if name != table.style.exposure]
        if len(names) == len(layout.columns) + 1 and names[0] in labels and names[1] != "Unnamed: 1":
            cells.note(f"Column {names.pop(0)!r} has no name and seems to label the rows, so it is not an input")
        if len(names) != len(layout.columns):
            raise InputError(
                f"The model takes {len(layout.columns)} columns, but {args.data} has {len(names)}: {names}"
            )
    pairs = zip(names, layout.columns, strict=True)
    X = pd.DataFrame({c.name if layout.names else n: table.input_column(n, c.kind, c.categories) for n, c in pairs})
    if isinstance(model, gp.GPClassifier):
        found = model.predict_proba(X)
        results = {"class": model.classes_[found.argmax(1)]} | {
            f"p({c})": p for c, p in zip(model.classes_, found.T, strict=True)
        }
    else:
        low, high = model.predict_interval(X, args.level, latent=args.latent, exposure=exposure)
        mean, std = model.predict(X, return_std=True, latent=args.latent, exposure=exposure)
        results = {"mean": mean, "std": std, "lower": low, "upper": high}
    # The row numbers that pandas writes add nothing to the output, which has the same rows in the same order.
    counting = [str(row) for row in range(len(X))]
    idle = [name for name in labels if name not in names and list(table.cells[name]) == counting]
    cells.write(table.cells.drop(columns=idle), pd.DataFrame(results))
