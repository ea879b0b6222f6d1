"""Scenarios for optimizers, autocast and the settings of gradient reduction."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dscompat
from dscompat.shims import distributed, unwrapped_training
from dscompat.shims.patching import registry
from dscompat.shims.release import get_installed_version, is_in_range
from tests.contract import models
from tests.gradients import repairs
from tests.gradients.repairs import WRONG_WEIGHTS, expect_refusal, reproduces
from tests.gradients.scenarios_engines import create_native_engine, is_true_on_all_ranks
from tests.gradients.scenarios_weights import run_pytorch_step
from tests.search.cases import Case
from tests.search.loop import compare_with_pytorch
from tests.search.muon import orthogonalize

OFFLOAD = {"device": "cpu", "pin_memory": False}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 4, "hysteresis": 1}}


class DotProduct(torch.nn.Module):
    """A dot product, whose weight gradient equals its input."""

    def __init__(self, *shape):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(shape))

    def forward(self, gradient):
        return (self.weight * gradient.to(self.weight)).float().sum()


@reproduces("matrix-optimizer-sliced", symptom=WRONG_WEIGHTS)
def train_with_adafactor(directory):
    def create_adafactor(model):
        return torch.optim.Adafactor(model.parameters(), lr=0.1)

    expected = models.build_reference_model()
    run_pytorch_step(expected, create_adafactor(expected), 0)
    for stage in (0, 2):
        refusal_check = expect_refusal("matrix-optimizer-sliced", "needs full weight matrices", dscompat.ConfigError)
        with refusal_check if stage else nullcontext():
            engine = create_native_engine(models.build_config(stage), optimizer=create_adafactor)
            models.train_step(engine)
            models.assert_same_weights(engine, expected)


@reproduces("muon-wrong", symptom=WRONG_WEIGHTS)
def train_with_muon(directory):
    if is_in_range("0-0.17.5", get_installed_version()):
        return
    gradients = torch.randn(2, 4, 12, generator=torch.Generator().manual_seed(0))
    optimizer_section = {"optimizer": {"type": "Muon", "params": {"lr": 1.0, "momentum": 0.9, "weight_decay": 0.0}}}
    with (
        expect_refusal("muon-wrong", "Muon trains incorrectly"),
        torch.compiler.set_stance("force_eager") if hasattr(torch.compiler, "set_stance") else nullcontext(),
    ):
        for stage, zero in ((0, {}), (2, {"offload_optimizer": OFFLOAD, "reduce_scatter": False})):
            model = DotProduct(4, 12)
            config = models.build_config(stage, accumulation=2, **zero) | optimizer_section
            config["optimizer"]["params"]["torch_adam"] = True
            deepspeed = registry.load_deepspeed()
            engine = deepspeed.initialize(model=model, config=config, model_parameters=[model.weight])[0]
            for gradient in gradients:
                engine.backward(engine(gradient))
                engine.step()
            models.assert_same_weights(engine, {"weight": -orthogonalize(gradients.mean(0))}, 0.08)


@reproduces("muon-update-clipped", symptom=WRONG_WEIGHTS)
def clip_with_muon(directory):
    with expect_refusal("muon-update-clipped", "Set 'gradient_clipping: 0'"):
        compare_with_pytorch(Case(stage=2, optimizer="muon", config={"gradient_clipping": 0.4}), directory)


@reproduces("adagrad-replaced", symptom=f"{WRONG_WEIGHTS}|has no state")
def train_with_adagrad(directory):
    model, expected = models.TinyLM(), models.build_reference_model()
    user_optimizer, reference_optimizer = (
        torch.optim.Adagrad(module.parameters(), lr=0.1, eps=1e-3) for module in (model, expected)
    )
    engine = unwrapped_training.initialize_engine(model, models.build_config(2), optimizer=user_optimizer)
    for seed in range(2):
        models.train_step(engine, seed)
        run_pytorch_step(expected, reference_optimizer, seed)
        for optimizer in (user_optimizer, reference_optimizer):
            optimizer.param_groups[0]["lr"] /= 2
    models.assert_same_weights(engine, expected)
    assert user_optimizer.state[user_optimizer.param_groups[0]["params"][0]], "the user's optimizer has no state"


@reproduces("fused-step-skipped", symptom=WRONG_WEIGHTS)
def train_with_fused_wrapper(directory):
    if is_in_range("0.14.2", get_installed_version()) and distributed.get_device().type == "cpu":
        return  # its wrapper needs a GPU, as FusedAdam does
    # The wrapper is chosen by the optimizer's class, and FusedAdam itself needs a compiler.
    with mock.patch.object(registry.load_deepspeed().runtime.engine, "FusedAdam", torch.optim.SGD):
        engine = create_native_engine(models.build_config(0) | FP16)
    assert type(engine.optimizer).__name__ == "FP16_Optimizer"
    models.run_steps(engine, "raw")
    models.assert_same_weights(engine, models.build_reference_model(3), 0.01)


@reproduces("partial-offload", symptom="Only Supports DeepSpeedCPUAdam")
def offload_half_of_optimizer(directory):
    config = models.build_config(3, offload_optimizer={**OFFLOAD, "ratio": 0.5}, sub_group_size=50)
    model = models.TinyLM()
    initialize = (
        unwrapped_training.initialize_engine if repairs.is_fault_present("partial-offload") else dscompat.initialize
    )
    engine = initialize(model, config, optimizer=models.create_sgd(model))
    models.run_steps(engine, "raw")
    models.assert_same_weights(engine, models.build_reference_model(3))


@reproduces("predivide-not-undone", symptom=WRONG_WEIGHTS)
def predivide_by_world_size(directory):
    engine = create_native_engine(
        models.build_config(3, reduce_scatter=False) | {"gradient_predivide_factor": float(dist.get_world_size())}
    )
    models.train_step(engine)
    models.assert_same_weights(engine, models.build_reference_model(1))


@reproduces("zero2-fp32-sum-ignored", symptom="is summed as")
def accumulate_small_gradients_after_large_gradient(directory):
    for stage, zero in ((2, {}), (2, {"offload_optimizer": OFFLOAD}), (3, {})):
        config = models.build_config(stage, accumulation=8, **zero)
        config |= {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
        engine = create_native_engine(config, DotProduct(8), partial(models.create_sgd, learning_rate=8.0))
        for gradient in (256, 1, 1, 1, 1, 1, 1, 0):
            engine.backward(engine(torch.tensor(gradient)))
            engine.step()
        total = -models.gather_weights(engine)["weight"][0].item()
        assert total == 262, f"262 is summed as {total} at stage {stage} with {zero}"


@reproduces("overflow-not-shared", symptom="ranks disagree about the overflow")
def trigger_overflow_in_one_partition(directory):
    engine = create_native_engine(models.build_config(1) | FP16, DotProduct(8))
    engine.backward(engine(torch.tensor([6e4, *[1.0] * 7])))
    # Call `has_overflow` as the step does, without the subsequent collectives, which would hang.
    is_always_shared = is_in_range("0-0.17.0", get_installed_version())
    assert is_true_on_all_ranks(engine.optimizer.has_overflow(is_always_shared)), (
        "the ranks disagree about the overflow"
    )
    engine.step()
    models.assert_same_weights(engine, {"weight": torch.zeros(8)})


class Towers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.towers = torch.nn.ModuleList(DotProduct(8) for _ in range(2))

    def forward(self, index):
        return self.towers[index](torch.ones(8) + index)


@reproduces("uneven-modules", symptom=WRONG_WEIGHTS)
def run_different_module_per_rank(directory):
    if dist.get_world_size() != 2:
        return
    expected = {"towers.0.weight": torch.full([8], -0.05), "towers.1.weight": torch.full([8], -0.1)}
    for stage in (1, 2):
        engine = create_native_engine(models.build_config(stage, overlap_comm=False), Towers())
        with (
            pytest.raises(dscompat.DistributedError, match=r"Only some ranks have used 'towers\.0\.weight'")
            if stage == 2
            else nullcontext()
        ):
            # Unrepaired, the sums would go to different ranks, and gloo would hang.
            with mock.patch.object(engine.optimizer, "reduce_scatter", False):
                engine.backward(engine(dist.get_rank()))
            engine.step()
            models.assert_same_weights(engine, expected)


@reproduces("outer-autocast-asserts", symptom="autocast is enabled outside DeepSpeed")
def run_forward_inside_autocast(directory):
    engine = create_native_engine(models.build_config(1))
    with mock.patch.object(torch, "is_autocast_enabled", lambda *device: not device):  # as on a GPU
        loss = models.compute_loss(engine)
    engine.backward(loss)
    engine.step()
    models.assert_same_weights(engine, models.build_reference_model(1), 0.01)


def build_autocast_config(stage, dtype):
    return models.build_config(stage) | {"torch_autocast": {"enabled": True, "dtype": dtype}}


@reproduces("autocast-wrong", symptom="underflows")
def train_with_small_gradients_in_fp16_autocast(directory):
    if is_in_range("0-0.17.1", get_installed_version()):
        return
    with expect_refusal("autocast-wrong", "'torch_autocast' trains incorrectly"):
        for stage in (2, 0):
            model = torch.nn.Linear(2, 2, bias=False)
            torch.nn.init.zeros_(model.weight)
            engine = create_native_engine(
                build_autocast_config(stage, "float16"), model, partial(models.create_sgd, learning_rate=1e8)
            )
            engine.backward(engine(torch.ones(1, 2, device=distributed.get_device())).float().sum() * 1e-8)
            engine.step()
            total = models.gather_weights(engine)["weight"].sum().item()
            assert total == pytest.approx(-4, rel=0.01), f"the gradient underflows, or stays scaled, at stage {stage}"


@reproduces("autocast-shared", symptom=WRONG_WEIGHTS)
def train_fp16_and_autocast_engines_in_one_process(directory):
    if is_in_range("0-0.17.1", get_installed_version()):
        return
    first = create_native_engine(build_autocast_config(1, "bfloat16"))
    # From 0.17.6, only float16 autocast changes the loss scale of other engines.
    if is_in_range("0.17.6+", get_installed_version()):
        create_native_engine(build_autocast_config(1, "float16"))
    for engine in (first, create_native_engine(models.build_config(2) | FP16)):
        models.train_step(engine)
        models.assert_same_weights(engine, models.build_reference_model(1), 0.005)
