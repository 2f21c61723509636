"""Ordinary inputs that GP libraries often get wrong, with default settings."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from support import GRID, mauna_loa, rmse, table, wave

import gpframe as gp

CONFIGURATIONS = {
    "default": {},
    "features": {"solver": gp.Features(512)},
    "sparse": {"solver": "sparse"},
    "neighbors": {"solver": gp.Neighbors(20)},
    "laplace": {"inference": gp.LaplaceApproximation(draws=32)},
    "svi": {"inference": gp.SVI(draws=32)},
    "nuts": {"inference": gp.NUTS(draws=16, warmup=10, chains=2, max_tree_depth=3)},
}
# Runs this short are rightly called too short.
pytestmark = pytest.mark.filterwarnings("ignore:The (chains|normal approximation)|.* draws diverged")


@pytest.fixture(params=CONFIGURATIONS)
def regressor(request):
    return partial(gp.GPRegressor, **CONFIGURATIONS[request.param])


def assert_fits(mean, std, truth):
    assert rmse(mean, truth) < 0.1
    assert np.mean(np.abs(mean - truth) < 1.96 * std) > 0.8
    assert np.median(std) < 0.15


@pytest.mark.parametrize(
    ("x_scale", "x_shift", "y_scale", "y_shift"),
    [(86400, 1.7e9, 1, 0), (1e-6, 0, 1, 0), (1, 1.7e9, 1, 0), (1, 0, 1e4, 1e6), (1, 0, 1e-6, 0)],
)
def test_changing_units_changes_only_the_units_of_the_answer(regressor, x_scale, x_shift, y_scale, y_shift):
    x, y = wave()
    model = regressor().fit(x * x_scale + x_shift, y * y_scale + y_shift)
    mean, std = model.predict(GRID * x_scale + x_shift, return_std=True, latent=True)
    found = (mean - y_shift) / y_scale, std / y_scale
    assert_fits(*found, np.sin(2 * GRID))
    # A Markov chain amplifies rounding, and so agrees only to within its sampling error.
    tolerance = 1e-2 if "nuts" in model.summary() else 1e-5
    np.testing.assert_allclose(found, regressor().fit(x, y).predict(GRID, True, latent=True), atol=tolerance)


@pytest.mark.parametrize("choice", ["RBFLinear", "Linear + RBF", "Scale(RBF) * Cauchy", "RationalQuadratic"])
def test_other_kernels_fit_raw_units_too(choice):
    x, y = wave()
    model = gp.GPRegressor(kernel_choice=choice).fit(x + 1.7e9, 1e6 + 1e4 * (y + x[:, 0]))
    assert rmse((model.predict(GRID + 1.7e9) - 1e6) / 1e4, np.sin(2 * GRID) + GRID) < 0.1


def test_columns_in_different_units_fit_and_an_isotropic_kernel_warns(regressor):
    (X, y), Xq = table(150, 2), table(100, 2, seed=1)[0].clip(-2, 2)
    found = regressor().fit(X * [1, 1e4], y).predict(Xq * [1, 1e4], return_std=True, latent=True)
    assert_fits(*found, np.sin(Xq[:, 0]) + 0.5 * Xq[:, 1])
    with pytest.warns(gp.GPFrameWarning, match="ard=True"):
        assert np.ndim(gp.GPRegressor(gp.RBF()).fit(X * [1, 1e4], y).kernel_.length_scale) == 0


@pytest.mark.parametrize("level", [0.0, 0.1, -3e7])
def test_constant_y_is_predicted(regressor, level):
    mean, std = regressor().fit(wave(30)[0], np.full(30, level)).predict(GRID, return_std=True)
    np.testing.assert_allclose(mean, level, atol=1e-9)
    assert (std < 1e-2 * max(abs(level), 1)).all()


@pytest.mark.parametrize("mean", ["constant", "linear"])
def test_a_constant_column_does_no_harm(regressor, mean):
    x, y = wave()
    model = regressor(mean=mean).fit(np.column_stack([x, np.full(100, 0.1)]), y)
    assert_fits(*model.predict(np.column_stack([GRID, np.full(200, 0.1)]), True, latent=True), np.sin(2 * GRID))


@pytest.mark.parametrize("mean", ["constant", "linear"])
def test_one_row_gives_its_value_and_doubt_that_grows_with_distance(regressor, mean):
    found, std = regressor(mean=mean).fit([[2.0]], [5.0]).predict([2.0, 50.0], return_std=True)
    np.testing.assert_allclose(found, 5)
    assert 0 < std[0] < std[1] < 100


def test_repeated_rows_fit(regressor, rng):
    x = np.repeat(wave()[0], 5, 0)
    model = regressor().fit(x, np.sin(2 * x[:, 0]) + 0.1 * rng.normal(size=500))
    assert_fits(*model.predict(GRID, return_std=True, latent=True), np.sin(2 * GRID))


@pytest.mark.parametrize("kernel", [None, gp.RBF(), gp.Matern(0.5)], ids=repr)
def test_rows_repeated_with_their_y_fit(kernel):
    x, y = (np.repeat(column, 5, 0) for column in wave())
    assert rmse(gp.GPRegressor(kernel).fit(x, y).predict(GRID), np.sin(2 * GRID)) < 0.1


@pytest.mark.parametrize("kernel", [None, gp.RBF()], ids=repr)
def test_noise_free_data_is_interpolated(regressor, kernel):
    mean, std = regressor(kernel).fit(*wave(200, noise=0)).predict(GRID, return_std=True, latent=True)
    assert rmse(mean, np.sin(2 * GRID)) < 0.01
    assert (std >= 0).all()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "options",
    [
        {"likelihood": "student_t"},
        {"dtype": "float32"},
        {"dtype": "float32", "solver": "sparse"},
        {"dtype": "float32", "solver": gp.Features(512)},
    ],
    ids=str,
)
def test_rounding_on_noise_free_data_is_neither_an_error_nor_a_warning(options, seed):
    x = np.random.default_rng(seed).uniform(-3, 3, (200, 1))
    assert rmse(gp.GPRegressor(gp.RBF(), **options).fit(x, np.sin(2 * x[:, 0])).predict(GRID), np.sin(2 * GRID)) < 0.01


def test_a_fast_wave_is_not_taken_for_noise(regressor):
    model = regressor().fit(*wave(200, frequency=12))
    assert_fits(*model.predict(GRID, return_std=True, latent=True), np.sin(12 * GRID))


def test_structure_finer_than_a_subset_can_see_is_found():
    x, y = wave(1500, frequency=150)
    model = gp.GPRegressor().fit(x, y + 2 * np.sin(x[:, 0]))
    assert rmse(model.predict(GRID), np.sin(150 * GRID) + 2 * np.sin(GRID)) < 0.2


def test_mauna_loa_keeps_its_period_and_its_parts_their_roles():
    kernel = gp.Scale(gp.RBF(10.0)) + gp.Scale(gp.Periodic(period=1.0)) + gp.Scale(gp.RBF(0.5))
    values = gp.GPRegressor(kernel).fit(*mauna_loa()).hyperparameters_
    assert values["periodic.period"] == pytest.approx(1, rel=0.005)
    assert values["rbf.length_scale"] > 10 * values["rbf_2.length_scale"]


@pytest.mark.parametrize("period", [0.37, 7.0, 2.1e5])
@pytest.mark.parametrize("kernel", [gp.Periodic(), gp.RBF() + gp.Periodic()], ids=repr)
def test_a_period_that_was_not_given_is_found(kernel, period, rng):
    cycles = rng.uniform(0, 23, 200)
    y = 0.6 * np.sin(2 * np.pi * cycles) + np.cos(4 * np.pi * cycles) + 0.1 * rng.normal(size=200)
    values = (
        gp.GPRegressor(kernel).fit(cycles[:, None] * period, y + 0.3 * cycles * bool(kernel.parts)).hyperparameters_
    )
    assert values.get("period", values.get("periodic.period")) == pytest.approx(period, rel=0.005)


def test_a_given_period_yields_to_clear_evidence():
    model = gp.GPRegressor(gp.Periodic(period=1.0)).fit(*wave(frequency=9))
    assert model.kernel_.period == pytest.approx(2 * np.pi / 9, rel=0.01)


def test_a_distant_query_moves_no_other_and_gets_the_prior(regressor):
    (X, y), Xq = table(80), table(10, seed=1)[0]
    model = regressor(gp.RBF(), mean="zero", inference=regressor.keywords.get("inference", "map")).fit(X, y)
    mean, std = model.predict(np.vstack([Xq, np.full(5, 1e6)]), return_std=True, latent=True)
    np.testing.assert_allclose([mean[:-1], std[:-1]], model.predict(Xq, True, latent=True), atol=1e-8)
    assert (mean[-1], std[-1] ** 2) == pytest.approx((0, model.kernel_.signal_var), rel=0.4, abs=1e-9)


def test_a_column_of_y_is_not_broadcast():
    x, y = wave()
    np.testing.assert_array_equal(*(gp.GPRegressor().fit(x, v).predict(GRID) for v in (y, y[:, None])))


def test_frame_columns_are_matched_by_name(regressor):
    X, y = table(40, 3)
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    model = regressor().fit(frame, y)
    np.testing.assert_array_equal(model.predict(frame[["c", "a", "b"]]), model.predict(frame))
    with pytest.raises(gp.InputError, match=r"lacks the columns \['b'\]"):
        model.predict(frame.rename(columns={"b": "z"}))


def test_later_edits_do_not_reach_a_fitted_model(regressor):
    (x, y), kernel = wave(), gp.RBF()
    model = regressor(kernel).fit(x, y)
    before = model.predict(GRID, return_std=True)
    assert kernel.get_params() == [0, 0]
    x[:], y[:] = 0, 0
    kernel.set_params([3, 3])
    model.kernel_.set_params([3, 3])
    np.testing.assert_array_equal(model.predict(GRID, return_std=True), before)


def test_threads_are_independent_and_global_state_is_untouched(regressor):
    def state():
        legacy = np.random.get_state()[1].tobytes()  # noqa: NPY002
        return random.getstate(), legacy, torch.get_rng_state().tolist(), list(pyro.get_param_store().keys())

    def job(seed):
        return regressor(kernel).fit(*wave(40, seed=seed)).predict(GRID)

    kernel, before = gp.RBF(), state()
    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_allclose(list(pool.map(job, range(2))), [job(0), job(1)], atol=1e-9)
    assert state() == before


class Brittle(gp.RBF):
    """Cannot be factorised past a length scale that is a little above the best one for the wave."""

    def covariance(self, X1, X2):
        return super().covariance(X1, X2) * (1 if self.length_scale < 1.1 else torch.nan)

    def spectrum(self, rng, count, d):
        return (
            super().spectrum(rng, count, d)
            if self.length_scale < 1.1
            else gp.Spectrum(torch.zeros(count, d).double(), self.signal_var * torch.nan)
        )


@pytest.mark.filterwarnings("ignore::gpframe.GPFrameWarning")
def test_a_failed_factorisation_is_stepped_back_from(regressor):
    model = regressor(Brittle(0.3)).fit(*wave())
    assert rmse(model.predict(GRID), np.sin(2 * GRID)) < 0.1


def test_ties_that_rounding_explains_are_not_taken_for_copies(rng):
    x = np.repeat([0.0, 1.0, 2.0], 100)
    y = (rng.uniform(size=300) < 0.1 + 0.1 * x).astype(float)
    np.testing.assert_allclose(
        gp.GPRegressor().fit(x[:, None], y).predict([0, 1, 2]), y.reshape(3, -1).mean(1), atol=0.05
    )


def test_a_lone_periodic_kernel_keeps_its_period_on_a_trend():
    assert gp.GPRegressor(gp.Periodic(period=1.0)).fit(*mauna_loa()).kernel_.period == pytest.approx(1, rel=0.005)


def test_a_small_season_on_a_large_trend_is_not_taken_for_noise():
    # The season's standard deviation is 2 ppm, and the measurements' about 0.3.
    assert gp.GPRegressor().fit(*mauna_loa()).loo().rmse < 0.5
