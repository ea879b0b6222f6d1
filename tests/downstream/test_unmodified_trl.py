"""Test that each reported scenario fails unpatched, and under `patch()` matches a release without the fault."""

import contextlib
import io

import pytest
import torch

from dscompat.shims.release import NEWEST_VERSION
from tests import ranks
from tests.downstream import old_trl
from tests.tiers import mark_slow

pytestmark = pytest.mark.ranks

PPO_TRL, KTO_TRL = "+trl-0.9.6", "+trl-0.13.0"


def run_patched(scenario, *args, **kwargs):
    import dscompat

    with dscompat.patch():
        return scenario(*args, **kwargs)


def run_unpatched(scenario, *args, **kwargs):
    """Return the result and stdout, or None and the error. Apply only the repairs that any CPU run needs."""
    from dscompat._adapter.verify.run import BASELINE_REPAIRS
    from dscompat.shims.patching import registry

    with (
        registry.restrict_repairs((*BASELINE_REPAIRS, "empty-group-dropped")),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
    ):
        try:
            return scenario(*args, **kwargs), stdout.getvalue()
        except Exception as error:
            return None, str(error)


def assert_same_trained_weights(actual, expected):
    assert max(weight.abs().max() for weight in actual.values()) > 1e-4
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)


# The scenario and its options, a cell on which it fails and one on which it does not, and the error's text.
REPORTS = {
    "no_sync": (
        old_trl.train_ppo,
        {"accumulation": 4},
        "0.16.3" + PPO_TRL,
        "0.15.4" + PPO_TRL,
        "no_sync context manager is incompatible",
    ),
    "inflight params": (
        old_trl.train_and_evaluate_kto,
        {},
        "0.15.2" + KTO_TRL,
        "0.15.3" + KTO_TRL,
        "still have inflight params",
    ),
    "hooks not yet renamed": (old_trl.train_grpo, {}, "0.16.3", "0.16.4", "no attribute '_register_deepspeed_module'"),
    "renamed hooks": (
        old_trl.train_ppo,
        {},
        "0.16.4" + PPO_TRL,
        "0.16.3" + PPO_TRL,
        "no attribute '_register_hooks_recursively'",
    ),
    "trace cache": (old_trl.train_dpo, {}, "0.16.3" + KTO_TRL, "0.15.3" + KTO_TRL, "Invalidate trace cache @ step"),
}


@pytest.mark.parametrize("name", [*list(REPORTS)[:1], *mark_slow(list(REPORTS)[1:])])
def test_patch_fixes_reported_failure(name, models, tmp_path):
    scenario, options, faulty_cell, reference_cell, error_text = REPORTS[name]
    expected, output = ranks.run(2, run_unpatched, scenario, models(), tmp_path, **options, cell=reference_cell)
    assert expected, output
    weights, counts = ranks.run(2, run_patched, scenario, models(), tmp_path, **options, cell=faulty_cell)
    assert_same_trained_weights(weights, expected[0])
    if scenario is old_trl.train_dpo:
        assert counts["invalidations"] == 0
        assert counts["gathered"] <= expected[1]["gathered"]
    assert error_text in ranks.run(2, run_unpatched, scenario, models(), tmp_path, **options, cell=faulty_cell)[1]
    ranks.close(2, faulty_cell)  # a crash leaves DeepSpeed's process-wide state behind


@pytest.mark.slow
@pytest.mark.parametrize("release", [str(NEWEST_VERSION), "0.16.3", "0.18.9"])
def test_patch_fixes_ppo_with_one_epoch(release, models, tmp_path):
    """Use stage 2 as the oracle, because no unpatched release runs this at stage 3."""
    expected, output = ranks.run(
        2, run_unpatched, old_trl.train_ppo, models(), tmp_path, epochs=1, stage=2, cell="0.15.3" + PPO_TRL
    )
    weights, _ = ranks.run(2, run_patched, old_trl.train_ppo, models(), tmp_path, epochs=1, cell=release + PPO_TRL)
    assert expected, output
    assert_same_trained_weights(weights, expected[0])
    error_text = "pop from an empty deque" if release == "0.16.3" else "no attribute '_register_hooks_recursively'"
    assert (
        error_text
        in ranks.run(2, run_unpatched, old_trl.train_ppo, models(), tmp_path, epochs=1, cell=release + PPO_TRL)[1]
    )
    ranks.close(2, release + PPO_TRL)


@pytest.mark.slow
@pytest.mark.parametrize("cell", [str(NEWEST_VERSION) + KTO_TRL, str(NEWEST_VERSION)])
def test_dpo_keeps_trace_cache_on_newest_release(cell, models, tmp_path):
    expected, _ = ranks.run(
        2, run_unpatched, old_trl.train_dpo, models(), tmp_path, cell=cell.replace(str(NEWEST_VERSION), "0.15.3")
    )
    weights, counts = ranks.run(2, run_patched, old_trl.train_dpo, models(), tmp_path, cell=cell)
    assert_same_trained_weights(weights, expected[0])
    assert counts["invalidations"] == 0
    assert counts["gathered"] <= expected[1]["gathered"]
