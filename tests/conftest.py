import contextlib
import os
import subprocess
import tempfile
from multiprocessing.process import BaseProcess
from pathlib import Path
from unittest import mock

import pytest

from dscompat.shims.patching import registry
from tests import devices, ranks

pytest.register_assert_rewrite("tests.rollout.with_vllm")

_cache = tempfile.TemporaryDirectory(prefix="dscompat-tokens-")
os.environ.update(DSCOMPAT_CACHE=_cache.name, HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="offline")
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # only ranks use a GPU, and only if `devices` selects it
os.environ.setdefault("DSCOMPAT_CHECK", "strict")  # so a false alarm of the gradient check fails any test
registry.repair_next_import()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


@pytest.hookimpl(tryfirst=True)  # before -m selects by marker
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker("ranks")
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@contextlib.contextmanager
def _forbid_processes():
    """Fail a test that starts ranks or another Python, which takes seconds to import torch."""

    def fail_test(*args, **kwargs):
        pytest.fail("This test starts ranks or another Python, so it needs the marker `ranks`.")

    class Popen(subprocess.Popen):
        def __init__(self, args, *other_args, **kwargs):
            if not isinstance(args, str) and Path(args[0]).name.startswith("python"):
                fail_test()
            super().__init__(args, *other_args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranks.Pool, "__init__", fail_test)
        patch.setattr(ranks.Pool, "run_task", fail_test)
        patch.setattr(BaseProcess, "start", fail_test)
        patch.setattr(subprocess, "Popen", Popen)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with contextlib.ExitStack() as stack:
        if item.get_closest_marker("gpu"):
            stack.enter_context(mock.patch.dict(os.environ, DSCOMPAT_TEST_DEVICE="gpu"))
        if not item.get_closest_marker("ranks"):
            stack.enter_context(_forbid_processes())
        return (yield)


def pytest_runtest_setup(item):
    uses_gpu = item.get_closest_marker("ranks") and devices.get_selected() == "gpu"
    if uses_gpu and (problem := devices.find_gpu_problem()):
        pytest.skip(problem)
    if any(marker.kwargs.get("real") for marker in item.iter_markers("gpu")) and devices.uses_simulator():
        pytest.skip("the simulated GPU cannot run it")


@pytest.fixture(scope="session", autouse=True)
def _stop_ranks():
    yield
    ranks.close_all()
    _cache.cleanup()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from tests.tiny import ModelFactory

    return ModelFactory(tmp_path_factory.mktemp("models"))
