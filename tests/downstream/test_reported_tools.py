"""Test the PyPI releases of the tools in users' bug reports. `tox -e llamafactory,swift` installs them."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from matrix import overlays
from tests import ranks, tiny

pytestmark = pytest.mark.ranks

ZERO3 = {
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"),
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 5000}
    | {"stage3_gather_16bit_weights_on_model_save": True},
}
# On a CPU neither tool starts its process group by itself, and ms-swift selects a GPU whether or not there is one.
CPU_LAUNCHER = """
import os, runpy, sys, torch, deepspeed
from accelerate import PartialState
deepspeed.init_distributed("gloo")
PartialState(backend="gloo")
torch.cuda.set_device = lambda device: None
sys.argv = sys.argv[1:]
runpy.run_module(sys.argv[0], run_name="__main__")
"""


def assert_needs_repairs(release, error_text, module, arguments, directory, **sections):
    (directory / "ds.json").write_text(json.dumps(ZERO3 | sections))
    (directory / "start.py").write_text(CPU_LAUNCHER)
    environment = overlays.build_environment(release) | {
        "DS_ACCELERATOR": "cpu",
        "ACCELERATE_USE_DEEPSPEED": "true",
        "LOCAL_SIZE": "2",
    }
    bin_directory = Path(sys.executable).parent
    for prefix in ([bin_directory / "dscompat", "run", "--"], []):
        command = [
            *prefix,
            bin_directory / "torchrun",
            "--nproc-per-node=2",
            f"--master-port={ranks.find_free_port()}",
            "start.py",
        ]
        process = subprocess.run(
            [*command, module, *arguments],
            cwd=directory,
            env=environment,
            capture_output=True,
            text=True,
            timeout=600,
        )
        if prefix:
            assert process.returncode == 0, process.stderr[-6000:]
            assert next(directory.glob("out/**/adapter_model.*")).stat().st_size > 1000
        else:
            assert process.returncode != 0
            assert error_text in process.stderr, process.stderr[-6000:]


@pytest.mark.skipif(not find_spec("llamafactory"), reason="needs tox -e llamafactory")
@pytest.mark.parametrize(
    ("release", "accumulation", "error_text"),
    [("0.16.3", 4, "no_sync context manager is incompatible"), ("0.16.4", 1, "'_register_hooks_recursively'")],
    ids=["B", "E"],
)
def test_llamafactory_ppo_trains_only_with_repairs(release, accumulation, error_text, models, tmp_path):
    from tests.rewards.service import run_reward_server

    rows = [
        {"instruction": row["prompt"][0]["content"], "input": "", "output": "a"} for row in tiny.make_rows("ppo", 32)
    ]
    tiny.write_rows(tmp_path / "rows.jsonl", rows)
    (tmp_path / "dataset_info.json").write_text(json.dumps({"rows": {"file_name": "rows.jsonl"}}))
    with run_reward_server() as service:
        service.reply = lambda body: (200, {"scores": [float(message.count("a")) for message in body["messages"]]})
        settings = {
            "model_name_or_path": models(),
            "stage": "ppo",
            "do_train": True,
            "finetuning_type": "lora",
            "dataset": "rows",
            "dataset_dir": ".",
            "template": "empty",
            "cutoff_len": 32,
            "max_new_tokens": 4,
            "reward_model_type": "api",
            "reward_model": service.url,
            "deepspeed": "ds.json",
            "output_dir": "out",
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": accumulation,
            "max_steps": 2,
            "overwrite_output_dir": True,
            "report_to": "none",
            "ddp_backend": "gloo",
            "accelerator_config": {"use_configured_state": True},
        }
        (tmp_path / "run.yaml").write_text(json.dumps(settings))
        assert_needs_repairs(release, error_text, "llamafactory.launcher", ["run.yaml"], tmp_path)


@pytest.mark.skipif(not find_spec("swift"), reason="needs tox -e swift")
def test_swift_kto_trains_only_with_repairs(models, tmp_path):
    rows = [{"messages": row["prompt"] + row["completion"], "label": row["label"]} for row in tiny.make_rows("kto", 32)]
    tiny.write_rows(tmp_path / "rows.jsonl", rows)
    # Large batches: in bf16, TRL's metrics fail on a rank whose batch has one label only.
    arguments = f"""--rlhf_type kto --model {models()} --model_type llama --template default --train_type lora
        --dataset rows.jsonl --val_dataset rows.jsonl --torch_dtype bfloat16 --max_steps 2 --eval_steps 2
        --per_device_train_batch_size 8 --per_device_eval_batch_size 8 --gradient_accumulation_steps 1
        --deepspeed ds.json --output_dir out --report_to none --ddp_backend gloo --dataloader_num_workers 0
        --use_hf true --check_model false"""
    accelerator = ["--accelerator_config", json.dumps({"use_configured_state": True})]
    # With the Trainer's scheduler, the unrepaired run fails with another fault (empty-group-dropped) first.
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}}
    error_text = "still have inflight params"
    assert_needs_repairs(
        "0.15.2", error_text, "swift.cli.rlhf", arguments.split() + accelerator, tmp_path, scheduler=scheduler
    )
