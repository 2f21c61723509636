import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from scipy import optimize, stats
from support import GRID, Gneiting, Quadratic, rmse, table, wave

import gpframe as gp


def test_map_is_the_mode_in_log_space_with_priors_on_either_scale():
    x, y = wave(25)
    priors = {
        "length_scale": dist.Gamma(4.0, 2.0),
        "log_signal_var": dist.Normal(0.5, 1.0),
        "noise_var": torch.distributions.HalfNormal(0.25),
    }

    def loss(logs):
        length, signal, noise = np.exp(logs)
        K = signal * np.exp(-0.5 * (x - x.T) ** 2 / length**2) + noise * np.eye(25)
        prior = stats.gamma.logpdf(length, 4, scale=0.5) + stats.halfnorm.logpdf(noise, scale=0.25)
        return -(
            stats.multivariate_normal.logpdf(y, cov=K) + prior + logs[0] + logs[2] + stats.norm.logpdf(logs[1], 0.5)
        )

    expected = optimize.minimize(loss, [0, 0, -3], method="Nelder-Mead", options={"xatol": 1e-7, "fatol": 1e-10}).x
    model = gp.GPRegressor(gp.RBF(), priors=priors, mean="zero").fit(x, y)
    np.testing.assert_allclose(np.log(list(model.hyperparameters_.values())), expected, atol=2e-3)


def test_a_bounded_prior_holds_every_length_scale():
    model = gp.GPRegressor(priors={"length_scale": dist.Uniform(2.0, 3.0)}).fit(*table(60))
    lengths = model.hyperparameters_["length_scale"]
    assert lengths.shape == (5,)
    assert lengths.min() >= 2
    assert lengths.max() == pytest.approx(3)


def test_fixed_values_are_kept_exactly():
    model = gp.GPRegressor(gp.RBF(0.7) + gp.Linear(), fixed=["rbf.length_scale", "noise_var"], noise_var=0.1)
    values = model.fit(*wave()).hyperparameters_
    assert (values["rbf.length_scale"], values["noise_var"], model.kernel_.a.length_scale) == (0.7, 0.1, 0.7)
    assert values["rbf.signal_var"] != 1


def test_a_fixed_scale_leaves_the_units_to_its_base():
    x, y = wave()
    model = gp.GPRegressor(2.0 * gp.RBF(), fixed=["rbf.scale"]).fit(x, 1e9 * y)
    assert rmse(model.predict(GRID) / 1e9, np.sin(2 * GRID)) < 0.1


def test_known_noise_discounts_the_noisy_rows(rng):
    x, _ = wave(200)
    known = np.where(np.arange(200) % 2, 4.0, 0.01)
    model = gp.GPRegressor().fit(x, np.sin(2 * x[:, 0]) + rng.normal(size=200) * known**0.5, y_var=known)
    assert rmse(model.predict(GRID), np.sin(2 * GRID)) < 0.06
    assert model.hyperparameters_["noise_var"] < 0.01


def test_intervals_are_normal_quantiles_with_or_without_the_noise():
    model = gp.GPRegressor(gp.Matern(), inference="map").fit(*wave())
    (mean, observed), (_, latent) = (model.predict(GRID, return_std=True, latent=flag) for flag in (False, True))
    np.testing.assert_allclose(observed**2 - latent**2, model.hyperparameters_["noise_var"])
    np.testing.assert_allclose(model.predict_interval(GRID, 0.8), stats.norm.interval(0.8, mean, observed))
    np.testing.assert_allclose(model.predict_interval(GRID, latent=True), stats.norm.interval(0.95, mean, latent))


def test_a_linear_mean_extrapolates_its_trend():
    x, y = wave()
    assert gp.GPRegressor(mean="linear").fit(x, y + 100 * x[:, 0]).predict([20.0]) == pytest.approx(2000, rel=0.01)


def test_without_an_intercept_a_linear_kernel_passes_through_the_origin():
    x = np.linspace(1, 2, 20)
    fits = [gp.GPRegressor(kernel_choice="Linear", kernel_settings={"intercept": flag}) for flag in (True, False)]
    assert [model.fit(x[:, None], 5 + x).predict([0.0])[0] for model in fits] == pytest.approx([5, 0], abs=1e-3)


@pytest.mark.parametrize(
    "kernel", [Gneiting(ard=True), Quadratic() + gp.RBF(columns=0), gp.Laplace(ard=True)], ids=repr
)
def test_kernels_without_a_gradient_of_their_own_fit(kernel):
    (X, y), (Xq, yq) = table(350), table(200, seed=1)
    assert rmse(gp.GPRegressor(kernel).fit(X, y).predict(Xq), yq) < 0.15


@pytest.mark.parametrize("dtype", ["float64", torch.float32])
def test_every_device_and_dtype_fits_timestamps(device, dtype):
    x, y = wave(400)
    model = gp.GPRegressor(device=device, dtype=dtype).fit(x + 1.7e9, y + 1e8)
    assert rmse(model.predict(GRID + 1.7e9) - 1e8, np.sin(2 * GRID)) < 0.05


def test_lists_tensors_and_frames_give_one_answer():
    X, y = table(30, 2)
    expected = gp.GPRegressor().fit(X, y).predict(X)
    for convert in (np.ndarray.tolist, torch.tensor, pd.DataFrame, np.asfortranarray):
        with torch.inference_mode():
            np.testing.assert_allclose(gp.GPRegressor().fit(convert(X), convert(y)).predict(convert(X)), expected)


def test_the_summary_names_columns_and_fixed_values():
    X, y = table(30, 2)
    model = gp.GPRegressor(noise_var=0.25, fixed="noise_var").fit(pd.DataFrame(X, columns=["age", "dose"]), y)
    lines = [" ".join(line.split()) for line in model.summary().splitlines()]
    assert {"Kernel Matern52", "Inference auto (converged)", "noise_var 0.25 fixed"} <= set(lines)
    assert f"length_scale[dose] {model.kernel_.length_scale[1]:.5g} default" in lines


@pytest.mark.parametrize(("progress", "shown"), [(True, True), (False, False), ("auto", False)])
def test_a_quick_fit_shows_progress_only_if_asked(progress, shown, capsys):
    gp.GPRegressor(progress=progress).fit(*wave())
    assert ("Fitting" in capsys.readouterr().err) is shown


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_says_so():
    with pytest.raises(gp.DeviceError, match="no GPU.*device='cpu'"):
        gp.GPRegressor(device="cuda").fit(*wave())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "exakt"}, "solver 'exakt'. Did you mean 'exact'"),
        ({"inference": "mle"}, "inference 'mle'.*map"),
        ({"mean": "cubic"}, "mean 'cubic'.*linear"),
        ({"dtype": "float16"}, "dtype.*float32"),
        ({"device": "tpu"}, "device 'tpu'"),
        ({"progress": "yes"}, "progress"),
        ({"random_state": -1}, "random_state"),
        ({"noise_var": -1.0}, "noise_var must be positive"),
        ({"noise_var": [1.0, 2.0]}, "noise_var.*y_var"),
        ({"kernel": gp.RBF}, "kernel must be"),
        ({"kernel": gp.RBF(), "kernel_choice": "RBF"}, "not both"),
        ({"kernel": gp.RBF(), "kernel_settings": {"ard": True}}, "kernel_settings goes with"),
        ({"fixed": ["period"]}, "'period'.*length_scale, signal_var, noise_var"),
        ({"fixed": ["noise_var"]}, "noise_var is fixed but has no value"),
        ({"fixed": ["signal_var"], "priors": {"signal_var": dist.Gamma(1.0, 1.0)}}, "both fixed"),
        ({"priors": {"lengthscale": dist.Gamma(1.0, 1.0)}}, "'lengthscale'.*length_scale, signal_var"),
        ({"priors": {"length_scale": dist.Gamma(torch.ones(3), 1.0)}}, r"shape \(3,\).*signal_var"),
        ({"priors": {"length_scale": dist.Normal(0.0, 1.0)}}, "below zero.*log_length_scale.*signal_var"),
        ({"priors": {"length_scale": dist.Poisson(1.0)}}, "continuous"),
        ({"priors": {"length_scale": 1.0}}, "must be a Pyro or torch distribution"),
        (
            {"priors": {"noise_var": dist.Gamma(1.0, 1.0), "log_noise_var": dist.Normal(0.0, 1.0)}},
            "both scales",
        ),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(gp.InputError, match=message):
        gp.GPRegressor(**options).fit(*wave(10))


X, Y = table(10, 2)


def spoilt(array, index, value):
    array = array.astype(type(value) if isinstance(value, float) else object)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((spoilt(X, (7, 1), np.inf), Y), "X has inf in row 7, column 1"),
        ((X, spoilt(Y, [3, 4, 9], np.inf)), r"y has inf in row 3 \(and 2 more\)"),
        ((X, np.ma.masked_array(Y, np.arange(10) == 2)), "y has NaN in row 2"),
        ((pd.DataFrame(spoilt(X, (4, 0), "n/a"), columns=["a", "b"]), Y), "'n/a' in row 4, column 'a'"),
        ((X, Y[:9]), "X has 10 rows but y has 9"),
        ((X[:0], Y[:0]), "X has no rows"),
        ((X[:, 0], Y), r"flat.*reshape\(-1, 1\)"),
        ((X, X[..., None]), "y must hold one value a row"),
        ((X[None], Y), "X must have rows and columns"),
        (([[1, 2], [3]], [1, 2]), "X has rows of different lengths"),
        ((X, Y * 1j), "y must be real"),
        ((X, Y, -np.arange(10)), "y_var is negative in row 1"),
    ],
)
def test_bad_data_is_named_and_leaves_the_model_as_it_was(arguments, message):
    model = gp.GPRegressor().fit(X, Y)
    before = model.predict(X, return_std=True)
    with pytest.raises(gp.InputError, match=message):
        model.fit(*arguments)
    np.testing.assert_array_equal(model.predict(X, return_std=True), before)


def test_bad_queries_are_named():
    with pytest.raises(ValueError, match="not fitted"):
        gp.GPRegressor().predict(X)
    model = gp.GPRegressor().fit(X, Y)
    with pytest.raises(gp.InputError, match="X has 1 features.*expecting 2"):
        model.predict(X[:, :1])
    with pytest.raises(gp.InputError, match="X has inf in row 7"):
        model.predict(spoilt(X, (7, 1), np.inf))
    with pytest.raises(gp.InputError, match="level"):
        model.predict_interval(X, 95)
