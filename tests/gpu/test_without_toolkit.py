"""Test DeepSpeed under `patch()` on a GPU machine that has no CUDA toolkit."""

import os
import subprocess
import sys
import traceback
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import torch

from dscompat.shims import unwrapped_training
from dscompat.shims.patching import registry
from matrix import overlays
from tests import devices, ranks
from tests.contract import models as contract_models
from tests.contract.test_patch import IMPORT_WITHOUT_REPAIR, assert_doctor_explains
from tests.gradients import repairs
from tests.tiers import mark_slow

pytestmark = pytest.mark.gpu
OLD_RELEASE = "0.16.3"
# A CUDA runtime image has a CUDA_HOME without nvcc.
CUDA_HOMES = [None, *mark_slow(["/nonexistent"])]


@pytest.mark.parametrize("cuda_home", CUDA_HOMES)
def test_old_release_imports_without_toolkit(cuda_home):
    def run_import(fault_id):
        code = f"import torch.utils.cpp_extension as extension; extension.CUDA_HOME = {cuda_home!r}"
        command = devices.build_command(code + IMPORT_WITHOUT_REPAIR.format(fault_id=fault_id))
        environment = devices.build_environment(0, 1, ranks.find_free_port(), [overlays.install_release(OLD_RELEASE)])
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)

    repaired = run_import(None)
    assert repaired.returncode == 0, repaired.stderr
    assert_doctor_explains("import-needs-toolkit", run_import("import-needs-toolkit").stderr)


def train_with_config_adam(fault_id, cuda_home, build_directory, zero):
    """Assert that the weights equal plain PyTorch's, and return the traceback of the same run without the repair."""
    config = contract_models.build_config(2, **zero) | {
        "optimizer": {"type": "AdamW", "params": {"lr": 0.1, "eps": 1e-3}}
    }
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for ninja
    with (
        mock.patch.object(import_module("torch.utils.cpp_extension"), "CUDA_HOME", cuda_home),
        mock.patch.dict(os.environ, TORCH_EXTENSIONS_DIR=str(build_directory), PATH=path),
    ):
        with registry.restrict_repairs(repairs.list_fault_ids_except(fault_id)), pytest.raises(Exception) as failure:
            unwrapped_training.initialize_engine(contract_models.TinyLM(), config)
        engine = unwrapped_training.initialize_engine(contract_models.TinyLM(), config)
    expected = contract_models.build_reference_model()
    optimizer = torch.optim.AdamW(expected.parameters(), lr=0.1, eps=1e-3, weight_decay=0)
    for seed in range(2):
        contract_models.train_step(engine, seed)
        optimizer.zero_grad()
        contract_models.compute_loss(expected, seed).backward()
        optimizer.step()
    contract_models.assert_same_weights(engine, expected)
    return "".join(traceback.format_exception(failure.value))


@pytest.mark.parametrize("cuda_home", CUDA_HOMES)
@pytest.mark.parametrize("cell", [None, *mark_slow([OLD_RELEASE])])
def test_config_adam_trains_without_toolkit(cell, cuda_home, tmp_path):
    log = ranks.run(2, train_with_config_adam, "adam-needs-toolkit", cuda_home, tmp_path, {}, cell=cell)
    assert_doctor_explains("adam-needs-toolkit", log)


@pytest.mark.slow
@pytest.mark.parametrize("cuda_home", CUDA_HOMES)
def test_cpu_optimizer_compiles_and_trains_without_toolkit(cuda_home, tmp_path):
    offload = {"offload_optimizer": {"device": "cpu"}}
    log = ranks.run(2, train_with_config_adam, "cpu-op-needs-toolkit", cuda_home, tmp_path, offload, cell=OLD_RELEASE)
    assert_doctor_explains("cpu-op-needs-toolkit", log)
    ranks.close(2, OLD_RELEASE)  # DeepSpeed keeps the op loaded
