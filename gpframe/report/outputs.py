"""A fitted model of several outputs, described for a reader."""

from gpframe.posterior.outputs import Outputs
from gpframe.report import diagnostics, summary, validation
from gpframe.report.summary import Summary
from gpframe.text import listed, table

# The correlations of more outputs than this would not fit across a page.
_MOST_CORRELATED = 12


def concerns(fit: Outputs) -> list[str]:
    """What is worth a warning, with the outputs that it is about."""
    about: dict[str, list[int]] = {}
    for output in range(len(fit)):
        for concern in diagnostics.concerns(fit.view(output)):
            about.setdefault(concern, []).append(output)
    return [f"For {listed([fit.table.title(t) for t in outputs])}: {concern}" for concern, outputs in about.items()]


def summarize(title: str, fit: Outputs) -> Summary:
    rows, columns = len(fit.table.X), len(fit.table.layout.columns)
    names = [fit.table.title(output) for output in range(len(fit))]
    reasons = [*fit.reasons, *(reason for group in fit.groups for reason in group.fit.reasons)]
    blocks = [
        f"{title} fitted to {len(fit)} outputs, on {rows:,} rows and {columns} column{'s' * (columns > 1)}",
        "\n".join(f"* {reason}." for reason in reasons),
    ]
    if len(fit) <= _MOST_CORRELATED:
        cells = ([name, *(f"{value:5.2f}" for value in row)] for name, row in zip(names, fit.correlation, strict=True))
        blocks.append(table([["Correlation", *names], *cells]))
    for output, name in enumerate(names):
        alone = output in fit.separate
        heading = f"{name}: {len(fit.table.rows_of(output)):,} rows, fitted {'alone' if alone else 'with others'}"
        if alone:
            body = summary.blocks(fit.view(output))
        else:
            doubts = diagnostics.attempted(validation.doubts, fit.view(output, False), "Leave-one-out predictions")
            body = summary.blocks(fit.view(output), diagnostics.concerns(fit.view(output)) + doubts)
        blocks += [f"{heading}\n{'-' * len(heading)}", *body]
    return Summary("\n\n".join(block for block in blocks if block))
