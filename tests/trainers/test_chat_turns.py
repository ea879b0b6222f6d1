"""Test that the end-of-turn token stops rollouts and is saved, and that a turn's weight scales its loss."""

import json
import shutil

import pytest
import torch
import transformers

from tests import ranks, tiny
from tests.export import exporting
from tests.trainers import runs

pytestmark = pytest.mark.ranks

END, PAD, SYSTEM = (tiny.SPECIAL_TOKENS.index(token) for token in ("<end>", "<pad>", "<system>"))
ONE_STEP = {"deepspeed": runs.make_zero_config(0), "max_steps": 1, "micro_batch_size": 3}


@pytest.fixture
def base_model(models, tmp_path):
    """Return a model whose EOS token differs from its template's end-of-turn token."""
    directory = shutil.copytree(models(eos_token_id=PAD), tmp_path / "base")
    tokenizer_config = json.loads((directory / "tokenizer_config.json").read_text())
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config | {"eos_token": "<pad>"}))
    return str(directory)


def read_eos_token_ids(directory):
    return transformers.GenerationConfig.from_pretrained(directory).eos_token_id


def generate_rollouts(model, directory):
    from dscompat.rollout.generator import Request

    trainer = runs.build_trainer("grpo", model, directory, stop_words=["<system>", "z", "bc"], **ONE_STEP)
    generations = runs.get_generator(trainer).generate([Request([3, 7, 1, 4], (seed,), 30) for seed in range(400)])
    return [(trainer.processing_class.decode(generation.ids), generation.finish_reason) for generation in generations]


def test_rollouts_stop_at_end_of_turn_and_stop_words(base_model, tmp_path):
    stops = ("<end>", "<pad>", "<system>", "z", "bc")
    rollouts = ranks.run(2, generate_rollouts, base_model, tmp_path / "out")
    for text, reason in rollouts:
        assert sum(map(text.count, stops)) == text.endswith(stops) == (reason == "stop")
    assert all(any(text.endswith(stop) for text, _ in rollouts) for stop in stops)


@pytest.mark.parametrize("adapter", [None, {}], ids=["full", "lora"])
def test_end_of_turn_token_is_saved_and_exported(adapter, base_model, tmp_path):
    output_directory = tmp_path / "out"
    ranks.run(
        2,
        runs.train,
        "sft",
        base_model,
        output_directory,
        adapter=adapter,
        save=True,
        save_strategy="steps",
        **ONE_STEP,
    )
    assert read_eos_token_ids(output_directory) == [PAD, END]
    exports = {"checkpoint": [output_directory / "checkpoint-1"], "merged": [output_directory, "--merge"]}
    for name, arguments in exports.items():
        exporting.run_export(arguments[0], tmp_path / name, *arguments[1:])
        assert read_eos_token_ids(tmp_path / name) == [PAD, END]


def test_eos_token_ends_plain_text_and_is_saved(base_model, tmp_path):
    assert ranks.run(2, save_and_get_last_token_id, base_model, tmp_path / "out") == SYSTEM
    assert read_eos_token_ids(tmp_path / "out") == [PAD, SYSTEM]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").eos_token == "<system>"
    assert "not a token" in ranks.run(
        2, runs.get_training_error, "sft", base_model, tmp_path / "other", eos_token="<stop>"
    )


def save_and_get_last_token_id(model, directory):
    trainer_kwargs = {"train_dataset": [{"text": "abc"}] * 6, "eval_dataset": None}
    trainer = runs.build_trainer(
        "sft", model, directory, trainer_kwargs=trainer_kwargs, eos_token="<system>", **ONE_STEP
    )
    trainer.save_model()
    return trainer._run.datasets.train[0].completions[0].ids[-1]


def test_turn_weight_scales_loss(models, tmp_path):
    weights = {"ab": 0.25, "cd": 0, "ef": 2}
    messages = []
    for answer, weight in weights.items():
        messages += [*tiny.make_messages("user", "q"), {"role": "assistant", "content": answer, "weight": weight}]
    trainer_kwargs = {"train_dataset": [{"messages": messages}] * 300, "eval_dataset": None}
    result = ranks.run(
        2,
        runs.train,
        "sft",
        models(),
        tmp_path,
        trainer_kwargs=trainer_kwargs,
        dataset_num_proc=2,
        train_on="answers",
        **ONE_STEP,
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(models())
    ids = torch.tensor(tokenizer.encode(tokenizer.apply_chat_template(messages, tokenize=False)))
    logits = transformers.AutoModelForCausalLM.from_pretrained(models())(ids[None]).logits[0]
    losses = torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none")
    per_token = torch.tensor([value for weight in weights.values() for value in [0] * 4 + [weight] * 3])
    assert result.get_column("loss") == pytest.approx([(losses * per_token[1:]).sum().item() / 6], rel=1e-4)


def test_version_1_checkpoint_rejects_changed_rows_but_accepts_changed_max_length(tmp_path):
    from tests.trainers.test_stored_runs import MODEL, SAMPLES, SETTINGS

    directory = shutil.copytree(SAMPLES / "dpo-run-v1", tmp_path / "run")
    settings = SETTINGS | {"resume_from_checkpoint": True, "max_steps": 2}
    changed_dataset = {"train_dataset": tiny.make_rows("dpo", seed=5)}
    assert "other data" in ranks.run(
        2, runs.get_training_error, "dpo", MODEL, directory, trainer_kwargs=changed_dataset, **settings
    )
    assert ranks.run(2, runs.train, "dpo", MODEL, directory, max_length=14, **settings).get_column("step")[-1] == 2
