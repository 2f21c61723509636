"""Arguments and error reporting. Nothing heavy is imported until a command runs."""

import argparse
import contextlib
import gc
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence

from gpframe import __version__

# The registry has the same list, but importing it would make --help wait for torch.
_KINDS = ("kernel", "likelihood", "mean", "solver")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpframe", description="Gaussian processes on CSV files.")
    parser.add_argument("--version", action="version", version=f"gpframe {__version__}")
    parser.add_argument("--traceback", action="store_true", help="show where an error arose")
    commands = parser.add_subparsers(dest="command", required=True)

    for kind in _KINDS:
        listing = commands.add_parser(f"{kind}s", help=f"list the {kind}s, or describe one")
        listing.add_argument("name", nargs="?", metavar="NAME")
        listing.set_defaults(command="describe", kind=kind)
    check = commands.add_parser("check", help="run the conformance kit on a kernel, likelihood, mean or solver")
    check.add_argument("name", metavar="NAME", help="a name or an expression")
    check.add_argument("--kind", choices=_KINDS, help="default: the first of these that has the name")

    fit = commands.add_parser("fit", help="fit a model to a CSV file, and save it")
    _add_model_options(fit)
    fit.add_argument(
        "--gradients",
        nargs="+",
        default=[],
        metavar="INPUT=COLUMN",
        help="for each of these inputs, the column that holds the target's slope along it",
    )
    fit.add_argument("--out", required=True, metavar="MODEL.gpf")
    fit.add_argument(
        "--plot", metavar="FILE", help="draw the fit, or a map if there are two inputs, as .png, .svg or .pdf"
    )
    fit.add_argument(
        "--forecast",
        type=float,
        default=0.0,
        metavar="SPAN",
        help="draw the fit this far past the data's one column, in its units or in days. See also `gpframe forecast`",
    )

    forecast = commands.add_parser("forecast", help="fit a time series, and write its next steps to standard output")
    _add_model_options(forecast)
    forecast.add_argument(
        "--steps", type=int, metavar="N", help="how many steps (default: the last rows, whose target is blank)"
    )
    forecast.add_argument("--time", metavar="COLUMN", help="default: the column of dates, or the only input")
    forecast.add_argument("--plot", metavar="FILE", help="draw the forecast as .png, .svg or .pdf")
    forecast.add_argument("--backtest", action="store_true", help="also print a backtest, to standard error")

    predict = commands.add_parser("predict", help="write predictions for a CSV file to standard output")
    predict.add_argument("model", metavar="MODEL.gpf")
    predict.add_argument("data", metavar="NEW.csv")
    predict.add_argument("--exposure", metavar="COLUMN", help="for counts (default: the column that fit was given)")
    predict.add_argument("--latent", action="store_true", help="leave the noise out")
    predict.add_argument("--gradients", action="store_true", help="also write the slope along each input, and its std")

    for command in (forecast, predict):
        command.add_argument("--level", type=float, default=0.95, help="the interval's probability (default: 0.95)")
    for command in (fit, forecast, predict):
        command.add_argument("--device", default="cpu")
        reading = command.add_argument_group("reading the file")
        reading.add_argument("--encoding", help="default: UTF-8")
        reading.add_argument("--skip-rows", type=int, default=0, metavar="N", help="lines to ignore at the top")
        reading.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="'.' or ',', as in 1,5")
        reading.add_argument("--thousands", choices=[".", ",", " ", "'"], metavar="MARK", help="as in 1,500")
        reading.add_argument("--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y")
    return parser


def _add_model_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("data", metavar="DATA.csv")
    add("--target", required=True, action="append", metavar="COLUMN", help="the column to predict. `fit` takes several")
    add("--columns", nargs="+", metavar="COLUMN", help="the inputs (default: all the other columns)")
    add("--categories", nargs="+", default=[], metavar="COLUMN", help="inputs to read as categories")
    add("--exposure", metavar="COLUMN", help="for counts, the time, area or population behind each")
    add("--kernel", metavar="EXPRESSION", help="such as 'RBF + Periodic(period=1)'; dates count in days")
    add("--inference", default="auto", type=str.lower, choices=["auto", "map", "laplace", "svi", "nuts"])
    for kind, default, example in [
        ("solver", "auto", "'sparse(num_inducing=64)'"),
        ("mean", "constant", "'linear'"),
    ]:
        text = f"any that `gpframe {kind}s` lists, such as {example} (default: {default})"
        add(f"--{kind}", default=default, metavar="EXPRESSION", help=text)
    add(
        "--likelihood",
        metavar="EXPRESSION",
        help="any that `gpframe likelihoods` lists, such as 'negative_binomial', or for `fit`, 'classes' for a "
        "classifier (default: 'auto', which chooses from the data, or 'gaussian' with --kernel)",
    )
    add("--seed", type=int, default=0)


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """For a process of our own. Imported objects last to its end, and searching them for cycles takes 0.3 s."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A pipe on Windows would otherwise use the local code page.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    args = _parser().parse_args(argv)
    try:
        with _uncollected() if argv is None else contextlib.nullcontext():
            from gpframe.cli import commands

        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"gpframe: warning: {message}", file=sys.stderr)
            status = getattr(commands, args.command)(args)
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:  # As under `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if args.traceback:
            raise
        cause = error if isinstance(error, ValueError | OSError | ImportError) else f"{type(error).__name__}: {error}"
        print(f"gpframe: error: {cause}", file=sys.stderr)
        return 1
