import numpy as np
import pytest
from gpframe_tanimoto import Tanimoto
from scipy.spatial.distance import cdist

import gpframe as gp

test_conformance = gp.testing.kernel_tests(Tanimoto)

BITS = np.random.default_rng(0).uniform(size=(200, 32)) < 0.3


def test_on_bits_it_is_one_less_the_jaccard_distance():
    np.testing.assert_allclose(Tanimoto().compute(BITS), 1 - cdist(BITS, BITS, "jaccard"))


def test_it_learns_a_property_and_refuses_negative_entries():
    y = BITS[:, :4].sum(1)
    model = gp.GPRegressor(kernel_choice="Tanimoto").fit(BITS[:150], y[:150])
    assert model.score(BITS[150:], y[150:]) > 0.8
    with pytest.raises(ValueError, match="row 0, column 0"):
        model.predict(-np.ones((1, 32)))
