import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process import kernels as sk
from support import GRID, METHODS, SOLVERS, build, differences, rmse, table, wave

import gpframe as gp
from gpframe.likelihoods.logistic import Logistic
from gpframe.solvers.base import Need

X, Y = table(80, 2)
RNG = np.random.default_rng(0)
OBSERVED = {
    (BINARY := Logistic()): (Y + 0.5 * RNG.normal(size=80) > 0).astype(float),
    Logistic(3): np.digitize(Y, [-0.4, 0.4]).astype(float),
    (COUNTS := gp.Poisson()): RNG.poisson(np.exp(1 + Y)).astype(float),
    gp.StudentT(): Y + 3 * (np.arange(80) % 16 == 0),
}
pytestmark = pytest.mark.filterwarnings("ignore:The (chains|normal approximation)|.* draws diverged")


def test_the_evidence_and_its_gradient_agree_with_scikit_learn():
    y = OBSERVED[BINARY]
    peer = GaussianProcessClassifier(sk.RBF([1.5, 0.8]) * 3.0, optimizer=None).fit(X, y)
    value, gradient = peer.log_marginal_likelihood(peer.kernel_.theta, eval_gradient=True)
    ours = gp.GPClassifier(gp.RBF([1.5, 0.8], 3.0), mean="zero", inference=None).fit(X, y)
    assert ours.log_marginal_likelihood() == pytest.approx(value, abs=1e-5)
    model = build(ours.kernel_, X, y, likelihood=Logistic(), mean="zero")
    found = model.at(x := model.space.given, Need.GRADIENT).slope().gradient - model.space.prior_gradient(x)
    np.testing.assert_allclose(found, gradient, atol=1e-5)


@pytest.mark.parametrize("solver", SOLVERS, ids=str)
@pytest.mark.parametrize("likelihood", OBSERVED, ids=repr)
def test_gradients_match_finite_differences(likelihood, solver):
    model = build(gp.Matern(ard=True), X, OBSERVED[likelihood], solver, likelihood=likelihood)
    expected = differences(lambda x: model.at(x).value, x := model.space.typical, 2e-3)
    np.testing.assert_allclose(model.at(x, Need.CURVATURE).slope().gradient, expected, atol=0.01, rtol=2e-3)


@pytest.mark.parametrize("solver", ["exact", "sparse", gp.Neighbors(num_predict=60)], ids=str)
@pytest.mark.parametrize("size", [5, 1e4])
def test_student_t_ignores_gross_outliers(solver, size, rng):
    x, y = wave(200)
    y[:10] += size * rng.choice([-1, 1], 10)
    robust, plain = (gp.GPRegressor(likelihood=name, solver=solver).fit(x, y) for name in ("student_t", "gaussian"))
    assert rmse(robust.predict(GRID), np.sin(2 * GRID)) < min(0.05, 0.5 * rmse(plain.predict(GRID), np.sin(2 * GRID)))


@pytest.mark.parametrize("level", [0.3, 20, 1e6])
def test_counts_are_predicted_on_their_own_scale(level, rng):
    x = wave(300)[0]
    model = gp.GPRegressor(likelihood="poisson").fit(x + 1.7e9, rng.poisson(level * np.exp(np.sin(2 * x[:, 0]))))
    rate, error = level * np.exp(np.sin(2 * GRID)), 0.005 + 0.35 / level**0.5
    assert rmse(model.predict(GRID + 1.7e9) / rate, 1) < error
    assert rmse(model.predict(GRID + 1.7e9, latent=True), np.log(rate)) < error
    assert model.loo().coverage > 0.9


@pytest.mark.filterwarnings("ignore:The counts are overdispersed")
@pytest.mark.parametrize("name", ["poisson", "student_t"])
def test_moments_and_intervals_match_simulated_observations(name, rng):
    model = gp.GPRegressor(likelihood=name, inference=METHODS[2]).fit(X[:30], OBSERVED[COUNTS][:30] * 5)
    f = model.sample(X[40:43], 60_000)
    noise = rng.choice(model.samples_["noise_var"][0], (60_000, 1)) if name == "student_t" else None
    y = rng.poisson(np.exp(f)) if noise is None else f + noise**0.5 * stats.t.rvs(4, size=f.shape, random_state=rng)
    np.testing.assert_allclose(model.predict(X[40:43], True), [y.mean(0), y.std(0)], rtol=0.06, atol=0.2)
    np.testing.assert_allclose(
        model.predict_interval(X[40:43], 0.9), np.quantile(y, [0.05, 0.95], 0), atol=1, rtol=0.04
    )


@pytest.mark.parametrize("solver", ["exact", gp.Sparse(60), gp.Features(128), "neighbors"], ids=str)
def test_probabilities_are_near_the_true_ones(solver, rng):
    def truth(rows):
        odds = np.exp(2 * np.column_stack([np.sin(2 * rows[:, 0]), rows[:, 1], -rows[:, 1]]))
        return odds / odds.sum(1, keepdims=True)

    rows, names = table(500, 2)[0], np.array(["ant", "bee", "cat"])
    labels = names[(truth(rows).cumsum(1) < rng.uniform(size=(500, 1))).sum(1)]
    model = gp.GPClassifier(solver=solver).fit(rows, labels)
    assert np.abs(model.predict_proba(X) - truth(X)).mean() < 0.06
    assert np.mean(model.predict(X) == names[truth(X).argmax(1)]) > 0.85
    assert model.loo().log_loss == pytest.approx(stats.entropy(truth(rows).T).mean(), abs=0.08)


@pytest.mark.parametrize("method", METHODS, ids=str)
@pytest.mark.parametrize("mean", ["constant", "linear"])
def test_separable_classes_give_finite_confident_probabilities(method, mean, device):
    x = np.r_[np.linspace(-3, -1, 15), np.linspace(1, 3, 15)][:, None]
    with torch.device("meta"):
        model = gp.GPClassifier(inference=method, mean=mean, device=device).fit(x, x[:, 0] > 0)
        low, high = model.predict_proba([[-2], [2]])[:, 1]
    assert 0 < low < 0.15 < 0.85 < high < 1
    assert "logistic" in model.summary()


def test_a_classifier_takes_updates_and_draws_itself():
    labels = np.where(Y > 0, "up", "down")
    model = gp.GPClassifier().fit(X[:15], labels[:15])
    before = model.score(X, labels)
    assert model.update(X[15:], labels[15:]).score(X, labels) > before
    assert len(model.plot("fit").axes[0].lines) == len(model.plot("calibration", X, labels).axes[0].lines) == 2
    with pytest.raises(gp.InputError, match="'sideways'"):
        model.update(X[:1], ["sideways"])


@pytest.mark.parametrize(
    ("estimator", "y", "message"),
    [
        (gp.GPClassifier(), ["a"] * 80, "only one class, 'a'"),
        (gp.GPClassifier(), Y, "continuous"),
        (gp.GPClassifier(), ["a", None] * 40, "row 1"),
        (gp.GPRegressor(likelihood="poisson"), [1, -1] * 40, "-1 in row 1"),
        (gp.GPRegressor(likelihood="poisson"), [1, 0.5] * 40, "0.5 in row 1"),
        (gp.GPRegressor(likelihood="poisson", noise_var=1.0), [1] * 80, "no noise_var"),
        (gp.GPRegressor(likelihood="student"), Y, "Did you mean 'student_t'"),
    ],
)
def test_impossible_observations_are_named(estimator, y, message):
    with pytest.raises(gp.InputError, match=message):
        estimator.fit(X, y)


@pytest.mark.parametrize("df", [2.1, 4, 300])
def test_student_t_quantiles_match_scipy_far_into_the_tails(df):
    likelihood, levels, (z, weights) = gp.StudentT(df), [1e-5, 0.025, 0.7], special.roots_hermitenorm(150)
    likelihood, stds = likelihood.bind(likelihood.flat_params()), np.array([1e-3, 0.3, 1.5])
    latent = gp.Moments(torch.ones(1, 3).double(), torch.tensor(stds**2)[None])
    for level, ends in zip(levels, likelihood.quantiles([likelihood], latent, levels).numpy(), strict=True):
        np.testing.assert_allclose(weights @ stats.t.cdf(ends - 1 - stds * z[:, None], df) / weights.sum(), level, 1e-4)


def many_classes(rows):
    rng, labels = np.random.default_rng(0), np.arange(rows) % 40
    return rng.normal(size=(40, 4))[labels] + 0.3 * rng.normal(size=(rows, 4)), labels


def test_classes_that_share_their_work_predict_nearly_as_if_each_were_fitted_alone(monkeypatch, tmp_path):
    (rows, labels), kernel = many_classes(300), gp.Matern(length_scale=3.0, signal_var=40.0)
    alone = gp.GPClassifier(kernel, inference=None).fit(rows[:240], labels[:240])
    expected, held_out = alone.predict_proba(rows[240:]), alone.loo().log_loss
    monkeypatch.setattr("gpframe.model.latent.classes._FEWEST_KEPT", 1)
    shared = gp.GPClassifier(kernel, inference=None).fit(rows[:240], labels[:240])
    assert sum(one.nbytes() for one in shared._fit.ensemble.members[0].posteriors) < 4.1 * 8 * 240**2
    found = shared.predict_proba(rows[240:])
    np.testing.assert_allclose(found, expected, atol=0.05)
    assert np.log(found / expected)[np.arange(60), labels[240:]].mean() > -0.01
    assert shared.loo().log_loss == pytest.approx(held_out, rel=0.05)
    shared.save(tmp_path / "model.gpf")
    np.testing.assert_allclose(gp.load(tmp_path / "model.gpf").predict_proba(rows[240:]), found, atol=1e-5)
    for _ in range(2):
        shared.predict_proba(point := torch.tensor(rows[240:241], requires_grad=True))[0, 0].backward()
    step = np.array([1e-5, 0, 0, 0])
    slope = np.diff(shared.predict_proba(rows[240] + [-step, step])[:, 0])[0] / 2e-5
    assert point.grad[0, 0].item() == pytest.approx(slope, rel=1e-3)


def test_hyperparameters_from_the_largest_classes_serve_them_all(monkeypatch):
    monkeypatch.setattr("gpframe.model.points._MOST_TUNING_CLASSES", 12)
    rows, labels = many_classes(600)
    rows = np.column_stack([rows, np.random.default_rng(1).normal(0, 3, 600)])
    model = gp.GPClassifier().fit(rows[:200], labels[:200])
    means = np.array([rows[:200, :4][labels[:200] == label].mean(0) for label in range(40)])
    nearest = np.square(rows[200:, None, :4] - means).sum(2).argmin(1)  # Nearly the best rule, without the idle column.
    assert model.score(rows[200:], labels[200:]) > np.mean(nearest == labels[200:]) - 0.06
