"""Sphinx's configuration, and the kernel reference, which is generated from the registry."""

import json
import textwrap
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch

import gpframe as gp
from gpframe.plugins.catalogue import Description, describe_all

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
import gpframe as gp
home, scratch = os.getcwd(), tempfile.TemporaryDirectory()
os.chdir(scratch.name)
rng = np.random.default_rng(0)
X, X_new = rng.uniform(-3, 3, (120, 2)), rng.uniform(-3, 3, (5, 2))
y = np.sin(2 * X[:, 0]) + 0.5 * X[:, 1] + rng.normal(0, 0.1, 120)
"""
doctest_global_cleanup = "os.chdir(home); scratch.cleanup()"

GENERATED = Path(__file__).parent / "generated"


def draw_priors(kernel: gp.Kernel, path: Path) -> None:
    x = np.linspace(-4, 4, 300)
    rows = np.column_stack([x] + [np.zeros_like(x)] * sum(getattr(kernel.settings, "split_points", ())))
    K = kernel.compute(kernel.example_inputs(torch.from_numpy(rows)).numpy())
    figure, axes = plt.subplots(figsize=(6, 1.6), layout="constrained")
    axes.plot(x, np.random.default_rng(0).multivariate_normal(0 * x, K, 4, method="eigh").T, linewidth=1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
    plt.close(figure)


def section(found: Description) -> str:
    draw_priors(found.kernel.example(), GENERATED / f"{found.name}.png")
    hyperparameters = "; ".join(f"``{name}`` ({unit})" for name, _, unit in found.hyperparameters)
    schema = textwrap.indent(json.dumps(found.schema["properties"], indent=1, ensure_ascii=False), "   ")
    return (
        f"{found.name}\n{'-' * len(found.name)}\n\n::\n\n{textwrap.indent(textwrap.fill(found.formula, 90), '   ')}\n\n"
        f".. image:: generated/{found.name}.png\n   :alt: Four draws from the prior\n\n"
        f":Provider: {found.provider}\n:Hyperparameters: {hyperparameters}\n:Solvers: {', '.join(found.solvers)}\n\n"
        f".. code-block:: json\n   :caption: Settings\n\n{schema}\n\n"
    )


GENERATED.mkdir(exist_ok=True)
(GENERATED / "kernels.rst").write_text("".join(map(section, describe_all())), encoding="utf-8")
