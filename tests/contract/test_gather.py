import pytest
import torch
import torch.distributed as dist

import dscompat
from dscompat.shims.patching import registry
from dscompat.shims.runtime import master_weights
from tests.contract import models
from tests.ranks import on_ranks


def list_param_sizes(module):
    return [param.numel() for param in module.parameters()]


@pytest.mark.parametrize("engine_type", models.ENGINE_TYPES)
@on_ranks
def test_nested_gathers_persist_across_forward_passes(engine_type):
    with models.create_engine(engine_type, models.build_config(3)) as engine:
        module, oracle = engine.module, models.build_reference_model()
        with dscompat.gather_params([module.embed.weight, module.head.weight, None]):
            with dscompat.gather_params(engine):
                with dscompat.gather_params(module.layers), torch.no_grad():
                    engine(models.create_tokens())
                with registry.load_deepspeed().zero.GatheredParameters(list(module.parameters())):
                    pass
                assert list_param_sizes(module) == list_param_sizes(oracle)
            torch.testing.assert_close(module.head.weight.data, oracle.head.weight.data)
            assert not any(list_param_sizes(module.layers))
        assert not any(list_param_sizes(module))


@pytest.mark.parametrize("engine_type", ["engine", "raw"])
@on_ranks
def test_gather_waits_for_parameters_in_flight(engine_type):
    with models.create_engine(engine_type, models.build_config(3)) as engine:
        models.run_steps(engine, engine_type)
        models.leave_params_in_flight(engine)
        with dscompat.gather_params(list(engine.module.parameters())):
            torch.testing.assert_close(engine.module.state_dict(), models.build_reference_model(3).state_dict())
        assert not models.list_in_flight_params(engine.module)


@on_ranks
def test_gather_supports_mixed_dtypes_and_writes_without_engine():
    with dscompat.zero_init(models.build_config(3)):
        layers = torch.nn.ModuleList(torch.nn.Linear(3, 5, dtype=dtype) for dtype in (torch.bfloat16, torch.float32))
    assert not any(list_param_sizes(layers))
    with dscompat.gather_params(layers, modifier_rank=0):
        for param in layers.parameters():
            param.data.fill_(3 + dist.get_rank())
    state = models.gather_weights(layers)
    assert [tensor.dtype for tensor in state.values()] == [torch.bfloat16] * 2 + [torch.float32] * 2
    assert all((tensor == 3).all() for tensor in state.values())


WRITE_CASES = [
    *((engine_type, stage, {}) for engine_type in ("engine", "raw") for stage in range(4)),
    ("accelerate", 3, {}),
    ("engine", 2, {"round_robin_gradients": True}),
    ("engine", 2, {"offload_optimizer": {"device": "cpu"}}),
    ("engine", 3, {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}),
    ("engine", 3, {"stage3_param_persistence_threshold": 1000}),
]


@pytest.mark.parametrize(("engine_type", "stage", "zero"), WRITE_CASES, ids=str)
@on_ranks
def test_gathered_write_persists_after_next_step(engine_type, stage, zero):
    modifier_rank = dist.get_world_size() - 1
    with models.create_engine(engine_type, models.build_config(stage, **zero)) as engine:
        models.train_step(engine)
        with (
            dscompat.gather_params(engine),
            dscompat.gather_params(engine.module.parameters(), modifier_rank=modifier_rank),
        ):
            if dist.get_rank() == modifier_rank:
                for param in engine.module.parameters():
                    param.data.mul_(0.5)
        models.train_step(engine, 1)

        oracle = models.build_reference_model(1)
        for param in oracle.parameters():
            param.data.mul_(0.5)
        oracle.zero_grad()
        models.compute_loss(oracle, 1).backward()
        models.create_sgd(oracle).step()
        models.assert_same_weights(engine, oracle)


@pytest.mark.parametrize("stage", range(4))
@on_ranks
def test_bf16_write_persists_and_preserves_other_master_weights(stage):
    with models.create_engine("engine", {**models.build_config(stage), "bf16": {"enabled": True}}) as engine:
        models.train_step(engine)
        target = engine.module.layers[1].up.weight

        def copy_other_master_weights():
            return [
                fragment.slice_flat(fragment.flat).clone()
                for fragment in master_weights.list_fragments(engine.native)
                if fragment.param is not target
            ]

        before = copy_other_master_weights()
        assert before or stage == 0  # stage 0 may have no master weights
        with dscompat.gather_params(engine, modifier_rank=0):
            target.data.fill_(2.0)
        torch.testing.assert_close(copy_other_master_weights(), before, atol=0, rtol=0)
        models.train_step(engine)
        assert (models.gather_weights(engine)["layers.1.up.weight"] - 2).abs().max() < 0.2


@pytest.mark.parametrize("stage", range(4))
@on_ranks
def test_full_state_dict(stage):
    module = models.TinyLM()
    module.embed.requires_grad_(False)
    engine = dscompat.initialize(module, models.build_config(stage), optimizer=models.create_sgd(module))
    full_state = dscompat.full_state_dict(engine)
    trainable_state = dscompat.full_state_dict(engine, trainable_only=True)
    if dist.get_rank() > 0:
        assert (full_state, trainable_state) == (None, None)
        return
    torch.testing.assert_close(full_state, models.TinyLM().state_dict())
    assert full_state["head.weight"] is full_state["embed.weight"]
    assert set(trainable_state) == {name for name in full_state if name.startswith("layers.")}


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks
def test_zero_init_shards_only_at_stage_3_and_builds_same_model(stage):
    with dscompat.zero_init(models.build_config(stage)):
        module = models.TinyLM()
    assert any(list_param_sizes(module)) == (stage != 3)
    assert list_param_sizes(torch.nn.Linear(2, 2)) == [4, 2]
    engine = dscompat.initialize(module, models.build_config(stage), optimizer=models.create_sgd(module))
    models.run_steps(engine, "engine")
    models.assert_same_weights(engine, models.build_reference_model(3))


@on_ranks
def test_layer_added_to_sharded_model_uses_config_precision():
    settings = {**models.build_config(3), "bf16": {"enabled": True}}
    with dscompat.zero_init(settings):
        module = models.TinyLM()
        table = torch.arange(3, dtype=torch.float32) / 3
    module.layers.append(models.AdapterLayer(9))
    engine = dscompat.initialize(module, settings, optimizer=models.create_sgd(module))
    assert models.train_step(engine)
    assert {param.dtype for param in module.parameters()} == {torch.bfloat16}
    assert (table.dtype, torch.get_default_dtype()) == (torch.float32, torch.float32)
