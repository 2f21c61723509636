"""All of LightGP's names, so that ``import gpframe.lightgp as gp`` stands in for ``import lightgp as gp``.

``Solver`` and the mean objects have LightGP's meanings here, and gpframe's own at the top of the package.
"""

from gpframe import __version__ as __version__
from gpframe.estimators.lightgp.choices import Backend, Solver
from gpframe.estimators.lightgp.means import ConstantMean, LinearMean, Mean, ZeroMean
from gpframe.estimators.lightgp.models import GPExact, GPSparse, GPSparseHyperparams
from gpframe.kernels.base import Kernel
from gpframe.kernels.compose import ProductKernel, Scale, SumKernel
from gpframe.kernels.linear import Linear
from gpframe.kernels.matern import Matern
from gpframe.kernels.periodic import Periodic
from gpframe.kernels.stationary import RBF

__all__ = [
    "RBF",
    "Backend",
    "ConstantMean",
    "GPExact",
    "GPSparse",
    "GPSparseHyperparams",
    "Kernel",
    "Linear",
    "LinearMean",
    "Matern",
    "Mean",
    "Periodic",
    "ProductKernel",
    "Scale",
    "Solver",
    "SumKernel",
    "ZeroMean",
]
