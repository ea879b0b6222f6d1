"""The tested DeepSpeed releases and the installed versions, without importing torch or DeepSpeed."""

from __future__ import annotations

from functools import cache
from importlib import metadata

from packaging.version import Version

_PATCH_VERSIONS = {
    "0.14": range(6),
    "0.15": range(5),
    "0.16": range(10),
    "0.17": range(7),
    "0.18": range(10),
    "0.19": range(10),
    "0.20": (2, 3, 4),
}
TESTED_VERSIONS = tuple(Version(f"{minor}.{patch}") for minor, patches in _PATCH_VERSIONS.items() for patch in patches)
OLDEST_VERSION, NEWEST_VERSION = TESTED_VERSIONS[0], TESTED_VERSIONS[-1]


@cache
def get_installed_version(package: str = "deepspeed") -> Version | None:
    """Return the installed version of `package`, or None if it is not installed."""
    try:
        return Version(metadata.version(package))
    except metadata.PackageNotFoundError:
        return None


def is_in_range(version_range: str, version: Version | None) -> bool:
    """Return whether `version` is in `version_range`, which has the form `A`, `A-B` (inclusive) or `A+`."""
    if version is None:
        return False
    # A source build such as 0.16.4+abc123 is treated as its base release.
    release = Version(version.base_version)
    if version_range.endswith("+"):
        return release >= Version(version_range[:-1])
    first, _, last = version_range.partition("-")
    return Version(first) <= release <= Version(last or first)


def is_tested(version: Version | None) -> bool:
    return version is not None and Version(version.base_version) in TESTED_VERSIONS
