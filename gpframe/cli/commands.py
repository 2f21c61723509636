"""The commands. Each imports for itself whatever ``predict``, the quickest, does not need."""

import argparse
import dataclasses
import json
import re
import sys
import textwrap
from typing import Any

import pandas as pd

from gpframe.errors import InputError
from gpframe.estimators.loading import load_to_predict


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
    from gpframe.cli import slopes, training
    from gpframe.report.plots import usual_kind

    training.check_outputs(args.data, args.plot, args.out)
    table, (target, *others), X = training.read(args)
    exposure = None if args.exposure is None else table.exposure(args.exposure)
    if args.forecast and not (args.plot and X.shape[1] == 1 and args.forecast > 0):
        raise InputError("--forecast takes a positive span, and needs --plot and exactly one input column")
    model, classes = training.estimator(args), training.classifies(args)
    if args.gradients:
        slopes.fit(model, args, table, X, target)
    elif classes:
        model.fit(X, table.column(target, "category").astype(str))
    else:
        y = pd.DataFrame({t: table.output(t) for t in (target, *others)}) if others else table.column(target, "number")
        model.fit(X, y, exposure=exposure)
    model.csv_style_ = dataclasses.asdict(table.style)
    model.save(args.out)
    print(model.summary())
    print(f"Saved {args.out}", file=sys.stderr)
    if args.plot:
        ahead = X.max().to_frame().T if args.forecast else None
        if ahead is not None:
            ahead += pd.Timedelta(days=args.forecast) if X.dtypes.iloc[0].kind == "M" else args.forecast
        figure = model.plot(None, ahead)
        if not others and usual_kind(model) == "map":
            figure.suptitle(target, x=0.01, horizontalalignment="left", parse_math=False)
        elif not (others or classes) and usual_kind(model) == "fit":
            figure.axes[0].set_ylabel(
                target if exposure is None else f"{target} per unit of {table.style.exposure}", parse_math=False
            )
        figure.savefig(args.plot)
        print(f"Saved {args.plot}", file=sys.stderr)


def forecast(args: argparse.Namespace) -> None:
    from gpframe.cli import cells, series, training
    from gpframe.data.inputs import require_share
    from gpframe.report.plots import forecast_maker, styled

    training.check_outputs(args.data, args.plot)
    require_share(args.level, "--level")
    found = series.read(args)
    model = training.estimator(args).fit(found.X, found.y, exposure=found.past_exposure)
    table = model.forecast(level=args.level, X=found.ahead, exposure=found.exposure, time=found.time)
    if args.backtest:
        print(model.backtest(found.ahead[found.time].nunique(), args.level, time=found.time), file=sys.stderr)
    if args.plot:
        figure = styled(forecast_maker(model, None, found.ahead, None, found.time, found.exposure, args.level, False))
        figure.axes[0].set_ylabel(found.target, parse_math=False)
        figure.savefig(args.plot)
        print(f"Saved {args.plot}", file=sys.stderr)
    cells.write(found.labels(table.index), table.reset_index(drop=True))


def _training_rows(model: Any) -> Any:
    return model._several.table if hasattr(model, "output_names_") else model._fitted.model.data


def _new_exposure(args: argparse.Namespace, table: Any, model: Any) -> Any:
    """From the column that is named, or else from the one that training used, if the file has it."""
    from gpframe.cli.cells import note

    if args.exposure is not None:
        if hasattr(model, "classes_"):
            raise InputError("A classifier takes no --exposure")
        return table.exposure(args.exposure)
    if (trained := table.trained.exposure) and trained.casefold() in map(str.casefold, table.cells.columns):
        return table.exposure(trained)
    if _training_rows(model).log_exposure is not None:
        note("The predictions are per unit of exposure. For each row's own, name its column with --exposure")
    return None


def predict(args: argparse.Namespace) -> None:
    from gpframe.cli import cells, slopes
    from gpframe.cli.tables import Style, Table

    model = load_to_predict(args.model, args.device)
    layout = _training_rows(model).layout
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
    if hasattr(model, "classes_"):
        if args.gradients:
            raise InputError("A classifier takes no --gradients")
        found = model.predict_proba(X)
        results = {"class": model.classes_[found.argmax(1)]} | {
            f"p({c})": p for c, p in zip(model.classes_, found.T, strict=True)
        }
    else:
        low, high = model.predict_interval(X, args.level, latent=args.latent, exposure=exposure)
        mean, std = model.predict(X, return_std=True, latent=args.latent, exposure=exposure)
        results = {"mean": mean, "std": std, "lower": low, "upper": high}
        if args.gradients:
            results |= slopes.predicted(model, X, layout, exposure)
        if outputs := getattr(model, "output_names_", None):
            results = {f"{name}_{key}": each[:, i] for i, name in enumerate(outputs) for key, each in results.items()}
    # The row numbers that pandas writes add nothing to the output, which has the same rows in the same order.
    counting = [str(row) for row in range(len(X))]
    idle = [name for name in labels if name not in names and list(table.cells[name]) == counting]
    cells.write(table.cells.drop(columns=idle), pd.DataFrame(results))
