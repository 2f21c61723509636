"""One fit across processes or machines: ``torchrun --nproc-per-node 2 examples/sharded.py``."""

import os
from datetime import timedelta

import numpy as np
import torch.distributed

import gpframe as gp

under_torchrun = "RANK" in os.environ
if under_torchrun:
    torch.distributed.init_process_group("gloo", timeout=timedelta(minutes=10))
rank = int(os.environ.get("RANK", 0))

# Each rank has rows of its own. A path such as f"X-{rank}.npy" would be streamed from its disk.
rng = np.random.default_rng(rank)
X = rng.uniform(-3, 3, (100_000, 2))
y = np.sin(X[:, 0]) * X[:, 1] + rng.normal(0, 0.1, len(X))

model = gp.GPRegressor(solver=gp.Sparse(128), distributed=under_torchrun).fit(X, y)
if rank == 0:
    print(model.summary())
if under_torchrun:
    torch.distributed.destroy_process_group()
