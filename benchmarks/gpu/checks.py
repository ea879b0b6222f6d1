"""Run the tests of the GPU-only code paths, with a timeout."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from matrix.cache import ROOT

_TEST_PATHS = ("tests/gpu", "tests/rollout/test_vllm_limits.py")
_OUTCOMES = {"failure": "failed", "error": "failed", "skipped": "skipped"}


def run_checks(directory: Path, timeout: float, selection: str) -> dict[str, str]:
    """Return each test's outcome by its name. The tests use two NCCL ranks, also on one GPU."""
    report = directory / "checks.xml"
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-k", selection, *_TEST_PATHS]
    environment = {**os.environ, "DSCOMPAT_TEST_RANKS": "2"}
    outcomes = {}
    with subprocess.Popen(
        [*command, f"--junitxml={report}"], cwd=ROOT, env=environment, start_new_session=True
    ) as process:
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            outcomes["the other tests"] = f"failed: not reached in {timeout:.0f} s"
            process.send_signal(signal.SIGINT)  # pytest then writes a partial report
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if not report.exists():
        return {"all tests": "failed: pytest wrote no report"}
    for test in ElementTree.parse(report).iter("testcase"):
        problem = next((child for child in test if child.tag in _OUTCOMES), None)
        reason = "" if problem is None else problem.get("message", "").strip().rpartition("\n")[2][:200]
        if name := test.get("name"):
            outcomes[name] = "passed" if problem is None else f"{_OUTCOMES[problem.tag]}: {reason}"
    return outcomes
