"""Test that a rank prepares only its local batch of a step."""

import pytest

from tests import ranks, tiny
from tests.trainers import runs


@pytest.mark.ranks
@pytest.mark.parametrize("method", runs.METHODS)
def test_step_is_split_across_ranks_and_single_row_goes_to_one_rank(method, models, tmp_path):
    rows_per_step = 2 if method == "grpo" else runs.ROWS_PER_UPDATE
    trainer_kwargs = {
        "train_dataset": tiny.make_rows(method, rows_per_step + 1),
        "eval_dataset": tiny.make_rows(method, 1, seed=1),
    }
    common = {
        "trainer_kwargs": trainer_kwargs | runs.get_auxiliary_models(method, models),
        "max_steps": 2,
        "shuffle_dataset": False,
    }
    if method == "gkd":
        common["seq_kd"] = True  # so that the last row is generated, by the student or the teacher
    expected = ranks.run(
        1, runs.train, method, models(), tmp_path / "one_rank", **common, deepspeed="zero0", micro_batch_size=6
    )
    actual, local_batches = ranks.run(
        2, runs.train_and_record_local_batches, method, models(), tmp_path / "two_ranks", **common, micro_batch_size=3
    )

    half = rows_per_step // 2
    assert local_batches == [[list(range(half)), []], [list(range(half, rows_per_step)), [rows_per_step]]]
    runs.assert_same_result(expected, actual)
