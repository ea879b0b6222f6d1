"""The peak memory usage of this process, and the free memory of its node."""

from __future__ import annotations

import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_CGROUP_ROOT = Path("/sys/fs/cgroup")
# The names of a cgroup's limit and usage files, by its controller list: "" in version 2, "memory" in version 1.
_CGROUP_FILES = {"": ("memory.max", "memory.current"), "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes")}


def get_peak_memory_bytes(device: torch.device) -> int:
    """Return the peak size of the tensors on an accelerator, or the process's peak resident size for a CPU."""
    if device.type != "cpu":
        return int(getattr(torch, device.type).max_memory_allocated(device))
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _get_free_cgroup_bytes(directory: Path, limit_file: str, usage_file: str) -> int:
    statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
    page_cache_bytes = int(statistics.get("total_inactive_file", statistics.get("inactive_file", 0)))
    return int((directory / limit_file).read_text()) - int((directory / usage_file).read_text()) + page_cache_bytes


def get_free_host_bytes() -> int:
    """Return the available host memory, within the cgroup limits of a SLURM job or a container."""
    free_byte_counts = [psutil.virtual_memory().available]
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        cgroup = Path(name.lstrip("/"))
        for group in (cgroup, *cgroup.parents) if controllers in _CGROUP_FILES else ():
            with suppress(OSError, ValueError):  # this cgroup has no limit
                free_byte_counts.append(
                    _get_free_cgroup_bytes(_CGROUP_ROOT / controllers / group, *_CGROUP_FILES[controllers])
                )
    return int(min(free_byte_counts))
