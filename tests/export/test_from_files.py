"""Exports that need no training run: adapter directories, stored version 1 checkpoints, and invalid input."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import forked
from tests.export.exporting import (
    SAMPLES,
    assert_same_logits,
    compute_logits,
    edit_json,
    get_export_error,
    load_model,
    read_tensors,
    rewrite_manifest,
    run_export,
    save_random_adapter,
)
from tests.trainers import runs

BASE = SAMPLES / "tiny-llama"
FLAGS = ("--model", BASE, "--lora_alpha", "8")
TIED = {"tie_word_embeddings": True}


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(SAMPLES / "dpo-run-v1", tmp_path / "run") / "checkpoint-1"


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"use_dora": True, "modules_to_save": ["embed_tokens"]}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "use_rslora": True}),
        ("llama", {"trainable_token_indices": [3, 7]}),
        ("gpt2", {"bias": "all", "lora_bias": True}),
        ("gpt_neox", {}),
        ("mixtral", {}),
        ("qwen2_moe", {"target_modules": ["q_proj"]}),
    ],
)
def test_adapter_merge_matches_peft(model_type, settings, models, tmp_path):
    adapter = save_random_adapter(models(model_type), tmp_path / "adapter", **settings)
    run_export(adapter, adapter / "merged", "--merge", "--max_shard_size", "4KB")
    merged = load_model(adapter / "merged")
    assert_same_logits(merged, load_model(adapter).merge_and_unload())
    assert not torch.allclose(compute_logits(merged), compute_logits(load_model(models(model_type))), atol=1e-2)
    assert read_tensors(adapter / "merged").keys() == read_tensors(models(model_type)).keys()


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"]},
        {"trainable_token_indices": [3, 7]},
    ],
)
def test_merge_unties_weights_that_adapter_changes_separately(settings, models, tmp_path):
    adapter = save_random_adapter(models(**TIED), tmp_path / "adapter", **settings)
    run_export(adapter, tmp_path / "out", "--merge")
    assert_same_logits(load_model(tmp_path / "out"), load_model(adapter))


def test_embeddings_in_adapter_replace_base_embeddings(models, tmp_path):
    adapter = save_random_adapter(models(), tmp_path / "adapter", target_modules=["embed_tokens"])
    weights = load_file(adapter / "adapter_model.safetensors")
    weights["base_model.model.model.embed_tokens.base_layer.weight"][7] += 1
    save_file(weights, adapter / "adapter_model.safetensors")
    run_export(adapter, tmp_path / "out", "--merge")
    assert_same_logits(load_model(tmp_path / "out"), load_model(adapter))


def test_merge_accepts_pickled_base_without_name_prefix(models, tmp_path):
    adapter = save_random_adapter(models("gpt2"), tmp_path / "adapter")
    base = shutil.copytree(models("gpt2"), tmp_path / "base")
    weights = {name.removeprefix("transformer."): tensor for name, tensor in read_tensors(base).items()}
    torch.save(weights, base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    run_export(adapter, tmp_path / "out", "--merge", "--model", base)
    assert_same_logits(load_model(tmp_path / "out"), load_model(adapter))


@pytest.mark.parametrize("method", ["dpo", "ppo"])
def test_v1_checkpoint_exports_with_model_and_lora_alpha(method, tmp_path):
    checkpoint = SAMPLES / f"{method}-run-v1" / "checkpoint-1"
    stored = read_tensors(checkpoint)
    expected = load_model(BASE)
    for index, layer in enumerate(expected.model.layers):
        key = f"weights/model.base_model.model.model.layers.{index}.self_attn.v_proj.lora_{{}}.default.weight@0"
        delta = stored[key.format("B")].view(8, 2) @ stored[key.format("A")].view(2, 16)
        assert delta.any()
        layer.self_attn.v_proj.weight.data += 8 / 2 * delta

    run_export(checkpoint, tmp_path / "adapter", *FLAGS)
    run_export(checkpoint, tmp_path / "merged", *FLAGS, "--merge")
    for model in (load_model(tmp_path / "adapter").merge_and_unload(), load_model(tmp_path / "merged")):
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-7, rtol=0)
    if method == "ppo":
        value_head = load_file(tmp_path / "merged" / "value_head.safetensors")
        assert torch.equal(value_head["v_head.summary.weight"][0], stored["weights/v_head.summary.weight@0"])


def test_v1_checkpoint_requires_matching_base_and_lora_settings(checkpoint, models, tmp_path):
    output_directory = tmp_path / "out"
    assert "as --model" in get_export_error(checkpoint, output_directory)
    assert "lora_alpha cannot be inferred" in get_export_error(checkpoint, output_directory, "--model", BASE)
    assert "differs" in get_export_error(checkpoint, output_directory, "--model", models(seed=3), "--lora_alpha", "8")
    assert "does not match" in get_export_error(
        checkpoint, output_directory, "--model", models("gpt2"), "--lora_alpha", "8"
    )
    assert "does not match" in get_export_error(
        checkpoint, output_directory, "--model", models(num_hidden_layers=3), "--lora_alpha", "8"
    )

    for mismatched_settings in ({"target_modules": ["v_proj", "q_proj"]}, {"target_modules": ["v_proj"], "r": 4}):
        runs.make_lora_config(**mismatched_settings).save_pretrained(checkpoint.parent)
        assert "Pass the run's settings" in get_export_error(checkpoint, output_directory, "--model", BASE)
    runs.make_lora_config(target_modules=["v_proj"], lora_alpha=6).save_pretrained(checkpoint.parent)
    assert "adapter_config.json: lora_alpha is 6" in run_export(checkpoint, output_directory, "--model", BASE)
    assert load_model(output_directory).active_peft_config.lora_alpha == 6


def flip_shard_bit(checkpoint):
    shard = checkpoint / "rank0-0.safetensors"
    content = bytearray(shard.read_bytes())
    content[-1] ^= 1
    shard.write_bytes(content)


def remove_tensor_pieces(manifest):
    next(iter(manifest["tensors"].values()))["pieces"].clear()


CORRUPTIONS = {
    "checksum does not match": flip_shard_bit,
    "is missing from the checkpoint": lambda directory: (directory / "rank0-0.safetensors").unlink(),
    "is damaged, or is not": lambda directory: (directory / "manifest.json").write_text("{"),
    "is damaged, or is not a dscompat": lambda directory: (directory / "manifest.json").write_text("[" * 10**5),
    "is not a checkpoint, an adapter or a model": lambda directory: (directory / "manifest.json").unlink(),
    "no such directory": shutil.rmtree,
    "a part of": lambda directory: rewrite_manifest(directory, remove_tensor_pieces),
    "not written by a trainer": lambda directory: rewrite_manifest(
        directory, lambda manifest: manifest.update(state={})
    ),
    "another directory": lambda directory: rewrite_manifest(
        directory, lambda manifest: manifest["files"].update({"../a": {}})
    ),
}


@pytest.mark.parametrize("cause", CORRUPTIONS)
def test_corrupt_checkpoint_gives_one_error(cause, checkpoint, tmp_path):
    CORRUPTIONS[cause](checkpoint)
    flags = () if "an adapter or a model" in cause else FLAGS
    assert cause in get_export_error(checkpoint, tmp_path / "out", *flags)


def test_merge_rejects_invalid_adapter_or_base(models, tmp_path):
    adapter = save_random_adapter(models(), tmp_path / "adapter")
    path, config = adapter / "adapter_model.safetensors", adapter / "adapter_config.json"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    first_name = min(weights)

    def get_merge_error(*flags):
        return get_export_error(adapter, tmp_path / "out", "--merge", *flags)

    assert "does not match" in get_merge_error("--model", models(hidden_size=32))
    assert "does not match" in get_merge_error("--model", models(num_hidden_layers=1))
    quantized = shutil.copytree(models(), tmp_path / "quantized")
    edit_json(quantized / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    assert "is quantized" in get_merge_error("--model", quantized)

    save_file(weights | {first_name: weights[first_name] * 1e9}, path)
    assert "too large for torch.float16" in get_merge_error("--dtype", "float16")
    save_file(weights | {first_name: weights[first_name] * torch.inf}, path)
    assert "not finite" in get_merge_error()
    save_file({name: tensor for name, tensor in weights.items() if name != first_name}, path)
    assert "is missing" in get_merge_error()
    path.write_bytes(path.read_bytes()[:100])
    assert "is damaged" in get_merge_error()

    edit_json(config, init_lora_weights="pissa")
    assert "changes the base model" in get_merge_error()
    edit_json(config, peft_type="\x1b[2JIA3")
    assert "\\x1b[2JIA3 adapter, and only LoRA" in get_merge_error()


def test_export_never_overwrites_files(checkpoint, tmp_path):
    base = shutil.copytree(BASE, tmp_path / "base")
    (tmp_path / "link").symlink_to(base)
    (tmp_path / "file").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    flags = ("--model", base, "--lora_alpha", "8", "--merge")
    for output_directory in (base, tmp_path / "link", tmp_path / "file", checkpoint.parent):
        assert "Nothing is overwritten" in get_export_error(checkpoint, output_directory, *flags)
    assert "is the input itself" in get_export_error(checkpoint, checkpoint, *flags)
    assert "inside the checkpoint" in get_export_error(checkpoint, checkpoint / "out", *flags)
    assert "such as" in get_export_error(checkpoint.parent, tmp_path / "out")
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before

    (tmp_path / "empty").mkdir()
    run_export(checkpoint, tmp_path / "empty", *flags)
    assert (tmp_path / "empty" / "model.safetensors").is_file()


def send_signal_on_fsync():
    """Send $SIGNAL at the first fsync, when all files are written but the directory is not yet renamed."""
    os.fsync = lambda _: os.kill(os.getpid(), int(os.environ["SIGNAL"]))


@pytest.mark.ranks
@pytest.mark.parametrize(("signal_number", "exit_status"), [(15, 143), (9, -9)])
def test_interrupted_export_leaves_no_model(signal_number, exit_status, checkpoint, tmp_path):
    output_directory = tmp_path / "exports" / "out"
    arguments = ("export", checkpoint, output_directory, *FLAGS, "--merge")
    command = forked.Command(*arguments, prepare=send_signal_on_fsync, SIGNAL=str(signal_number))
    assert command.wait() == exit_status, command.output
    assert not output_directory.exists()
    assert len(list(output_directory.parent.iterdir())) == (
        signal_number == 9
    )  # SIGKILL leaves the temporary directory
    run_export(*arguments[1:])


@pytest.mark.ranks
def test_export_does_not_import_deepspeed(checkpoint, tmp_path):
    """Shadow deepspeed with a package that writes a marker file and raises ImportError."""
    package = tmp_path / "path" / "deepspeed"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("open(__file__ + '.imported', 'w').close()\nraise ImportError('broken')\n")
    command = [sys.executable, "-m", "dscompat", "export", checkpoint, tmp_path / "out", *FLAGS, "--merge"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(package.parent), *sys.path])}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert not Path(package, "__init__.py.imported").exists()
    assert (tmp_path / "out" / "model.safetensors").is_file()
