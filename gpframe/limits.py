"""The limits that a container, a job scheduler or ulimit puts on memory. psutil sees only the whole machine."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

_PROCESS = Path("/proc/self")


@dataclass(frozen=True)
class _Names:
    """What a version of Linux's control groups calls its limits, its usage, and the page cache within the usage."""

    limits: tuple[str, ...]
    usage: str
    cache: tuple[str, ...]


# By the type of the file system. Past memory.high a process is not killed, but it is slowed almost to a stop.
_VERSIONS = {
    "cgroup2": _Names(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    "cgroup": _Names(("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def memory_left() -> Iterator[int]:
    """The bytes that are left under each limit on this process."""
    process = psutil.Process()
    own = process.memory_info()
    if hasattr(psutil, "RLIMIT_AS") and (most := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        yield most - own.vms
    for folder, names in _control_groups():
        for limit in (_read(folder / name) for name in names.limits):
            if limit.isdecimal():
                usage = _read(folder / names.usage)
                counts = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
                # The group's other processes count too. Its page cache does not, since it is given up on demand.
                cache = sum(int(counts.get(name, 0)) for name in names.cache)
                yield int(limit) - (int(usage) - cache if usage else own.rss)


def _control_groups() -> Iterator[tuple[Path, _Names]]:
    """The folders of this process's group and of all the groups around it, since each may set a limit."""
    paths = {}
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(_PROCESS / "mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        (root, top), (kind, *_, options) = mount.split()[3:5], system.split()
        if kind in paths and (kind == "cgroup2" or "memory" in options.split(",")):
            # A container mounts only its own part of the tree.
            inner = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else PurePosixPath()
            for group in (inner, *inner.parents):
                yield Path(top, group), _VERSIONS[kind]


def _read(path: Path) -> str:
    """Nothing, if this system has no such file or hides it."""
    try:
        return path.read_text("utf-8", "surrogateescape").strip()
    except OSError:
        return ""
