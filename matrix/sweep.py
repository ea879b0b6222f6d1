"""Run the contract and gradient suites on each cell, and store the results in results.json."""

from __future__ import annotations

import hashlib
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from packaging.version import Version

from dscompat.shims.release import NEWEST_VERSION, OLDEST_VERSION, TESTED_VERSIONS
from matrix import environments, overlays

RESULTS = Path(__file__).parent / "results.json"
FORMAT_VERSION = 1
SUITES = ("tests/contract", "tests/gradients")
# A cell with this suffix runs on the oldest supported Python and torch, and any other on the running ones.
OLDEST_STACK = "+oldest"
ALL_CELLS = (
    *map(str, TESTED_VERSIONS),
    *(f"{release}{OLDEST_STACK}" for release in (OLDEST_VERSION, "0.16.3", NEWEST_VERSION)),
)
# The releases that CI tests in addition to the newest one.
DEFAULT_BOUNDARIES = {"0.14.5": SUITES}
# Both sides of each main boundary, for `python -m matrix boundaries --all`.
ALL_BOUNDARIES = DEFAULT_BOUNDARIES | dict.fromkeys(
    ("0.15.2", "0.15.4", "0.16.3", "0.16.4", "0.17.5", "0.17.6", "0.18.3"), SUITES
)
_IN_PROCESS_TESTS = "tests/contract/test_patch.py"
_PYTEST_TIMEOUT_SECONDS = 1200


def find_unknown_releases() -> list[str]:
    """Return the releases on the package index that TESTED_VERSIONS lacks."""
    command = [sys.executable, "-m", "pip", "index", "versions", "deepspeed"]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    versions = map(Version, re.findall(r"Available versions: (.*)", listing)[0].split(", "))
    return [
        str(version) for version in sorted(versions) if version >= OLDEST_VERSION and version not in TESTED_VERSIONS
    ]


def _compute_source_digest() -> str:
    """Hash the code that the suites exercise. A resumed sweep ignores results with another digest."""
    tests = (f"{directory}/*.py" for directory in (*SUITES, "tests/search"))
    patterns = ("shims/**/*.py", "dscompat/*.py", "dscompat/_*/*.py", *tests)
    files = sorted(path for pattern in patterns for path in overlays.ROOT.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


def _summarize_outcome(outcome: dict[str, Any]) -> Any:
    error = outcome["error"]
    return "crash" if error is None else "nan" if error == float("inf") else float(f"{error:.2g}")


def _summarize_reports(reports: list[Path]) -> dict[str, Any]:
    summary: dict[str, Any] = {"passed": 0, "failed": [], "cases": {}, "fails_unrepaired": []}
    for test in (test for report in reports for test in ElementTree.parse(report).iter("testcase")):
        if test.find("failure") is not None or test.find("error") is not None:
            summary["failed"].append(test.attrib["name"])
        elif test.find("skipped") is None:
            summary["passed"] += 1
        case_id = test.attrib["name"].partition("[")[2][:-1]
        for recorded_property in test.iter("property"):
            if recorded_property.attrib["name"] == "outcomes":
                outcomes = json.loads(recorded_property.attrib["value"])
                summary["cases"][case_id] = [
                    _summarize_outcome(outcomes[mode]) for mode in ("bare", "patched", "engine")
                ]
            else:
                summary["fails_unrepaired"].append(case_id)
    return summary


def _get_python(cell: str) -> str:
    return str(environments.create_oldest()) if cell.endswith(OLDEST_STACK) else sys.executable


def _read_versions(cell: str) -> dict[str, str]:
    code = "import importlib.metadata as m, platform; print(platform.python_version(), m.version('torch'))"
    output = subprocess.check_output([_get_python(cell), "-c", code], text=True)
    return dict(zip(("python", "torch"), output.split(), strict=True))


def _start_pytest(cell: str, *arguments: str) -> subprocess.Popen[bytes]:
    command = [_get_python(cell), "-m", "pytest", "-q", "--tb=short", "--show-capture=no", *arguments]
    # A plugin of the environment may belong to a package that the cell replaces.
    environment = overlays.build_environment(cell.removesuffix(OLDEST_STACK)) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # each process would compile DeepSpeed again
    return subprocess.Popen(command, cwd=overlays.ROOT, env=environment)


def run_pytest(cell: str, *invocations: Sequence[str]) -> int:
    """Run pytest concurrently with each of the argument lists `invocations`. Return the worst exit status."""
    print(f"== DeepSpeed {cell}", flush=True)
    with ExitStack() as stack:
        processes = [stack.enter_context(_start_pytest(cell, *arguments)) for arguments in invocations]
        for process in processes:
            stack.callback(process.kill)
        return max(abs(process.wait(_PYTEST_TIMEOUT_SECONDS)) for process in processes)


def split_suites(suites: Sequence[str]) -> list[list[str]]:
    """Return pytest's argument lists. The tests that start no ranks run concurrently, on the idle core."""
    if "tests/contract" not in suites:
        return [list(suites)]
    return [[*suites, f"--ignore={_IN_PROCESS_TESTS}"], [_IN_PROCESS_TESTS]]


def read_results() -> dict[str, Any]:
    return dict(json.loads(RESULTS.read_text())["cells"]) if RESULTS.exists() else {}


def _write_results(cells: dict[str, Any]) -> None:
    ordered = sorted(cells, key=lambda cell: (Version(cell.partition("+")[0]), cell))
    lines = ",\n".join(f"{json.dumps(cell)}: {json.dumps(cells[cell])}" for cell in ordered)
    header = f'"format_version": {FORMAT_VERSION}, "errors": ["bare", "patched", "engine"]'
    RESULTS.write_text(f'{{{header}, "cells": {{\n{lines}\n}}}}\n')


def run_sweep(cells: list[str]) -> bool:
    """Run the cells that have not passed with this code, Python and torch. Return whether all `cells` now pass."""
    source, results = _compute_source_digest(), read_results()
    for cell in cells:
        inputs = {"source": source, **_read_versions(cell)}
        if inputs.items() <= results.get(cell, {}).items() and not results[cell]["failed"]:
            continue
        with tempfile.TemporaryDirectory() as directory:
            invocations = [
                [*arguments, f"--junitxml={directory}/{index}.xml", "-o", "junit_family=xunit1"]
                for index, arguments in enumerate(split_suites(SUITES))
            ]
            status = run_pytest(cell, *invocations)
            results[cell] = inputs | _summarize_reports(sorted(Path(directory).iterdir()))
        if status and not results[cell]["failed"]:
            results[cell]["failed"] = [f"pytest exited with {status}"]
        _write_results(results)
    return not any(results[cell]["failed"] for cell in cells)
