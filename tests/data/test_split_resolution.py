"""A directory resolves to the same files as in `datasets`, or fails if that would leak, lose or duplicate rows."""

import gzip
import json
from pathlib import Path

import datasets
import pytest

from dscompat import DataError
from dscompat.data.io.sources import DatasetSource
from dscompat.recipes.llamafactory import dataset_info

CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: en/a*}
  - {split: test, path: [en/b.jsonl]}
- config_name: zh
  data_dir: zh
---
"""
SUBSETS = "en/a1.jsonl en/a2.jsonl en/b.jsonl zh/train.jsonl zh/test.jsonl"


@pytest.fixture
def directory_factory(tmp_path_factory):
    """Return a function that creates a dataset directory. Each file has one row, whose text is the file name."""

    def create_directory(names, card=None):
        directory = tmp_path_factory.mktemp("dataset")
        for name in names.split():
            row = json.dumps({"text": name}).encode()
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(gzip.compress(row) if name.endswith(".gz") else row)
        if card:
            (directory / "README.md").write_text(card)
        return directory

    return create_directory


def read_texts(directory, **options):
    return [record["text"] for _, record in DatasetSource(directory, **options).iter_records()]


@pytest.mark.parametrize(
    ("names", "subset"),
    [
        ("x_train.jsonl x_test.jsonl", None),
        ("train.jsonl dev.jsonl eval.jsonl other.jsonl", None),
        ("part1.jsonl part2.jsonl.gz latest.jsonl", None),
        ("train/a.jsonl train/b.jsonl validation/a.jsonl", None),
        ("data/train-00000-of-00001.jsonl data/extra-00000-of-00001.jsonl raw.jsonl", None),
        (SUBSETS, "en"),
        (SUBSETS, "zh"),
    ],
)
def test_splits_match_datasets_library(names, subset, directory_factory, tmp_path):
    directory = directory_factory(names, CARD if subset else None)
    expected = datasets.load_dataset_builder(str(directory), subset, cache_dir=str(tmp_path)).config.data_files
    assert "train" in expected
    for split, paths in expected.items():
        names = sorted(Path(path).relative_to(directory).as_posix() for path in paths)
        assert read_texts(directory, split=str(split), subset=subset) == names


@pytest.mark.parametrize(
    ("names", "split", "expected"),
    [
        ("Train.jsonl Test.jsonl", "train", "Train.jsonl"),
        ("trainset.jsonl testset.jsonl", "train", "trainset.jsonl"),
        ("Train.jsonl test.jsonl", "train", "Train.jsonl"),
        ("train.jsonl Test.jsonl", "test", "Test.jsonl"),
        ("xtrain.jsonl xtest.jsonl", "train", "xtrain.jsonl"),
        ("训练集.jsonl 测试集.jsonl", "train", "训练集.jsonl"),
        ("train.jsonl validation.jsonl", "test", "validation.jsonl"),
        ("train.jsonl val.jsonl test.jsonl", "val", "val.jsonl"),
        ("a.jsonl b.jsonl", "test", "a.jsonl b.jsonl"),
        ("train.jsonl stats.json", "train", "train.jsonl"),
        ("rows.jsonl train.py eval.sh notes.txt", "train", "rows.jsonl"),
        ("train_sft.jsonl train_gen.jsonl", "train_sft", "train_sft.jsonl"),
        ("data/train-00000-of-00001.jsonl", "test", "data/train-00000-of-00001.jsonl"),
    ],
)
def test_split_resolution_beyond_datasets_conventions(names, split, expected, directory_factory):
    assert read_texts(directory_factory(names), split=split) == expected.split()


@pytest.mark.parametrize(
    ("names", "split", "expected"),
    [
        ("data.jsonl test.jsonl", "train", "no split 'train'"),
        ("Holdout.jsonl data.jsonl", "train", "no split 'train'"),
        ("data.jsonl held_out.jsonl", "train", "no split 'train'"),
        ("data.jsonl tests/a.jsonl", "train", "no split 'train'"),
        ("train.jsonl", "test", "no split 'test'"),
        ("a.jsonl", "extra", "no split 'extra'"),
        ("code.jsonl math.jsonl training_tips.jsonl", "train", "only training_tips.jsonl would count"),
        ("gsm_test.jsonl math.jsonl", "test", "only gsm_test.jsonl would count"),
        ("train.jsonl train_test.jsonl", "train", "train_test.jsonl may contain either training or test rows"),
        ("train/a.jsonl train/test.jsonl", "train", "train/test.jsonl may contain either training or test rows"),
        ("train.jsonl train.parquet", "train", "may contain the same rows"),
        ("a.jsonl a.jsonl.gz", "train", "may contain the same rows"),
        ("train-00000-of-00001.jsonl train-00001-of-00002.jsonl", "train", "may contain the same rows"),
    ],
)
def test_ambiguous_directory_error_lists_files(names, split, expected, directory_factory):
    with pytest.raises(DataError) as exc_info:
        read_texts(directory_factory(names), split=split)
    assert expected in str(exc_info.value)
    assert f"It contains {', '.join(names.split())}." in str(exc_info.value)


def test_missing_or_unselected_subset_is_rejected(directory_factory):
    assert read_texts(directory_factory(SUBSETS), subset="zh") == ["zh/train.jsonl"]
    with pytest.raises(DataError, match=r"no subset 'de'\. Its subdirectories are: en, zh"):
        read_texts(directory_factory(SUBSETS), subset="de")
    with pytest.raises(DataError, match=r"none is selected: its README\.md lists en, zh"):
        read_texts(directory_factory(SUBSETS, CARD))


def test_overwritten_saved_dataset_ignores_stale_files(tmp_path):
    old_dataset = datasets.Dataset.from_dict({"text": ["old", "old"]})
    new_dataset = datasets.Dataset.from_dict({"text": ["new"]})
    datasets.DatasetDict(train=old_dataset, test=old_dataset).save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    datasets.DatasetDict(train=new_dataset, validation=new_dataset).save_to_disk(tmp_path)
    assert read_texts(tmp_path) == read_texts(tmp_path / "train") == read_texts(tmp_path, split="test") == ["new"]


def test_eval_source_rejects_training_files(directory_factory):
    directory = directory_factory("a.jsonl")
    with pytest.raises(DataError, match="which the run trains on"):
        read_texts(directory, split="test", peers=(DatasetSource(directory),))


def test_llamafactory_eval_dataset_uses_test_split(directory_factory):
    directory = directory_factory("rows/train.jsonl rows/test.jsonl")
    (directory / "dataset_info.json").write_text(json.dumps({"demo": {"file_name": "rows"}}))
    assert (
        dataset_info.resolve_source("demo", directory, "test").describe_files() == "test.jsonl (not read: train.jsonl)"
    )


def test_symlinks_and_brackets_in_paths_are_resolved(directory_factory):
    directory = directory_factory("blobs/a blobs/b set[1]/README.md")
    (directory / "set[1]/README.md").write_text("---\nconfigs: [{config_name: x, data_files: one*}]\n---\n")
    (directory / "set[1]/one.jsonl").symlink_to(directory / "blobs/a")
    (directory / "set[1]/two.jsonl").symlink_to(directory / "blobs/b")
    (directory / "link[2]").symlink_to(directory / "set[1]")
    assert read_texts(directory / "set[1]") == read_texts(directory / "link[2]") == ["blobs/a"]
