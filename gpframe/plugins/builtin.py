"""The plugin that offers the built-in kernels."""

from gpframe.kernels.base import Kernel
from gpframe.kernels.linear import Constant, Linear, RBFLinear
from gpframe.kernels.matern import Matern
from gpframe.kernels.periodic import Periodic
from gpframe.kernels.stationary import RBF, Cauchy, Laplace, MiniARD, RationalQuadratic
from gpframe.plugins.hookspecs import hookimpl


@hookimpl
def gpframe_kernels() -> list[type[Kernel]]:
    return [RBF, Matern, Cauchy, RationalQuadratic, Laplace, MiniARD, Periodic, Linear, RBFLinear, Constant]
