"""Tests that every scenario passes with its repair, and fails without it with the fault's symptom."""

import re
import traceback

import pytest
import torch.distributed as dist

from dscompat._adapter.verify.cases import CASES
from dscompat.shims.faults import table
from dscompat.shims.faults.error_patterns import ERROR_PATTERNS
from dscompat.shims.patching import registry
from tests import ranks
from tests.gradients import (  # noqa: F401
    repairs,
    scenarios_checkpoints,
    scenarios_engines,
    scenarios_loops,
    scenarios_optimizers,
    scenarios_schedulers,
    scenarios_weights,
)
from tests.gradients.repairs import SCENARIOS
from tests.gradients.test_startup_repairs import TESTED_WITHOUT_SCENARIO
from tests.libraries import TESTED_WITH_LIBRARIES

# The gradient check reports these when they are not repaired. test_verify_cases.py asserts that for its cases.
DETECTED_BY_CHECK = {
    "adagrad-replaced",
    "autocast-shared",
    "direct-write-lost",
    "edited-gradient-norm",
    "frozen-weight-moves",
    "fused-step-skipped",
    "gathered-write-lost",
    "nonfinite-without-norm",
    "predivide-not-undone",
    "zero-grad-ignored",
    "zero3-stale-bucket",
}
# Maps a fault to another whose repair also masks it, by gathering one parameter at a time or setting the missing count.
MASKED_BY = {"gather-mixed-dtypes": "gloo-gather-race", "wrapper-borrows-state": "abandoned-forward"}


def run_scenario(fault_id, directory):
    try:
        SCENARIOS[fault_id][0](directory)
    finally:  # reset DeepSpeed's globals, or unrepaired engines of later tests would use hpZ or autocast
        if autocast := getattr(registry.load_deepspeed().runtime, "torch_autocast", None):
            autocast.TORCH_AUTOCAST_INITIALIZED = False
        registry.load_deepspeed().utils.groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None


def run_repaired(fault_id, directory):
    with registry.restrict_repairs(repairs.list_fault_ids()):
        run_scenario(fault_id, directory)


def run_unrepaired(fault_id, directory):
    """Run the scenario without its repair. Return the traceback, or None if it passes."""
    if not (repairs.is_fault_present(fault_id) and repairs.has_multiple_cpu_ranks()):
        pytest.skip("this release or device does not have the fault")
    mode = "warn" if fault_id in DETECTED_BY_CHECK else "off"
    with (
        repairs.collect_check_warnings() as warnings,
        registry.restrict_repairs(set(repairs.list_fault_ids_except(fault_id)) - {MASKED_BY.get(fault_id)}, mode),
    ):
        try:
            run_scenario(fault_id, directory)
        except (Exception, pytest.fail.Exception):
            failure = traceback.format_exc()
            assert mode == "off" or warnings or dist.get_rank(), f"the gradient check misses {failure}"
            return failure
    return None


@pytest.mark.ranks
@pytest.mark.parametrize("fault_id", SCENARIOS)
def test_scenario_passes_repaired(fault_id, tmp_path):
    ranks.run(ranks.get_default_world_size(), run_repaired, fault_id, tmp_path)


@pytest.mark.ranks
@pytest.mark.parametrize("fault_id", SCENARIOS)
def test_scenario_fails_unrepaired(fault_id, tmp_path, record_property):
    failure = ranks.run(ranks.get_default_world_size(), run_unrepaired, fault_id, tmp_path)
    assert failure, "the scenario passes without the repair"
    # Match only the last frame and the error, because earlier frames quote the scenario's source.
    assert re.search(SCENARIOS[fault_id][1], failure.rpartition('\n  File "')[2]), failure
    patterns = [pattern for pattern in ERROR_PATTERNS if pattern.id == fault_id]
    if patterns and "deepspeed/" in failure.rpartition('\n  File "')[2].splitlines()[0]:
        assert any(patterns[0].matches(line, failure) for line in failure.splitlines()), f"doctor misses {failure}"
    record_property("bare", "fails")


def test_every_fault_has_a_test():
    case_faults = {fault for case in CASES for fault in case.faults}
    tested_faults = case_faults | TESTED_WITHOUT_SCENARIO | TESTED_WITH_LIBRARIES | set(SCENARIOS)
    assert {fault.id for fault in table.FAULTS} == tested_faults
