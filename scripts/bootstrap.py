"""Set up .venv using only the standard library, then train the example, run the tests, or lint."""

from __future__ import annotations

import argparse
import hashlib
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BIN_DIRECTORY = ROOT / ".venv" / "bin"
NEWEST_DEEPSPEED = "deepspeed==0.20.4"


def run_tool(tool: str, *arguments: str) -> None:
    environment = {
        **os.environ,
        "PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ.get('PATH', '')}",
        "DS_BUILD_OPS": "0",
    }
    # Containers often set it. Nothing is compiled at install, so every process would compile torch again.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    if status := subprocess.run([BIN_DIRECTORY / tool, *arguments], cwd=ROOT, env=environment).returncode:
        sys.exit(status)


def install_packages(*extra_arguments: str) -> None:
    if (
        not (BIN_DIRECTORY / "pip").exists()
        or not (ROOT / ".venv/lib" / f"python{sysconfig.get_python_version()}").exists()
    ):
        if (ROOT / ".venv").is_file():  # tox leaves a pointer to its own environment there
            (ROOT / ".venv").unlink()
        venv.create(ROOT / ".venv", clear=True, with_pip=True)
    requirement_bytes = b"".join(
        path.read_bytes() for path in (ROOT / "setup.cfg", *sorted(ROOT.glob("requirements/*")))
    )
    requested = repr((NEWEST_DEEPSPEED, extra_arguments))
    stamp = ROOT / ".venv" / f"installed-{hashlib.sha256(requirement_bytes + requested.encode()).hexdigest()[:12]}"
    if not stamp.exists():
        print("Installing into .venv, which takes a few minutes.", flush=True)
        # Most of what is installed is never imported, so compiling it ahead would only cost time.
        pinned = ("-c", "requirements/pins.txt", NEWEST_DEEPSPEED, "-e", ".[deepspeed,train]")
        run_tool("pip", "install", "-q", "--no-compile", "--disable-pip-version-check", *pinned, *extra_arguments)
        stamp.touch()


def train_example() -> None:
    install_packages()
    count_code = "from dscompat.cli.launch import count_accelerators; print(count_accelerators())"
    gpu_count = subprocess.run(
        [BIN_DIRECTORY / "python", "-c", count_code], capture_output=True, text=True, check=True
    ).stdout.strip()
    run_tool("dscompat", "train", "examples/dpo.yaml", "--nproc", "1" if gpu_count == "1" else "2")


def run_tests() -> None:
    install_packages("-r", "requirements/test.txt", "-r", "requirements/lint.txt")
    # The first tests leave a core idle.
    prepare_command = '"$0" -m matrix install; "$0" -m tests.devices'
    with subprocess.Popen(["sh", "-c", prepare_command, BIN_DIRECTORY / "python"], cwd=ROOT):
        run_tool("python", "-m", "pytest", "-q", "--tb=short", "--durations=10")
    run_tool("python", "-m", "matrix", "boundaries")


def run_linters() -> None:
    install_packages("-r", "requirements/test.txt", "-r", "requirements/lint.txt")
    run_tool("ruff", "check", ".")
    run_tool("ruff", "format", "--check", ".")
    run_tool("mypy")
    run_tool("lint-imports")


if __name__ == "__main__":
    tasks = {"example": train_example, "test": run_tests, "lint": run_linters}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    task = tasks[parser.parse_args().task]
    if sys.version_info < (3, 11):
        sys.exit("The pinned stack needs Python 3.11 or newer.")
    task()
