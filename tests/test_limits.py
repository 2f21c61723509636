"""Memory limits, on mock trees that are laid out as Linux's control groups are."""

import numpy as np
import psutil
import pytest
import torch
from support import run_python

import gpframe as gp
from gpframe import devices, limits

MIB = 2**20
V2 = "30 24 0:26 {root} {top} rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1 = "40 36 0:36 {root} {top} rw - cgroup cgroup rw,memory"
JOB = {"memory.max": 300 * MIB, "memory.current": 250 * MIB, "memory.stat": f"anon 1\ninactive_file {50 * MIB}"}
OLD_JOB = {
    "memory.limit_in_bytes": 300 * MIB,
    "memory.usage_in_bytes": 250 * MIB,
    "memory.stat": f"inactive_file 0\ntotal_inactive_file {50 * MIB}",
}
OPEN = {"memory.max": "max", "memory.current": 0}


def mock_groups(folder, monkeypatch, membership, mount, root, groups):
    (folder / "cgroup").write_text(membership)
    (folder / "mountinfo").write_text(
        "1 0 8:1 / / rw - ext4 /dev/sda rw\n" + mount.format(root=root, top=folder / "fs")
    )
    for group, files in groups.items():
        (folder / "fs" / group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / "fs" / group / name).write_text(f"{content}\n")
    monkeypatch.setattr(limits, "_PROCESS", folder)


@pytest.mark.parametrize(
    ("membership", "mount", "root", "groups"),
    [
        ("0::/slurm/job/step", V2, "/", {"slurm/job": JOB, "slurm/job/step": OPEN, "other": {"memory.max": 1}}),
        ("0::/job/step", V2, "/", {"job": {**OPEN, "memory.max": 900 * MIB}, "job/step": JOB}),
        ("0::/job", V2, "/", {"job": {**OPEN, "memory.high": 100 * MIB}}),
        ("0::/", V2, "/", {".": JOB}),
        ("5:cpu:/other\n4:memory:/slurm/job/step\n0::/", V1, "/", {"slurm/job": OLD_JOB}),
        ("4:memory:/docker/abc/job", V1, "/docker/abc", {"job": OLD_JOB}),
    ],
    ids=["a parent", "its own", "throttled", "a container", "version 1", "version 1 in a container"],
)
def test_the_tightest_group_decides(tmp_path, monkeypatch, membership, mount, root, groups):
    mock_groups(tmp_path, monkeypatch, membership, mount, root, groups)
    assert devices.free_memory(torch.device("cpu")) == 100 * MIB
    with pytest.raises(gp.TooLargeError, match="0.1 GiB is free"):
        gp.GPRegressor(solver="exact").fit(np.arange(5000.0)[:, None], np.arange(5000.0))


def test_a_system_without_groups_has_the_machines_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_PROCESS", tmp_path)
    assert devices.free_memory(torch.device("cpu")) == pytest.approx(psutil.virtual_memory().available, rel=0.5)


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="this system has no such limit")
def test_a_limit_on_the_address_space_counts():
    code = """if True:
        import psutil
        from gpframe import limits
        process = psutil.Process()
        process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2**27,) * 2)
        print(min(limits.memory_left()))
    """
    assert int(run_python(code)) == pytest.approx(2**27, rel=0.1)
