"""Test DPO in the latest unmodified tools, on a release whose stage 2 keeps only the last micro-batch's gradient.

`tox -e llamafactory-today,swift-today` installs them.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from matrix import overlays
from tests import ranks, tiny
from tests.downstream.test_reported_tools import CPU_LAUNCHER, ZERO3

pytestmark = pytest.mark.ranks

FAULTY_RELEASE, REFERENCE_RELEASE = "0.17.6", "0.16.9"
STEP_COUNT = 3
TRAINING_SETTINGS = {
    "deepspeed": "../ds.json",
    "output_dir": "out",
    "max_steps": STEP_COUNT,
    "learning_rate": 0.01,
    "logging_steps": 1,
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 4,
    "lr_scheduler_type": "constant",
    "bf16": False,
    "fp16": False,
    "report_to": "none",
    "ddp_backend": "gloo",
    "dataloader_num_workers": 0,
    "accelerator_config": {"use_configured_state": True},
}
# Unrepaired on a CPU, each release compiles an op that training does not use, into a directory that all releases share.
NO_COMPILER = "import deepspeed; deepspeed.ops.__compatible_ops__['deepspeed_shm_comm'] = False"


def train(release, is_repaired, module, arguments, directory):
    """Train with the tool's `module`, and return the log entry of each step."""
    working_directory = directory / f"{release}-{'repaired' if is_repaired else 'unrepaired'}"
    working_directory.mkdir()
    environment = overlays.build_environment(release)
    environment |= {"DS_ACCELERATOR": "cpu", "ACCELERATE_USE_DEEPSPEED": "true", "LOCAL_SIZE": "2"}
    environment["PYTHONPATH"] += os.pathsep + str(directory / "packages")
    bin_directory = Path(sys.executable).parent
    command = [bin_directory / "dscompat", "run", "--check", "strict", "--"] if is_repaired else []
    command += [
        bin_directory / "torchrun",
        "--nproc-per-node=2",
        f"--master-port={ranks.find_free_port()}",
        "../start.py",
    ]
    process = subprocess.run(
        [*command, module, *arguments],
        cwd=working_directory,
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stderr[-6000:]
    state = json.loads(next(working_directory.glob(f"out/**/checkpoint-{STEP_COUNT}/trainer_state.json")).read_text())
    return [entry for entry in state["log_history"] if "grad_norm" in entry]


def assert_repairs_restore_grad_norms(module, arguments, directory):
    (directory / "ds.json").write_text(json.dumps(ZERO3 | {"zero_optimization": {"stage": 2}}))
    (directory / "start.py").write_text(NO_COMPILER + CPU_LAUNCHER)
    runs = {
        "reference": (REFERENCE_RELEASE, False),
        "faulty": (FAULTY_RELEASE, False),
        "repaired": (FAULTY_RELEASE, True),
    }
    logs = {name: train(*run, module, arguments, directory) for name, run in runs.items()}
    norms = {name: [entry["grad_norm"] for entry in log] for name, log in logs.items()}
    print(norms)
    assert len(norms["reference"]) == STEP_COUNT
    assert norms["repaired"] == pytest.approx(norms["reference"], rel=1e-4)
    for faulty, reference in zip(norms["faulty"], norms["reference"], strict=True):
        assert faulty != pytest.approx(reference, rel=0.1)
    # The margin stays 0 for as long as the policy equals its reference.
    assert abs(logs["repaired"][-1]["rewards/margins"]) > 1e-3


@pytest.mark.skipif(not find_spec("llamafactory"), reason="needs tox -e llamafactory-today")
def test_repairs_restore_llamafactory_dpo_grad_norms(models, tmp_path):
    # LLaMA-Factory imports torchaudio for every model, and no build is compatible with CPU-only torch.
    (tmp_path / "packages/torchaudio").mkdir(parents=True)
    (tmp_path / "packages/torchaudio/__init__.py").touch()
    rows = [{key: messages[0]["content"] for key, messages in row.items()} for row in tiny.make_rows("dpo", 32)]
    tiny.write_rows(tmp_path / "rows.jsonl", rows)
    columns = {"prompt": "prompt", "query": None, "chosen": "chosen", "rejected": "rejected"}
    dataset_info = {"file_name": "rows.jsonl", "ranking": True, "columns": columns}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"rows": dataset_info}))
    settings = {
        "model_name_or_path": models(),
        "stage": "dpo",
        "do_train": True,
        "finetuning_type": "lora",
        "dataset": "rows",
        "dataset_dir": "..",
        "template": "empty",
        "cutoff_len": 32,
    }
    (tmp_path / "run.yaml").write_text(json.dumps(settings | TRAINING_SETTINGS))
    assert_repairs_restore_grad_norms("llamafactory.launcher", ["../run.yaml"], tmp_path)


@pytest.mark.skipif(not find_spec("swift"), reason="needs tox -e swift-today")
def test_repairs_restore_swift_dpo_grad_norms(models, tmp_path):
    rows = [
        {"messages": row["prompt"] + row["chosen"], "rejected_response": row["rejected"][0]["content"]}
        for row in tiny.make_rows("dpo", 32)
    ]
    settings = {
        "rlhf_type": "dpo",
        "model": models(),
        "model_type": "llama",
        "template": "default",
        "tuner_type": "lora",
        "dataset": tiny.write_rows(tmp_path / "rows.jsonl", rows),
        "torch_dtype": "float32",
        "use_hf": True,
        "check_model": False,
    }
    arguments = []
    for name, value in (settings | TRAINING_SETTINGS).items():
        arguments += [f"--{name}", value if isinstance(value, str) else json.dumps(value)]
    assert_repairs_restore_grad_norms("swift.cli.rlhf", arguments, tmp_path)
