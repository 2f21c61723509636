"""What the trial fits decide: copies, known noise, many columns and uneven columns."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import METHODS, SOLVERS, rmse, table

import gpframe as gp
from gpframe.data.copies import suspect_repeats

pytestmark = pytest.mark.filterwarnings("ignore:The (chains|normal approximation)|.* draws diverged")
every_way = pytest.mark.parametrize(
    "options", [*({"solver": s} for s in SOLVERS), *({"inference": m} for m in METHODS[1:])], ids=str
)
RNG = np.random.default_rng(0)
X = RNG.uniform(0, 10, (60, 1))
Y = np.sin(X[:, 0]) + 0.3 * RNG.normal(size=60)


@every_way
def test_a_rare_event_among_repeated_zeros_keeps_its_weight(options):
    x, y = np.repeat(np.arange(20.0), 10)[:, None], 100.0 * (np.arange(200) == 57)
    model = gp.GPRegressor(**options).fit(x, y)
    assert model.predict(x).mean() == pytest.approx(
        y.mean(), abs=0.25 if options.get("solver") == "neighbors" else 0.02
    )
    assert "copies" not in model.summary()


@every_way
@pytest.mark.parametrize("copy", [(X, Y.round(4)), (X + 1e-9, Y), (X.round(4), Y.round(2))], ids=["y", "x", "both"])
def test_near_copies_give_the_fit_of_the_distinct_rows(copy, options):
    model = gp.GPRegressor(**options).fit(np.r_[X, copy[0]], np.r_[Y, copy[1]])
    expected = gp.GPRegressor(**options).fit(X, (Y + copy[1]) / 2).predict(X + 0.1, True)
    np.testing.assert_allclose(model.predict(X + 0.1, True), expected, atol=1e-3)
    assert "60 rows are copies" in model.summary()
    assert len(model.loo().mean) == 120


def test_precise_replicates_at_distant_inputs_are_kept(rng):
    x = np.repeat(np.linspace(0, 10, 8), 5)[:, None]
    model = gp.GPRegressor().fit(x, np.sin(x[:, 0]) + 0.01 * rng.normal(size=40))
    assert model.hyperparameters_["noise_var"] == pytest.approx(1e-4, rel=0.6)


@given(st.integers(0, 1000), st.integers(1, 6), st.sampled_from([0, 1e-12, 1e-7]), st.floats(-6, 6))
def test_a_bootstrap_samples_groups_are_found_in_any_units(seed, columns, jitter, log_unit):
    rng = np.random.default_rng(seed)
    rows, y, picks = rng.normal(size=(50, columns)), rng.normal(size=50), rng.integers(50, size=100)
    moved = (rows[picks] + jitter * rng.normal(size=(100, columns))) * 10 ** (log_unit * rng.uniform(size=columns))
    group = suspect_repeats(torch.tensor(moved), torch.tensor(y[picks])).group
    assert (group[:, None] == group)[picks[:, None] == picks].all()
    assert len(set(group)) >= len(set(picks)) - 2 * (columns == 1)  # On a line, two rows may be close by chance.
    assert suspect_repeats(torch.tensor(rows), torch.tensor(y)) is None


@every_way
def test_new_rows_without_y_var_are_as_noisy_as_the_training_rows(options, rng):
    x = rng.uniform(0, 10, (2100, 1))
    y = np.sin(x[:, 0]) + 0.3 * rng.normal(size=2100)
    told, untold = (gp.GPRegressor(**options).fit(x[:60], y[:60], y_var=0.09) for _ in range(2))
    told.update(x[60:100], y[60:100], 0.09)
    low, high = untold.update(x[60:100], y[60:100]).predict_interval(x[100:])
    assert np.mean((low < y[100:]) & (y[100:] < high)) > 0.92
    np.testing.assert_allclose(untold.predict(x[:9], True), told.predict(x[:9], True, y_var=0.09))


def test_intervals_mix_over_uneven_known_noise(rng):
    x, known = rng.uniform(0, 10, (5300, 1)), np.where(rng.uniform(size=5300) < 0.1, 1.0, 0.01)
    y = np.sin(x[:, 0]) + known**0.5 * rng.normal(size=5300)
    low, high = gp.GPRegressor().fit(x[:300], y[:300], known[:300]).predict_interval(x[300:], 0.5)
    assert np.mean((low < y[300:]) & (y[300:] < high)) == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("options", [{"solver": "sparse"}, *({"inference": m} for m in METHODS)], ids=str)
def test_known_noise_is_believed(options):
    x = np.linspace(0, 5, 6)[:, None]
    model = gp.GPRegressor(**options).fit(x, np.sin(x[:, 0]), y_var=1e-6)
    assert model.predict(x, True, latent=True)[1].max() < 0.002  # One reading alone gives 0.001.


def test_known_noise_is_not_believed_against_the_data():
    assert gp.GPRegressor().fit(X, Y, y_var=1e-6).hyperparameters_["noise_var"] == pytest.approx(0.09, rel=0.3)


@pytest.mark.parametrize(
    "options", [{}, {"solver": "sparse"}, {"solver": "neighbors"}, {"inference": "laplace"}], ids=str
)
def test_many_columns_of_noise_show_no_pattern(options, rng):
    rows, y = rng.normal(size=(50, 35)), rng.normal(size=50)
    model, fresh = gp.GPRegressor(**options).fit(rows, y), y.std() * rng.normal(size=2000)
    low, high = model.predict_interval(rng.normal(size=(2000, 35)))
    assert model.loo().rmse == pytest.approx(y.std(), rel=0.1)
    assert np.mean((low < fresh) & (fresh < high)) > 0.92
    assert "no pattern" in model.summary()


def test_two_columns_that_matter_are_still_found_among_many():
    rows, y = table(550, 35)
    assert rmse(gp.GPRegressor().fit(rows[:50], y[:50]).predict(rows[50:]), y[50:]) < 0.25


@pytest.mark.parametrize("solver", SOLVERS, ids=str)
@pytest.mark.parametrize("ratio", [10, 50])
def test_uneven_columns_warn_where_they_spoil_the_fit(ratio, solver):
    rows, y = table(150, 2)
    with pytest.warns(gp.GPFrameWarning, match="ard=True"):
        model = gp.GPRegressor(kernel_choice="RBF", solver=solver).fit(rows * [1, ratio], y)
    assert "ard=True" in model.summary()


def test_uneven_columns_do_not_warn_where_only_the_wide_one_matters(rng):
    rows = rng.normal(size=(150, 2))
    model = gp.GPRegressor(kernel_choice="RBF").fit(rows * [1000, 1], np.sin(rows[:, 0]) + 0.1 * rng.normal(size=150))
    assert model.loo().rmse < 0.13


def test_copies_do_not_pass_for_precision_under_a_plugin_likelihood(rng):
    class Positive(gp.Likelihood):
        concentration = gp.Hyper(2.0)

        def distribution(self, f):
            return torch.distributions.Gamma(self.concentration, self.concentration / f.exp())

    y = rng.gamma(10, np.exp(np.sin(X[:, 0])) / 10)
    model = gp.GPRegressor(likelihood=Positive()).fit(np.r_[X, X], np.r_[y, y.round(3)])
    assert model.likelihood_.concentration == pytest.approx(10, rel=0.4)
