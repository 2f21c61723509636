"""A kernel that asks for category columns as integer codes."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from support import METHODS, SOLVERS, kriging

import gpframe as gp
from gpframe.cli.main import main
from gpframe.plugins.registry import registry

#: Three sites and an unseen one, of which the first two move in opposite directions.
LOADINGS = np.array([[1.0, 0.0], [-1.0, 0.2], [0.3, 1.0], [0.0, 0.0]])


class Sites(gp.Kernel):
    """k = σ² (w wᵀ)[i, j] for the codes i and j."""

    category_codes = True
    signal_var = gp.Hyper(1.0, "variance")

    def covariance(self, X1, X2):
        return self.features(X1) @ self.features(X2).mT

    def features(self, X):
        return self.signal_var.sqrt() * X.new_tensor(LOADINGS)[X[..., -1].long()]


RNG = np.random.default_rng(0)
CODES = RNG.integers(3, size=90)
FRAME = pd.DataFrame({"site": np.array(["east", "north", "west"])[CODES], "x": RNG.uniform(0, 6, 90)})
NUMBERS = np.column_stack([CODES, FRAME["x"]])
TRUTH = np.sin(NUMBERS[:, 1]) * LOADINGS[CODES, 0]
Y = TRUTH + 0.05 * RNG.normal(size=90)
KERNEL = Sites(columns=["site"]) * gp.RBF(columns=["x"])


def test_only_the_kernel_that_asks_is_given_codes():
    expected = (LOADINGS @ LOADINGS.T)[np.ix_(CODES, CODES)] + (CODES[:, None] == CODES)
    kernel = Sites(columns=["x", "site"]) + gp.Linear(columns=["site"])
    np.testing.assert_allclose(kernel.compute(FRAME), expected, atol=1e-12)


def test_a_radial_kernel_may_ask_too_and_has_a_length_scale_for_each_column():
    class Ordinal(gp.RBF):
        category_codes = True

    ours, plain = (gp.GPRegressor(k(ard=True)).fit(X, Y) for k, X in [(Ordinal, FRAME), (gp.RBF, NUMBERS)])
    np.testing.assert_allclose(ours.predict(FRAME), plain.predict(NUMBERS), atol=1e-6)
    assert ours.kernel_.categories == (("east", "north", "west"), ())


@pytest.mark.parametrize("solver", SOLVERS, ids=str)
def test_each_solver_gives_codes_and_so_does_a_saved_model(solver, tmp_path):
    model = gp.GPRegressor(KERNEL, solver=solver, inference=None, noise_var=0.0025, mean="zero").fit(FRAME, Y)
    by_index = Sites(columns=[0]) * gp.RBF(columns=[1])
    expected = kriging(by_index, NUMBERS, Y, 0.0025, NUMBERS, lambda X: X[:, :0])[0]
    np.testing.assert_allclose(model.predict(FRAME), expected, atol=1e-9 if solver == "exact" else 0.06)
    with registry.knowing([Sites]):
        model.save(tmp_path / "model.gpf")
        np.testing.assert_allclose(gp.load(tmp_path / "model.gpf").predict(FRAME), model.predict(FRAME), atol=1e-9)


@pytest.mark.filterwarnings("ignore::gpframe.errors.GPFrameWarning")  # The chains are very short.
@pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)
def test_each_inference_method_learns_with_codes(method):
    model = gp.GPRegressor(KERNEL, inference=method).fit(FRAME, Y)
    np.testing.assert_allclose(model.predict(FRAME), TRUTH, atol=0.15)


@pytest.mark.parametrize("levels", [["low", "middle", "high"], [2, 9, 10]])
def test_a_pandas_category_keeps_its_own_codes(levels):
    frame = pd.DataFrame({"level": pd.Categorical.from_codes(CODES, levels)})
    np.testing.assert_allclose(Sites().compute(frame), LOADINGS[CODES] @ LOADINGS[CODES].T)


def test_an_unseen_category_gets_the_next_code():
    with pytest.warns(gp.GPFrameWarning, match="south"):
        K = Sites(columns=["site"]).compute(FRAME, pd.DataFrame({"site": ["south", "west"], "x": 0.0}))
    np.testing.assert_allclose(K, LOADINGS[CODES] @ LOADINGS[[3, 2]].T)


def test_the_command_line_gives_codes(tmp_path, capsys):
    data, model = (str(tmp_path / name) for name in ("data.csv", "model.gpf"))
    FRAME.assign(y=Y).to_csv(data, index=False)
    with registry.knowing([Sites]):
        main(["fit", data, "--target", "y", "--kernel", repr(KERNEL), "--out", model])
        capsys.readouterr()
        main(["predict", model, data])
    np.testing.assert_allclose(pd.read_csv(io.StringIO(capsys.readouterr().out))["mean"], TRUTH, atol=0.15)


def test_the_kit_tries_it_on_codes():
    assert Sites().example_inputs(torch.linspace(-9, 9, 99)).unique().tolist() == [0, 1, 2]
    gp.testing.check_kernel(Sites)
