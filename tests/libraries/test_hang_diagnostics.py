"""Test that situations which would hang silently produce a message that names the cause."""

import os
import time
from logging import getLogger
from unittest import mock

import pytest
import torch.distributed as dist
import torch.utils.cpp_extension

import dscompat
from dscompat.shims import unwrapped_training
from dscompat.shims.patching import registry
from tests import ranks
from tests.contract import models as contract_models
from tests.gradients import repairs

pytestmark = pytest.mark.ranks


def train_with_delayed_rank():
    from dscompat.shims.repairs.parameters import rank_divergence

    module = contract_models.TinyLM()
    engine = unwrapped_training.initialize_engine(
        module, contract_models.build_config(3), optimizer=contract_models.create_sgd(module)
    )
    with (
        mock.patch.object(rank_divergence, "GATHER_TIMEOUT_SECONDS", 0.5),
        mock.patch.object(getLogger("dscompat"), "warning") as warn,
    ):
        time.sleep(3.5 * dist.get_rank())
        contract_models.train_step(engine)
    contract_models.assert_same_weights(engine, contract_models.build_reference_model(1))
    return [call.args[0] % call.args[1:] for call in warn.call_args_list]


def test_gather_timeout_logs_warning_and_training_continues():
    (message,) = ranks.run(2, train_with_delayed_rank)
    assert "rank 0 has waited" in message
    assert "synced_gpus=True" in message


def run_different_layer_per_rank():
    module = contract_models.TinyLM()
    with registry.restrict_repairs(repairs.list_fault_ids()):  # the gradient check would stop it a step earlier
        engine = unwrapped_training.initialize_engine(
            module, contract_models.build_config(3), optimizer=contract_models.create_sgd(module)
        )
        module.layers.forward = module.layers[dist.get_rank()].__call__
        contract_models.run_steps(engine, "raw")


def test_diverged_ranks_raise_distributed_error():
    with pytest.raises(pytest.fail.Exception, match=r"DistributedError: The ranks have run different .*leaf_modules"):
        ranks.run(2, run_different_layer_per_rank)


def build_with_stale_lock(directory):
    builder = registry.load_deepspeed().ops.op_builder.CPUAdamBuilder()
    lock = directory / str(dist.get_rank()) / builder.name / "lock"
    lock.parent.mkdir(parents=True)
    lock.touch()
    os.utime(lock, (0, 0))
    with mock.patch.dict(os.environ, TORCH_EXTENSIONS_DIR=str(lock.parents[1])):
        # Check that torch would wait for this lock file.
        assert torch.utils.cpp_extension._get_build_directory(builder.name, False) == str(lock.parent)
        if hasattr(torch.utils.cpp_extension, "FileBaton"):
            with pytest.raises(
                dscompat.DeepSpeedError, match=f"{lock} of a killed build would block this build. Delete it"
            ):
                builder.jit_load()
        else:  # this torch locks the file with flock, so a stale file does not block
            with mock.patch.multiple(torch.utils.cpp_extension, load=mock.DEFAULT, verify_ninja_availability=list):
                assert builder.jit_load() is torch.utils.cpp_extension.load.return_value
                builder._loaded_ops.clear()
    assert lock.exists()


def test_stale_build_lock_does_not_hang_jit_load(tmp_path):
    ranks.run(2, build_with_stale_lock, tmp_path)
