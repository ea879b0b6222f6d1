"""Test the memory estimates of `--dry-run`, and the cluster examples."""

import re
import shutil
from pathlib import Path

import pytest
import transformers
import yaml

from tests import forked, ranks, tiny
from tests.tiers import mark_slow

pytestmark = pytest.mark.ranks

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted(ROOT.glob("examples/cluster/*.yaml"))
SIZE_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
# The values of SIZE_FIELDS in the published model configs.
QWEN_SIZES = {"7B": (3584, 18944, 28, 28, 4), "8B": (4096, 12288, 36, 32, 8)}
QWEN_SIZES |= {"14B": (5120, 13824, 48, 40, 8), "72B": (8192, 29568, 80, 64, 8)}


def save_model_without_weights(size, directory, **config_overrides):
    sizes = dict(zip(SIZE_FIELDS, QWEN_SIZES[size], strict=True))
    transformers.Qwen2Config(**sizes, vocab_size=152064, **config_overrides).save_pretrained(directory / size)
    tiny.save_tokenizer(directory / size)
    return directory / size


def write_long_rows(directory, length):
    row = {"chosen": "b" * (length // 2), "rejected": "c" * (length // 2)}
    return tiny.write_rows(directory / "rows.jsonl", [row | {"prompt": letter * (length // 2)} for letter in "adef"])


def parse_memory_estimate(output):
    return float(re.search(r"memory per GPU at world size \d+: ([\d.]+)", output)[1])


@pytest.mark.parametrize("path", [*EXAMPLES[:1], *mark_slow(EXAMPLES[1:])], ids=lambda path: path.stem)
def test_example_fits_eight_gpus_at_max_length(path, tmp_path):
    recipe = yaml.safe_load(path.read_text())
    model = save_model_without_weights(re.search(r"\d+B", recipe["model"])[0], tmp_path)
    model_keys = [key for key in ("model", "teacher_model", "reward") if key in recipe and "http" not in recipe[key]]
    settings = dict.fromkeys(model_keys, model) | {"dataset": write_long_rows(tmp_path, 2 * recipe["max_length"])}
    if "reward" in model_keys:
        classifier = {"architectures": ["Qwen2ForSequenceClassification"], "num_labels": 1}
        settings["reward"] = save_model_without_weights(model.name, tmp_path / "reward", **classifier)
    output = forked.train(path, **settings, nproc=8, dry_run=True)
    print(*re.findall("# Estimated.*", output), sep="\n")
    assert "It fits a GPU of 80 GiB" in output
    assert "no effect" not in output


@pytest.mark.parametrize("path", mark_slow(EXAMPLES), ids=lambda path: path.stem)
def test_example_trains_with_a_small_model(path, models, tmp_path):
    from tests.rewards.service import run_reward_server

    recipe = yaml.safe_load(path.read_text())
    settings = {"model": models(), "nproc": 2, "max_steps": 2, "output_dir": tmp_path, "logging_steps": 1}
    settings |= {"dataset": ROOT / recipe["dataset"], "max_length": 64}
    changes = {"teacher_model": models(seed=1), "sequence_parallel_size": 2, "vllm_tensor_parallel_size": 1}
    changes |= {"max_completion_length": 4, "reward": models(classifier=True)}
    with run_reward_server() as service:
        service.reply = lambda body: (200, {"scores": [len(set(text)) for text in body["messages"]]})
        changes |= {"reward": service.url} if "http" in recipe.get("reward", "") else {}
        forked.train(path, **settings, **{key: value for key, value in changes.items() if key in recipe})
    assert len([entry for entry in forked.read_metrics(tmp_path) if "loss" in entry]) == 2


def test_advice_makes_an_oversized_run_fit(tmp_path):
    settings = {
        "method": "dpo",
        "model": save_model_without_weights("7B", tmp_path),
        "dataset": write_long_rows(tmp_path, 1000),
    }
    settings |= {"bf16": True, "per_device_train_batch_size": 4, "dry_run": True, "gpu_memory": 24}
    command = forked.Command("train", *forked.build_flags(**settings), NNODES="2", NPROC_PER_NODE="8")
    assert command.wait() == 0, command.output
    # Adam in mixed precision needs 16 bytes for each of the 7.6 billion weights, and the reference 2.
    assert parse_memory_estimate(command.output) > 18 * 7.6e9 / 2**30
    assert "at world size 16:" in command.output
    assert "does not fit a GPU of 24 GiB" in command.output

    changes = re.findall(r"#   (.+) -> ([\d.]+) GiB", command.output)
    advised_settings = dict(pair for line, _ in changes for pair in re.findall(r"(\w+): (\w+)", line))
    output = forked.train(**settings | advised_settings, nproc=16)
    assert "It fits" in output
    assert parse_memory_estimate(output) == pytest.approx(float(changes[-1][1]), rel=0.02)


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="reads /proc")
@pytest.mark.parametrize("case", mark_slow(["dpo-lora"]))
def test_estimate_is_within_tolerance_of_measurement(case, tmp_path, monkeypatch):
    """Compare one case. `python -m benchmarks.estimates` compares more."""
    monkeypatch.setattr(ranks, "TIMEOUT", ranks.TIMEOUT)  # importing the benchmarks increases it
    from benchmarks import estimates

    ranks.close_all()
    try:
        comparison = estimates.compare_estimates(case, tmp_path)
    finally:
        ranks.close_all()
    shutil.rmtree(tmp_path)
    for estimated, measured in (comparison.memory, comparison.gathered):
        assert estimated == pytest.approx(measured, rel=estimates.TOLERANCE)
