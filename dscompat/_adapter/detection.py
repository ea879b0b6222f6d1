"""Detection of the installed DeepSpeed release and its known faults."""

from __future__ import annotations

from dataclasses import dataclass, fields

from packaging.version import Version

from dscompat.shims import release
from dscompat.shims.faults import table


@dataclass(frozen=True)
class Fault:
    """A known fault of one or more DeepSpeed releases.

    Attributes:
        id: The stable identifier, as `patch(skip_repairs=...)` accepts it.
        releases: The affected DeepSpeed releases, such as "0.14.0+".
        condition: The config or usage that triggers the fault.
        symptom: The error or incorrect result that the fault causes.
        repair: What dscompat does about the fault.
        repaired: Whether `patch` and `Engine` fix it.
    """

    id: str
    releases: str
    condition: str
    symptom: str
    repair: str
    repaired: bool


@dataclass(frozen=True)
class Stack:
    """The result of `detect`.

    Attributes:
        deepspeed: The installed DeepSpeed version, or None if DeepSpeed is not installed.
        tested: Whether that version is in the range that dscompat was tested on.
        faults: The known faults of that version.
    """

    deepspeed: Version | None
    tested: bool
    faults: tuple[Fault, ...]


def build_fault(row: table.FaultSpec) -> Fault:
    """Return the public fields of a row of the fault table."""
    return Fault(*(getattr(row, field.name) for field in fields(Fault)))


def detect() -> Stack:
    """Detect the installed DeepSpeed release and its faults, without importing DeepSpeed or torch.

    Returns:
        The version, whether it was tested, and its known faults.
    """
    version = release.get_installed_version()
    return Stack(version, release.is_tested(version), tuple(map(build_fault, table.get_installed_faults())))
