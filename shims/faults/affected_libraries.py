"""The installed libraries that are known to trigger a fault."""

from __future__ import annotations

from dscompat.shims.release import get_installed_version, is_in_range

# Fault id, library, version range of the library, version range of DeepSpeed.
_AFFECTED_LIBRARIES = (
    ("hooks-renamed", "trl", "0.8.2-0.15.2", "0.16.4+"),
    ("hooks-renamed", "trl", "1.20.0+", "0.14.0-0.16.3"),
    ("hooks-renumbered", "trl", "0.8.2-1.4.99", "0.14.0-0.19.1"),
    ("no-sync-asserts", "accelerate", "0-1.8.1", "0.16.0+"),
    ("scale-wrt-gas-ignored", "transformers", "4.50.0+", "0.18.3"),
)


def find_affected_libraries(fault_id: str) -> list[str]:
    """Return the name and version of each installed library that triggers the fault `fault_id`."""
    return [
        f"{library} {get_installed_version(library)}"
        for affected_id, library, library_range, deepspeed_range in _AFFECTED_LIBRARIES
        if affected_id == fault_id
        and is_in_range(library_range, get_installed_version(library))
        and is_in_range(deepspeed_range, get_installed_version())
    ]
