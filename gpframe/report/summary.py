"""A fitted model, described for a reader."""

from collections.abc import Sequence

import numpy as np

from gpframe.errors import FactorizationError
from gpframe.inference.nuts import chains
from gpframe.likelihoods.flexible import Flexible
from gpframe.likelihoods.slopes import SlopeNoise
from gpframe.parameters.naming import Slot
from gpframe.posterior import importance
from gpframe.posterior.fitted import Fitted
from gpframe.posterior.values import whole
from gpframe.report import diagnostics, gaps
from gpframe.solvers.base import Solver
from gpframe.text import table

# With more rows, the nearest-neighbour likelihood of them all would keep a reader waiting.
_QUICK_EVIDENCE_ROWS = 5000
# A network's weights are counted and not listed, if there are more than this many in one hyperparameter.
_MOST_LISTED = 12


class Summary(str):
    """Text that shows as itself at a prompt."""

    def __repr__(self) -> str:
        return str(self)


def summarize(title: str, fit: Fitted) -> Summary:
    columns = len(fit.model.data.layout.columns)
    heading = f"{title} fitted to {fit.model.data.rows:,} rows and {columns} column{'s' * (columns > 1)}"
    if slopes := len(whole(fit).model.data) - len(fit.model.data):
        heading += f", with {slopes:,} slope{'s' * (slopes > 1)}"
    return Summary("\n\n".join([heading, *blocks(fit)]))


def blocks(fit: Fitted, notes: Sequence[str] | None = None) -> list[str]:
    """The paragraphs after the heading. A part of a larger model comes with its ``notes``, and has no evidence."""
    model, space = fit.model, fit.model.space
    method = "none (hyperparameters as given)"
    if fit.method is not None:
        method = f"{fit.method.name} ({'converged' if fit.result.converged else 'not converged'})"
    facts = [
        ["Kernel", model.kernel.name()],
        ["Mean", model.mean_function.name()],
        ["Likelihood", model.likelihood.name()],
        [
            "Solver",
            f"{_solver_text(model.solver)}, {str(model.dtype).removeprefix('torch.')} on {space.device}",
        ],
        ["Inference", method],
    ]
    quality = model.solver.quality if model.likelihood.conjugate else "Laplace approximation"
    quality = quality if model.data.site_var is None else "approximation"
    if notes is None and (
        len(model.data) <= _QUICK_EVIDENCE_ROWS or model.solver.on_all_rows(model.problem) is model.solver
    ):
        try:
            evidence = f"{fit.log_marginal_likelihood:.6g} ({quality})"
        except FactorizationError:  # As when y is constant, and a likelihood has become infinitely sharp.
            evidence = "lost in rounding"
        facts.append(["Log marginal likelihood", evidence])
    if fit.result.elbo is not None:
        facts.append(["ELBO", f"{fit.result.elbo:.6g}"])
    if (diverging := fit.result.diverging) is not None:
        facts.append(["Chains", f"{len(diverging)} of {diverging.shape[1]} draws, with {diverging.sum()} divergences"])
    rows = _hyperparameter_rows(fit)
    columns = len(model.data.layout.columns)
    found = [
        table(facts),
        "\n".join(["Chosen from the data:", *(f"* {reason}." for reason in fit.reasons)]) if fit.reasons else "",
        table(rows),
    ]
    if (
        isinstance(model.likelihood, Flexible)
        and (transform := model.likelihood.transform)
        and transform.family != "identity"
    ):
        found.append(f"The variances are those of the transformed y: {transform.describe()}.")
    if averaging := diagnostics.averaging(fit):
        found.append(f"{averaging}.")
    found += _mode_blocks(fit)
    if len(groups := importance.column_groups(model)) not in (1, columns):
        shares = importance.shares(fit, groups)
        found.append(table([["Group of columns", "Importance"], *([name, f"{v:.1%}"] for name, v in shares.items())]))
    found.append(gaps.describe(model.data))
    found.append("\n".join(f"- {note}." for note in (diagnostics.notes(fit) if notes is None else notes)))
    return [block for block in found if block]


def _solver_text(solver: Solver) -> str:
    options = ", ".join(f"{name}={value}" for name, value in solver.options().items() if value is not None)
    return f"{solver} ({options})" if options else str(solver)


def _hyperparameter_rows(fit: Fitted) -> list[list[str]]:
    space, draws = fit.model.space, fit.result.draws
    columns: dict[str, tuple[np.ndarray, str]] = {}
    if draws is not None:
        low, high = np.quantile(space.natural(draws), [0.025, 0.975], axis=(0, 1))
        columns = {"2.5%": (low, ".4g"), "97.5%": (high, ".4g")}
        if fit.result.diverging is not None:
            columns |= {
                "R-hat": (chains.r_hat(draws), ".3f"),
                "Bulk ESS": (chains.effective_size(draws), ".0f"),
                "Tail ESS": (chains.tail_effective_size(draws), ".0f"),
            }
    free_cells = zip(*([format(v, style) for v in values] for values, style in columns.values()), strict=True)
    rows, values = (
        [["Hyperparameter", "Median" if columns else "Value", *columns, "Prior"]],
        fit.hyperparameters(),
    )
    for slot in space.slots:
        prior = "fixed" if slot.name in space.fixed else "own" if slot.name in space.own_priors else "default"
        if prior == "fixed" and slot.size > _MOST_LISTED and not slot.hyper.per_column:
            rows.append([slot.name, f"{' × '.join(map(str, slot.shape))} values", *[""] * len(columns), prior])
            continue
        for name, value in zip(entry_names(slot), np.ravel(values[slot.name]), strict=True):
            cells = [""] * len(columns) if prior == "fixed" else next(free_cells, ())
            rows.append([name, f"{value:.5g}", *cells, prior])
    return rows


def _mode_blocks(fit: Fitted) -> list[str]:
    draws, modes = fit.result.draws, fit.result.modes
    if draws is None or modes is None or not modes.any():
        return []
    shares = np.bincount(modes.ravel()) / modes.size
    medians = fit.model.space.natural(np.array([np.median(draws[modes == m], axis=0) for m in range(len(shares))]))
    names = [name for slot in fit.model.space.free_slots for name in entry_names(slot)]
    rows = [
        ["Mode", *(str(mode + 1) for mode in range(len(shares)))],
        ["Probability", *(f"{share:.1%}" for share in shares)],
        *([name, *(f"{value:.4g}" for value in values)] for name, values in zip(names, medians.T, strict=True)),
    ]
    return [
        f"The posterior has {len(shares)} modes: the data can be explained in {len(shares)} different ways.\n"
        "Predictions and the intervals above weight each mode by its probability.\n"
        "The medians above are those of mode 1, and each mode's own are below.",
        table(rows),
    ]


def entry_names(slot: Slot) -> list[str]:
    """Per-column values take their columns' names, where the data has names."""
    names = slot.owner.layout.names
    if names and isinstance(slot.owner, SlopeNoise):  # Its last column is the index.
        names = names[:-1]
    if names and slot.hyper.per_column and slot.shape == (len(names),):
        return [f"{slot.name}[{name}]" for name in names]
    return slot.entry_names()
