"""Tests that every case of `doctor --verify` matches plain PyTorch, and fails without the repairs that it lists."""

import dataclasses
import json

import pytest

from dscompat._adapter.verify import run
from dscompat._adapter.verify.cases import CASES
from tests import ranks
from tests.gradients import repairs


def run_case(case):
    present_faults = [
        fault for fault in case.faults if repairs.is_fault_present(fault) and repairs.has_multiple_cpu_ranks()
    ]
    outcomes = {
        "bare": run.run_on_native_engine(case, run.BASELINE_REPAIRS),
        "patched": run.run_on_native_engine(case, repairs.list_fault_ids(), "strict"),
        "engine": run.run_on_engine(case),
    }
    warnings = {}
    for fault in present_faults:
        with repairs.collect_check_warnings() as warnings[fault]:
            outcomes[fault] = run.run_on_native_engine(case, repairs.list_fault_ids_except(fault), "warn")
    return outcomes, warnings


@pytest.mark.ranks
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_weights_match_pytorch(case, record_property):
    outcomes, warnings = ranks.run(ranks.get_default_world_size(), run_case, case)
    record_property("outcomes", json.dumps({mode: dataclasses.asdict(outcome) for mode, outcome in outcomes.items()}))
    assert outcomes["patched"].right, outcomes
    assert outcomes["engine"].right, outcomes
    for fault in outcomes.keys() & set(case.faults):
        assert not outcomes[fault].right, f"the case does not reproduce {fault}: {outcomes}"
        assert outcomes[fault].crash or warnings[fault], f"the gradient check misses {fault}: {outcomes}"
