from torch import Tensor

import gpframe as gp


class Multiquadric(gp.Radial):
    """k = σ² (1 + r²)^-decay: the inverse multiquadric."""

    decay = gp.Hyper(0.5)

    def profile(self, r2: Tensor) -> Tensor:
        return (1 + r2) ** -self.decay


@gp.hookimpl
def gpframe_kernels() -> list[type[gp.Kernel]]:
    return [Multiquadric]
