"""Test the conversion of a trainer's dataset arguments to sources."""

import pytest

from dscompat import DataError
from dscompat.trainers import SFTConfig
from dscompat.trainers.algorithms.sft import SFT
from tests import tiny
from tests.data import chat
from tests.data.test_preprocessing import TEMPLATE
from tests.data.tokenizing import build_datasets


def test_directory_as_train_and_eval_dataset_requires_test_split(tmp_path):
    args = SFTConfig()
    arguments = (str(tmp_path), str(tmp_path), chat.build_tokenizer(TEMPLATE), SFT.get_spec(args), args)
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows("sft", 4))
    with pytest.raises(DataError, match=r"has no split 'test': it contains rows\.jsonl, which the run trains on"):
        build_datasets(*arguments)

    (tmp_path / "rows.jsonl").rename(tmp_path / "train.jsonl")
    tiny.write_rows(tmp_path / "test.jsonl", tiny.make_rows("sft", 2, seed=1))
    datasets = build_datasets(*arguments)
    assert (len(datasets.train), len(datasets.eval)) == (4, 2)
