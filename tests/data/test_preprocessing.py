"""Building a run's datasets from rows and settings: the token cache, worker processes and log messages."""

import os

import pytest

from dscompat import ConfigError, DataError
from dscompat.data.datasets import preprocessing
from dscompat.data.datasets.process_pool import map_in_processes
from dscompat.data.io.sources import DatasetSource
from dscompat.trainers import DPOConfig, GKDConfig, GRPOConfig, SFTConfig
from dscompat.trainers.algorithms.dpo import DPO
from dscompat.trainers.algorithms.gkd import GKD
from dscompat.trainers.algorithms.grpo import GRPO
from dscompat.trainers.algorithms.sft import SFT
from tests import tiny
from tests.cli.resolution import FACTORY, SWIFT, TRL, resolve_settings
from tests.data import chat
from tests.data.chat import make_assistant_turn, make_user_turn
from tests.data.tokenizing import build_datasets

TEMPLATE = (
    "{{ style }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}{{ '!' if enable_thinking is false and add_generation_prompt }}"
)
ROW = {"messages": [make_user_turn("Q"), make_assistant_turn("A")]}


def build_sft_datasets(rows, tokenizer=None, **settings):
    args = SFTConfig(**{"train_on": "answers"} | settings)
    return build_datasets(rows, None, tokenizer or chat.build_tokenizer(TEMPLATE), SFT.get_spec(args), args)


def build_gkd_datasets(rows, eval_rows=None, **settings):
    args = GKDConfig(**settings)
    return build_datasets(rows, eval_rows, chat.build_tokenizer(TEMPLATE), GKD.get_spec(args), args)


@pytest.mark.parametrize(
    ("settings", "prompt"),
    [
        ({}, "<|user|>Q<|end|><|assistant|>"),
        ({"system": "S"}, "<|system|>S<|end|><|user|>Q<|end|><|assistant|>"),
        ({"chat_template_kwargs": '{"style": "dry"}'}, "dry<|user|>Q<|end|><|assistant|>"),
        ({"enable_thinking": False}, "<|user|>Q<|end|><|assistant|>!"),
    ],
)
def test_settings_affect_template_and_cache_key(settings, prompt):
    build_gkd_datasets([ROW], lmbda=1)
    assert (
        chat.build_tokenizer(TEMPLATE).decode(build_gkd_datasets([ROW], lmbda=1, **settings).train[0].prompt) == prompt
    )


def test_row_system_message_overrides_setting():
    sample = build_sft_datasets([ROW | {"system": "Own"}], system="S").train[0]
    assert chat.build_tokenizer(TEMPLATE).decode(sample.prompt).startswith("<|system|>Own<|end|><|user|>")


def test_cache_key_includes_split_special_tokens():
    splitting_tokenizer = chat.build_tokenizer(TEMPLATE)
    splitting_tokenizer.split_special_tokens = True
    assert (
        build_sft_datasets([ROW]).train.max_sample_length
        < build_sft_datasets([ROW], splitting_tokenizer).train.max_sample_length
    )


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        (f"{FACTORY} sft --default_system S --enable_thinking false", {"system": "S", "enable_thinking": False}),
        (f"{FACTORY} sft --preprocessing_num_workers 3", {"dataset_num_proc": 3}),
        (f"{SWIFT} dpo --system 'a\\nb' --stop_words 'Sure, '", {"system": "a\nb", "stop_words": ["Sure, "]}),
        (f"{SWIFT} dpo --stop_words a b --dataset_num_proc 2", {"stop_words": ["a", "b"], "dataset_num_proc": 2}),
        (f"{TRL} sft --eos_token E --chat_template_kwargs '{{}}'", {"eos_token": "E", "chat_template_kwargs": {}}),
    ],
)
def test_other_dialects_map_data_settings(command_line, expected):
    assert expected.items() <= resolve_settings(command_line).items()


def test_swift_reads_system_message_from_file(tmp_path):
    (tmp_path / "system.txt").write_text("Be brief.")
    assert resolve_settings(f"{SWIFT} dpo --system {tmp_path}/system.txt")["system"] == "Be brief."


def test_control_tokens_and_unused_settings_are_logged(caplog):
    rows = [ROW, {"messages": [make_user_turn("Q<|end|>"), make_assistant_turn("A")], "id": 7}]
    build_sft_datasets(rows, chat_template_kwargs={"stile": 1})
    assert "in 1 of 2 rows, a message spells one of the tokenizer's control tokens" in caplog.text
    assert "The first is the dataset, row 2" in caplog.text
    assert "'stile' has no effect" in caplog.text
    assert "columns not used: 'id'" in caplog.text
    build_sft_datasets([{"text": "a"}], system="S")
    assert "'system' has no effect" in caplog.text


def test_ignored_row_fields_are_logged(caplog):
    turns = [make_user_turn("Q") | {"weight": 2}, make_assistant_turn("A", train=False, weight=2)]
    build_sft_datasets([ROW, {"messages": turns, "chat_template_kwargs": {"style": "dry", "stile": "dry"}}])
    names = ("assistant.train", "chat_template_kwargs.stile", "user.weight")
    assert "does not read: " + ", ".join(f"'{name}' (in 1 of the rows)" for name in names) + "." in caplog.text

    args = DPOConfig()
    build_datasets(
        [{"chosen": "good", "rejected": "bad"}], None, chat.build_tokenizer(TEMPLATE), DPO.get_spec(args), args
    )
    assert "in 1 of 1 rows, the two answers have no prompt" in caplog.text

    args = GRPOConfig()
    build_datasets([{"prompt": ROW["messages"]}], None, chat.build_tokenizer(TEMPLATE), GRPO.get_spec(args), args)
    assert "'prompt' as prompt, without its last answer" in caplog.text


def test_dataset_encoding_is_applied_and_validated(tmp_path, caplog):
    (tmp_path / "a.csv").write_bytes("prompt,completion\ncafé,5 €\n".encode("cp1252"))
    sample = build_sft_datasets(tmp_path / "a.csv", dataset_encoding="cp1252").train[0]
    assert chat.decode_sample(sample, chat.build_tokenizer(TEMPLATE)) == "<s>café5 €</s>"
    assert "no effect" not in caplog.text
    build_sft_datasets([ROW], dataset_encoding="cp1252")
    assert "'dataset_encoding' has no effect" in caplog.text
    with pytest.raises(ConfigError, match="must name an encoding"):
        SFTConfig(dataset_encoding="ANSI-ish")


def test_unused_file_options_and_eval_overlap_are_logged(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("prompt,,completion,\nq,lost,a,\n")
    build_gkd_datasets(tmp_path, DatasetSource(tmp_path / "a.csv", subset="en"))
    assert "columns not used: 'unnamed column 2'." in caplog.text
    assert "a file has no subset, so 'en' has no effect" in caplog.text
    assert "1 of the 1 rows of eval_dataset are also trained on" in caplog.text


def test_tokenized_rows_keep_labels():
    sample = build_sft_datasets([{"input_ids": [5, 6, 7, 8, 9], "labels": [-100, -100, 7, -100, 9]}]).train[0]
    (completion,) = sample.completions
    assert (sample.prompt, completion.ids, completion.mask) == ([5, 6], [7, 8, 9], [True, False, True])


def test_on_policy_distillation_encodes_answers_only_for_evaluation():
    rows = [
        {"messages": [make_user_turn(f"Q{index}"), make_assistant_turn("A" * 99 * (index % 2) + "B")]}
        for index in range(8)
    ]
    limits = {"lmbda": 1, "max_length": 20, "truncation_mode": "drop"}
    datasets = build_gkd_datasets(rows, rows, **limits)
    assert [sample.completions for sample in datasets.train] == [()] * 8
    assert [sample.supervised_token_count for sample in datasets.eval] == [2] * 4

    datasets = build_gkd_datasets(rows, val_size=3, lmbda=1)
    assert [len(sample.completions) for sample in (*datasets.train, *datasets.eval)] == [0] * 5 + [1] * 3
    assert len({tuple(sample.prompt) for sample in (*datasets.train, *datasets.eval)}) == 8


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(preprocessing, "_ROWS_PER_BATCH", 3)


@pytest.mark.ranks
@pytest.mark.usefixtures("small_batches")
def test_worker_processes_give_same_samples(tmp_path, monkeypatch):
    forks = []
    fork = os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(1) or fork())
    results = []
    for process_count in (None, 3):
        monkeypatch.setenv("DSCOMPAT_CACHE", str(tmp_path / str(process_count)))
        dataset = build_sft_datasets(tiny.make_rows("sft", 40), dataset_num_proc=process_count, max_length=12).train
        results.append((list(dataset), dataset.stats, dataset.compute_digest()))
    assert results[0] == results[1]
    assert len(forks) == 3


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("process_count", [1, pytest.param(3, marks=pytest.mark.ranks)])
def test_error_names_first_invalid_row(process_count, tmp_path):
    unanswered = {"messages": [make_user_turn("Q")]}
    path = tiny.write_rows(tmp_path / "rows.jsonl", [ROW] * 5 + [unanswered] * 9)
    with pytest.raises(DataError, match="line 6"):
        build_sft_datasets(path, dataset_num_proc=process_count)


@pytest.mark.ranks
def test_map_in_processes_yields_earlier_results_before_input_error():
    def iter_items():
        yield from (-1, -2)
        raise DataError("unreadable")

    results = map_in_processes(abs, iter_items(), 3)
    assert [next(results), next(results)] == [1, 2]
    with pytest.raises(DataError, match="unreadable"):
        next(results)


@pytest.mark.ranks
def test_map_in_processes_reports_dead_worker():
    with pytest.raises(DataError, match="process died"):
        list(map_in_processes(os._exit, [1], 2))
