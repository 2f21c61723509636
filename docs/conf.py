"""Sphinx's configuration, and the reference pages, which are generated from the registry."""

import json
import textwrap
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch

import gpframe as gp
from gpframe.plugins.catalogue import HEADINGS, Description, describe_all
from gpframe.plugins.hookspecs import KINDS
from gpframe.testing.kernels.cases import cases, example_rows

project, release = "gpframe", gp.__version__
extensions = ["sphinx.ext.autodoc", "sphinx.ext.doctest", "sphinx.ext.napoleon"]
html_theme = "furo"
exclude_patterns = ["generated"]
default_role = "literal"
autodoc_member_order, autodoc_typehints, napoleon_use_ivar = "bysource", "none", True
doctest_test_doctest_blocks = ""  # pytest runs the docstrings' examples.
doctest_global_setup = """
import os, tempfile, warnings
import numpy as np
import torch
import gpframe as gp
torch.manual_seed(0)
home, scratch = os.getcwd(), tempfile.TemporaryDirectory()
os.chdir(scratch.name)
rng = np.random.default_rng(0)
X, X_new = rng.uniform(-3, 3, (120, 2)), rng.uniform(-3, 3, (5, 2))
y = np.sin(2 * X[:, 0]) + 0.5 * X[:, 1] + rng.normal(0, 0.1, 120)
"""
doctest_global_cleanup = "os.chdir(home); scratch.cleanup()"

GENERATED = Path(__file__).parent / "generated"


def draw_priors(kernel: gp.Kernel, path: Path) -> None:
    """Four draws along the first column, with as few other columns as the kernel takes."""
    resolved = cases(kernel, (1,), (1.0,))[0].kernel
    x = np.linspace(-4, 4, 300)
    rows = np.column_stack([x] + [np.zeros_like(x)] * (resolved.input_layout.count - 1))
    K = resolved.compute(example_rows(resolved, torch.from_numpy(rows)).numpy())
    figure, axes = plt.subplots(figsize=(6, 1.6), layout="constrained")
    axes.plot(x, np.random.default_rng(0).multivariate_normal(0 * x, K, 4, method="eigh").T, linewidth=1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
    plt.close(figure)


def section(found: Description) -> str:
    blocks = [f"{found.name}\n{'~' * len(found.name)}"]
    if found.formula:
        blocks.append(f"::\n\n{textwrap.indent(textwrap.fill(found.formula, 90), '   ')}")
    if issubclass(found.cls, gp.Kernel) and not issubclass(found.cls, gp.SequenceKernel):
        draw_priors(found.cls.example(), GENERATED / f"{found.name}.png")
        blocks.append(f".. image:: generated/{found.name}.png\n   :alt: Four draws from the prior")
    blocks.append("\n".join(f":{name}: {text}" for name, text in ({"Provider": found.provider} | found.facts).items()))
    if found.hyperparameters:
        rows = [HEADINGS, *((f"``{name}``", *rest) for name, *rest in found.hyperparameters)]
        cells = "\n".join("   * - " + "\n     - ".join(row) for row in rows)
        blocks.append(f".. list-table::\n   :header-rows: 1\n\n{cells}")
    if found.schema:
        schema = textwrap.indent(json.dumps(found.schema["properties"], indent=1, ensure_ascii=False), "   ")
        blocks.append(f".. code-block:: json\n   :caption: Settings\n\n{schema}")
    return "\n\n".join(blocks) + "\n\n"


GENERATED.mkdir(exist_ok=True)
for kind in KINDS:
    (GENERATED / f"{kind}s.rst").write_text("".join(map(section, describe_all(kind))), encoding="utf-8")
