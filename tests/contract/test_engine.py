import json
import math

import pytest
import torch
import torch.distributed as dist

import dscompat
from tests.contract import models
from tests.ranks import on_ranks


@pytest.mark.parametrize("stage", range(4))
@on_ranks
def test_adamw_schedule_and_clipping_match_pytorch(stage):
    def create_scheduler(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))

    settings = {
        **models.build_config(stage, accumulation=3),
        "gradient_clipping": 0.5,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}},
    }
    engine, oracle = (
        dscompat.initialize(models.TinyLM(), settings, lr_scheduler=create_scheduler),
        models.build_reference_model(),
    )
    optimizer = torch.optim.AdamW(oracle.parameters(), lr=0.01, eps=1e-3, weight_decay=0.1)
    scheduler = create_scheduler(optimizer)
    assert (engine.rank, engine.world_size, engine.zero_stage) == (dist.get_rank(), dist.get_world_size(), stage)
    assert engine.grad_norm is None
    for update in range(3):
        seeds = range(3 * update, 3 * update + 3)
        assert [models.train_step(engine, seed) for seed in seeds] == [False, False, True]
        optimizer.zero_grad()
        (sum(models.compute_loss(oracle, seed) for seed in seeds) / 3).backward()
        norm = torch.nn.utils.clip_grad_norm_(oracle.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        assert engine.grad_norm == pytest.approx(float(norm), rel=1e-4)
        assert engine.global_step == update + 1
    models.assert_same_weights(engine, oracle)


@pytest.mark.parametrize("preset", ["zero0", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload"])
@on_ranks
def test_presets_do_not_clip(preset):
    module = models.TinyLM()
    module.config = type("Config", (), {"hidden_size": 9})
    engine = dscompat.initialize(module, preset, optimizer=models.create_sgd(module))
    models.train_step(engine)
    assert engine.grad_norm > 1
    models.assert_same_weights(engine, models.build_reference_model(1))


@on_ranks
def test_initialize_accepts_config_file_with_auto_values_floats_and_newer_keys(tmp_path):
    zero = {
        "stage": 3,
        "sub_group_size": 1e9,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": 0.9 * 9 * 9,
        "stage3_param_persistence_threshold": "auto",
        "log_trace_cache_warnings": False,
        "stage3_allgather_sequential": False,
    }
    auto_values = dict.fromkeys(("train_batch_size", "gradient_accumulation_steps", "gradient_clipping"), "auto")
    path = tmp_path / f"{dist.get_rank()}.json"
    path.write_text(json.dumps({**auto_values, "bf16": {"enabled": "auto"}, "zero_optimization": zero}), "utf-8-sig")
    module = models.TinyLM().bfloat16()
    module.config = type("Config", (), {"hidden_size": 8})
    engine = dscompat.initialize(module, path, optimizer=models.create_sgd(module))
    assert models.train_step(engine)
    assert engine.native.bfloat16_enabled()
    assert (engine.native.zero_reduce_bucket_size(), engine.native.zero_prefetch_bucket_size()) == (64, 72)


def create_openrlhf_config(stage):
    size_keys = ("sub_group_size", "reduce_bucket_size", "stage3_max_live_parameters", "stage3_max_reuse_distance")
    zero = {"stage": stage, "zero_hpz_partition_size": 1, "zero_quantized_weights": False}
    zero |= {"offload_param": {"device": "none"}, "offload_optimizer": {"device": "none", "pin_memory": True}}
    return {
        "zero_optimization": zero | dict.fromkeys(size_keys, "auto"),
        "bf16": {"enabled": True},
        "data_types": {"grad_accum_dtype": None},
        "checkpoint": {"load_universal": False},
        "compile": {"deepcompile": False},
        "tensor_parallel": {"autotp_size": 1},
    }


def create_deepspeed_chat_config(stage):
    return {
        "zero_optimization": {"stage": stage, "stage3_max_live_parameters": 3e7, "memory_efficient_linear": False},
        "bfloat16": {"enabled": True},
        "hybrid_engine": {"enabled": False, "max_out_tokens": 512, "inference_tp_size": 1, "pin_parameters": True},
        "tensorboard": {"enabled": False, "output_path": "logs", "job_name": "actor"},
    }


@pytest.mark.parametrize(("create_config", "stage"), [(create_openrlhf_config, 3), (create_deepspeed_chat_config, 2)])
@on_ranks
def test_initialize_accepts_configs_of_other_rlhf_tools(create_config, stage):
    common_settings = {"steps_per_print": 100, "prescale_gradients": False, "wall_clock_breakdown": False}
    module = models.TinyLM()
    engine = dscompat.initialize(module, create_config(stage) | common_settings, optimizer=models.create_sgd(module))
    models.train_step(engine)
    assert engine.native.bfloat16_enabled()
    models.assert_same_weights(engine, models.build_reference_model(1), 0.05)


INVALID_CONFIGS = [
    ({"gradient_cliping": 1}, "'gradient_cliping'.*Did you mean 'gradient_clipping'"),
    ({"gradient_clipping": "high"}, "'gradient_clipping' must be a number"),
    ({"gradient_accumulation_steps": 0}, "'gradient_accumulation_steps'"),
    ({"train_batch_size": 7, "train_micro_batch_size_per_gpu": 2}, "'train_batch_size' is 7"),
    ({"zero_optimization": {"stage": 4}}, "'zero_optimization.stage'"),
    ({"zero_optimization": {"stage": 2, "overlap_com": True}}, "'zero_optimization.overlap_com'"),
    ({"zero_optimization": {"stage": 2, "reduce_bucket_size": "big"}}, "'zero_optimization.reduce_bucket_size'"),
    ({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "disk"}}}, "offload_optimizer.device'"),
    ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both true"),
    ({"fp16": {"enable": True}}, "'fp16.enable'"),
    ({"hybrid_engine": {"enabled": True}}, "hybrid_engine"),
    ({"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel"),
    ({"amp": {"enabled": True}}, "'amp'"),
    ({"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}, "'optimizer.params.lr'"),
    ({"scheduler": {"type": "Warmup"}}, "'scheduler.type'"),
    ("zero4", "zero4: no such file"),
]


@on_ranks
def test_invalid_config_error_names_key():
    for settings, message in INVALID_CONFIGS:
        with pytest.raises(dscompat.ConfigError, match=message):
            dscompat.initialize(models.TinyLM(), settings)


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@on_ranks
def test_frozen_engine_accepts_training_config(stage, precision):
    settings = models.build_config(stage, **({"offload_optimizer": {"device": "cpu"}} if stage else {}))
    settings |= {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}, "bf16": {"enabled": precision == "bf16"}}
    engine = dscompat.initialize(models.TinyLM(), settings, trainable=False)
    for _ in range(3):
        logits = engine(models.create_tokens())
    torch.testing.assert_close(
        logits.float(),
        models.build_reference_model()(models.create_tokens()),
        atol=0.1 if precision == "bf16" else 1e-5,
        rtol=0,
    )
    with pytest.raises(dscompat.ConfigError, match="trainable=False"):
        engine.backward(logits.sum())


@pytest.mark.parametrize("stage", range(4))
@on_ranks
def test_step_skips_nonfinite_update(stage):
    with models.create_engine("engine", models.build_config(stage)) as engine:
        engine.backward(models.compute_loss(engine) * math.nan)
        assert (engine.step(), engine.grad_norm, engine.global_step) == (False, math.inf, 1)
        assert models.train_step(engine)
        models.assert_same_weights(engine, models.build_reference_model(1))


@on_ranks
def test_training_continues_after_exception_in_forward():
    with models.create_engine("engine", models.build_config(3)) as engine:
        models.run_steps(engine, "engine")
        with pytest.raises(ValueError, match="injected failure"):
            engine(models.create_tokens(), fail=True)
        for seed in range(3, 7):
            models.train_step(engine, seed)
        models.assert_same_weights(engine, models.build_reference_model(7))


@on_ranks
def test_step_without_backward_and_second_initialize_are_rejected():
    with models.create_engine("engine", models.build_config(3)) as engine:
        assert not hasattr(engine, "optimizer")
        with pytest.raises(dscompat.ConfigError, match="without a backward"):
            engine.step()
        with pytest.raises(dscompat.ModelError, match="already belongs"):
            dscompat.initialize(engine.module, models.build_config(3))


class Router(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(3))

    def forward(self, hidden):
        return self.experts[int(hidden[0, 0] > 0)](hidden)


class RoutedModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.scale, self.block = torch.nn.Linear(4, 4, bias=False), Router()
        torch.nn.init.eye_(self.scale.weight)

    def forward(self, inputs):
        return self.block(self.scale(inputs)).square().mean()


@pytest.mark.parametrize("stage", range(4))
@on_ranks
def test_ranks_can_route_to_different_experts(stage):
    module, oracle = RoutedModel(), RoutedModel()
    engine = dscompat.initialize(module, models.build_config(stage), optimizer=models.create_sgd(module))
    for step in range(4):
        inputs = [torch.full((2, 4), (-1.0) ** (step + rank)) for rank in range(engine.world_size)]
        engine.backward(engine(inputs[engine.rank].to(engine.device)))
        engine.step()
        oracle.zero_grad()
        (sum(map(oracle, inputs)) / len(inputs)).backward()
        models.create_sgd(oracle).step()
    models.assert_same_weights(engine, oracle)


@on_ranks
def test_class_defined_inside_zero_init_keeps_its_decorator():
    def add_marker(cls):
        original_init = cls.__init__
        cls.__init__ = lambda self: (original_init(self), setattr(self, "mark", True))[0]
        return cls

    with dscompat.zero_init(models.build_config(3)):

        @add_marker
        class DecoratedModule(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(4))

        inside = DecoratedModule()
    outside = DecoratedModule()
    assert (inside.mark, inside.weight.numel(), outside.mark, outside.weight.numel()) == (True, 0, True, 4)


@on_ranks
def test_class_defined_inside_zero_init_is_unsharded_after_exit():
    with dscompat.zero_init(models.build_config(3)):

        class LinearSubclass(torch.nn.Linear):
            pass

        inside = LinearSubclass(2, 2)
    assert (inside.weight.numel(), LinearSubclass(2, 2).weight.numel()) == (0, 4)
