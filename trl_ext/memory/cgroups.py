"""The memory limit that Linux control groups set, as containers and Slurm use them. psutil sees only the host."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_LIMIT_FILES = {"cgroup": "memory.limit_in_bytes", "cgroup2": "memory.max"}


def cgroup_limit(root: Path = Path("/")) -> int | None:
    """Return the lowest limit of this process's group and of those above it. Slurm limits the job, not its task."""
    limits = []
    with suppress(OSError, ValueError):
        for file in _limit_files(root):
            with suppress(OSError, ValueError):  # a group without a limit has no file, or says "max"
                limits.append(int(file.read_text()))
    return min(limits, default=None)


def _limit_files(root: Path) -> Iterator[Path]:
    groups = {}
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (root / "proc/self/mountinfo").read_text().splitlines():
        mount, _, system = line.partition(" - ")
        if (kind := system.split(" ")[0]) not in groups:
            continue
        # A container may mount only its own part of the hierarchy.
        top, place = mount.split(" ")[3:5]
        own = groups[kind].relative_to(top) if groups[kind].is_relative_to(top) else PurePosixPath()
        for group in (own, *own.parents):
            yield root / place.lstrip("/") / group / _LIMIT_FILES[kind]
