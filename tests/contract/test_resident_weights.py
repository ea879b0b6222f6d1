"""Tests that `blocks` and `keep_resident` change the volume of all-gathers, but not the training result."""

import pytest
import torch
import torch.distributed as dist

import dscompat
from tests.contract import models
from tests.counting import count_gathers
from tests.ranks import on_ranks


def freeze_base(model):
    for module in (model.embed, *(layer.base for layer in model.layers)):
        module.requires_grad_(False)
    return model


def create_trainable_sgd(model):
    return torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=0.1)


def create_resident_engine(budget, frozen_base=True, **zero):
    model = freeze_base(models.TinyLM()) if frozen_base else models.TinyLM()
    settings = models.build_config(3, stage3_max_live_parameters=budget, stage3_prefetch_bucket_size=0, **zero)
    return dscompat.initialize(
        model, settings, optimizer=create_trainable_sgd(model), blocks=model.layers, keep_resident=True
    )


def run_update(engine, seed):
    with torch.no_grad(), models.disable_adapters(engine.eval().module):
        engine(models.create_tokens(seed))
    models.train_step(engine.train(), seed)


@pytest.mark.parametrize("frozen_base", [True, False])
@pytest.mark.parametrize("budget", [0, 300, 10**9])
@on_ranks
def test_resident_weights_match_pytorch_within_budget(budget, frozen_base):
    engine, oracle = create_resident_engine(budget, frozen_base), models.TinyLM().to(models.create_tokens().device)
    optimizer, live_element_counts = create_trainable_sgd(freeze_base(oracle) if frozen_base else oracle), []
    for layer in engine.module.layers:
        layer.base.register_forward_pre_hook(
            lambda *_: live_element_counts.append(sum(param.numel() for param in engine.module.parameters()))
        )
    with models.record_invalidations() as invalidations:
        for seed in range(4):
            run_update(engine, seed)
            optimizer.zero_grad()
            models.compute_loss(oracle, seed).backward()
            optimizer.step()
    models.assert_same_weights(engine, oracle)
    assert not invalidations
    assert budget == 0 or max(live_element_counts) <= budget


@pytest.mark.parametrize("threshold", [0, 30])
@on_ranks
def test_update_gathers_only_trainable_weights_once(threshold):
    engine = create_resident_engine(10**9, stage3_param_persistence_threshold=threshold)
    run_update(engine, 0)
    with count_gathers() as gathers:
        run_update(engine, 1)
    trainable_params = [param for param in engine.module.parameters() if param.requires_grad]
    assert len(gathers) == (dist.get_world_size() > 1)
    assert sum(gathers) <= 4 * sum(param.numel() + dist.get_world_size() for param in trainable_params)


@on_ranks
def test_writes_and_checkpoint_loads_update_resident_weights(tmp_path):
    engine = create_resident_engine(10**9)
    with dscompat.gather_params(engine, modifier_rank=0), torch.no_grad():
        for param in engine.module.parameters():
            param.mul_(0.5)
    run_update(engine, 0)
    engine.save_checkpoint(tmp_path / "saved")
    saved_logits = engine(models.create_tokens()).detach()
    oracle = models.TinyLM().to(engine.device)
    oracle.load_state_dict(models.gather_weights(engine))
    torch.testing.assert_close(saved_logits, oracle(models.create_tokens()))
    run_update(engine, 1)
    engine.load_checkpoint(tmp_path / "saved")
    assert torch.equal(engine(models.create_tokens()), saved_logits)


@on_ranks
def test_initialize_rejects_block_with_tied_trainable_weight():
    model = models.TinyLM()
    with pytest.raises(dscompat.ModelError, match="tied to a weight outside"):
        dscompat.initialize(model, models.build_config(3), optimizer=models.create_sgd(model), blocks=[model.head])
