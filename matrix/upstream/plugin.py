"""The pytest plugin that replaces DeepSpeed's conftest.py: it selects, launches and records the tests."""

from __future__ import annotations

import functools
import inspect
import zlib
from collections import defaultdict
from collections.abc import Generator
from pathlib import Path

import pytest

import dscompat
from matrix.upstream import launcher, outcomes


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--record", type=Path, help="the file of outcomes; a test that it holds is not run again")
    parser.addoption("--cases", type=int, help="the maximum number of cases of one test function")
    parser.addoption("--patch-after", type=Path, help="apply the repairs, and run the tests that passed in this file")


def pytest_configure(config: pytest.Config) -> None:
    if config.option.patch_after:
        dscompat.patch()
    launcher.import_deepspeed()


def _sample_cases(items: list[pytest.Item], case_count: int) -> set[pytest.Item]:
    """Sample by a hash of the name, because every n-th case of a grid would repeat some parameters' values."""
    grids = defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        grids[item.nodeid.partition("[")[0]].append(item)
    return {item for grid in grids.values() for item in grid[:case_count]}


@pytest.hookimpl(tryfirst=True)  # before -k, so that it does not change which cases are kept
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    selected = {item.nodeid for item in _sample_cases(items, config.option.cases)}
    selected -= outcomes.read_outcomes(config.option.record).keys()
    if config.option.patch_after:
        bare = outcomes.read_outcomes(config.option.patch_after)
        selected &= {test for test, outcome in bare.items() if outcome.status == "passed"}
    items[:] = [item for item in items if item.nodeid in selected]


def _get_world_sizes(item: pytest.Function) -> list[int]:
    mark = item.get_closest_marker("world_size")
    sizes = mark.args[0] if mark else item.funcargs.get("world_size", getattr(item.cls, "world_size", 1))
    return list(sizes) if isinstance(sizes, list | tuple) else [int(str(sizes))]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool:
    item = pyfuncitem
    names = inspect.signature(item.obj).parameters
    test = functools.partial(item.obj, **{name: item.funcargs[name] for name in names if name in item.funcargs})
    sizes = [size for size in _get_world_sizes(item) if size <= launcher.MAX_WORLD_SIZE]
    if not sizes:
        pytest.skip(f"needs more than {launcher.MAX_WORLD_SIZE} ranks")
    for size in sizes:
        launcher.run_test(test, size, init_distributed=getattr(item.cls, "init_distributed", False))
    return True


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.when == "call" or (report.when == "setup" and not report.passed):
        outcomes.append_outcome(
            item.config.option.record, outcomes.Outcome(item.nodeid, report.outcome, report.longreprtext)
        )
    return report
