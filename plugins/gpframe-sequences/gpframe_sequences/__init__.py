"""Convolution kernels on strings, sequences and graphs."""

import gpframe as gp
from gpframe_sequences.convolution import Conv1dCauchy, Conv1dMatern, Conv1dRBF, GraphCauchy, GraphMatern, GraphRBF
from gpframe_sequences.two_layer import Conv1dTwoLayer

__all__ = ["Conv1dCauchy", "Conv1dMatern", "Conv1dRBF", "Conv1dTwoLayer", "GraphCauchy", "GraphMatern", "GraphRBF"]


@gp.hookimpl
def gpframe_kernels() -> list[type[gp.Kernel]]:
    return [Conv1dRBF, Conv1dMatern, Conv1dCauchy, Conv1dTwoLayer, GraphRBF, GraphMatern, GraphCauchy]
