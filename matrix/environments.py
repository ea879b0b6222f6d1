"""Virtual environments with another Python and torch than the running ones. They are created on first use."""

from __future__ import annotations

import configparser
import shutil
import subprocess
import sys
from pathlib import Path

from dscompat.shims.release import NEWEST_VERSION
from matrix.cache import ROOT, create_once, get_digest, install_packages

OLDEST_PYTHON = "python3.10"
SIMULATOR_PYTHON, _SIMULATOR_TORCH = "python3.11", "torch==2.13.0+cpu"


def _read_requirements(name: str) -> list[str]:
    lines = (ROOT / "requirements" / name).read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def find_python(name: str) -> str | None:
    """Return the executable of an interpreter such as `python3.10`. An inactive pyenv shim counts as missing."""
    if shutil.which(name) is None:
        return None
    result = subprocess.run([name, "-c", "import sys; print(sys.executable)"], capture_output=True, text=True)
    return None if result.returncode else result.stdout.strip()


def _create_environment(name: str, python_name: str, requirements: list[str]) -> Path:
    def create(directory: Path) -> None:
        python = find_python(python_name) or sys.exit(f"The environment '{name}' needs {python_name} on the PATH.")
        subprocess.run([python, "-m", "venv", "--without-pip", directory], check=True)
        install_packages(directory / "bin/python", *requirements)

    return create_once(f"environments/{name}-{get_digest(str(requirements))}", create) / "bin/python"


def create_oldest() -> Path:
    """Return the interpreter of the oldest supported Python and torch. The download is 2.7 GB."""
    requirements = [*_read_requirements("oldest.txt"), f"deepspeed=={NEWEST_VERSION}", "pip", "pytest", "setuptools"]
    return _create_environment("oldest", OLDEST_PYTHON, requirements)


def create_for_simulator() -> Path:
    """Return an interpreter with the pinned libraries and the build of torch that the simulated GPU supports."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    pins = [pin for pin in _read_requirements("pins.txt") if not pin.startswith("torch=")]
    requirements = [_SIMULATOR_TORCH, *pins, *setup["options.extras_require"]["train"].split()]
    return _create_environment("simulator", SIMULATOR_PYTHON, [*requirements, f"deepspeed=={NEWEST_VERSION}", "pytest"])
