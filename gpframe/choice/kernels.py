"""Choose the kernel: its smoothness, a log scale for skewed columns, a linear trend and a second scale."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import stats

from gpframe.choice.candidates import Candidate, Fitter
from gpframe.data.dataset import Data
from gpframe.kernels.base import Kernel
from gpframe.kernels.linear import Trend
from gpframe.kernels.matern import Matern
from gpframe.kernels.stationary import RBF
from gpframe.kernels.unskewed import Unskewed

K = lambda n, d: float(os.environ.get(n, d))
