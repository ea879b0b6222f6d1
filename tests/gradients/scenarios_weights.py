"""Scenarios that write to or freeze weights, and scenarios for how ZeRO-3 builds, gathers and frees them."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dscompat
from dscompat.shims import distributed, unwrapped_training
from dscompat.shims.patching import registry
from tests.contract import models
from tests.gradients import repairs
from tests.gradients.repairs import WRONG_WEIGHTS, reproduces
from tests.gradients.scenarios_engines import create_native_engine, gather_with_deepspeed, is_true_on_all_ranks
from tests.search.cases import Case
from tests.search.loop import compare_with_pytorch


def create_adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, weight_decay=0.5)


def create_two_groups(model, optimizer_class=torch.optim.SGD, **options):
    matrices, vectors = ([param for param in model.parameters() if param.ndim == ndim] for ndim in (2, 1))
    return optimizer_class([{"params": vectors, "lr": 0.05}, {"params": matrices}], lr=0.1, **options)


def run_pytorch_step(model, optimizer, seed):
    optimizer.zero_grad()
    models.compute_loss(model, seed).backward()
    optimizer.step()


@reproduces("direct-write-lost", symptom=WRONG_WEIGHTS)
def write_between_steps(directory):
    for stage, precision in ((2, None), (1, None), (0, "bf16")):
        engine = create_native_engine(
            models.build_config(stage) | ({precision: {"enabled": True}} if precision else {})
        )
        expected = models.build_reference_model()
        for model in (engine.module, expected):
            model.load_state_dict(models.build_reference_model(1).state_dict())
        for seed, write_method in enumerate(("load_state_dict", "in place", "new storage")):
            for model in (engine.module, expected):
                bias = model.layers[0].base.bias
                if write_method == "in place":
                    bias.data[3] += 0.5
                elif write_method == "new storage":
                    bias.data = bias.data + 0.5
            models.train_step(engine, seed)
            run_pytorch_step(expected, models.create_sgd(expected), seed)
            models.assert_same_weights(engine, expected, 0.05 if precision else 1e-5)
    events = ((1, 0, "load_state"), (1, 0, "roll_back"))  # a checkpoint between the write and the next step
    for api in ("patch", "engine"):
        compare_with_pytorch(Case(api, stage=2, events=events, updates=2), directory / api)


@reproduces("unranked-write-lost", symptom=WRONG_WEIGHTS)
def update_moving_average(directory):
    policy, expected = create_native_engine(models.build_config(3)), models.build_reference_model(1)
    reference = unwrapped_training.initialize_engine(models.TinyLM(), models.build_config(3))
    models.train_step(policy)
    with gather_with_deepspeed([*policy.module.parameters(), *reference.module.parameters()]):
        for average, current in zip(reference.module.parameters(), policy.module.parameters(), strict=True):
            average.data.lerp_(current.data, 0.25)
        policy.module.embed.weight.data.mul_(0.5)
    initial_state = models.build_reference_model().state_dict()
    models.assert_same_weights(
        reference,
        {key: initial_state[key].float().lerp(value.float(), 0.25) for key, value in expected.state_dict().items()},
    )
    expected.embed.weight.data.mul_(0.5)
    models.train_step(policy, 1)
    run_pytorch_step(expected, models.create_sgd(expected), 1)
    models.assert_same_weights(policy, expected)
    if dist.get_world_size() > 1:
        with (
            pytest.raises(dscompat.DistributedError, match="Pass `modifier_rank`"),
            gather_with_deepspeed([policy.module.embed.weight]),
        ):
            policy.module.embed.weight.data.add_(dist.get_rank())
        models.assert_same_weights(policy, expected)


@reproduces("full-value-not-padded", symptom="exceeds dimension size")
def set_full_value_of_odd_size(directory):
    model = torch.nn.Linear(3, 1)
    engine = unwrapped_training.initialize_engine(model, models.build_config(3), optimizer=models.create_sgd(model))
    utils, failure = registry.load_deepspeed().utils, None
    try:
        utils.safe_set_full_fp32_param(model.bias, torch.full([1], 7.0, device=distributed.get_device()))
    except RuntimeError as error:  # on the last rank only
        failure = str(error)
    failures = [None] * dist.get_world_size()
    dist.all_gather_object(failures, failure)
    assert not any(failures), failures
    engine.backward(engine(torch.zeros(1, 3, device=distributed.get_device())).sum())
    engine.step()
    assert models.gather_weights(engine)["bias"].item() == pytest.approx(6.9)


@reproduces("full-gradient-wrong", symptom=WRONG_WEIGHTS)
def read_gradient_accumulated_in_fp32(directory):
    model = torch.nn.Linear(8, 1, bias=False)  # both ranks hold a fragment of its weight
    settings = models.build_config(1) | {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
    engine = unwrapped_training.initialize_engine(model, settings, optimizer=models.create_sgd(model))
    inputs = torch.arange(8.0, device=distributed.get_device())[None]
    engine.backward(engine(inputs.bfloat16() * (1 + 2 * dist.get_rank())).sum())
    gradient = registry.load_deepspeed().utils.safe_get_full_grad(model.weight)
    torch.testing.assert_close(gradient.float(), inputs * dist.get_world_size())  # the mean of 1, 3, 5, ...


@reproduces("frozen-weight-moves", symptom=WRONG_WEIGHTS)
def freeze_layer(directory):
    for stage, precision, freeze_step in ((2, None, 1), (3, None, 1), (0, "bf16", 0)):
        model, expected = models.TinyLM(), models.build_reference_model()
        model.layers[1].requires_grad_(freeze_step > 0)
        engine = create_native_engine(
            models.build_config(stage) | ({precision: {"enabled": True}} if precision else {}), model, create_adamw
        )
        optimizer = create_adamw(expected)
        for seed in range(3):
            if seed == freeze_step:
                frozen_weights = {
                    key: value for key, value in models.gather_weights(engine).items() if key.startswith("layers.1")
                }
                for module in (model, expected):
                    module.layers[1].requires_grad_(False)
            models.train_step(engine, seed)
            run_pytorch_step(expected, optimizer, seed)
        torch.testing.assert_close(
            {key: models.gather_weights(engine)[key] for key in frozen_weights}, frozen_weights, atol=0, rtol=0
        )
        models.assert_same_weights(engine, expected, 0.05 if precision else 1e-5)
    compare_with_pytorch(Case(events=((1, 0, "freeze"),), updates=2, optimizer="muon"), directory)


@reproduces("reload-wrong-order", symptom=WRONG_WEIGHTS)
def offload_and_reload(directory):
    engine = create_native_engine(models.build_config(3), optimizer=create_two_groups)
    if hasattr(engine, "offload_states"):
        states = registry.load_deepspeed().runtime.zero.offload_config.OffloadStateTypeEnum
        # Older releases accept only FusedAdam, whose state is not moved here.
        with mock.patch.object(registry.load_deepspeed().ops.adam.fused_adam, "FusedAdam", torch.optim.SGD):
            engine.offload_states(include=[states.lp_params])
        engine.reload_states()
    models.assert_same_weights(engine, models.build_reference_model())


@reproduces("abandoned-forward", symptom="layers stay gathered")
def run_forward_without_backward(directory):
    engine = create_native_engine(models.build_config(3, stage3_max_reuse_distance=0, stage3_prefetch_bucket_size=0))
    models.train_step(engine)
    models.compute_loss(engine)
    loss, statuses = models.compute_loss(engine), []
    last_weight = engine.module.layers[1].base.weight
    with engine.module.layers[0].base.weight.register_hook(lambda _: statuses.append(last_weight.ds_status.name)):
        engine.backward(loss)
    engine.step()
    assert statuses == ["NOT_AVAILABLE"], "layers stay gathered"
    if repairs.is_fault_present("abandoned-forward"):  # a pass without gradients must not reset the count
        loss = models.compute_loss(engine)
        with torch.no_grad():
            models.compute_loss(engine)
        with engine.module.layers[0].base.weight.register_hook(lambda _: statuses.append(last_weight.ds_status.name)):
            engine.backward(loss)
        assert statuses[1:] == ["NOT_AVAILABLE"]


@reproduces("init-rounds-fp32", symptom=r"Tensor-likes are not|'dtype' do not match")
def build_rotary_table(directory):
    class Rotary(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("inv_freq", 1e6 ** (-torch.arange(0, 96, 2, dtype=torch.float32) / 96))
            self.decay = torch.nn.Parameter(torch.arange(4, dtype=torch.float32))

    expected = Rotary().inv_freq
    with registry.load_deepspeed().zero.Init(config_dict_or_path=models.build_config(3) | {"bf16": {"enabled": True}}):
        rotary = Rotary()
    torch.testing.assert_close(rotary.inv_freq.cpu(), expected)
    assert rotary.decay.dtype == torch.bfloat16


@reproduces("init-before-process-group", symptom="Check batch related parameters")
def shard_before_deepspeed_process_group_init(directory):
    deepspeed = registry.load_deepspeed()
    config = models.build_config(3) | {"train_batch_size": 2 * dist.get_world_size()}
    with mock.patch.object(deepspeed.comm.comm, "cdb", None), deepspeed.zero.Init(config_dict_or_path=config):
        layer = torch.nn.Linear(4, 4)
    assert layer.weight.ds_tensor.numel() == 16 // dist.get_world_size()


@reproduces("destroy-keeps-optimizer", symptom="optimizer is still alive")
def destroy_engine(directory):
    for stage in (3, 2):
        model = models.TinyLM()
        engine = create_native_engine(models.build_config(stage), model)
        models.run_steps(engine, "raw")
        optimizer = weakref.ref(engine.optimizer)
        engine.destroy()
        del engine
        gc.collect()
        assert is_true_on_all_ranks(optimizer() is None), f"the optimizer is still alive at stage {stage}"
