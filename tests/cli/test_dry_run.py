"""Test that `--dry-run` raises the errors of a real run, and reports all invalid keys together."""

import json
import shutil
import time

import pytest

from dscompat import CompatError, ConfigError
from dscompat.cli.train import command
from tests import forked, tiny


@pytest.fixture
def dry_run(models, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_command(method="dpo", **settings):
        rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows(method))
        command.main([method, *forked.build_flags(**{"model": models(), "dataset": rows, "dry_run": True} | settings)])
        return capsys.readouterr().out

    return run_command


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "grpo", "reward": "acuracy"}, "Did you mean 'accuracy'?"),
        ({"method": "grpo", "reward": "accuracy"}, "takes 'solution', which is not a column"),
        ({"method": "grpo", "reward": "absent.py:f"}, "absent.py does not exist"),
        ({"method": "grpo", "reward": "format", "num_generations": 5}, "must divide the 8"),
        ({"method": "grpo", "reward": "format", "nproc": 3, "generation_batch_size": 32}, "multiple of the 24"),
        ({"deepspeed": "comment.json"}, "'_comment' is not a setting"),
        ({"lora_rank": 2, "lora_target_modules": "q_prj"}, "Did you mean 'q_proj'?"),
        ({"freeze_parameters": "layers.0"}, "matches no parameter"),
        ({"loraplus_lr_ratio": 4}, "no LoRA adapter is trained"),
        ({"sequence_parallel_size": 3, "nproc": 4}, "sequence_parallel_size"),
        ({"lr_scheduler_type": "cosine", "lr_scheduler_kwargs": {"x": 1}}, "is invalid for cosine"),
        ({"optim_args": "momentum=0.9"}, "momentum"),
        ({"optim": "adafactor"}, "full weight matrices"),
        ({"resume_from_checkpoint": True}, "holds no checkpoint"),
        ({"output_dir": "used"}, "already contains"),
        ({"ref_model": "./absent"}, "absent"),
        ({"load_in_4bit": True}, "only an adapter can train"),
        ({"load_in_4bit": True, "lora_rank": 2, "peft_kwargs": {"init_lora_weights": "pissa"}}, "unquantized"),
        ({"new_special_tokens": "<a>", "lora_rank": 2}, "cannot be resized"),
        ({"rope_scaling": "yarm"}, "must be one of linear"),
        ({"rope_scaling": {"type": "yarn", "facter": 2}}, "Did you mean 'factor'?"),
        ({"template": "glm4"}, "not the family of"),
        ({"loss_func": "absent.py:f"}, "does not exist"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_dry_run_rejects_invalid_settings(settings, message, dry_run, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # an unknown reward is treated as a model id
    (tmp_path / "comment.json").write_text(json.dumps({"_comment": "mine"}))
    (tmp_path / "used").mkdir()
    (tmp_path / "used/notes.txt").touch()
    with pytest.raises(CompatError) as caught:
        dry_run(**settings)
    assert message in str(caught.value)


def test_dry_run_reports_all_invalid_keys_together(dry_run):
    with pytest.raises(ConfigError) as caught:
        dry_run(lerning_rate=1, beta=-1, lmbda=1, neftune_noise_alpha=5)
    header, *lines = str(caught.value).splitlines()
    assert header == "there are 4 problems."
    assert sorted(line.split("'")[1] for line in lines) == ["beta", "lerning_rate", "lmbda", "neftune_noise_alpha"]


def test_many_unknown_keys_are_rejected_quickly(tmp_path):
    (tmp_path / "run.yaml").write_text("".join(f"learning_{index}: 1\n" for index in range(20_000)))
    start_time = time.process_time()
    with pytest.raises(ConfigError, match="at least 50 problems"):
        command.main(["dpo", str(tmp_path / "run.yaml")])
    assert time.process_time() - start_time < 10


def test_dry_run_prints_steps_and_global_batch_and_writes_nothing(dry_run, tmp_path):
    output = dry_run(nproc=2, per_device_train_batch_size=1, gradient_accumulation_steps=2, num_train_epochs=2)
    assert "The run has 6 steps. The global batch is 4 rows: 1 in a micro-batch x 2 accumulated x 2 ranks." in output
    output = dry_run("grpo", reward="format", nproc=4, generation_batch_size=64, max_steps=5)
    assert "5 steps, each with 2 optimizer steps. The global batch is 32 completions" in output
    assert not (tmp_path / "trainer_output").exists()


@pytest.mark.parametrize(
    ("settings", "example"),
    [
        ({}, "<user>a<end><assistant>[[b<end>]]<user>c<end><assistant>[[<think> </think> d<end>]]"),
        ({"train_on": "last_answer"}, "<user>a<end><assistant>b<end><user>c<end><assistant>[[<think>"),
        ({"train_on": "all"}, "<user>[[a<end><assistant>b<end><user>c<end><assistant><think> </think> d<end>]]"),
        ({"ignore_empty_think": True}, "[[b<end>]]<user>c<end><assistant><think> </think> [[d<end>]]"),
        ({"template": "deepseek"}, "User: a Assistant:[[b<end>]]User: c Assistant:[["),
    ],
)
def test_dry_run_example_marks_trained_tokens(settings, example, dry_run, models, tmp_path):
    model = shutil.copytree(models(vocab_size=64), tmp_path / "model")
    tiny.save_tokenizer(model, tiny.LETTERS + "<>/:UA")
    texts = ["a", "b", "c", "<think> </think> d"]
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    rows = tiny.write_rows(tmp_path / "conversation.jsonl", [{"messages": turns}])
    assert example in dry_run("sft", model=model, dataset=rows, **settings).replace("<unk><unk>", " ")
