import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import dscompat
from tests.contract import models
from tests.ranks import on_ranks

SAMPLE_CHECKPOINT = Path(__file__).parents[1] / "samples" / "checkpoint-v1"
STATE = {"epoch": 1, "best": float("inf"), "pair": (1, "a"), "by_id": {3: [0.5]}, "mean": torch.arange(4.0).view(2, 2)}


def create_optimizer_and_scheduler(module):
    module.layers[0].base.requires_grad_(False)
    optimizer = torch.optim.AdamW([p for p in module.parameters() if p.requires_grad], lr=0.01, eps=1e-3)
    return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)


def build_engine(stage, precision="fp32", module=None, **zero):
    module = module or models.TinyLM()
    optimizer, scheduler = create_optimizer_and_scheduler(module)
    settings = models.build_config(stage, **zero)
    if precision != "fp32":
        settings[precision] = {"enabled": True}
    if precision == "fp16":
        settings["fp16"] |= {"initial_scale_power": 4, "loss_scale_window": 1}
    return dscompat.initialize(module, settings, optimizer=optimizer, lr_scheduler=scheduler)


def train_uninterrupted(step_count):
    oracle = models.build_reference_model()
    optimizer, scheduler = create_optimizer_and_scheduler(oracle)
    for seed in range(step_count):
        optimizer.zero_grad()
        models.compute_loss(oracle, seed).backward()
        optimizer.step()
        scheduler.step()
    return oracle


def train_and_save(engine, path):
    models.run_steps(engine, "engine", 2)
    engine.save_checkpoint(path, state=STATE)
    return engine


def run_remaining_steps(engine):
    for seed in range(2, 5):
        models.train_step(engine, seed)


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@on_ranks
def test_resume_is_bitwise_equal_to_uninterrupted_training(stage, precision, tmp_path):
    uninterrupted = train_and_save(build_engine(stage, precision), tmp_path / "saved")
    expected_random_values = torch.rand(3)
    run_remaining_steps(uninterrupted)
    resumed = build_engine(stage, precision, stage3_param_persistence_threshold=0)
    models.train_step(resumed, 9)
    resumed.load_checkpoint(tmp_path / "saved")
    assert torch.equal(torch.rand(3), expected_random_values)
    assert resumed.global_step == 2
    run_remaining_steps(resumed)
    models.assert_same_weights(resumed, models.gather_weights(uninterrupted), tolerance=0)


@pytest.mark.parametrize(
    ("stage", "zero"),
    [
        *((stage, {}) for stage in range(4)),
        (2, {"offload_optimizer": {"device": "cpu"}, "round_robin_gradients": True}),
        (3, {"offload_optimizer": {"device": "cpu"}, "sub_group_size": 100, "stage3_param_persistence_threshold": 30}),
    ],
    ids=str,
)
@on_ranks
def test_version_1_checkpoint_resumes_at_any_stage(stage, zero, tmp_path):
    """Load the sample that two ranks wrote at stage 3 on DeepSpeed 0.14.5."""
    engine = build_engine(stage, **zero)
    state = engine.load_checkpoint(SAMPLE_CHECKPOINT)
    assert torch.equal(state.pop("mean"), STATE["mean"])
    assert state == {key: value for key, value in STATE.items() if key != "mean"}
    engine.save_checkpoint(tmp_path / "resaved")
    other_stage_engine = build_engine(3 - stage)
    other_stage_engine.load_checkpoint(tmp_path / "resaved")
    for resumed in (engine, other_stage_engine):
        run_remaining_steps(resumed)
        models.assert_same_weights(resumed, train_uninterrupted(5))


def truncate_shard(directory):
    path = next(directory.glob("rank0-*"))
    path.write_bytes(path.read_bytes()[:-4])


def corrupt_shard(directory):
    path = next(directory.glob("rank0-*"))
    path.write_bytes(path.read_bytes()[:-4] + b"XXXX")


def edit_manifest(directory):
    path = directory / "manifest.json"
    path.write_text(path.read_text().replace('"global_step": 2', '"global_step": 3'))


@on_ranks
def test_load_rejects_corrupt_or_mismatched_checkpoint_without_side_effects(tmp_path):
    engine = train_and_save(build_engine(3), tmp_path / "intact")
    corruptions = {
        "rank0-0.safetensors is damaged: it has": truncate_shard,
        "rank0-0.safetensors is damaged: its checksum": corrupt_shard,
        "manifest.json is damaged": edit_manifest,
        "rank0-0.safetensors is missing": lambda directory: next(directory.glob("rank0-*")).unlink(),
        "has no manifest.json": shutil.rmtree,
    }
    for index, (message, corrupt) in enumerate(corruptions.items()):
        if dist.get_rank() == 0:
            corrupt(Path(shutil.copytree(tmp_path / "intact", tmp_path / str(index))))
        dist.barrier()
        with pytest.raises(dscompat.CheckpointError, match=message):
            engine.load_checkpoint(tmp_path / str(index))
    other_base = models.TinyLM()
    other_base.layers[0].base.weight.data.add_(0.01)
    for module, message in (
        (models.TinyLM(width=5), "has shape"),
        (other_base, "frozen weight 'layers.0.base.weight'"),
    ):
        with pytest.raises(dscompat.CheckpointError, match=f"another model.*{message}"):
            build_engine(2, module=module).load_checkpoint(tmp_path / "intact")
    run_remaining_steps(engine)
    models.assert_same_weights(engine, train_uninterrupted(5))


@on_ranks
def test_failed_save_preserves_previous_checkpoint(tmp_path):
    engine = train_and_save(build_engine(2), tmp_path / "saved")
    models.train_step(engine)
    with pytest.raises(dscompat.CheckpointError, match=r"state\['f'\].? has type builtin_function"):
        engine.save_checkpoint(tmp_path / "saved", state={"f": print})
    with pytest.raises(dscompat.CheckpointError, match="is not a checkpoint, so it is not replaced"):
        engine.save_checkpoint(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]
    engine.load_checkpoint(tmp_path / "saved")
    assert engine.global_step == 2
    tensor_keys = json.loads((tmp_path / "saved/manifest.json").read_text())["tensors"]
    assert any("layers.1.base" in key for key in tensor_keys)
    assert not any("layers.0.base" in key for key in tensor_keys)  # frozen


@pytest.mark.parametrize(("save_stage", "load_stage"), [(3, 0), (0, 3)])
@on_ranks
def test_frozen_engine_checkpoint_restores_modified_weights(save_stage, load_stage, tmp_path):
    source, target = (
        dscompat.initialize(models.TinyLM(), models.build_config(stage), trainable=False)
        for stage in (save_stage, load_stage)
    )
    with dscompat.gather_params(source, modifier_rank=0):
        source.module.load_state_dict(models.build_reference_model(2).state_dict())
    source.save_checkpoint(tmp_path / "average", state={"decay": 0.5})
    target(models.create_tokens())
    assert target.load_checkpoint(tmp_path / "average") == {"decay": 0.5}
    models.assert_same_weights(target, models.build_reference_model(2), tolerance=0)
    torch.testing.assert_close(target(models.create_tokens()), models.build_reference_model(2)(models.create_tokens()))
    with pytest.raises(dscompat.CheckpointError, match="of a frozen engine, but this one is trainable"):
        build_engine(load_stage).load_checkpoint(tmp_path / "average")


@on_ranks
def test_save_preserves_user_files(tmp_path):
    engine = train_and_save(build_engine(2), tmp_path / "saved")
    if dist.get_rank() == 0:
        (tmp_path / "saved/notes.txt").write_text("user notes")
        (tmp_path / "site").mkdir()
        (tmp_path / "site/manifest.json").write_text("{}")
    engine.save_checkpoint(tmp_path / "saved")
    assert (tmp_path / "saved/notes.txt").read_text() == "user notes"
    with pytest.raises(dscompat.CheckpointError, match="is not a checkpoint"):
        engine.save_checkpoint(tmp_path / "site")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["saved", "site"]


@pytest.mark.parametrize("stage", range(4))
@on_ranks
def test_discard_update_drops_accumulated_gradients(stage, tmp_path):
    engine = build_engine(stage, accumulation=3)
    for seed in range(3):
        for micro_batch in range(seed):
            models.train_step(engine, 7 + micro_batch)
        engine.discard_update()
        engine.save_checkpoint(tmp_path / "between")
        assert [models.train_step(engine, seed) for _ in range(3)] == [False, False, True]
    models.assert_same_weights(engine, train_uninterrupted(3))


@on_ranks
def test_keep_hyperparameters_preserves_learning_rate_and_schedule(tmp_path):
    train_and_save(build_engine(3), tmp_path / "saved")
    module = models.TinyLM()
    optimizer, _ = create_optimizer_and_scheduler(module)
    optimizer.param_groups[0].update(lr=0.004, initial_lr=0.004)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    engine = dscompat.initialize(module, models.build_config(1), optimizer=optimizer, lr_scheduler=scheduler)
    engine.load_checkpoint(tmp_path / "saved", keep_hyperparameters=True)
    assert engine.learning_rate == pytest.approx(0.001)
    models.assert_same_weights(engine, train_uninterrupted(2))
    with pytest.raises(dscompat.CheckpointError, match="needs a new engine"):
        engine.load_checkpoint(tmp_path / "saved", keep_hyperparameters=True)
