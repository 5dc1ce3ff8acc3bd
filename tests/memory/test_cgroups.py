"""The limits of control groups, on folder trees laid out as the kernel's are."""

from pathlib import Path

import pytest

from trl_ext.core import Hardware
from trl_ext.memory import device, total_memory
from trl_ext.memory.cgroups import cgroup_limit

V1 = "40 36 0:36 {} /sys/fs/cgroup/memory rw,relatime shared:9 - cgroup cgroup rw,memory\n"
V2 = "30 24 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"
DISK = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
UNLIMITED = 9223372036854771712
JOB = "slurm/uid_7/job_1"
CASES = {
    "Slurm, v1": (
        f"5:cpu,cpuacct:/other\n4:memory:/{JOB}/step_0/task_0\n0::/\n",
        V1.format("/"),
        {
            "memory/memory.limit_in_bytes": UNLIMITED,
            f"memory/{JOB}/memory.limit_in_bytes": 4 << 30,
            f"memory/{JOB}/step_0/memory.limit_in_bytes": 5 << 30,
            f"memory/{JOB}/step_0/task_0/memory.limit_in_bytes": UNLIMITED,
            "memory/other/memory.limit_in_bytes": 1 << 30,
        },
        4 << 30,
    ),
    "Slurm, v2": (
        "0::/system.slice/job_1/step_0/user\n",
        V2.format("/"),
        {
            "system.slice/job_1/memory.max": 3 << 30,
            "system.slice/job_1/step_0/user/memory.max": "max",
            "system.slice/job_2/memory.max": 1 << 30,
        },
        3 << 30,
    ),
    "a container, v2": ("0::/\n", V2.format("/"), {"memory.max": 2 << 30}, 2 << 30),
    "a group in a container that mounts its own, v1": (
        "4:memory:/docker/abc/inner\n",
        V1.format("/docker/abc"),
        {"memory/memory.limit_in_bytes": 2 << 30, "memory/inner/memory.limit_in_bytes": 1 << 30},
        1 << 30,
    ),
    "no limit": ("0::/user.slice\n", V2.format("/"), {"user.slice/memory.max": "max"}, None),
}


def lay_out(groups, mounts, limits):
    files = {"proc/self/cgroup": groups, "proc/self/mountinfo": DISK + mounts}
    for name, text in (files | {f"sys/fs/cgroup/{name}": f"{limit}\n" for name, limit in limits.items()}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize("name", CASES)
def test_the_lowest_limit_above_the_process_applies(name):
    *tree, expected = CASES[name]
    lay_out(*tree)
    assert cgroup_limit(Path()) == expected


def test_a_system_without_control_groups_has_no_limit():
    assert cgroup_limit(Path()) is None


def test_the_ranks_share_the_groups_limit(monkeypatch):
    lay_out(*CASES["a container, v2"][:3])
    monkeypatch.setattr(device, "cgroup_limit", lambda: cgroup_limit(Path()))
    assert total_memory(Hardware("cpu", processes=2)) == 1 << 30
