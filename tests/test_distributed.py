import subprocess
import sys

import numpy as np
import pytest
from support import table

import gpframe as gp

RANK = """
import os, sys, numpy as np, pandas as pd, torch, gpframe as gp
folder, rank, dies = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "True"
torch.set_num_threads(1)
torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
if dies and rank == 1:
    gp.solvers.basis.BasisPlan.total = lambda *_: os._exit(9)
for solver in (gp.Features(64), gp.Sparse(30)):
    model = gp.GPRegressor(solver=solver, distributed=True).fit(f"{folder}/X{rank}.npy", f"{folder}/y{rank}.npy")
    np.save(f"{folder}/{solver}{rank}", model.predict(np.eye(2), return_std=True))
shard, y = pd.DataFrame(np.load(f"{folder}/X{rank}.npy"), columns=["a", "b"]), np.load(f"{folder}/y{rank}.npy")
model.fit(shard[["b", "a"]] if rank else shard, y)
np.save(f"{folder}/named{rank}", model.predict(np.eye(2), return_std=True))
for odd in (shard.rename(columns={"b": "c"}), shard.to_numpy(), shard.assign(c=1.0), shard.assign(b="text")):
    try:
        model.fit(odd if rank else shard, y)
    except gp.InputError as error:
        print("Refused:", error, file=sys.stderr)
torch.distributed.destroy_process_group()
"""
X, Y = table(1200, 2)


def launch(folder, monkeypatch, dies):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    for rank, rows in enumerate([slice(350), slice(350, None)]):
        np.save(folder / f"X{rank}", X[rows])
        np.save(folder / f"y{rank}", Y[rows])
    commands = [
        [sys.executable, "-c", "import gpframe.solvers.basis" + RANK, folder, str(r), str(dies)] for r in (0, 1)
    ]
    ranks = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]
    try:
        return [(rank.communicate(timeout=120)[1], rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_two_ranks_give_the_single_process_fit_with_columns_matched_by_name(tmp_path, monkeypatch):
    for messages, status in launch(tmp_path, monkeypatch, dies=False):
        assert (status, messages.count("Refused:")) == (0, 4), messages
        assert "rank 0 has ['a', 'b'] and rank 1 ['a', 'c']" in messages
    for solver in (gp.Features(64), gp.Sparse(30)):
        expected = gp.GPRegressor(solver=solver).fit(X, Y).predict(np.eye(2), return_std=True)
        for rank in (0, 1):
            np.testing.assert_allclose(np.load(tmp_path / f"{solver}{rank}.npy"), expected, atol=1e-6, rtol=0)
    for rank in (0, 1):
        np.testing.assert_allclose(np.load(tmp_path / f"named{rank}.npy"), expected, atol=1e-6, rtol=0)


def test_a_rank_that_dies_ends_the_other_with_an_error(tmp_path, monkeypatch):
    (message, status), _ = launch(tmp_path, monkeypatch, dies=True)
    assert status != 0
    assert "Error" in message
    assert not list(tmp_path.glob("features*"))


def test_ranks_need_a_process_group_and_a_solver_that_streams():
    with pytest.raises(gp.InputError, match="init_process_group"):
        gp.GPRegressor(solver="sparse", distributed=True).fit(X, Y)
    with pytest.raises(gp.InputError, match="'features' or 'sparse'"):
        gp.GPRegressor(solver="exact", distributed=True).fit(X, Y)
