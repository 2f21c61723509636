"""Data, kernels and dense reference formulas that the tests share."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import torch
from hypothesis import strategies as st
from pydantic import Field

import gpframe as gp
from gpframe.data.dataset import Data
from gpframe.model.joint import Model

ROOT = Path(__file__).parents[1]


class Gneiting(gp.Radial):
    """(1 + r**power) ** -tail"""

    tail = gp.Hyper(1.0)

    class Settings(gp.Settings):
        power: float = Field(1.5, gt=0, le=2)

    def profile(self, r2):
        return (1 + r2 ** (self.settings.power / 2)) ** -self.tail


class Quadratic(gp.Kernel):
    """A kernel that is not radial, and writes nothing but its formula."""

    signal_var = gp.Hyper(1.0, "variance")
    bias = gp.Hyper(1.0)

    def covariance(self, X1, X2):
        return self.signal_var * (self.bias + X1 @ X2.mT) ** 2


def kernels():
    """One of every kind, for data with five columns."""
    lengths = [0.8, 1.3, 2.0, 0.9, 3.0]
    return [
        gp.RBF(1.3, 0.7),
        gp.RBF(lengths),
        *(gp.Matern(nu, 1.4, 0.6) for nu in (0.5, 1.5, 2.5, 0.8, 4.0)),
        gp.Matern(0.5, lengths),
        gp.Matern(0.5, 0.7, columns=[1]),
        gp.Cauchy(1.2),
        gp.RationalQuadratic(1.2, 0.8, alpha=0.6),
        gp.Laplace(3.0),
        gp.Laplace(lengths),
        gp.MiniARD([2, 3], [0.9, 1.5, 2.2]),
        gp.Periodic(1.7, 2.3, 0.9),
        gp.Periodic([1.0, 2.0], 2.3, columns=[0, 4]),
        gp.Linear(0.4, offset=0.3),
        gp.Linear(lengths),
        gp.RBFLinear(1.5, 0.7, 0.2),
        gp.Constant(0.5),
        2.0 * gp.RBF(columns=[0, 2]) + gp.Periodic(2.0, 3.0, columns=1) * gp.Matern(1.5, lengths),
        Gneiting(1.1, tail=0.7),
        Gneiting(lengths, power=0.1),
        Quadratic(0.1),
    ]


_sizes = st.floats(0.3, 3.0)
_leaves = st.one_of(
    st.builds(gp.RBF, _sizes, _sizes),
    st.builds(gp.Matern, st.sampled_from([0.5, 1.5, 2.5, 0.8]), _sizes, ard=st.booleans()),
    st.builds(gp.Periodic, _sizes, _sizes, columns=st.sampled_from([None, [0]])),
    st.builds(gp.Linear, _sizes, label=st.sampled_from([None, "trend", "rbf"])),
    st.builds(gp.Laplace, _sizes),
    st.builds(gp.RationalQuadratic, alpha=_sizes),
)
any_kernel = st.recursive(
    _leaves,
    lambda inner: st.one_of(
        st.builds(gp.SumKernel, inner, inner, label=st.sampled_from([None, "pair"])),
        st.builds(gp.ProductKernel, inner, inner),
        st.builds(gp.Scale, inner, _sizes),
    ),
    max_leaves=5,
)


def table(n, d=5, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, np.sin(X[:, 0]) + 0.5 * X[:, -1] + 0.1 * rng.normal(size=n)


def wave(n=100, noise=0.1, frequency=2, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-3, 3, n)
    return x[:, None], np.sin(frequency * x) + noise * rng.normal(size=n)


GRID = np.linspace(-2.9, 2.9, 200)


def rmse(a, b):
    return float(np.sqrt(np.mean((np.asarray(a) - b) ** 2)))


def mauna_loa():
    table = np.loadtxt(ROOT / "examples/data/mauna_loa.csv", delimiter=",", skiprows=1)
    return table[:, :1], table[:, 1]


def kriging(kernel, X, y, noise, Xq, basis):
    """Universal kriging by its bordered system: the mean and covariance under a flat prior on the mean."""
    H, Hq = basis(X), basis(Xq)
    q = H.shape[1]
    system = np.block([[kernel.compute(X) + np.diag(noise * np.ones(len(X))), H], [H.T, np.zeros((q, q))]])
    right = np.vstack([kernel.compute(X, Xq), Hq.T])
    weights = np.linalg.solve(system, right)
    return weights[: len(X)].T @ y, kernel.compute(Xq) - weights.T @ right


BASES = {
    "zero": lambda X: np.empty((len(X), 0)),
    "constant": lambda X: np.ones((len(X), 1)),
    "linear": lambda X: np.column_stack([np.ones(len(X)), X]),
}


def run_python(code, *args, **options):
    done = subprocess.run([sys.executable, "-c", code, *map(str, args)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def manual_plugin(page, name):
    """The manual's code block that defines this class, and the class, which is left unregistered."""
    blocks = re.findall(r"testcode::\n((?:\n|   .*\n)+)", (ROOT / "docs" / f"{page}.rst").read_text())
    source, names = (
        textwrap.dedent(next(block for block in blocks if f"class {name}(" in block)).strip(),
        {"__name__": "manual"},
    )
    exec(source.replace("@gp.register\n", ""), names)
    return source, names[name]


def predicted_elsewhere(model, source, X, folder):
    """Means and standard deviations from the model's file, in a new process that first runs this source."""
    model.save(folder / "model.gpf")
    np.save(folder / "X.npy", X)
    code = "import numpy as np; np.save('found.npy', gp.load('model.gpf').predict(np.load('X.npy'), True))"
    run_python(f"{source}\n{code}", cwd=folder)
    return np.load(folder / "found.npy")


def differences(function, x, step=1e-5):
    return np.array([(function(x + step * e) - function(x - step * e)) / (2 * step) for e in np.eye(len(x))])


def build(kernel, X, y, solver=None, y_var=None, **options):
    return Model.build(kernel, Data.read(X, y, y_var, torch.device("cpu")), solver or gp.Exact(), **options)


#: Small enough that each is a real approximation on a hundred rows.
SOLVERS = [gp.Exact(), gp.Features(128), gp.Sparse(40), gp.Neighbors(10, 40)]
METHODS = ["map", gp.LaplaceApproximation(6), gp.SVI(draws=6), gp.NUTS(4, 4, 2, max_tree_depth=2, surrogate=False)]
