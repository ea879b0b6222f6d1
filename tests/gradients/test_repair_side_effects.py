"""Tests that the repairs do not break programs that are correct on unpatched DeepSpeed."""

import copy

import pytest
import torch

import dscompat
from dscompat.shims import unwrapped_training
from dscompat.shims.patching import registry
from dscompat.shims.runtime import master_weights
from tests.contract import models
from tests.gradients.scenarios_engines import create_native_engine
from tests.ranks import on_ranks
from tests.search.cases import Case
from tests.search.learners import PatchedLearner


@pytest.mark.parametrize(
    ("stage", "initialize"),
    [(2, unwrapped_training.initialize_engine), (3, unwrapped_training.initialize_engine), (2, dscompat.initialize)],
)
@on_ranks
def test_zero_grad_before_every_micro_batch_keeps_accumulated_gradients(stage, initialize):
    module, oracle = models.TinyLM(), models.build_reference_model()
    engine = initialize(
        module, models.build_config(stage, accumulation=2), optimizer=(optimizer := models.create_sgd(module))
    )
    for seed in range(2):
        for owner in (models.get_native_engine(engine), module, optimizer):
            owner.zero_grad()
        models.train_step(engine, seed)
        (models.compute_loss(oracle, seed) / 2).backward()
    models.create_sgd(oracle).step()
    models.assert_same_weights(engine, oracle)


@on_ranks
def test_zero_grad_of_module_copy_or_other_engine_keeps_gradients():
    engine, other_engine = create_native_engine(models.build_config(2)), create_native_engine(models.build_config(2))
    clone = copy.copy(engine.module)
    other_engine.backward(models.compute_loss(other_engine))
    engine.backward(models.compute_loss(engine))
    other_engine.zero_grad()
    clone.zero_grad()
    engine.step()
    models.assert_same_weights(engine, models.build_reference_model(1))


@on_ranks
def test_reverted_write_preserves_fp32_master_weights():
    engine, zero = (
        create_native_engine({**models.build_config(3), "bf16": {"enabled": True}}),
        registry.load_deepspeed().zero,
    )
    models.train_step(engine)
    weight = engine.module.embed.weight
    fragment = master_weights.get_stage3_fragment(engine.optimizer, weight)
    master = fragment.slice_flat(fragment.flat)  # without the padding, which may hold NaN
    before = master.clone()
    for _ in range(2):
        with zero.GatheredParameters(weight, modifier_rank=0):
            weight.data.neg_()
    engine.optimizer.state_dict()
    assert torch.equal(master, before)
    assert not torch.equal(master, master.bfloat16().float())


@on_ranks
def test_recomputed_frozen_weights_are_freed_in_backward():
    zero = {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
    learner = PatchedLearner(Case(stage=3, zero=zero, frozen="base", checkpointing="non_reentrant"), 0)
    learner.backward(learner.compute_loss(0))
    assert learner.module.blocks[1].down.weight.numel() == 0
    assert learner.module.blocks[1].base.weight.numel() == 0


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks
def test_load_checkpoint_clears_pending_gradients(stage, tmp_path):
    engine = create_native_engine(models.build_config(stage))
    models.train_step(engine)
    engine.save_checkpoint(str(tmp_path))
    engine.backward(models.compute_loss(engine, 5))
    engine.load_checkpoint(str(tmp_path))
    models.train_step(engine, 1)
    models.assert_same_weights(engine, models.build_reference_model(2))


@on_ranks
def test_persistent_weights_are_gathered_after_load(tmp_path):
    engine = create_native_engine(models.build_config(3, stage3_param_persistence_threshold=1000))
    models.train_step(engine)
    engine.save_checkpoint(str(tmp_path))
    models.train_step(engine, 1)
    engine.load_checkpoint(str(tmp_path))
    torch.testing.assert_close(engine.module.embed.weight, models.build_reference_model(1).embed.weight)
