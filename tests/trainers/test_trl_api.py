"""Test compatibility with TRL's Python API: its scripts and configs, callbacks, metrics, and the Hub."""

import dataclasses
import itertools
import json
import re
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import torch
import transformers
import trl

from dscompat import ConfigError, trainers
from dscompat.config import conversion
from dscompat.config.fields import was_given
from tests import ranks, tiny
from tests.tiers import mark_slow
from tests.trainers import hub_server, plain, runs
from tests.trainers.attempts import attempt_on_current_rank, attempt_training, complete_training, list_checkpoint_steps

SCRIPTS = {"sft": "sft", "dpo": "dpo", "kto": "kto", "reward": "rm", "grpo": "grpo", "rloo": "grpo"}
IMPORTS = {"all": r"\w+", "trainer and config": r"\w+Trainer|[A-Z]{3,4}Config|RewardConfig", "trainer": r"\w+Trainer"}
DEFAULT_SCRIPT_CASES = list(zip(SCRIPTS, itertools.cycle(IMPORTS)))
SLOW_SCRIPT_CASES = [case for case in itertools.product(SCRIPTS, IMPORTS) if case not in DEFAULT_SCRIPT_CASES]


def rewrite_trl_imports(source, pattern):
    def rewrite_import(match):
        names = match[2].split(", ")
        modules = ["dscompat.trainers" if re.fullmatch(pattern, name) else "trl" for name in names]
        return "\n".join(f"{match[1]}from {module} import {name}" for module, name in zip(modules, names, strict=True))

    return re.sub(r"^( *)from trl import (.+)$", rewrite_import, source, flags=re.MULTILINE)


def run_script(source, arguments):
    with mock.patch.object(sys, "argv", ["script.py", *arguments]), mock.patch.dict("os.environ"):
        exec(source, {"__name__": "__main__"})


@pytest.mark.ranks
@pytest.mark.parametrize(("name", "imports"), [*DEFAULT_SCRIPT_CASES, *mark_slow(SLOW_SCRIPT_CASES)])
def test_trl_script_trains_with_only_imports_changed(name, imports, models, tmp_path):
    source = rewrite_trl_imports(
        Path(trl.__file__).with_name("scripts").joinpath(f"{name}.py").read_text(), IMPORTS[imports]
    )
    assert "from dscompat.trainers import" in source
    (tmp_path / "data").mkdir()
    tiny.write_rows(tmp_path / "data/train.jsonl", tiny.make_rows(SCRIPTS[name]))
    config = tmp_path / "ds.json"
    config.write_text(json.dumps(runs.make_zero_config(3)))
    arguments = f"--model_name_or_path {models()} --dataset_name {tmp_path / 'data'} --output_dir {tmp_path / 'out'}"
    arguments += " --max_steps 2 --logging_steps 1 --learning_rate 0.01 --bf16 false --per_device_train_batch_size 4"
    if SCRIPTS[name] == "grpo":
        arguments += " --reward_funcs think_format_reward tests.tiny.share_of_early_letters --max_completion_length 6"
    arguments += {
        "all": " --no_remove_unused_columns --deepspeed zero3",
        "trainer": f" --use_cpu --deepspeed {config}",
    }.get(imports, "")
    ranks.run(2, run_script, source, arguments.split())

    log = [json.loads(line) for line in (tmp_path / "out/metrics.jsonl").read_text().splitlines()]
    assert len(log) == 2 and min(entry["grad_norm"] for entry in log) > 0
    before, after = (transformers.AutoModel.from_pretrained(directory) for directory in (models(), tmp_path / "out"))
    assert (before.norm.weight - after.norm.weight).abs().max() > 0.005


def test_convert_config_preserves_trl_values_and_defaults(caplog):
    trl_config = trl.GRPOConfig(use_cpu=True, beta=0.3, gradient_accumulation_steps=2, dataloader_num_workers=4)
    args = conversion.convert_config(trl_config, trainers.GRPOConfig)
    assert (args.beta, args.bf16, args.gradient_checkpointing, args.max_length) == (0.3, True, True, None)
    explicit_names = {field.name for field in dataclasses.fields(args) if was_given(args, field.name)}
    assert explicit_names - {"output_dir", "report_to"} == {"beta", "gradient_accumulation_steps", "eval_strategy"}
    assert "not used: dataloader_num_workers" in " ".join(args._iter_warnings())
    with pytest.raises(ConfigError, match="the reference model is never updated"):
        conversion.convert_config(trl.DPOConfig(use_cpu=True, sync_ref_model=True), trainers.DPOConfig)
    with pytest.raises(ConfigError, match="must be a SFTConfig, of dscompat or of TRL, not trl's GRPOConfig"):
        conversion.convert_config(trl_config, trainers.SFTConfig)


def test_config_accepts_command_line_keys():
    args = trainers.SFTConfig(max_seq_length=7, gradient_checkpointing_kwargs={"a": 1}, completion_only_loss=False)
    args.dataloader_num_workers = 2
    args = dataclasses.replace(args, seed=1)
    assert (args.max_length, was_given(args, "max_length"), args.train_on) == (7, True, "all")
    assert args.dataloader_num_workers == 2
    assert "gradient_checkpointing_kwargs, dataloader_num_workers" in " ".join(args._iter_warnings())
    with pytest.raises(ConfigError, match="only sft adds noise"):
        trainers.DPOConfig(neftune_noise_alpha=5)
    with pytest.raises(ConfigError, match="Remove one of them"):
        trainers.SFTConfig(max_seq_length=7, max_length=8)


@pytest.mark.parametrize(("name", "alternative"), [("data_collator", "input_ids"), ("compute_loss_func", "loss_func")])
def test_unsupported_trainer_argument_suggests_alternative(name, alternative):
    with pytest.raises(ConfigError, match=f"takes no '{name}'.* Give {alternative} "):
        trainers.SFTTrainer("m", **{name: print})


class EventRecorder(transformers.TrainerCallback):
    """Records events, requests a save and an evaluation after step 1, and stops training after step 3."""

    def __init__(self):
        self.events = []

    def on_step_end(self, args, state, control, **_):
        self.events.append(("on_step_end", state.global_step))
        control.should_save = control.should_evaluate = state.global_step == 1
        control.should_training_stop = state.global_step == 3

    def on_save(self, args, state, control, **_):
        assert any(Path(args.output_dir, f"checkpoint-{state.global_step}").iterdir())
        self.events.append(("on_save", state.global_step))


for _event in "train_begin epoch_begin step_begin substep_end optimizer_step evaluate epoch_end train_end".split():
    setattr(
        EventRecorder,
        f"on_{_event}",
        lambda self, _, state, *a, e=_event, **k: self.events.append((e, state.global_step)),
    )
CALLBACK_SETTINGS = {"max_steps": 9, "save_strategy": "no", "eval_strategy": "no", "gradient_accumulation_steps": 2}


def record_dscompat_events(model, directory):
    """Add the callback on rank 0 only, so that its control flags must be sent to the other rank."""
    trainer_kwargs = {"train_dataset": tiny.make_rows("sft", 8)}
    trainer = runs.build_trainer("sft", model, directory, trainer_kwargs=trainer_kwargs, **CALLBACK_SETTINGS)
    recorder = EventRecorder()
    if trainer.accelerator.is_main_process:
        trainer.add_callback(recorder)
    assert trainer.train().global_step == 3
    return recorder.events


@pytest.mark.ranks
def test_callback_events_match_trl(models, tmp_path):
    from datasets import Dataset

    recorder = EventRecorder()
    args = trl.SFTConfig(tmp_path / "trl", per_device_train_batch_size=2, use_cpu=True, bf16=False, **CALLBACK_SETTINGS)
    rows = Dataset.from_list(tiny.make_rows("sft", 8))
    trl.SFTTrainer(models(), args, train_dataset=rows, eval_dataset=rows, callbacks=[recorder]).train()
    events = ranks.run(2, record_dscompat_events, models(), tmp_path / "dscompat")
    # A checkpoint is saved before its evaluation, which may fail.
    save_index = events.index(("on_save", 1))
    events[save_index : save_index + 2] = events[save_index + 1], events[save_index]
    assert events == recorder.events


class SaveAfterSecondEvaluation(transformers.TrainerCallback):
    def on_evaluate(self, args, state, control, **_):
        control.should_save = state.global_step == 2


@pytest.mark.ranks
def test_callback_can_request_save_after_evaluation(models, tmp_path):
    trainer_kwargs = {"callbacks": [SaveAfterSecondEvaluation]}
    complete_training(
        "sft", models(), tmp_path, trainer_kwargs=trainer_kwargs, max_steps=4, eval_steps=1, save_steps=100
    )
    assert list_checkpoint_steps(tmp_path) == [2, 4]


def get_zero_stage_under_accelerate(model, directory):
    variables = {"USE_DEEPSPEED": "true", "DEEPSPEED_ZERO_STAGE": "3"}
    with mock.patch.dict("os.environ", {f"ACCELERATE_{name}": value for name, value in variables.items()}):
        trainer = trainers.SFTTrainer(
            model, trainers.SFTConfig(output_dir=directory), train_dataset=tiny.make_rows("sft")
        )
    return runs.get_engine(trainer).zero_stage


@pytest.mark.ranks
def test_trainer_reads_deepspeed_settings_of_accelerate_launch(models, tmp_path):
    assert ranks.run(2, get_zero_stage_under_accelerate, models(), str(tmp_path)) == 3


class FailingCallback(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        assert state.global_step < 2 or state.is_world_process_zero, "on rank 1"


@pytest.mark.ranks
def test_callback_error_on_one_rank_saves_completed_step(models, tmp_path):
    outcome = attempt_training(
        "sft", models(), tmp_path, trainer_kwargs={"callbacks": [FailingCallback]}, save_steps=100
    )
    assert "FailingCallback.on_step_end raised AssertionError: on rank 1" in outcome.error
    assert list_checkpoint_steps(tmp_path) == [2]


@pytest.mark.ranks
@pytest.mark.parametrize("mechanism", ["callback", "setting"])
def test_early_stopping_counter_persists_across_resume(mechanism, models, tmp_path):
    """Rank a higher loss as better, so that the first evaluation stays the best."""
    settings = {"eval_steps": 1, "metric_for_best_model": "loss", "greater_is_better": True, "optim": "sgd"}
    settings |= {"lr_scheduler_type": "constant", "save_steps": 1, "learning_rate": 0.05}
    if mechanism == "callback":
        settings["trainer_kwargs"] = {"callbacks": [transformers.EarlyStoppingCallback(3)]}
    else:
        settings |= {"early_stopping_patience": 3}
    assert (
        complete_training("sft", models(), tmp_path / "uninterrupted", **settings, max_steps=9).state.global_step == 4
    )
    complete_training("sft", models(), tmp_path / "resumed", **settings, max_steps=3)
    for _ in range(2):
        outcome = complete_training(
            "sft", models(), tmp_path / "resumed", **settings, max_steps=9, resume_from_checkpoint=True
        )
        assert (outcome.state.global_step, outcome.state.best_global_step) == (4, 1)
        assert "training stops early" in outcome.log_text


def take_argmax(logits, labels):
    return logits.argmax(-1)


def compute_token_sums(prediction):
    tokens, labels = prediction
    is_trained = labels[:, 1:] != -100
    return {
        "predicted": tokens[:, :-1][is_trained].sum(),
        "labels": labels[:, 1:][is_trained].sum(),
        "rows": len(labels),
    }


def format_row(row):
    return f"{row['prompt'][0]['content']} {row['completion'][0]['content']}"


@pytest.mark.ranks
@pytest.mark.parametrize("layout", [{}, {"sequence_parallel_size": 2}], ids=["data parallel", "sequence parallel"])
def test_compute_metrics_runs_on_each_eval_dataset(layout, models, tmp_path):
    eval_datasets = {"a": tiny.make_rows("sft", 5, seed=1), "b": tiny.make_rows("sft", 3, seed=2)}
    trainer_kwargs = {
        "eval_dataset": eval_datasets,
        "compute_metrics": compute_token_sums,
        "preprocess_logits_for_metrics": take_argmax,
    }
    settings = {"max_steps": 1, "metric_for_best_model": "b_predicted", "micro_batch_size": 3, **layout}
    outcome = complete_training("sft", models(), tmp_path, trainer_kwargs=trainer_kwargs, **settings)
    model, entry = plain.load_model(tmp_path), outcome.state.log_history[-1]
    for name, rows in eval_datasets.items():
        answers = plain.encode_episodes(models(), rows)
        assert entry[f"eval_{name}_loss"] == pytest.approx(plain.compute_sft_loss(model, answers).item(), abs=1e-5)
        assert entry[f"eval_{name}_predicted"] == sum(
            plain.compute_logits(model, answer).argmax(-1).sum() for answer in answers
        )
        assert (entry[f"eval_{name}_labels"], entry[f"eval_{name}_rows"]) == (
            sum(sum(answer.ids) for answer in answers),
            len(rows),
        )
    assert outcome.state.best_metric == entry["eval_b_predicted"]


def compute_accuracy(prediction):
    return {"custom": (prediction.predictions[:, 0] > prediction.predictions[:, 1]).mean()}


@pytest.mark.ranks
def test_compute_metrics_receives_reward_model_scores(models, tmp_path):
    entry = complete_training(
        "rm", models(), tmp_path, trainer_kwargs={"compute_metrics": compute_accuracy}
    ).state.log_history[-1]
    assert 0 < entry["eval_custom"] == pytest.approx(entry["eval_accuracy"])


@pytest.mark.ranks
def test_formatting_func_and_dataset_text_field_match_text_column(models, tmp_path):
    rows = tiny.make_rows("sft")
    variants = [
        {"trainer_kwargs": {"train_dataset": [{"text": format_row(row)} for row in rows], "eval_dataset": None}},
        {"trainer_kwargs": {"train_dataset": rows, "eval_dataset": None, "formatting_func": format_row}},
        {
            "trainer_kwargs": {"train_dataset": [{"x": format_row(row)} for row in rows], "eval_dataset": None},
            "dataset_text_field": "x",
        },
    ]
    first, *others = (
        ranks.run(2, runs.train, "sft", models(), tmp_path / str(index), **variant)
        for index, variant in enumerate(variants)
    )
    for other in others:
        runs.assert_same_result(first, other)


def train_with_hub_endpoint(url, *args, **settings):
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    with mock.patch.multiple(huggingface_hub.constants, ENDPOINT=url, HUGGINGFACE_CO_URL_TEMPLATE=template):
        return attempt_on_current_rank(*args, **settings)


@pytest.mark.ranks
def test_push_to_hub_checks_token_and_uploads_only_model_files(models, tmp_path):
    settings = {"push_to_hub": True, "hub_model_id": "model", "hub_private_repo": True, "hub_revision": "dev"}
    with hub_server.serve_hub() as hub:
        rejected = ranks.run(
            2, train_with_hub_endpoint, hub.url, "dpo", models(), tmp_path / "rejected", **settings, hub_token="wrong"
        )
        assert "'push_to_hub' cannot write to model" in rejected.error and rejected.state.global_step == 0

        hub.files |= {"model-00001-of-00002.safetensors": b"old", "notes.txt": b"user notes"}
        outcome = ranks.run(
            2,
            train_with_hub_endpoint,
            hub.url,
            "dpo",
            models(),
            tmp_path / "out",
            **settings,
            hub_token=hub_server.TOKEN,
        )
    assert outcome.error is None
    assert hub.commits == ["/api/models/owner/model/commit/dev"]
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    assert not any(re.search("checkpoint|jsonl|run_settings|00002", name) for name in hub.files)
    (tmp_path / "downloaded").mkdir()
    for name, content in hub.files.items():
        (tmp_path / "downloaded" / name).write_bytes(content)
        assert hub_server.TOKEN.encode() not in content and str(tmp_path.parent).encode() not in content
    weights = {f"model.{name}": weight for name, weight in plain.load_model(tmp_path / "downloaded").named_parameters()}
    torch.testing.assert_close(weights, outcome.result.weights, atol=0, rtol=0)
    assert "dpo" in huggingface_hub.ModelCard(hub.files["README.md"].decode()).data.tags
    assert hub.files["notes.txt"] == b"user notes"
    assert not any(
        hub_server.TOKEN.encode() in path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()
    )
