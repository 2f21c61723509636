"""Covariance functions: the maths only."""

from gpframe.kernels import base, compose, stationary

base.BUILT_FROM.update(
    sum=compose.SumKernel, product=compose.ProductKernel, multiple=compose.Scale, part=stationary.RBF
)
