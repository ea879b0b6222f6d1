"""Installations that overlay the current environment through PYTHONPATH, so that all of them use one torch."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from dscompat.shims.release import NEWEST_VERSION
from matrix.cache import ROOT, create_once, get_digest, install_packages

STACKS = Path(__file__).parent / "stacks"
# The cells that the default tests use, in order of first use. Other cells are installed on demand.
DEFAULT_CELLS = f"""0.16.3 0.14.0 0.17.6 {NEWEST_VERSION} 0.15.4+trl-0.9.6 0.16.4 0.15.3+trl-0.13.0 0.15.2
    0.19.2+peft-0.15.0 0.14.5+transformers-4.57""".split()


def _install_overlay(name: str, *requirements: str) -> Path:
    return create_once(
        name, lambda target: install_packages(sys.executable, "--no-deps", "--target", str(target), *requirements)
    )


def install_release(version: str) -> Path:
    return _install_overlay(f"releases/{version}", f"deepspeed=={version}")


def install_stack(name: str) -> Path:
    pins = STACKS / f"{name}.txt"
    python = f"py{sys.version_info.major}{sys.version_info.minor}"
    return _install_overlay(f"stacks/{name}-{python}-{get_digest(pins.read_text())}", "-r", str(pins))


def build_environment(cell: str) -> dict[str, str]:
    """Return the environment variables of a cell: a release and its stacks, such as `0.16.3+trl-0.9.6`."""
    version, *stacks = cell.split("+")
    directories = [*map(install_stack, stacks), install_release(version), ROOT]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, directories))}
