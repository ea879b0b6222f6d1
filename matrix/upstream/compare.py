"""Find the tests of a DeepSpeed checkout that pass only without the repairs."""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
import tempfile
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

from matrix import cache, overlays
from matrix.upstream import outcomes

SUITES = ("unit/runtime/zero", "unit/v1/zero", "unit/checkpoint", "unit/runtime/test_no_sync_ctxt.py")
# The behaviour that the repairs change intentionally: a pattern for `file::class::test`, and the reason.
EXPECTED_DIFFERENCES = {
    "*::TestNoSyncCtxt::test_zero_stage": "`no_sync` does not assert at stages 2 and 3",
    "*::TestNoSyncCtxt::test_engine_step": "`no_sync` allows a step inside",
    "*::TestNoSyncCtxt::test_reentry": "`no_sync` nests",
    "*::TestZero3ParamPartitioningBase::test_zero_grad": "a step after `zero_grad` does not use the dropped gradients",
    "*::TestCoalesceFailureModes::test_*no_sync*": "`no_sync` does not assert",
    "*::TestZero3CoordinatorCacheLifecycle::*": "each type of pass has a separate coordinator",
    "*::TestZeroFrozenParamNoGradInputAccumulation::*": "a small model stays gathered until the step",
    "*::TestHookAttributeDelegation::test": "a module is gathered for every backward, whatever its private counter",
    "*::TestSetZ3LeafModule::test_no_grad_input_error": "a leaf module trains although its inputs need no gradient",
}


def _get_bare_outcomes_path(cell: str, test_directory: Path) -> Path:
    """Return the cache file of bare outcomes. It stays valid until the tests or their launcher change."""
    files = [*sorted(test_directory.glob("unit/**/*.py")), Path(__file__).parent / "launcher.py"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]
    directory = cache.CACHE / "upstream"
    directory.mkdir(parents=True, exist_ok=True)
    return directory / f"{cell}-{digest}.jsonl"


def _run_pytest(cell: str, test_directory: Path, *options: str) -> None:
    environment = overlays.build_environment(cell)
    environment["PYTHONPATH"] += os.pathsep + str(test_directory)
    environment |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    # Without DeepSpeed's conftest.py, which would start its own launcher and import the checkout's package.
    command = [sys.executable, "-m", "pytest", "--noconftest", "-c", os.devnull, f"--rootdir={test_directory}"]
    command += ["-p", "matrix.upstream.plugin", "-p", "no:cacheprovider", "-p", "no:warnings"]
    command += ["-q", "--tb=no", "-rE", "--continue-on-collection-errors"]
    suites = [suite for suite in SUITES if (test_directory / suite).exists()]
    status = subprocess.run([*command, *options, *suites], cwd=test_directory, env=environment).returncode
    if status not in (0, 1, 5):  # passed, some failed, or none was left to run
        raise SystemExit(f"pytest exited with {status}.")


def _find_expected_difference(test: str) -> str | None:
    name = test.partition("[")[0]
    return next((reason for pattern, reason in EXPECTED_DIFFERENCES.items() if fnmatchcase(name, pattern)), None)


def compare_outcomes(cell: str, checkout: Path, keywords: str, case_count: int) -> bool:
    """Return whether every test that passes bare also passes patched, or is listed in EXPECTED_DIFFERENCES."""
    test_directory = checkout.resolve() / "tests"
    if not (test_directory / "unit").is_dir():
        raise SystemExit(f"{checkout} has no tests/unit. Clone DeepSpeed: its source package leaves the tests out.")
    bare_path = _get_bare_outcomes_path(cell, test_directory)
    selection = ("-k", keywords, f"--cases={case_count}")
    print(f"== DeepSpeed {cell}, bare", flush=True)
    _run_pytest(cell, test_directory, *selection, f"--record={bare_path}")
    print(f"== DeepSpeed {cell}, patched", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        patched_path = Path(directory) / "patched.jsonl"
        _run_pytest(cell, test_directory, *selection, f"--record={patched_path}", f"--patch-after={bare_path}")
        patched = outcomes.read_outcomes(patched_path)

    regressions = [outcome for outcome in patched.values() if outcome.status != "passed"]
    unexplained = [outcome for outcome in regressions if not _find_expected_difference(outcome.test)]
    for outcome in regressions:
        reason = _find_expected_difference(outcome.test)
        print(f"\n{outcome.test}")
        print(f"Deliberate: {reason}" if reason else outcome.text)
    counts = Counter(outcome.status for outcome in outcomes.read_outcomes(bare_path).values())
    print(f"\nBare, all on record: {counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped.")
    print(f"Patched: {len(patched)} ran, {len(regressions)} pass only bare, {len(unexplained)} of them unexplained.")
    return bool(patched) and not unexplained
