"""Scenarios for DeepSpeed's checkpoint format and its converters."""

import time
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

from dscompat import CheckpointError
from dscompat.shims.patching import registry
from dscompat.shims.patching.edits import override_attributes
from dscompat.shims.release import get_installed_version, is_in_range
from tests.contract import models
from tests.gradients import repairs
from tests.gradients.repairs import WRONG_WEIGHTS, expect_refusal, reproduces
from tests.gradients.scenarios_engines import create_native_engine, is_true_on_all_ranks
from tests.gradients.scenarios_weights import create_two_groups, run_pytorch_step


@reproduces("latest-written-early", symptom="`latest` exists")
def save_with_slow_rank(directory):
    engine = create_native_engine(models.build_config(2))
    original_save, latest_exists_flags = engine._save_zero_checkpoint, []

    def save_slowly(*arguments):
        time.sleep(0.2 * dist.get_rank())
        latest_exists_flags.append((directory / "latest").exists())
        original_save(*arguments)

    with mock.patch.object(engine, "_save_zero_checkpoint", save_slowly):
        engine.save_checkpoint(str(directory))
    assert is_true_on_all_ranks(latest_exists_flags == [False]), "`latest` exists before all ranks have saved"
    assert (directory / "latest").read_text() == "global_step0"


@reproduces("checkpoint-path-globbed", symptom=WRONG_WEIGHTS)
def load_tag_with_brackets(directory):
    engine = create_native_engine(models.build_config(0))
    for seed, tag in enumerate(("run1", "run[1]")):
        models.train_step(engine, seed)
        engine.save_checkpoint(str(directory), tag)
    resumed = create_native_engine(models.build_config(0))
    resumed.load_checkpoint(str(directory), "run[1]")
    models.assert_same_weights(resumed, models.build_reference_model(2))


def train_and_save(directory, stage=2):
    engine = create_native_engine(models.build_config(stage))
    engine.module.seen[0] = 2**24 + 1
    models.train_step(engine)
    engine.save_checkpoint(str(directory))
    return import_module("deepspeed.utils.zero_to_fp32"), directory / f"converted{dist.get_rank()}"


@reproduces("conversion-tied-weights", symptom="share memory")
def convert_tied_weights_to_safetensors(directory):
    if is_in_range("0.15.3+", get_installed_version()):
        converter, output_directory = train_and_save(directory)
        output_directory.mkdir()
        converter.convert_zero_checkpoint_to_fp32_state_dict(
            str(directory), str(output_directory), safe_serialization=True
        )
        saved = safetensors.torch.load_file(output_directory / "model.safetensors")
        for name in ("head.weight", "embed.weight"):
            torch.testing.assert_close(saved[name], models.build_reference_model(1).embed.weight.detach().cpu())


@reproduces("conversion-writes-empty", symptom=WRONG_WEIGHTS)
def convert_to_file(directory):
    if is_in_range("0.15.3+", get_installed_version()):
        converter, output_directory = train_and_save(directory)
        output_directory.mkdir()
        converter.convert_zero_checkpoint_to_fp32_state_dict(str(directory), str(output_directory))
        saved = torch.load(output_directory / "pytorch_model.bin", weights_only=True)
        torch.testing.assert_close(saved["embed.weight"], models.build_reference_model(1).embed.weight.detach().cpu())


@reproduces("conversion-stale-files", symptom="stale weights remain")
def convert_over_stale_weights(directory):
    if is_in_range("0.15.3+", get_installed_version()):
        converter, output_directory = train_and_save(directory)
        output_directory.mkdir()
        (output_directory / "model.safetensors").write_bytes(b"stale")
        with expect_refusal("conversion-stale-files", "Delete or move model.safetensors", CheckpointError):
            converter.convert_zero_checkpoint_to_fp32_state_dict(str(directory), str(output_directory))
            assert not (output_directory / "model.safetensors").exists(), "stale weights remain"


@reproduces("conversion-rounds-integers", symptom="buffer is rounded")
def convert_integer_buffer(directory):
    if torch.__version__ < "2.6":
        pytest.skip("the repair needs torch 2.6")
    converter, _ = train_and_save(directory)
    state = converter.get_fp32_state_dict_from_zero_checkpoint(str(directory))
    assert int(state["seen"][0]) == 2**24 + 1, "the buffer is rounded"


UNIVERSAL_STAGE3_RELEASES = "0.14.5+"
# Older releases read these files with torch's default `weights_only`, which now rejects their classes.
disable_weights_only_load = partial(mock.patch.dict, "os.environ", TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1")


def create_adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.1, eps=1e-3)


def convert_to_universal(engine, directory):
    # Stages 1 and 2 convert only a checkpoint that describes its tensor parallelism.
    engine.save_checkpoint(str(directory), "zero", {"universal_checkpoint_info": {"universal_checkpoint_version": 0.2}})
    if dist.get_rank() == 0:
        converter = import_module("deepspeed.checkpoint.ds_to_universal")
        command = ["", "--input_folder", f"{directory}/zero", "--output_folder", f"{directory}/universal"]
        with (
            mock.patch("sys.argv", [*command, "--num_extract_workers=1", "--num_merge_workers=1"]),
            disable_weights_only_load(),
        ):
            converter.main(converter.parse_arguments())
    dist.barrier()


def resume_from_universal(directory, create_optimizer, zero=None):
    """Train a step, convert the checkpoint, resume from the result, and compare with plain PyTorch."""
    engine, expected = (
        create_native_engine(models.build_config(3), optimizer=create_optimizer),
        models.build_reference_model(),
    )
    optimizer = create_optimizer(expected)
    models.train_step(engine)
    run_pytorch_step(expected, optimizer, 0)
    convert_to_universal(engine, directory)
    config = models.build_config(3, **zero or {}) | {"checkpoint": {"load_universal": True}}
    resumed = create_native_engine(config, optimizer=create_optimizer)
    with disable_weights_only_load(), mock.patch.dict("os.environ", LOCAL_RANK="0"):  # as with one rank on each node
        resumed.load_checkpoint(str(directory), "universal")
    models.train_step(resumed, 1)
    run_pytorch_step(expected, optimizer, 1)
    models.assert_same_weights(resumed, expected, 1e-4)


@reproduces("universal-wrong-shards", symptom=WRONG_WEIGHTS)
def resume_on_two_nodes(directory):
    if is_in_range(UNIVERSAL_STAGE3_RELEASES, get_installed_version()):
        resume_from_universal(directory, create_adam)


@reproduces("universal-first-group", symptom=f"{WRONG_WEIGHTS}|must match the size")
def resume_into_sub_groups(directory):
    if repairs.is_fault_present("universal-first-group"):
        with expect_refusal("universal-first-group", "into several groups or sub-groups"):
            resume_from_universal(directory, create_adam, {"sub_group_size": 50})


@reproduces("universal-shared-step", symptom=WRONG_WEIGHTS)
def resume_two_groups(directory):
    if is_in_range("0.18.0+", get_installed_version()):
        resume_from_universal(directory, partial(create_two_groups, optimizer_class=torch.optim.Adam, eps=1e-3))


@reproduces("universal-master-unlinked", symptom=WRONG_WEIGHTS)
def read_master_weights_after_universal_load(directory):
    if is_in_range("0.14.1+", get_installed_version()):  # 0.14.0 raises an error for any such load
        engine, expected = (
            create_native_engine(models.build_config(2), optimizer=create_adam),
            models.build_reference_model(),
        )
        models.train_step(engine)
        run_pytorch_step(expected, create_adam(expected), 0)
        convert_to_universal(engine, directory)
        resumed = create_native_engine(
            models.build_config(2) | {"checkpoint": {"load_universal": True}}, optimizer=create_adam
        )
        with disable_weights_only_load():
            resumed.load_checkpoint(str(directory), "universal", load_module_only=True)
        models.assert_same_weights(resumed, expected, 1e-4)
        master_weights = [
            registry.load_deepspeed().utils.safe_get_full_fp32_param(param) for param in resumed.module.parameters()
        ]
        torch.testing.assert_close(
            master_weights, [param.detach() for param in expected.parameters()], rtol=0, atol=1e-4
        )


def create_shard_files(directory, rank_count):
    directory /= f"rank{dist.get_rank()}"
    directory.mkdir()
    paths = [directory / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(rank_count)]
    for path in paths:
        path.touch()
    return directory, list(map(str, paths))


@reproduces("universal-rank-order", symptom="wrong order")
def list_shards_of_twelve_ranks(directory):
    directory, expected = create_shard_files(directory, 12)
    assert import_module("deepspeed.checkpoint.reshape_utils").get_zero_files(directory) == expected, "wrong order"


@reproduces("universal-fragment-order", symptom="wrong order")
def merge_fragments_of_many_ranks(directory):
    directory, _ = create_shard_files(directory, 101)
    converter = import_module("deepspeed.checkpoint.ds_to_universal")
    with expect_refusal("universal-fragment-order", "more than 100 ranks"):
        import_module("deepspeed.checkpoint.reshape_utils").get_zero_files(directory)
        if is_in_range("0.14.0-0.16.9", get_installed_version()):  # later releases have other parameters
            for rank in (99, 100):
                converter.dump_param_fragment(str(directory), 0, rank, "fp32", torch.tensor([rank]), "weight", 0, 1)
            [merged] = converter._merge_zero_shards(f"{directory}/weight", "fp32", 1, (2,))
            assert merged.tolist() == [99, 100], "wrong order"


@reproduces("nvme-state-always-loaded", symptom="state is loaded")
def load_only_weights_with_nvme(directory):
    """Use a stub for the swapper, because the real one is compiled against libaio."""
    if not repairs.is_fault_present("nvme-state-always-loaded"):
        return
    engine, swap_directory = create_native_engine(models.build_config(3)), directory / f"swap{dist.get_rank()}"
    engine.save_checkpoint(str(directory), "tag")
    saved = directory / "tag/offloaded_tensors" / f"rank{dist.get_rank():02}"
    for path in (swap_directory, saved):
        path.mkdir(parents=True)
    (saved / "state.tensor.swp").touch()
    dist.barrier()
    swapper = SimpleNamespace(swap_folder=swap_directory)
    with (
        override_attributes(engine, zero_nvme_offload_optimizer=lambda: True),
        override_attributes(engine.optimizer, swap_optimizer=True, optimizer_swapper=swapper, reset_swap_buffers=bool),
        expect_refusal("nvme-state-always-loaded", "Load the weights before `initialize`"),
    ):
        engine.load_checkpoint(str(directory), "tag", load_optimizer_states=False)
        assert not list(swap_directory.rglob("state.tensor.swp")), "the state is loaded"
