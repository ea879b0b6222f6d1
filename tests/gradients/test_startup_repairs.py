"""Tests of the repairs for startup on a CPU, and of the repairs that select a safe setting."""

import os
import shutil
import subprocess
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dscompat
from dscompat._support import log
from dscompat.shims import distributed, unwrapped_training
from dscompat.shims.patching import registry
from dscompat.shims.release import get_installed_version, is_in_range
from tests.contract import models
from tests.gradients import repairs
from tests.gradients.scenarios_engines import create_native_engine
from tests.ranks import on_ranks

TESTED_WITHOUT_SCENARIO = {
    *("import-removed-names", "import-torchscript", "import-deferred-annotations"),  # in tests/contract/test_patch.py
    *("import-needs-toolkit", "adam-needs-toolkit", "cpu-op-needs-toolkit"),  # in tests/gpu/test_without_toolkit.py
    "op-cpp-standard",
    "cpu-needs-intel",
    "cpu-needs-numactl",
    "cpu-compiles-at-start",
    "overlap-race",
    "fused-adam-overflows",
    "zero3-wrong-stream",
    "sequence-parallel-averaged",
}


def observe_with_and_without_repair(fault_id, observe):
    """Return the results of `observe` with and without the repair. The second is the exception, if it raises one."""
    if not repairs.is_fault_present(fault_id):
        pytest.skip("this release or device does not have the fault")
    with registry.restrict_repairs(repairs.list_fault_ids_except(fault_id)):
        try:
            unrepaired = observe()
        except Exception as error:
            unrepaired = error
    return observe(), unrepaired


@on_ranks
def test_modules_with_import_repairs_work():
    if not any(map(repairs.is_fault_present, ("import-torchscript", "import-deferred-annotations"))):
        pytest.skip("the installed versions do not have the faults")
    if find_spec("deepspeed.sequence.fpdt_layer"):
        import_module("deepspeed.sequence.fpdt_layer")  # `import deepspeed` does not import it
    assert hasattr(torch.jit, "script") != repairs.is_fault_present("import-torchscript")
    assert import_module("deepspeed.moe.sharded_moe")._top_idx(torch.tensor([1.0, 5.0, 2.0]), 1).tolist() == [1]
    parameters = import_module("deepspeed.inference.v2.model_implementations.common_parameters")
    assert parameters.UnfusedQKVParameter.n_dependencies == 3


@on_ranks
def test_cpu_accelerator_uses_gloo():
    get_backend_name = registry.load_deepspeed().get_accelerator().communication_backend_name
    assert observe_with_and_without_repair("cpu-needs-intel", get_backend_name) == ("gloo", "ccl")


@on_ranks
def test_device_count_works_without_numactl():
    if shutil.which("numactl"):
        pytest.skip("numactl is installed")
    with mock.patch.dict(os.environ):
        os.environ.pop("LOCAL_SIZE", None)
        repaired, unrepaired = observe_with_and_without_repair(
            "cpu-needs-numactl", lambda: registry.load_deepspeed().get_accelerator().device_count()
        )
    assert repaired == 1
    assert isinstance(unrepaired, Exception) or unrepaired == 0


@on_ranks
def test_startup_does_not_compile_ops():
    def attempts_compilation():
        with mock.patch("torch.utils.cpp_extension.load", side_effect=InterruptedError) as compiler:
            try:
                import_module("deepspeed.comm.torch").build_shm_op()
            except (InterruptedError, RuntimeError):  # RuntimeError if ninja is missing
                return True
        return compiler.called

    assert observe_with_and_without_repair("cpu-compiles-at-start", attempts_compilation) == (False, True)


@on_ranks
def test_op_is_compiled_with_cpp_standard_of_torch():
    """Pass the op builder's flags to the real compiler after torch's flags, in the order that `load` uses."""
    if not is_in_range("0.14.0-0.19.4", get_installed_version()) or not shutil.which("c++"):
        pytest.skip("needs a compiler, and a release that compiles CPU code as C++17")

    def preprocess(extra_cflags, **_):
        header = Path(torch.__file__).parent / "include/ATen/ATen.h"
        guard = header.read_text().partition("#include")[0]  # its version check, without the includes
        command = ["c++", "-E", "-x", "c++", "-std=c++20", *extra_cflags, "-"]
        return subprocess.run(command, input=guard, capture_output=True, text=True).stderr

    def has_compiler_error():
        builder = import_module("deepspeed.ops.op_builder.fused_adam").FusedAdamBuilder()
        builder.nvcc_args = list  # it would run nvcc
        with (
            mock.patch("torch.utils.cpp_extension.load", preprocess),
            mock.patch("torch.utils.cpp_extension.verify_ninja_availability"),
            mock.patch.dict(builder._loaded_ops),
        ):
            return "C++20 or later compatible compiler is required" in builder.jit_load(False)

    assert observe_with_and_without_repair("op-cpp-standard", has_compiler_error) == (False, True)


@on_ranks
def test_overlap_comm_is_disabled_on_gpu():
    def is_overlap_enabled():
        return create_native_engine(models.build_config(2, overlap_comm=True)).optimizer.overlap_comm

    assert observe_with_and_without_repair("overlap-race", is_overlap_enabled) == (False, True)


@on_ranks
def test_reduction_waits_for_backward_on_side_stream():
    class SlowBackward(torch.autograd.Function):
        forward = staticmethod(lambda ctx, tensor: tensor.clone())
        backward = staticmethod(lambda ctx, grad: (torch.cuda._sleep(10**9), grad.clone())[1])

    def matches_pytorch():
        with torch.cuda.stream(torch.cuda.Stream()):
            # Older releases sum gradients on the stream on which the engine was created.
            engine = create_native_engine(models.build_config(3, overlap_comm=True))
            torch.cuda.synchronize()
            engine.backward(SlowBackward.apply(models.compute_loss(engine)))
        torch.cuda.synchronize()
        engine.step()
        models.assert_same_weights(engine, models.build_reference_model(1))
        return True

    repaired, unrepaired = observe_with_and_without_repair("zero3-wrong-stream", matches_pytorch)
    assert repaired is True
    assert isinstance(unrepaired, AssertionError)


class SequenceParallelMpu:
    """The `mpu` of a trainer whose ranks form a single sequence-parallel group."""

    def __getattr__(self, name):
        if not name.startswith(("get_sequence", "get_data_parallel", "get_model_parallel")):
            raise AttributeError(name)
        is_model_parallel = "model" in name
        group = self.single_rank_group if is_model_parallel else dist.group.WORLD
        return lambda: group if "group" in name else dist.get_rank(group) if "rank" in name else group.size()

    def __init__(self):
        self.single_rank_group = dist.new_subgroups(1)[0] if distributed.get_device().type == "cpu" else None


@on_ranks
def test_deepspeed_sequence_parallelism_logs_warning():
    if not repairs.has_multiple_cpu_ranks():
        pytest.skip("needs two ranks")
    groups = import_module("deepspeed.utils.groups")

    def logs_warning():
        log.logger.reset_warnings()
        module, settings = models.TinyLM(), models.build_config(3)
        with mock.patch.object(log.logger, "warning") as warning:
            try:
                registry.load_deepspeed().initialize(
                    model=module, config=settings, optimizer=models.create_sgd(module), mpu=SequenceParallelMpu()
                )
            finally:
                groups.mpu = None
        rank_warned = [None] * dist.get_world_size()
        dist.all_gather_object(rank_warned, "0.20.2 or newer" in str(warning.call_args_list))
        return rank_warned[0]

    assert observe_with_and_without_repair("sequence-parallel-averaged", logs_warning) == (True, False)


@on_ranks
def test_initialize_rejects_buffer_too_large_for_fused_adam():
    """Substitute SGD and a lower limit, because the real kernel needs a GPU and 8 GB for one buffer."""
    from dscompat.shims.repairs.optimization import optimizers

    def create_engine(stage):
        model = models.TinyLM()
        return unwrapped_training.initialize_engine(
            model, models.build_config(stage), optimizer=models.create_sgd(model)
        )

    if "fused-adam-overflows" not in {fault.id for fault in dscompat.detect().faults}:
        pytest.skip("this release does not have the fault")
    with mock.patch.object(registry.load_deepspeed().runtime.engine, "FusedAdam", torch.optim.SGD):
        create_engine(2)
        with mock.patch.object(optimizers, "MAX_FUSED_BUFFER_ELEMENTS", 100):
            for stage in (2, 3):
                with pytest.raises(dscompat.DeepSpeedError, match="FusedAdam cannot update this rank's"):
                    create_engine(stage)
