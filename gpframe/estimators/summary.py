"""A fitted model, described for a reader."""

from collections.abc import Sequence

import numpy as np

from gpframe.estimators.fitted import Fitted
from gpframe.inference import chains
from gpframe.kernels.naming import Slot


class Summary(str):
    """Text that shows as itself at a prompt."""

    def __repr__(self) -> str:
        return str(self)


def summarize(title: str, fit: Fitted) -> Summary:
    model, space = fit.model, fit.model.space
    method = "none (hyperparameters as given)"
    if fit.method is not None:
        method = f"{fit.method.name} ({'converged' if fit.result.converged else 'not converged'})"
    facts = [
        ["Kernel", model.kernel.name()],
        ["Mean", model.mean_kind],
        ["Solver", f"{fit.solver}, {str(model.plan.problem.dtype).removeprefix('torch.')} on {space.device}"],
        ["Inference", method],
        ["Log marginal likelihood", f"{fit.log_marginal_likelihood:.6g} ({fit.solver.quality})"],
    ]
    if fit.result.elbo is not None:
        facts.append(["ELBO", f"{fit.result.elbo:.6g}"])
    if (diverging := fit.result.diverging) is not None:
        facts.append(["Chains", f"{len(diverging)} of {diverging.shape[1]} draws, with {diverging.sum()} divergences"])
    rows = _hyperparameter_rows(fit)
    shape = (
        f"{len(model.data):,} rows and {model.data.layout.count} column{'s' * (model.data.layout.count > 1)}"
    )
    notes = [f"- {note}" for note in fit.notes()]
    blocks = [f"{title} fitted to {shape}", _table(facts), _table(rows), "\n".join(notes)]
    return Summary("\n\n".join(block for block in blocks if block))


def _hyperparameter_rows(fit: Fitted) -> list[list[str]]:
    space, draws = fit.model.space, fit.result.draws
    columns: dict[str, tuple[np.ndarray, str]] = {}
    if draws is not None:
        low, high = np.exp(np.quantile(draws, [0.025, 0.975], axis=(0, 1)))
        columns = {"2.5%": (low, ".4g"), "97.5%": (high, ".4g")}
        if fit.result.diverging is not None:
            columns |= {"R-hat": (chains.r_hat(draws), ".3f"), "ESS": (chains.effective_size(draws), ".0f")}
    free_cells = zip(*([format(v, style) for v in values] for values, style in columns.values()), strict=True)
    rows, values = [["Hyperparameter", "Median" if columns else "Value", *columns, "Prior"]], fit.hyperparameters()
    for slot in space.slots:
        prior = "fixed" if slot.name in space.fixed else "own" if slot.name in space.own_priors else "default"
        for name, value in zip(_entry_names(slot, fit), np.ravel(values[slot.name]), strict=True):
            cells = [""] * len(columns) if prior == "fixed" else next(free_cells, ())
            rows.append([name, f"{value:.5g}", *cells, prior])
    return rows


def _entry_names(slot: Slot, fit: Fitted) -> list[str]:
    """Per-column values take their columns' names, where the data has names."""
    layout = slot.owner and slot.owner.layout
    if layout and layout.names and slot.hyper.per_column and slot.shape == (layout.count,):
        return [f"{slot.name}[{name}]" for name in layout.names]
    return slot.entry_names()


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
