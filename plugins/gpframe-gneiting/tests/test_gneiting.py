import numpy as np
import pytest
from gpframe_gneiting import Gneiting, PoweredExponential

import gpframe as gp

test_conformance = gp.testing.kernel_tests(Gneiting(), Gneiting(power=0.05, ard=True), PoweredExponential(power=2))


def test_values_follow_the_formulas():
    assert Gneiting(2.0, 3.0, tail=0.5, power=1).compute([0], [6]) == pytest.approx(3 / np.sqrt(4))
    assert PoweredExponential(power=0.5).compute([0], [4]) == pytest.approx(np.exp(-2))


def test_a_power_above_two_is_refused():
    with pytest.raises(ValueError, match="power"):
        gp.get_kernel("Gneiting", {"power": 2.5})
