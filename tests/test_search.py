"""The search reaches the highest mode. References are a dense NumPy log joint and SciPy's optimisers."""

from dataclasses import dataclass, field

import numpy as np
import pyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats
from support import build, mauna_loa, rmse

import gpframe as gp
from gpframe.fitting import newton
from gpframe.fitting.trials import Trials
from gpframe.inference.base import Inference, Result
from gpframe.inference.learn import learn
from gpframe.model.points import Slope

# Box and Jenkins' monthly airline passengers, in thousands, from 1949 to 1958.
PASSENGERS = np.array(
    [
        [112, 118, 132, 129, 121, 135, 148, 148, 136, 119, 104, 118],
        [115, 126, 141, 135, 125, 149, 170, 170, 158, 133, 114, 140],
        [145, 150, 178, 163, 172, 178, 199, 199, 184, 162, 146, 166],
        [171, 180, 193, 181, 183, 218, 230, 242, 209, 191, 172, 194],
        [196, 196, 236, 235, 229, 243, 264, 272, 237, 211, 180, 201],
        [204, 188, 235, 227, 234, 264, 302, 293, 259, 229, 203, 229],
        [242, 233, 267, 269, 270, 315, 364, 347, 312, 274, 237, 278],
        [284, 277, 317, 313, 318, 374, 413, 405, 355, 306, 271, 306],
        [315, 301, 356, 348, 355, 422, 465, 467, 404, 347, 305, 336],
        [340, 318, 362, 348, 363, 435, 491, 505, 404, 359, 310, 337],
    ],
    dtype=float,
).ravel()
# The mean and standard deviation of each log's normal prior.
NORMALS = {"log_length_scale": (0.0, 1.5), "log_signal_var": (0.0, 1.5), "log_noise_var": (-2.5, 2.0)}
PRIORS = {name: dist.Normal(*moments) for name, moments in NORMALS.items()}


def branin(n, seed):
    X = stats.qmc.LatinHypercube(2, seed=seed).random(n) * 15 - [5, 0]
    a, b = X.T
    return X, (b - 5.1 * (a / 2 / np.pi) ** 2 + 5 * a / np.pi - 6) ** 2 + 10 * (1 - 1 / 8 / np.pi) * np.cos(a) + 10


def two_waves(seed, noise):
    rng = np.random.default_rng(seed)
    x = np.sort(rng.uniform(0, 10, 45))
    return x[:, None], np.sin(x / 2) + 0.4 * np.sin(5 * x) + noise * rng.normal(size=45)


def log_joint(logs, x, y):
    """Of an RBF with a zero mean under ``NORMALS``, but for a constant."""
    length, signal, noise = np.exp(logs)
    K = signal * np.exp(-0.5 * ((x - x.T) / length) ** 2) + noise * np.eye(len(y))
    centres, widths = np.transpose(list(NORMALS.values()))
    return -0.5 * (y @ np.linalg.solve(K, y) + np.linalg.slogdet(K)[1] + np.sum(((logs - centres) / widths) ** 2))


def reference_modes(x, y):
    """Where SciPy ends from a short length scale and from a long one, highest first."""
    starts = [(-1, -1, -4), (1, 0, -2)]
    ends = [optimize.minimize(lambda logs: -log_joint(logs, x, y), start, bounds=[(-9, 5)] * 3) for start in starts]
    return [end.x for end in sorted(ends, key=lambda end: end.fun)]


def fitted_logs(model):
    return np.log(np.hstack(list(model.hyperparameters_.values())))


@pytest.mark.parametrize("seed", [0, 3, 14, 17, 19])
def test_a_ripple_on_a_noise_free_function_is_not_taken_for_noise(seed):
    (X, y), (Xq, yq) = branin(50, seed), branin(300, 99)
    assert rmse(gp.GPRegressor(gp.RBF(ard=True)).fit(X, y).predict(Xq), yq) < 0.002 * yq.std()


@pytest.mark.parametrize("solver", [gp.Sparse(), gp.Neighbors(), gp.Features(512)], ids=str)
def test_the_ripple_is_found_under_every_solver(solver):
    (X, y), (Xq, yq) = branin(50, 0), branin(300, 99)
    assert rmse(gp.GPRegressor(gp.RBF(ard=True), solver=solver).fit(X, y).predict(Xq), yq) < 0.01 * yq.std()


@pytest.mark.parametrize("unit", [1, 12], ids=["months", "years"])
def test_a_sharp_season_on_a_trend_is_found(unit):
    model = gp.GPRegressor("RBF + Periodic").fit(np.arange(120.0)[:, None] / unit, PASSENGERS)
    assert model.hyperparameters_["periodic.period"] * unit == pytest.approx(12, rel=0.01)
    assert round(model.log_marginal_likelihood()) >= -485  # The next mode has -532.


def test_own_priors_reach_the_higher_of_two_modes():
    for seed in range(60):
        x, y = two_waves(seed, 0.15)
        found = fitted_logs(gp.GPRegressor(gp.RBF(), mean="zero", priors=PRIORS).fit(x, y))
        assert log_joint(found, x, y) > log_joint(reference_modes(x, y)[0], x, y) - 1, seed


def test_a_wide_prior_far_below_the_datas_scale_does_not_trap_the_search(rng):
    X = rng.uniform(0, 100, (80, 3))
    y = np.sin(X[:, 0] / 20) + X[:, 1] / 50
    model = gp.GPRegressor(priors={"length_scale": dist.LogNormal(0.0, 2.0)})
    assert rmse(model.fit(X[:50], y[:50] + 0.05 * rng.normal(size=50)).predict(X[50:]), y[50:]) < 0.1


@pytest.mark.parametrize(("n", "pace", "solver"), [(120, 30, "exact"), (330, 70, "exact"), (1000, 155, "sparse")])
def test_a_fast_wave_along_one_of_many_columns_is_found(n, pace, solver):
    X = np.random.default_rng(1).uniform(size=(n + 100, 6))
    y = np.sin(5 * X[:, -1]) + 0.2 * np.sin(pace * X[:, 0])
    # Taking the wave for noise would leave an error of 0.14.
    assert rmse(gp.GPRegressor(solver=solver).fit(X[:n], y[:n]).predict(X[n:]), y[n:]) < 0.07


def test_a_lone_periodic_kernel_can_follow_a_trend(rng):
    x = rng.uniform(size=120)
    y = np.exp(np.sin(30 * x)) + 8 * x
    model = gp.GPRegressor(gp.Periodic()).fit(x[:90, None], y[:90] + 0.1 * rng.normal(size=90))
    assert rmse(model.predict(x[90:]), y[90:]) < 0.3


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_a_rate_that_is_a_thousand_times_off_its_default_is_found(unit, rng):
    class Fading(gp.Kernel):
        rate = gp.Hyper(1.0)
        signal_var = gp.Hyper(1.0, "variance")

        def covariance(self, X1, X2):
            return self.signal_var * (-self.rate * X1).exp() @ (-self.rate * X2).exp().mT

    x = rng.uniform(0.1, 6, 60)
    model = gp.GPRegressor(Fading()).fit(unit * x[:, None], 10 * np.exp(-0.8 * x) + 0.1 * rng.normal(size=60))
    assert model.kernel_.rate * unit == pytest.approx(0.8, rel=0.05)


@dataclass(frozen=True)
class Recorder(Inference):
    name = "recorder"
    modes: list = field(default_factory=list)

    def run(self, mode, rng, tick):
        self.modes.extend([mode, *mode.others])
        return Result(mode.x)


@pytest.mark.parametrize("solver", [gp.Exact(), gp.Sparse(45), gp.Neighbors(44)], ids=str)
def test_the_inference_method_is_handed_both_modes(solver, rng):
    x, y = two_waves(2, 0.184)
    learn(build(gp.RBF(), x, y, solver, mean="zero", priors=PRIORS), recorder := Recorder(), rng, lambda _: None)
    expected = reference_modes(x, y)
    assert abs(expected[0][0] - expected[1][0]) > 1
    np.testing.assert_allclose([mode.x for mode in recorder.modes], expected, atol=0.1)


@settings(max_examples=20)
@given(st.tuples(*[st.floats(-3, 3)] * 3), st.sampled_from(["zero", "constant", "linear"]))
def test_a_rescaled_trial_has_the_value_of_a_fresh_evaluation(logs, mean):
    model = build(gp.RBF(), *two_waves(0, 0.2), mean=mean)
    trial = Trials(model, model).score(np.array(logs))
    assert trial.value == pytest.approx(model.at(trial.logs).value, abs=1e-6)
    assert trial.value >= model.at(np.array(logs)).value


def test_a_climb_is_given_up_only_if_it_cannot_beat_its_rival():
    class Hill:
        def __init__(self, x, need):
            self.x, self.value = x, -float(np.sum(x**4))

        def slope(self, rough):
            return Slope(-4 * self.x**3, np.diag(12 * self.x**2))

    box = np.array([-9.0]), np.array([9.0])
    hopeless, hopeful = (newton.maximize(Hill, np.array([3.0]), box, 1e-6, to_beat=rival) for rival in (50, -0.01))
    assert (hopeless.converged, hopeful.converged) == (False, True)
    assert hopeless.value < -0.01 < hopeful.value


def test_a_climb_does_not_crawl_when_the_offered_curvature_turns_far_too_high():
    class Bowl:
        def __init__(self, x, need):
            self.x, self.value = x, -float(np.sum(np.cosh(x)))

        def slope(self, rough):
            return Slope(-np.sinh(self.x), np.diag(np.cosh(self.x) + 1e5 * (abs(self.x).max() < 3)))

    end = newton.maximize(Bowl, np.array([4.0, -2.0]), (np.full(2, -9.0), np.full(2, 9.0)), 1e-6, max_steps=15)
    np.testing.assert_allclose(end.x, 0, atol=0.01)


def test_a_start_in_a_lower_mode_still_reaches_the_trend():
    kernel = "Scale(RBF(length_scale={})) + Scale(Periodic(period=1)) + Scale(RBF(length_scale=0.5))"
    short, long = (gp.GPRegressor(kernel.format(start)).fit(*mauna_loa()) for start in (10, 50))
    assert short.log_marginal_likelihood() == pytest.approx(long.log_marginal_likelihood(), abs=0.5)
    assert short.predict([[2011.5]]) == pytest.approx(392, abs=8)  # NOAA's annual mean for 2011 is about 392 ppm.
