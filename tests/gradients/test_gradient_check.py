"""Tests of the gradient check's schedule, modes and false positives. test_verify_cases.py runs it on real faults."""

import os
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dscompat
from dscompat.shims import unwrapped_training
from dscompat.shims.check import checker
from dscompat.shims.patching import registry
from dscompat.shims.release import get_installed_version, is_in_range
from tests import ranks
from tests.contract import models
from tests.gradients import repairs
from tests.gradients.scenarios_engines import create_native_engine


@contextmanager
def unset_check_variable():
    """Unset DSCOMPAT_CHECK, which conftest.py sets to strict for all tests, as `dscompat run --check strict` does."""
    with mock.patch.dict(os.environ):
        os.environ.pop("DSCOMPAT_CHECK", None)
        yield


def create_faulty_engine(initialize, stage):
    """Create an engine whose optimizer receives halved gradients, to simulate a fault of an unknown release."""
    model = models.TinyLM()
    optimizer = models.create_sgd(model)

    def halve_gradients(optimizer, *_):
        for group in optimizer.param_groups:
            for flat in group["params"]:
                flat.grad.mul_(0.5)

    optimizer.register_step_pre_hook(halve_gradients)
    return initialize(model, models.build_config(stage), optimizer=optimizer)


@ranks.on_ranks
def test_check_follows_mode_and_step_interval():
    with unset_check_variable(), mock.patch.object(checker, "STEP_INTERVAL", 6):
        with dscompat.patch(check="strict"):
            engine = create_faulty_engine(unwrapped_training.initialize_engine, 2)
        with pytest.raises(
            dscompat.TrainingError, match=r"step 1: .* 'embed\.weight' \(and 12 more\): its ratio .* is 0\.5,"
        ):
            models.train_step(engine)
        for mode, expected_steps in (("warn", [1, 2, 3, 6]), ("off", [])):
            engine = create_faulty_engine(
                lambda *args, mode=mode, **kwargs: dscompat.initialize(*args, **kwargs, check=mode), 3
            )
            with repairs.collect_check_warnings() as warnings:
                models.run_steps(engine, "engine", 7)
            steps = [int(warning.split("optimizer step ")[1][0]) for warning in warnings]
            assert steps == (expected_steps if dist.get_rank() == 0 else [])


@ranks.on_ranks
def test_check_reports_missing_update_and_changed_frozen_weight():
    engine = create_native_engine(models.build_config(3))
    disabled_update = mock.patch.object(sys.modules["torch.optim.sgd"], "sgd")
    with disabled_update, pytest.raises(dscompat.TrainingError, match=r"did not change 'embed\.weight'"):
        models.train_step(engine)
    with registry.restrict_repairs(repairs.list_fault_ids_except("frozen-weight-moves"), "strict"):
        engine = create_native_engine(
            models.build_config(2), optimizer=lambda model: torch.optim.AdamW(model.parameters(), 0.1)
        )
        engine.module.layers[1].up.bias.requires_grad_(False)
        with pytest.raises(dscompat.TrainingError, match=r"changed 'layers\.1\.up\.bias', which is frozen"):
            models.train_step(engine)


@ranks.on_ranks
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_check_allows_gradients_modified_by_user(stage):
    engine = create_native_engine(models.build_config(stage))
    weight, utils = engine.module.layers[0].base.weight, registry.load_deepspeed().utils
    weight.register_hook(lambda gradient: gradient * 3)
    models.train_step(engine)
    loss = models.compute_loss(engine)
    if stage == 0:
        torch.autograd.grad(models.compute_loss(engine.module), [weight])
    engine.backward(loss)
    engine.step()
    engine.backward(models.compute_loss(engine))
    if stage == 0:
        torch.nn.utils.clip_grad_value_(engine.parameters(), 1e-3)
    elif hasattr(utils, "safe_set_full_grad"):
        utils.safe_set_full_grad(weight, utils.safe_get_full_grad(weight) * 5)
    engine.step()
    assert engine.global_steps == 3


@ranks.on_ranks
def test_check_allows_functional_gradient_through_engine():
    if is_in_range("0.18.3-0.19.0", get_installed_version()):
        pytest.skip("the engine's hooks do not support torch.func")
    engine = create_native_engine(models.build_config(0), torch.nn.PReLU(init=0.25))
    gradient = torch.func.grad(lambda inputs: engine(inputs).sum())(torch.tensor([-1.0, 1.0], device=engine.device))
    assert gradient.tolist() == [0.25, 1.0]


@ranks.on_ranks
def test_patch_skips_listed_repairs_and_validates_arguments():
    def has_both_method_names():
        offload = registry.load_deepspeed().runtime.zero.parameter_offload.DeepSpeedZeRoOffload
        return hasattr(offload, "_register_hooks_recursively") and hasattr(offload, "_register_deepspeed_module")

    with dscompat.patch(skip_repairs=["hooks-renamed"]) as patch:
        assert "hooks-renamed" not in patch.applied and "hooks-renumbered" in patch.applied
        assert not has_both_method_names()
    assert has_both_method_names()
    with pytest.raises(dscompat.ConfigError, match="Did you mean 'hooks-renamed'"):
        dscompat.patch(skip_repairs=["hook-renamed"])
    with pytest.raises(dscompat.ConfigError, match="check must be one of warn, strict, off"):
        dscompat.patch(check=True)
