import numpy as np
import pytest
from gpframe_timeseries import ChangePoint, SpectralMixture

import gpframe as gp

ROUGH = [SpectralMixture([1, 3], [0.7, 5], components=2, rough=True), ChangePoint(start=-1, rough=True)]

test_conformance = gp.testing.kernel_tests(
    SpectralMixture([1, 3], [0.7, 5], components=2), ChangePoint(start=-1), *ROUGH
)

X = np.linspace(0, 20, 250)[:, None]
NOISE = 0.1 * np.random.default_rng(0).normal(size=250)


def test_two_cycles_are_found():
    y = np.sin(2 * np.pi * X[:, 0] / 1.3) + 0.5 * np.cos(2 * np.pi * X[:, 0] / 3.1) + NOISE
    model = gp.GPRegressor(kernel_choice="SpectralMixture(components=2)").fit(X, y)
    np.testing.assert_allclose(sorted(model.kernel_.period), [1.3, 3.1], rtol=0.02)


def test_a_change_of_pace_is_found():
    y = np.where(X[:, 0] < 13, np.sin(0.5 * X[:, 0]), np.sin(6 * X[:, 0])) + NOISE
    kernel = gp.GPRegressor(kernel_choice="ChangePoint(start=1990)").fit(X + 1990, y).kernel_
    assert kernel.delay == pytest.approx(13, abs=0.5)
    assert kernel.length_scale[0] > 4 * kernel.length_scale[1]


def test_more_than_one_column_is_refused():
    with pytest.raises(ValueError, match="one column"):
        SpectralMixture().compute(np.zeros((3, 2)))


@pytest.mark.parametrize("kernel", ROUGH, ids=lambda kernel: kernel.name())
def test_the_rough_kernels_are_exact_under_the_state_space_solver(kernel):
    gp.testing.check_solver("state_space", ["value", "gradient", "predictions"], kernel=kernel)


def test_the_smooth_kernels_are_refused_by_it():
    with pytest.raises(gp.InputError, match="SpectralMixture has no state-space form"):
        gp.GPRegressor(SpectralMixture(), solver="state_space").fit(X, NOISE)
