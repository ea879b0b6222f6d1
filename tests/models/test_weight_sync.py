"""Compare the weights that are sent to vLLM with PEFT's merge, and check offloading. These tests need no vLLM."""

import peft
import pytest
import torch

from dscompat._adapter.offload import offload_optimizer, offload_weights
from dscompat.models.weight_sync import PolicyWeightReader
from tests import ranks
from tests.tiers import mark_slow
from tests.trainers import attempts, plain, runs

pytestmark = pytest.mark.ranks


def train_and_read_buckets(model, directory, adapter):
    trainer = runs.build_trainer(
        "sft", model, directory, adapter=adapter, max_steps=2, micro_batch_size=3, learning_rate=0.5
    )
    trainer.train()
    trainer.save_model()
    weights = PolicyWeightReader(runs.get_components(trainer).policy, bucket_count=4)
    return list(weights.iter_buckets(only_trained=False)), list(weights.iter_buckets(only_trained=True))


@pytest.mark.parametrize(
    "adapter",
    [
        {"target_modules": ["q_proj", "embed_tokens"], "use_rslora": True, "modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": {"embed_tokens": [7], "lm_head": [9]}},
        *mark_slow([{"target_modules": ["v_proj"], "use_dora": True}]),
    ],
)
def test_buckets_contain_merged_weights(adapter, models, tmp_path):
    buckets, trained_buckets = ranks.run(2, train_and_read_buckets, models(), tmp_path, adapter)
    base = plain.load_model(models()).state_dict()
    merged = peft.PeftModel.from_pretrained(plain.load_model(models()), tmp_path).merge_and_unload().state_dict()

    assert len(buckets) > 2
    sent = {name: weight for bucket in buckets for name, weight in bucket.items()}
    torch.testing.assert_close(sent, dict(merged), atol=1e-6, rtol=0)
    changed_names = {name for name in merged if not torch.equal(merged[name], base[name])}
    resent_names = {name for bucket in trained_buckets for name in bucket}
    assert changed_names and changed_names <= resent_names
    assert not any("mlp" in name for name in resent_names)


def train_with_offloading(model, directory, **settings):
    trainer = runs.build_trainer("sft", model, directory, **settings)
    engine = runs.get_engine(trainer)
    for _ in range(3):
        runs.run_step(trainer)
        with offload_optimizer([engine]), offload_weights([engine]):
            moments = [state["exp_avg"] for state in engine.native.basic_optimizer.state.values()]
            # At stage 0 on a CPU the weights are memory-mapped from the model file, and cannot be freed.
            shards = [getattr(param, "ds_tensor", param) for param in engine.module.parameters() if engine.zero_stage]
            assert moments and not any(tensor.untyped_storage().nbytes() for tensor in moments + shards)
    return runs.gather_weights(trainer)


@pytest.mark.parametrize("stage", [3, *mark_slow([0, 1, 2])])
def test_offloading_frees_memory_and_preserves_weights(stage, models, tmp_path):
    settings = attempts.ADAM | {"deepspeed": runs.make_zero_config(stage), "micro_batch_size": 3}
    baseline = ranks.run(2, runs.train, "sft", models(), tmp_path / "baseline", **settings)
    offloaded_weights = ranks.run(2, train_with_offloading, models(), tmp_path / "offloaded", **settings)
    torch.testing.assert_close(offloaded_weights, baseline.weights, atol=0, rtol=0)
