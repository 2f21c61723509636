"""The plugin that offers the built-in kernels, likelihoods, means and solvers."""

from gpframe.kernels.base import Kernel
from gpframe.kernels.compose import ProductKernel, Scale, SumKernel
from gpframe.kernels.coregion import Coregion
from gpframe.kernels.coupled import Coupled, SameRow
from gpframe.kernels.derivatives import WithDerivatives
from gpframe.kernels.linear import Constant, Linear, RBFLinear, Trend
from gpframe.kernels.matern import Matern
from gpframe.kernels.oscillator import Oscillator
from gpframe.kernels.periodic import Periodic
from gpframe.kernels.season import Season
from gpframe.kernels.sphere import Sphere
from gpframe.kernels.stationary import RBF, Cauchy, Laplace, MiniARD, RationalQuadratic
from gpframe.kernels.timeseries import TimeSeries
from gpframe.kernels.unskewed import Unskewed
from gpframe.kernels.walks import DampedTrend, RandomWalk
from gpframe.kernels.white import White
from gpframe.likelihoods.base import Likelihood
from gpframe.likelihoods.flexible import Flexible
from gpframe.likelihoods.gaussian import Gaussian
from gpframe.likelihoods.grouped import GroupedGaussian
from gpframe.likelihoods.logistic import Logistic
from gpframe.likelihoods.negative_binomial import NegativeBinomial
from gpframe.likelihoods.poisson import Poisson
from gpframe.likelihoods.slopes import SlopeNoise
from gpframe.likelihoods.student_t import StudentT
from gpframe.means import ConstantMean, LinearMean, Mean, MeanWithDerivatives, PerOutput, ZeroMean
from gpframe.plugins.hookspecs import hookimpl
from gpframe.solvers.auto import Auto
from gpframe.solvers.base import Solver
from gpframe.solvers.exact import Exact
from gpframe.solvers.features import Features
from gpframe.solvers.kronecker import Kronecker
from gpframe.solvers.neighbors import Neighbors
from gpframe.solvers.sparse import Sparse
from gpframe.solvers.state_space.solver import StateSpace

#: The kernels that ``+`` and ``*`` build.
OPERATORS = (Scale, SumKernel, ProductKernel)
#: The built-ins whose names no plugin may take. Any other gives way to a plugin of its name, so that adding a built-in
#: never breaks a program or a model file that has such a plugin.
RESERVED = (
    *(RBF, Matern, Cauchy, RationalQuadratic, Laplace, MiniARD, Periodic, Linear, RBFLinear, Constant, *OPERATORS),
    *(Gaussian, StudentT, Poisson, Logistic, ZeroMean, ConstantMean, LinearMean),
    *(Auto, Exact, Features, Sparse, Neighbors),
)
#: What a fit builds for its own index columns. Model files name these classes, and users do not.
IN_FILES_ONLY = (
    Coupled,
    SameRow,
    PerOutput,
    GroupedGaussian,
    Kronecker,
    WithDerivatives,
    MeanWithDerivatives,
    SlopeNoise,
)


@hookimpl
def gpframe_kernels() -> list[type[Kernel]]:
    return [
        RBF,
        Matern,
        Cauchy,
        RationalQuadratic,
        Laplace,
        MiniARD,
        Periodic,
        Oscillator,
        Linear,
        RBFLinear,
        Trend,
        Unskewed,
        Constant,
        White,
        Coregion,
        Sphere,
        TimeSeries,
        RandomWalk,
        DampedTrend,
        Season,
        *OPERATORS,
    ]


@hookimpl
def gpframe_likelihoods() -> list[type[Likelihood]]:
    return [Gaussian, Flexible, StudentT, NegativeBinomial, Poisson, Logistic]


@hookimpl
def gpframe_means() -> list[type[Mean]]:
    return [ZeroMean, ConstantMean, LinearMean]


@hookimpl
def gpframe_solvers() -> list[type[Solver]]:
    return [Auto, Exact, Features, Sparse, Neighbors, StateSpace]
