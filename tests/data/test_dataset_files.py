"""Common variants of a dataset file give the same samples as in-memory rows, and an invalid file gives one error."""

import csv
import io
import json
import time

import pytest
import transformers

from dscompat import DataError, trainers
from tests import tiny
from tests.data.tokenizing import build_datasets

ROWS = [
    {"prompt": "one, two", "completion": "a\nb", "label": True},
    {"prompt": 'say "x"; y', "completion": "c", "label": False},
]


@pytest.fixture(scope="module")
def dataset_builder(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tokenizer")
    tiny.save_tokenizer(directory, tiny.LETTERS + ',;"Ċ')
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)

    def build_train_dataset(source, method="KTO", **settings):
        args = getattr(trainers, f"{method}Config")(**settings)
        spec = getattr(trainers, f"{method}Trainer")._algorithm_class.get_spec(args)
        return build_datasets(source, None, tokenizer, spec, args).train

    build_train_dataset.tokenizer = tokenizer
    return build_train_dataset


def get_contents(samples):
    return [
        (sample.prompt, sample.completions, sample.fields.get("label"))
        for sample in map(samples.__getitem__, range(len(samples)))
    ]


def format_table(delimiter=",", header=("prompt", "completion", "label"), labels=("true", "false")):
    text = io.StringIO()
    rows = ([row["prompt"], row["completion"], label] for row, label in zip(ROWS, labels, strict=True))
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
FILE_VARIANTS = {
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "lines.json": LINES.encode(),
    "marked.jsonl": LINES.encode("utf-8-sig"),
    "wide.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "text-labels.jsonl": LINES.replace("true", '"True"').replace("false", "0").encode(),
    "plain.csv": format_table().encode(),
    "excel.csv": format_table(";", ("Prompt", "COMPLETION", "Label"), ("TRUE", "FALSE"))
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
    "titled.csv": ("Our data, version 2\n\n" + format_table(labels=(1, 0)) + "\n\n").encode(),
    "unicode.tsv": format_table("\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_variant_matches_in_memory_rows(name, dataset_builder, tmp_path):
    (tmp_path / name).write_bytes(FILE_VARIANTS[name])
    assert get_contents(dataset_builder(tmp_path / name)) == get_contents(dataset_builder(ROWS))


def test_directory_and_parquet_sources_are_concatenated(dataset_builder, tmp_path):
    import datasets

    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "train-0.parquet")
    (tmp_path / "train-1.jsonl").write_text(LINES)
    (tmp_path / "test.jsonl").write_text("not for training")
    assert get_contents(dataset_builder([tmp_path, tmp_path / "train-0.parquet"])) == get_contents(
        dataset_builder(ROWS * 3)
    )


USER, GOOD, BAD = (
    tiny.make_messages("user", "q"),
    tiny.make_messages("assistant", "good"),
    tiny.make_messages("assistant", "bad"),
)
SHAREGPT = [{"from": "human", "value": "q"}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": USER, "chosen": GOOD, "rejected": BAD},
        {"chosen": USER + GOOD, "rejected": USER + BAD},
        {"prompt": "q", "chosen": USER + GOOD, "rejected": USER + BAD},
        {"instruction": "q", "input": "", "chosen": "good", "rejected": "bad"},
        {
            "conversations": SHAREGPT,
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
        {"messages": USER + GOOD, "rejected_response": "bad"},
        {"query": "q", "response": "good", "rejected_response": "bad"},
    ],
)
def test_preference_formats_give_same_tokens(row, dataset_builder):
    sample, decode = dataset_builder([row], "DPO")[0], dataset_builder.tokenizer.decode
    assert [decode(sample.prompt), *(decode(completion.ids) for completion in sample.completions)] == [
        "<user>q<end><assistant>", "good<end>", "bad<end>",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("a.jsonl", LINES + '{"prompt": "p", "label": true}', "a.jsonl, line 3: 'completion' is missing"),
        (
            "a.jsonl",
            LINES + '{"prompt": "p", "completion": "c", "label": "maybe"}',
            "line 3: 'label' must be true or false",
        ),
        ("a.jsonl", LINES + '{"prompt": "p",', "a.jsonl, line 3, column"),
        ("a.json", '[{"messages": [{"role": "robot", "content": "x"}]}]', "row 1: 'messages[0]' has the role 'robot'"),
        ("a.json", "[]", "has no rows"),
        ("a.csv", "prompt,completion,label\na,b,c,true\n", "line 2: the row has 4 cells, but the header has 3"),
        ("a.csv", "x,y\n1,2\n", "no header line"),
        ("a.csv", "prompt,completion,label\ncaf\xe9,b,true\n", "line 2: the text is not UTF-8"),
        ("a.parquet", "nonsense", "cannot be read"),
        ("a.jsonl", '{"prompt": ' + "[" * 100_000 + "]" * 100_000 + "}", "nested more than 32"),
        ("a.jsonl", '{"prompt": "' + "a" * 17_000_000 + '"}', "more than 16,000,000 characters"),
    ],
    ids=lambda value: value[-24:],
)
def test_invalid_file_error_names_cause(name, data, expected, dataset_builder, tmp_path):
    (tmp_path / name).write_bytes(data.encode("latin-1"))
    start_time = time.process_time()
    with pytest.raises(DataError) as exc_info:
        dataset_builder(tmp_path / name)
    assert expected in str(exc_info.value)
    assert time.process_time() - start_time < 5


def test_stats_count_truncated_and_dropped_rows(dataset_builder):
    rows = [{"prompt": "a" * 30, "completion": "b" * 29}, {"prompt": "a", "completion": "b"}]
    truncated, dropped = (
        dataset_builder(rows, "SFT", max_length=20, truncation_mode=mode).stats for mode in ("keep_end", "drop")
    )
    assert (truncated.truncated_rows, truncated.truncated_tokens, dropped.dropped_rows) == (1, 40, 1)


def test_cache_is_invalidated_when_file_changes(dataset_builder, tmp_path):
    path = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    original = get_contents(dataset_builder(path))
    assert get_contents(dataset_builder(tiny.write_rows(path, ROWS[::-1]))) == original[::-1]


def test_split_depends_on_seed_and_keeps_pairs_together(dataset_builder):
    samples = dataset_builder(tiny.make_rows("dpo", 20))
    train, held_out = samples.split(0.25, seed=1)
    assert (len(train), len(held_out)) == (30, 10)
    assert not {train[index].source for index in range(30)} & {held_out[index].source for index in range(10)}
    assert (
        get_contents(held_out) == get_contents(samples.split(5, seed=1)[1]) != get_contents(samples.split(5, seed=2)[1])
    )
