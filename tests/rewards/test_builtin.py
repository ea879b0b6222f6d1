"""Test the built-in rewards against TRL's functions. tests/downstream compares them with those of ms-swift."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest

from dscompat.config.methods import GRPOConfig
from dscompat.rewards import builtin
from tests import forked, ranks, tiny
from tests.trainers import runs

CASES = [
    (r"<think>half</think> <answer>\frac{1}{2}</answer>", "0.5"),
    (r"<think>so</think>It is $\boxed{\frac{1}{3}}$", r"$\frac{2}{6}$"),
    (r"<think>\boxed{4}</think> \boxed{5}", "$4$"),
    (r"<think>never ends \boxed{4}", "$4$"),
    ("<think>a</think><answer>3</answer> and more", "<answer>3</answer>"),
    ("<think>a<think>b</think>\nAction: f\nAction Input: 1", "no formula here"),
    ("a b c a b c A B C d", "7"),
    ("", "1"),
]
COMPLETIONS, SOLUTIONS = map(list, zip(*CASES, strict=True))


def call_reward(function, **inputs):
    """Call `function` with the subset of `inputs` that it accepts."""
    return function(**{key: value for key, value in inputs.items() if key in inspect.signature(function).parameters})


def build_reward_inputs():
    completions = [tiny.make_messages("assistant", text) for text in COMPLETIONS]
    return {
        "completions": completions,
        "solution": SOLUTIONS,
        "completion_ids": [[1] * 200 * index for index in range(8)],
    }


@pytest.mark.ranks  # TRL grades answers in a subprocess
@pytest.mark.parametrize(
    "name", ["accuracy_reward", "reasoning_accuracy_reward", "think_format_reward", "get_soft_overlong_punishment"]
)
def test_builtin_reward_matches_trl(name):
    trl_function = getattr(pytest.importorskip("trl.rewards"), name)
    expected = call_reward(
        trl_function(1280, 256) if name.startswith("get_") else trl_function, **build_reward_inputs()
    )
    assert len(set(expected)) > 1
    assert call_reward(builtin.get_builtin_reward(name, GRPOConfig()), **build_reward_inputs()) == expected


def test_builtin_rewards_match_published_formulas():
    rewards = builtin.BuiltinRewards(GRPOConfig(max_completion_length=4))
    assert rewards.accuracy(COMPLETIONS, SOLUTIONS) == [1, 1, 0, 1, 1, 0, 0, 0]
    assert rewards.format(COMPLETIONS) == [1, 0, 0, 0, 0, 0, 0, 0]
    assert rewards.repetition(COMPLETIONS[-2:]) == [-0.5, 0]
    lengths = [[], [1, 1], [1] * 4]
    assert rewards.cosine([COMPLETIONS[0]] * 3, ["0.5"] * 3, lengths) == pytest.approx([1, 0.75, 0.5])
    assert rewards.cosine([COMPLETIONS[0]] * 3, ["2"] * 3, lengths) == pytest.approx([-0.5, -0.25, 0])


@pytest.mark.ranks
def test_accuracy_reward_works_outside_main_thread():
    rewards = builtin.BuiltinRewards(GRPOConfig())
    with ThreadPoolExecutor() as pool:
        assert pool.submit(rewards.accuracy, COMPLETIONS, SOLUTIONS).result() == rewards.accuracy(
            COMPLETIONS, SOLUTIONS
        )


@pytest.mark.ranks
def test_trainer_resolves_builtin_rewards_by_name_with_settings(models, tmp_path):
    rows = [row | {"solution": "1"} for row in tiny.make_rows("grpo")]
    names = ["cosine", "repetition", "tests.tiny.share_of_early_letters"]
    settings = {"cosine_max_len": 6, "cosine_min_len_value_wrong": 3, "cosine_max_len_value_wrong": 3}
    settings |= {"cosine_min_len_value_correct": 9, "cosine_max_len_value_correct": 9}
    settings |= {"repetition_n_grams": 1, "repetition_max_penalty": 0, "max_steps": 1}
    inputs = {"reward_funcs": names, "train_dataset": rows, "eval_dataset": None}
    (entry,) = ranks.run(2, runs.train, "grpo", models(), tmp_path, trainer_kwargs=inputs, **settings).history
    assert (entry["rewards/cosine/mean"], entry["rewards/repetition/mean"]) == (3, 0)
    assert entry["rewards/share_of_early_letters/std"] > 0


PLUGIN = """
from swift.infer_engine import RequestConfig
from swift.rewards import ORM, AsyncORM, orms
from swift.rollout.multi_turn import MultiTurnScheduler, multi_turns
from swift.utils import get_logger

get_logger().debug("loaded")


class Letters(ORM):
    def __call__(self, completions, target, messages, **kwargs):
        assert [turns[-1]["content"] for turns in messages] == completions
        return [len(set(text) - set(letter)) for text, letter in zip(completions, target)]


class Limit(AsyncORM):
    async def __call__(self, completions, **kwargs) -> "list[RequestConfig] | None":
        return [self.args.max_completion_length] * len(completions)


class Scheduler(MultiTurnScheduler):
    def step(self, config: RequestConfig | None): ...


orms["letters"], orms["limit"] = Letters, Limit
multi_turns["custom"] = Scheduler
"""


@pytest.mark.ranks
def test_swift_plugin_registers_rewards(models, tmp_path):
    """Run with ms-swift under `tox -e swift-today`, and without it elsewhere."""
    (tmp_path / "plugin.py").write_text(PLUGIN)
    settings = {"model": models(), "dataset": tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows("grpo"))}
    settings |= {"external_plugins": tmp_path / "plugin.py", "reward_funcs": ["letters", "limit", "format"]}
    settings |= {"max_completion_length": 6, "per_device_train_batch_size": 8, "max_steps": 1}
    forked.train(rlhf_type="grpo", **settings, output_dir=tmp_path / "out")
    (entry,) = forked.read_metrics(tmp_path / "out")
    assert entry["rewards/letters/std"] > 0 and entry["rewards/limit/mean"] == 6 and entry["grad_norm"] > 0
