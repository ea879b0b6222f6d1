"""Test the settings common to all methods, by their observable effects or against plain PyTorch."""

import contextlib
import io
import json

import pytest
import torch
import transformers

from tests import ranks, tiny
from tests.counting import count_gathers
from tests.trainers import plain, runs

pytestmark = pytest.mark.ranks

# The first letter identifies each row.
LETTERS = "abcdefghijkl"
LETTER_ROWS = [{"prompt": letter * 2, "completion": "yz"} for letter in LETTERS]


def run_sft(function, model, directory, rows=LETTER_ROWS, eval_rows=None, **settings):
    trainer_kwargs = {"train_dataset": rows, "eval_dataset": eval_rows}
    settings = runs.PLAIN_SGD | {"max_steps": 1} | settings
    return ranks.run(1, function, "sft", model, directory, trainer_kwargs=trainer_kwargs, **settings)


@pytest.mark.parametrize("warmup", [{"warmup_steps": 2}, {"warmup_ratio": 0.4}], ids=["steps", "ratio"])
def test_optimizer_and_scheduler_match_pytorch(warmup, models, tmp_path):
    rows = tiny.make_rows("sft", 6)
    adam = {"optim": "adamw_torch", "adam_beta1": 0.7, "adam_beta2": 0.8, "adam_epsilon": 1e-3, "weight_decay": 0.5}
    schedule = {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.4}, **warmup}
    settings = {"learning_rate": 0.02, "max_grad_norm": 0.3, "max_steps": 5, **adam, **schedule}
    actual = run_sft(runs.train, models(), tmp_path, rows, **settings)

    model = plain.load_model(models())
    matrices = [weight for weight in model.parameters() if weight.dim() > 1]
    norms = [weight for weight in model.parameters() if weight.dim() == 1]
    groups = [{"params": matrices, "weight_decay": 0.5}, {"params": norms, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=0.02, betas=(0.7, 0.8), eps=1e-3)
    scheduler = transformers.get_scheduler("cosine_with_min_lr", optimizer, 2, 5, {"min_lr_rate": 0.4})
    training = plain.TrainingLoop({"model": model}, optimizer=optimizer, max_grad_norm=0.3)
    episodes = plain.encode_episodes(models(), rows)
    for _ in range(5):
        training.update(plain.compute_sft_loss(model, episodes))
        training.end_step(learning_rate=scheduler.get_last_lr()[0])
        scheduler.step()
    expected = training.get_result()
    assert min(expected.get_column("grad_norm")) > 0.3
    assert actual.get_column("learning_rate") == pytest.approx(expected.get_column("learning_rate"))
    runs.assert_equals_oracle(expected, actual)


def record_batches(*args, **settings):
    """Return the decoded rows of each micro-batch, for training and for a subsequent evaluation."""
    trainer = runs.build_trainer(*args, padding_free=False, eval_strategy="no", **settings)
    batches = []

    def record_inputs(module, inputs):
        texts = trainer.processing_class.batch_decode(inputs[0])
        batches.append(([text.replace("<pad>", "") for text in texts], torch.is_grad_enabled()))

    trainer.model.get_input_embeddings().register_forward_pre_hook(record_inputs)
    trainer.train()
    # The first batch with gradients is the preflight run of the longest batch.
    training = [batch for batch, had_gradients in batches if had_gradients]
    batches.clear()
    if trainer.args.val_size:
        trainer.evaluate()
    return training[1:], [batch for batch, _ in batches]


def get_first_letters(batches):
    return ["".join(sorted(text[0] for text in batch)) for batch in batches]


def test_batches_follow_max_samples_and_fractional_epochs(models, tmp_path):
    settings = {"max_samples": 10, "shuffle_dataset": False, "max_steps": -1, "num_train_epochs": 1.5}
    training, _ = run_sft(
        record_batches, models(), tmp_path, **settings, micro_batch_size=3, gradient_accumulation_steps=1
    )
    assert get_first_letters(training) == ["abc", "def", "ghi", "j", "abc", "def"]


def test_step_accumulates_micro_batches(models, tmp_path):
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "shuffle_dataset": False}
    training, _ = run_sft(record_batches, models(), tmp_path, **settings)
    assert [len(batch) for batch in training] == [2, 2, 2, 2]
    assert sorted("".join(get_first_letters(training))) == list(LETTERS[:8])


def test_seed_determines_row_order(models, tmp_path):
    first, repeated, other = (
        get_first_letters(run_sft(record_batches, models(), tmp_path / name, seed=seed, max_steps=2)[0])
        for name, seed in (("first", 1), ("again", 1), ("other", 2))
    )
    assert first == repeated != other
    assert sorted("".join(first)) == sorted("".join(other)) == list(LETTERS)


def test_validation_split_is_disjoint_from_training_rows(models, tmp_path):
    training, evaluation = run_sft(record_batches, models(), tmp_path, val_size=0.5, per_device_eval_batch_size=2)
    assert [len(batch) for batch in evaluation] == [2, 2, 2]
    assert sorted("".join(get_first_letters(training + evaluation))) == list(LETTERS)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("keep_start", ["abcdefuv"]), ("keep_end", ["efuvwxy<end>"]), ("drop", [])],
)
def test_truncation_mode_applies_to_overlong_row(mode, expected, models, tmp_path):
    rows = [{"prompt": "abcdef", "completion": "uvwxy"}, {"prompt": "z", "completion": "z"}]
    (batch,), _ = run_sft(record_batches, models(), tmp_path, rows, max_length=8, truncation_mode=mode)
    assert sorted(batch) == [*expected, "zz<end>"]


def test_template_file_receives_tools_of_each_row(models, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for tool in tools or [] %}<system>{{ tool.function.name }}<end>{% endfor %}" + tiny.TEMPLATE
    )
    row = {"prompt": tiny.make_messages("user", "when?"), "completion": tiny.make_messages("assistant", "now")}
    tools = [{"type": "function", "function": {"name": "clock"}}]
    rows = [row | {"tools": tools}, row | {"tools": json.dumps(tools)}, row]
    actual = run_sft(runs.train, models(), tmp_path / "run", rows, chat_template_path=str(template), learning_rate=0.5)

    model = plain.load_model(models())
    training = plain.TrainingLoop({"model": model}, 0.5)
    (without_tools,) = plain.encode_episodes(models(), [row])
    with_tools = without_tools._replace(
        prompt=plain.load_encoder(models())("<system>clock<end>") + without_tools.prompt
    )
    training.update(plain.compute_sft_loss(model, [with_tools, with_tools, without_tools]))
    training.end_step()
    runs.assert_equals_oracle(training.get_result(), actual)


def get_metric_steps(result, metric):
    return [entry["step"] for entry in result.history if metric in entry]


def list_saved_steps(directory):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in directory.glob("checkpoint-*"))


# An epoch has two steps, and the run has five.
SCHEDULES = {
    "by steps": (
        {"logging_steps": 3, "logging_first_step": True, "eval_steps": 4, "eval_on_start": True},
        {"save_strategy": "steps", "save_steps": 0.6},
        {"logged": [1, 3, 5], "evaluated": [0, 4, 5], "saved": [3, 5]},
    ),
    "by epochs": (
        {"logging_strategy": "epoch", "eval_strategy": "epoch"},
        {"save_strategy": "epoch"},
        {"logged": [2, 4, 5], "evaluated": [2, 4, 5], "saved": [2, 4, 5]},
    ),
    "never": (
        {"logging_strategy": "no", "eval_strategy": "no"},
        {"save_strategy": "no"},
        {"logged": [5], "evaluated": [], "saved": []},
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_logging_evaluation_and_saving_follow_schedule(name, models, tmp_path):
    reporting, saving, expected = SCHEDULES[name]
    result = run_sft(runs.train, models(), tmp_path, eval_rows=LETTER_ROWS[:2], max_steps=5, **reporting, **saving)
    actual = {"logged": get_metric_steps(result, "loss"), "evaluated": get_metric_steps(result, "eval_loss")}
    assert actual | {"saved": list_saved_steps(tmp_path)} == expected


def list_saved_steps_at_first_evaluation(method, model, directory, **settings):
    trainer = runs.build_trainer(method, model, directory, **settings)
    snapshots = []
    evaluate = trainer.evaluate

    def record_and_evaluate():
        snapshots.append(list_saved_steps(directory))
        return evaluate()

    trainer.evaluate = record_and_evaluate
    trainer.train()
    return snapshots[0]


@pytest.mark.parametrize(("save_before_eval", "expected"), [(True, [1]), (False, [])])
def test_save_before_eval_saves_checkpoint_before_evaluation(save_before_eval, expected, models, tmp_path):
    settings = {"max_steps": 2, "eval_steps": 1, "save_strategy": "steps", "save_before_eval": save_before_eval}
    assert (
        run_sft(list_saved_steps_at_first_evaluation, models(), tmp_path, eval_rows=LETTER_ROWS[:2], **settings)
        == expected
    )


def capture_stderr(*args, **settings):
    with contextlib.redirect_stderr(io.StringIO()) as output:
        runs.train(*args, **settings)
    return output.getvalue()


@pytest.mark.parametrize("disabled", [True, False])
def test_disable_tqdm_replaces_progress_bar_with_log_lines(disabled, models, tmp_path):
    output = run_sft(capture_stderr, models(), tmp_path, disable_tqdm=disabled)
    assert ("step 1/1: " in output) == disabled
    assert ("step/s" in output or "s/step" in output) != disabled


def test_tensorboard_writes_to_logging_dir(models, tmp_path):
    run_sft(runs.train, models(), tmp_path / "run", report_to=["tensorboard"], logging_dir=str(tmp_path / "board"))
    (events,) = tmp_path.rglob("events.out.tfevents.*")
    assert events.parent == tmp_path / "board"
    assert b"train/loss" in events.read_bytes()


def test_dropout_applies_unless_disabled(models, tmp_path):
    rows = tiny.make_rows("sft", 6)
    model = models("gpt2", resid_pdrop=0.5)
    loss_without_dropout = plain.compute_sft_loss(plain.load_model(model), plain.encode_episodes(model, rows)).item()
    dropout_off = run_sft(runs.train, model, tmp_path / "off", rows, disable_dropout=True)
    dropout_on = run_sft(runs.train, model, tmp_path / "on", rows, disable_dropout=False)
    assert dropout_off.get_column("loss") == pytest.approx([loss_without_dropout], abs=1e-5)
    assert dropout_on.get_column("loss") != pytest.approx([loss_without_dropout], abs=1e-3)


def test_model_init_kwargs_are_passed_to_from_pretrained(models, tmp_path):
    rows = tiny.make_rows("sft", 6)
    actual = run_sft(runs.train, models(), tmp_path, rows, model_init_kwargs={"rms_norm_eps": 0.5})
    model = transformers.AutoModelForCausalLM.from_pretrained(models(), rms_norm_eps=0.5)
    assert actual.get_column("loss") == pytest.approx(
        [plain.compute_sft_loss(model, plain.encode_episodes(models(), rows)).item()]
    )


def count_layer_forwards(*args, **settings):
    trainer = runs.build_trainer(*args, **settings)
    calls = []
    trainer.model.model.layers[0].input_layernorm.register_forward_pre_hook(lambda *_: calls.append(1))
    runs.run_step(trainer)
    return len(calls)


@pytest.mark.parametrize(("checkpointed", "expected"), [(False, 1), (True, 2)])
def test_gradient_checkpointing_recomputes_layers(checkpointed, expected, models, tmp_path):
    assert run_sft(count_layer_forwards, models(), tmp_path, gradient_checkpointing=checkpointed) == expected


def count_step_gathers(*args, **settings):
    trainer = runs.build_trainer(*args, **settings)
    with count_gathers() as gathers:
        runs.run_step(trainer)
    return len(gathers)


def test_resident_weights_are_gathered_once_per_step(models, tmp_path):
    resident, released = (
        ranks.run(2, count_step_gathers, "sft", models(), tmp_path, keep_weights_resident=keep)
        for keep in (True, False)
    )
    assert 0 < 3 * resident <= released


def test_sharded_generation_gathers_for_every_token(models, tmp_path):
    common = {"keep_weights_resident": False, "max_completion_length": 8, "beta": 0.0, "micro_batch_size": 3}
    common["deepspeed"] = runs.make_zero_config(3, stage3_max_live_parameters=0, stage3_max_reuse_distance=0)
    gathered, sharded = (
        ranks.run(2, count_step_gathers, "grpo", models(), tmp_path, **common, ds3_gather_for_generation=gather)
        for gather in (True, False)
    )
    layer_count = 2
    assert sharded - gathered >= 7 * layer_count


def measure_max_decode_batch_size(*args, **settings):
    trainer = runs.build_trainer(*args, **settings)
    batch_sizes = []

    def record_inputs(module, inputs):
        row_count, length = inputs[0].shape
        if length == 1:
            batch_sizes.append(row_count)

    trainer.model.get_input_embeddings().register_forward_pre_hook(record_inputs)
    runs.run_step(trainer)
    return max(batch_sizes)


def test_rollout_batch_size_limits_decode_batch(models, tmp_path):
    assert (
        ranks.run(1, measure_max_decode_batch_size, "grpo", models(), tmp_path, **runs.PLAIN_SGD, rollout_batch_size=2)
        == 2
    )
