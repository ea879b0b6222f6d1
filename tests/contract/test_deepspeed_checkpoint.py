"""Tests that an Engine resumes from DeepSpeed's checkpoint format at another stage, and then matches PyTorch."""

import os
import pickle
import shutil

import pytest
import torch
import torch.distributed as dist

import dscompat
from dscompat.shims import unwrapped_training
from tests import ranks
from tests.contract import models

pytestmark = pytest.mark.skipif(torch.__version__ < "2.6", reason="older torch cannot read pickles safely")

BF16 = {"bf16": {"enabled": True}}
SAVE_CONFIGS = {
    "stage0": models.build_config(0),
    "stage0-bf16": models.build_config(0) | BF16,
    "stage1-bf16-fp32-sum": models.build_config(1) | BF16 | {"data_types": {"grad_accum_dtype": "fp32"}},
    "stage2-round-robin": models.build_config(2, round_robin_gradients=True),
    "stage2-fp16": models.build_config(2) | {"fp16": {"enabled": True, "initial_scale_power": 5}},
    "stage3-sub-groups": models.build_config(3, sub_group_size=40),
}


def create_model(device="cpu"):
    model = models.TinyLM().bfloat16().to(device, torch.float32)  # all precisions start from the same values
    model.layers[0].down.requires_grad_(False)
    return model


def create_optimizer(model, scale=1.0):
    trainable_params = [param for param in model.parameters() if param.requires_grad]
    vectors, matrices = ([param for param in trainable_params if param.ndim == ndim] for ndim in (1, 2))
    groups = [{"params": matrices, "lr": 0.02 * scale}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=0.01 * scale, eps=0.01, weight_decay=0.1)


def train_reference_model(step_count):
    model = create_model(models.create_tokens().device)
    optimizer = create_optimizer(model)
    for seed in range(step_count):
        optimizer.zero_grad()
        models.compute_loss(model, seed).backward()
        optimizer.step()
    return model


def save_deepspeed_checkpoint(config, directory):
    model = create_model()
    engine = unwrapped_training.initialize_engine(model, config, optimizer=create_optimizer(model))
    models.run_steps(engine, "raw", 2)
    engine.save_checkpoint(str(directory), client_state={"seen_rows": 8})


def create_engine(stage, model=None):
    model = model or create_model()
    return dscompat.initialize(model, models.build_config(stage), optimizer=create_optimizer(model, scale=7.0))


def assert_resumes(directory, stage, tolerance):
    engine = create_engine(stage)
    assert engine.load_checkpoint(directory) == {"seen_rows": 8}
    assert engine.global_step == 2
    for seed in (2, 3):
        models.train_step(engine, seed)
    models.assert_same_weights(engine, train_reference_model(4), tolerance)


@ranks.on_ranks
@pytest.mark.parametrize("name", SAVE_CONFIGS)
def test_resumed_training_matches_pytorch(name, tmp_path):
    save_deepspeed_checkpoint(SAVE_CONFIGS[name], tmp_path)
    assert_resumes(tmp_path, 1 if "stage3" in name else 3, 0.004 if "16" in name else 1e-5)


@ranks.on_ranks
def test_load_rejects_mismatched_model_or_missing_file_without_side_effects(tmp_path):
    save_deepspeed_checkpoint(models.build_config(3), tmp_path)
    other_model = create_model()
    other_model.layers[0].down.weight.data += 1
    engine = create_engine(2, other_model)
    before = models.gather_weights(engine)
    with pytest.raises(dscompat.CheckpointError, match=r"the frozen weight 'layers\.0\.down\.weight' differs"):
        engine.load_checkpoint(tmp_path)
    models.assert_same_weights(engine, before, 0)
    with pytest.raises(dscompat.CheckpointError, match=r"'layers\.0\.down\.bias' is trainable only in this model"):
        create_engine(2, models.TinyLM()).load_checkpoint(tmp_path)
    dist.barrier()
    if dist.get_rank() == 0:
        next(tmp_path.glob("*/*rank_0_*optim_states.pt")).unlink()
    dist.barrier()
    with pytest.raises(dscompat.CheckpointError, match=r"was saved by \d ranks, but has \d optimizer state files"):
        create_engine(2).load_checkpoint(tmp_path)


class PickledCall:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_load_checkpoint_file_does_not_execute_pickled_code(tmp_path):
    from dscompat.shims.checkpoint import safe_unpickling

    (source := tmp_path / "source").touch()
    torch.save({"state": PickledCall(shutil.copy, str(source), str(tmp_path / "copied"))}, tmp_path / "copy.pt")
    assert safe_unpickling.load_checkpoint_file(tmp_path / "copy.pt")["state"].arguments == (
        str(source),
        str(tmp_path / "copied"),
    )
    torch.save({"state": PickledCall(os.mkdir, str(tmp_path / "created"))}, tmp_path / "mkdir.pt")
    (tmp_path / "plain.pt").write_bytes(pickle.dumps(PickledCall(os.mkdir, str(tmp_path / "created"))))
    for name in ("mkdir.pt", "plain.pt"):
        with pytest.raises(dscompat.CheckpointError, match=f"{name} cannot be read"):
            safe_unpickling.load_checkpoint_file(tmp_path / name)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["copy.pt", "mkdir.pt", "plain.pt", "source"]
