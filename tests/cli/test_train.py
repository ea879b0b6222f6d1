import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import forked, ranks, tiny
from tests.tiers import mark_slow

pytestmark = pytest.mark.ranks


@pytest.fixture
def settings(models, tmp_path):
    return {
        "method": "dpo",
        "model": models(),
        "dataset": tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows("dpo")),
        "output_dir": tmp_path / "out",
        "lora_rank": 2,
        "per_device_train_batch_size": 2,
        "max_steps": 3,
        "learning_rate": 0.01,
        "logging_steps": 1,
    }


def read_losses(directory):
    return [entry["loss"] for entry in forked.read_metrics(directory) if "loss" in entry]


def test_train_writes_metrics_logs_and_checkpoints(settings):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    output = forked.train(
        **settings,
        nproc=2,
        deepspeed="zero3",
        val_size=2,
        plot_loss=True,
        report_to=["tensorboard", "wandb"],
        run_name="fern",
    )
    directory, (*steps, evaluation) = settings["output_dir"], forked.read_metrics(settings["output_dir"])
    assert steps[0]["loss"] == pytest.approx(math.log(2))
    assert all({"step", "loss", "grad_norm", "step_time"} <= entry.keys() for entry in steps)
    assert (evaluation["step"], "eval_loss" in evaluation) == (3, True)
    events = EventAccumulator(str(directory / "runs")).Reload().Scalars("train/loss")
    assert [event.value for event in events] == pytest.approx(read_losses(directory))
    wandb_log = next(directory.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert b"train/loss" in wandb_log
    assert b"\x04fern" in wandb_log  # with its length prefix; the config has the name too, but in quotes
    assert (directory / "checkpoint-3" / "rank1-0.safetensors").is_file()
    assert (directory / "training_loss.png").read_bytes().startswith(b"\x89PNG")
    assert output.count("11 rows") == 1
    assert "tokens/s" in output
    assert "DeepSpeed" not in output
    assert output.strip().endswith(f"peft.AutoPeftModelForCausalLM.from_pretrained('{directory}')")
    forked.train(**settings | {"max_steps": 2}, overwrite_output_dir=True)
    assert (len(read_losses(directory)), [path.name for path in directory.glob("checkpoint-*")]) == (
        2,
        ["checkpoint-2"],
    )


def test_train_uses_scheduler_of_deepspeed_config(settings, tmp_path):
    scheduler_params = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto") | {
        "warmup_type": "linear"
    }
    config = {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}}}
    config |= {"scheduler": {"type": "WarmupLR", "params": scheduler_params}, "zero_optimization": {"stage": 2}}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    forked.train(**settings | {"max_steps": 6}, deepspeed=tmp_path / "ds.json", warmup_steps=4)
    rates = [entry["learning_rate"] for entry in forked.read_metrics(settings["output_dir"])]
    assert (rates[0], rates[-1], rates == sorted(rates)) == (0, 0.01, True)


def test_dry_run_and_row_validation_need_no_weights(settings, tmp_path):
    settings["model"] = shutil.copytree(
        settings["model"], tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    output = forked.train(**settings, dry_run=True)
    first_row = {key: turns[0]["content"] for key, turns in tiny.make_rows("dpo")[0].items()}
    assert "learning_rate: 0.01" in output
    assert f"<user>{first_row['prompt']}<end><assistant>[[{first_row['chosen']}<end>]]" in output
    assert not settings["output_dir"].exists()
    tiny.write_rows(settings["dataset"], [*tiny.make_rows("dpo", 2), {"prompt": "p", "chosen": "c"}])
    assert "rows.jsonl, line 3: 'rejected' is missing" in forked.train_expecting_error(**settings, nproc=2)


def test_train_warns_of_fallback_template_and_padded_batches(settings, models, tmp_path):
    model = shutil.copytree(models("bloom"), tmp_path / "model")
    tiny.save_tokenizer(model, template=None)
    output = forked.train(**settings | {"model": model})
    assert "no chat template" in output
    assert "padded batches" in output


@pytest.mark.parametrize(
    ("flags", "stored_key"),
    [
        (
            {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "use_bnb_nested_quant": True},
            "bnb_4bit_use_double_quant",
        ),
        *mark_slow([({"load_in_8bit": True}, "load_in_8bit")]),
    ],
)
def test_quantization_flags_are_stored_in_checkpoint(flags, stored_key, settings, models):
    from dscompat.models.storage.stored_checkpoint import StoredCheckpoint

    forked.train(
        **settings | flags | {"model": models(hidden_size=64), "lora_rank": 2, "save_steps": 1, "max_steps": 1}
    )
    checkpoint = StoredCheckpoint(settings["output_dir"] / "checkpoint-1")
    config = json.loads(bytes(checkpoint.read_model_metadata()["files"]["model"]["config.json"]))["quantization_config"]
    assert (config[stored_key], config["bnb_4bit_quant_type"]) == (True, "fp4")


def test_help_does_not_import_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "dscompat", "train", "--help"], capture_output=True, text=True
    )
    assert "--num_generations" in result.stdout
    assert "torch" not in result.stderr


def build_launch_commands(launcher, port, directory):
    bin_directory, train_command = Path(sys.executable).parent, ["dscompat", "train"]
    if launcher == "two nodes":
        torchrun_command = [
            bin_directory / "torchrun",
            "--nnodes=2",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        ]
        return [
            [*torchrun_command, f"--node-rank={rank}", "-m", *train_command, "--deepspeed", "zero3"] for rank in (0, 1)
        ]
    if launcher == "mpirun":
        if not shutil.which("mpirun"):
            pytest.skip("needs Open MPI")
        launcher_command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
        return [[*launcher_command, bin_directory / "dscompat", "train", "--deepspeed=zero3"]]
    if launcher == "deepspeed":
        launcher_command = [bin_directory / "deepspeed", "--num_accelerators=2", f"--master_port={port}", "--module"]
        return [[*launcher_command, *train_command, "--deepspeed", "zero3"]]
    config = {"distributed_type": "DEEPSPEED", "num_processes": 2, "mixed_precision": "no", "main_process_port": port}
    config |= {"compute_environment": "LOCAL_MACHINE", "deepspeed_config": {"zero_stage": 3, "gradient_clipping": 1.0}}
    (directory / "accelerate.yaml").write_text(json.dumps(config))
    return [
        [bin_directory / "accelerate", "launch", "--config_file", directory / "accelerate.yaml", "-m", *train_command]
    ]


@pytest.mark.parametrize("launcher", mark_slow(["two nodes", "accelerate", "deepspeed", "mpirun"]))
def test_external_launcher_matches_builtin_launcher(launcher, settings, tmp_path, monkeypatch):
    forked.train(**settings | {"output_dir": tmp_path / "builtin"}, nproc=2, deepspeed="zero3")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    processes = [
        subprocess.Popen([*command, *forked.build_flags(**settings)])
        for command in build_launch_commands(launcher, ranks.find_free_port(), tmp_path)
    ]
    try:
        assert [process.wait(200) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.terminate()
    assert read_losses(settings["output_dir"]) == read_losses(tmp_path / "builtin")
