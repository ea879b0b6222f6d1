"""The directory in which the tests install other releases, stacks and environments."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parents[1]
CACHE = Path(os.environ.get("DSCOMPAT_MATRIX_CACHE", Path.home() / ".cache" / "dscompat"))


def get_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def create_once(name: str, create: Callable[[Path], object]) -> Path:
    """Return the cache's directory `name`. If it is missing, `create` fills a temporary path that is then renamed."""
    target = CACHE / name
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_name(f"{target.name}.lock")):  # `python -m matrix install` may run concurrently
        if not target.exists():
            temporary = target.with_name(f"{target.name}.partial")
            shutil.rmtree(temporary, ignore_errors=True)
            create(temporary)
            temporary.rename(target)
    return target


def install_packages(python: Path | str, *pip_arguments: str) -> None:
    """Install for the interpreter `python`, which needs no pip of its own."""
    # DeepSpeed 0.14.0 and 0.14.1 cannot be built for a CPU. The accelerator's name compiles nothing and binds nothing.
    environment = {**os.environ, "DS_ACCELERATOR": "cuda", "DS_BUILD_OPS": "0"}
    environment.pop("PYTHONPATH", None)  # pip would count the packages on it as installed
    command = [sys.executable, "-m", "pip", "--python", str(python), "install", "-q", "--no-compile", *pip_arguments]
    subprocess.run(command, check=True, env=environment)
