import os

import matplotlib
import numpy as np
import pytest
import threadpoolctl
import torch
from hypothesis import settings

if "PYTEST_XDIST_WORKER" in os.environ:  # Workers whose threads share cores would wait on each other.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1)
matplotlib.use("agg")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded_torch():
    """Pyro's own samplers draw from torch's global generator."""
    torch.manual_seed(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return request.param
