"""Peak export memory depends on the shard size, not the model size. With `-s`, this prints the docs' figures."""

import json
import shutil
import subprocess
import sys

import pytest

from dscompat.shims import unwrapped_training
from tests import ranks, tiny
from tests.contract import models as contract_models
from tests.trainers import runs

pytestmark = pytest.mark.ranks

MB = 10**6
# VmHWM is the peak resident memory, including mapped files. Writing 5 to clear_refs resets it.
MEASUREMENT_SCRIPT = """
import importlib.util, json, pathlib, re, sys
if importlib.util.find_spec("bitsandbytes"):  # PEFT imports it with the first adapter, and its size depends on the CPU
    import peft.tuners.lora.bnb
import dscompat.export.from_checkpoint, transformers.models.llama.modeling_llama
from dscompat.cli.main import main

def read_status_bytes(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

sizes = [read_status_bytes("VmRSS")]
for arguments in json.loads(sys.argv[1]):
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    sys.argv = ["dscompat", "export", *arguments]
    assert main() == 0
    sizes.append(read_status_bytes("VmHWM"))
print(json.dumps(sizes))
"""


def train_one_step(base, directory, adapter):
    settings = {"max_steps": 1, "save_strategy": "steps", "save_steps": 1, "micro_batch_size": 3, "deepspeed": "zero1"}
    datasets = {"train_dataset": tiny.make_rows("sft", 6), "eval_dataset": None}
    runs.build_trainer("sft", base, directory, adapter=adapter, trainer_kwargs=datasets, **settings).train()
    return str(directory / "checkpoint-1")


def save_with_deepspeed(base, directory):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    unwrapped_training.initialize_engine(
        model, contract_models.build_config(3), optimizer=contract_models.create_sgd(model)
    ).save_checkpoint(directory)
    return str(directory)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("hidden_size", "layer_count", "shard_sizes"),
    [
        pytest.param(512, 12, [10], id="150MB"),
        pytest.param(1024, 10, [100, 1000], id="500MB"),
        pytest.param(1024, 40, [100, 1000], id="2GB"),
    ],
)
def test_export_peak_memory_is_about_one_shard(hidden_size, layer_count, shard_sizes, tmp_path):
    heads = {"num_attention_heads": hidden_size // 64, "num_key_value_heads": hidden_size // 64, "head_dim": 64}
    sizes = {"hidden_size": hidden_size, "intermediate_size": hidden_size * 11 // 4, "num_hidden_layers": layer_count}
    base = tiny.ModelFactory(tmp_path)(**sizes, **heads)
    model_bytes = (tmp_path / base / "model.safetensors").stat().st_size
    full = ranks.run(2, train_one_step, base, tmp_path / "full", None)
    lora = ranks.run(2, train_one_step, base, tmp_path / "lora", {"r": 8})
    zero = ranks.run(2, save_with_deepspeed, base, tmp_path / "zero")
    sources = {"all weights": [full], "merge": [lora, "--merge"], "DeepSpeed's": [zero, "--model", base]}
    cases = [(name, size) for size in shard_sizes for name in sources]
    commands = []
    for index, (name, size) in enumerate(cases):
        commands.append([*sources[name], str(tmp_path / f"out-{index}"), "--max_shard_size", f"{size}MB"])

    output = subprocess.check_output([sys.executable, "-c", MEASUREMENT_SCRIPT, json.dumps(commands)], text=True)
    shutil.rmtree(tmp_path)
    baseline, *peaks = json.loads(output.splitlines()[-1])
    for (name, size), peak in zip(cases, peaks, strict=True):
        print(
            f"model {model_bytes // MB} MB, {name}, shards of {size} MB: {baseline // MB} + {(peak - baseline) // MB}"
        )
    largest_weight = 4 * hidden_size * sizes["intermediate_size"]
    for (_, size), peak in zip(cases, peaks, strict=True):
        assert peak - baseline < 1.3 * size * MB + 12 * largest_weight + 40 * MB
    assert min(peaks) - baseline < model_bytes / 2
