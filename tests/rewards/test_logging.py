"""Test the arguments that reward functions receive, and the logging of their results."""

import asyncio
import datetime
import json
import statistics
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from dscompat import ConfigError, RolloutError
from dscompat.config.methods import GRPOConfig
from dscompat.data.sample import Completion, Sample
from dscompat.rewards.manager import RewardManager
from dscompat.trainers.reporting import loggers
from dscompat.trainers.state import TrainerState
from tests import ranks, tiny
from tests.tiers import mark_slow
from tests.trainers import plain, runs

DAY = datetime.date(2024, 2, 29)
ROWS = [
    {
        "prompt": tiny.make_messages("user", "a" * (row_index + 1)),
        "row_index": row_index,
        "day": DAY,
        "tags": ["x"],
        "api_key": "s3cret",
    }
    | ({"rare": 0.5} if row_index == 0 else {})
    for row_index in range(6)
]


def score_by_index(row_index, day, tags, rare, log_metric, log_extra, **kwargs):
    assert (day, tags) == ([DAY] * len(row_index), [["x"]] * len(row_index))
    assert rare == [0.5 if index == 0 else None for index in row_index]
    for index in row_index:
        log_metric("squares", index**2)
    log_extra("double", [2 * index for index in row_index])
    tags[0].append("a mutation that must not reach other rewards")
    return row_index


class OddIndexReward:
    """An async reward whose semaphore binds to the first event loop on which it waits."""

    def __init__(self):
        self._semaphore = asyncio.Semaphore(1)

    async def _score(self, row_index):
        async with self._semaphore:
            await asyncio.sleep(0)
            return 10.0 * row_index if row_index % 2 else None

    async def __call__(self, row_index, tags):
        assert tags == [["x"]] * len(row_index)
        return await asyncio.gather(*map(self._score, row_index))


def train(model, directory, **settings):
    inputs = {"train_dataset": ROWS, "eval_dataset": None, "reward_funcs": [score_by_index, OddIndexReward()]}
    return runs.train(
        "ppo",
        model,
        directory,
        trainer_kwargs=inputs,
        micro_batch_size=3,
        max_steps=2,
        log_completions=True,
        **settings,
    )


@pytest.mark.ranks
@pytest.mark.parametrize("max_staleness", [0, *mark_slow([1])])
def test_rewards_are_logged_with_mean_std_and_row_columns(max_staleness, models, tmp_path):
    result = ranks.run(2, train, models(), tmp_path, reward_weights=[1, 0.1], max_staleness=max_staleness)

    expected = {
        "rewards/score_by_index/mean": 2.5,
        "rewards/score_by_index/std": statistics.stdev(range(6)),
        "rewards/OddIndexReward/mean": 30,
        "rewards/OddIndexReward/std": statistics.stdev([10, 30, 50]),
        "squares": 55 / 6,
    }
    for name, value in expected.items():
        assert result.get_column(name) == pytest.approx([value] * 2), name
    entries = plain.read_logged_completions(tmp_path)
    assert sorted(entry["columns"]["row_index"] for entry in entries) == sorted([*range(6)] * 2)
    for entry in entries:
        row_index = entry["prompt"].count("a") - "<assistant>".count("a") - 1
        columns = {"row_index": row_index, "day": "2024-02-29", "tags": ["x"], "api_key": "***"}
        assert entry["columns"] == columns | ({"rare": 0.5} if row_index == 0 else {})
        assert entry["rewards"] == {
            "score_by_index": row_index,
            "OddIndexReward": 10 * row_index if row_index % 2 else None,
        }
        assert entry["reward"] == pytest.approx(row_index * (1 + row_index % 2))
        assert entry["extra"] == {"double": 2 * row_index}
        assert {"step", "completion", "format_version"} <= entry.keys()


class CharacterTokenizer:
    def decode(self, ids, **options):
        return "".join(map(chr, ids))


def precompute_rewards(*functions):
    fields = {"prompt": "p", "columns": {"answer": 1}}
    samples = [Sample([1], (Completion.create_supervised([97]),), fields, source="rows.jsonl, line 1")] * 2
    return RewardManager(list(functions), GRPOConfig(), CharacterTokenizer(), None).precompute_rewards(samples)


def test_async_rewards_run_concurrently_on_one_loop_from_any_thread():
    loops = set()
    started_calls = []

    async def wait_for_all_calls(completions):
        loops.add(asyncio.get_running_loop())
        started_calls.append(None)
        for _ in range(500):
            if len(started_calls) == 4:
                return [1, 1]
            await asyncio.sleep(0.01)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(precompute_rewards, [wait_for_all_calls] * 2, [wait_for_all_calls] * 2))
    assert (len(started_calls), len(loops)) == (4, 1)


@pytest.mark.parametrize(
    ("function", "error_type", "pattern"),
    [
        (
            lambda log_metric: log_metric("loss/custom", 1),
            RolloutError,
            "a name that the trainer does not use itself, not 'loss/custom'",
        ),
        (lambda log_metric: log_metric("custom", [1, 2]), RolloutError, "one number for 'custom'"),
        (lambda log_extra: log_extra("custom", [1]) or [0, 0], RolloutError, "1 values of 'custom' for 2 completions"),
        (
            lambda answers: answers,
            ConfigError,
            "'answers', which is not a column of rows.jsonl, line 1. Did you mean 'answer'",
        ),
        (lambda environments: environments, ConfigError, "needs 'environment_factory'"),
    ],
)
def test_invalid_reward_function_is_rejected(function, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        precompute_rewards(function)


def test_loggers_write_completions_table(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "staging"))
    entries = [
        {"completion": "a|b<end>", "rewards": {"custom": 1.5}, "columns": {"answer": 7}},
        {"completion": "c\nd", "rewards": {"custom": None}, "columns": {"answer": ["x"]}},
    ]
    with ExitStack() as stack:
        args = GRPOConfig(output_dir=str(tmp_path), report_to=["tensorboard", "wandb"])
        for logger in loggers.open_loggers(args, None, TrainerState(), stack):
            logger.log_completions(3, entries)

    (table,) = (json.loads(path.read_text()) for path in tmp_path.glob("wandb/offline-run-*/files/**/*.table.json"))
    assert table["columns"] == ["completion", "rewards/custom", "columns/answer"]
    assert table["data"] == [["a|b<end>", 1.5, "7"], ["c\nd", None, '["x"]']]
    (event,) = EventAccumulator(str(tmp_path / "runs")).Reload().Tensors("completions/text_summary")
    assert event.step == 3
    assert "| a&#124;b&lt;end&gt; | 1.5 | 7 |" in event.tensor_proto.string_val[0].decode()
