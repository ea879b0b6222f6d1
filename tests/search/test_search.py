import dataclasses

import pytest

from dscompat.shims.patching import registry
from tests import ranks
from tests.gradients import repairs
from tests.search import cases
from tests.search.learners import get_known_zero_keys
from tests.search.loop import compare_with_pytorch
from tests.tiers import mark_slow

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize("seed", [*range(20), *mark_slow(range(20, 200))])
@pytest.mark.parametrize("cell", [None, "0.16.3"])
def test_random_case_matches_pytorch(cell, seed, tmp_path):
    ranks.run(2, compare_with_pytorch, cases.generate_case(seed), tmp_path, cell=cell)


def test_every_zero_key_is_generated_or_excluded():
    assert ranks.run(2, get_known_zero_keys) - {"stage"} <= cases.ZERO_KEYS.keys() | cases.EXCLUDED_ZERO_KEYS


def shrink_unrepaired_case(directory):
    def has_wrong_weights(case):
        try:
            compare_with_pytorch(case, directory)
        except AssertionError as error:
            return "wrong weights" in str(error)
        return False

    events = ((0, 0, "evaluate"), (0, 0, "drop"), (1, 0, "idle"))
    case = cases.Case("patch", 2, {"reduce_scatter": False}, {}, events, updates=2, tied=True, optimizer="adam")
    with registry.restrict_repairs(repairs.list_fault_ids_except("zero-grad-ignored")):
        assert not has_wrong_weights(dataclasses.replace(case, events=()))
        return cases.shrink_case(case, has_wrong_weights)


def test_fault_is_detected_and_shrunk(tmp_path):
    assert ranks.run(2, shrink_unrepaired_case, tmp_path) == cases.Case(stage=2, events=((0, 0, "drop"),))
