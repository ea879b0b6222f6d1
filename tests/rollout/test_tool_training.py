"""Test training with tools on real ranks against plain PyTorch on the tokens that the generator sampled."""

import json
import os
import signal
import textwrap

import pytest
import transformers

from tests import forked, ranks, tiny
from tests.data import chat
from tests.rollout import tool_model
from tests.rollout.tool_model import CALLS, END, add
from tests.tiers import mark_slow
from tests.trainers import plain, runs
from tests.trainers.test_method_settings import PPO_SETTINGS

pytestmark = pytest.mark.skipif(not chat.TEMPLATE_PATHS, reason="needs TRL's templates")

SETTINGS = {"grpo": {"learning_rate": 0.1, "beta": 0.2}, "ppo": PPO_SETTINGS | {"missing_eos_penalty": 0}}
ROWS = [{"prompt": [chat.make_user_turn("Go" + "!" * index)], "start": index} for index in range(6)]
TYPE_ERROR_RESULT = """{'error': "unsupported operand type(s) for +: 'int' and 'str'"}"""


@pytest.fixture(scope="module")
def tool_models(tmp_path_factory):
    """Return the paths of a policy and a reference model that call tools."""
    return [tool_model.save_model(tmp_path_factory.mktemp("tool_model"), seed) for seed in (0, 1)]


class Counter:
    def reset(self, start, **_):
        self._start = self._value = start
        return f" From {start}."

    def count(self):
        """Counts on."""
        self._value += 1
        return self._value

    def get_reward(self):
        return self._value - self._start


def score_length(completions):
    return [0.1 * len(turns[-1]["content"]) for turns in completions]


def train(method, model, directory, reference, **settings):
    """Return the training result, and the generator's (request, reply) pairs from all ranks."""
    inputs = {"train_dataset": ROWS, "eval_dataset": None, "ref_model": reference, "reward_funcs": score_length}
    inputs |= {"tools": [add], "environment_factory": Counter}
    defaults = runs.PLAIN_SGD | {"max_completion_length": 600, "max_prompt_length": 2000, "log_completions": True}
    trainer = runs.build_trainer(method, model, directory, trainer_kwargs=inputs, **defaults | settings)
    generator = runs.get_generator(trainer)
    generate = generator.generate
    exchanges = []

    def generate_and_record(requests):
        replies = generate(requests)
        exchanges.extend(zip(requests, replies, strict=True))
        return replies

    generator.generate = generate_and_record
    trainer.train()
    return runs.collect_result(trainer), [
        exchange for rank_exchanges in runs.gather_from_ranks(exchanges) for exchange in rank_exchanges
    ]


class Episode(plain.Episode):
    reward = 0.0


def rebuild_episode(tokenizer, turns):
    """Rebuild an episode from its requests and replies, computing the tool results independently."""
    prompt = turns[0][0].prompt
    start = value = int(tokenizer.decode(prompt).rpartition("From ")[2][0])
    ids, trained = [], []
    for turn_count, (request, reply) in enumerate(turns, 1):
        assert request.prompt == prompt + ids
        trained += range(len(ids), len(ids) + len(reply.ids))
        ids += reply.ids
        results = []
        for piece in map(tokenizer.decode, reply.ids if reply.finish_reason == "stop" else []):
            value += piece == CALLS[2] and turn_count <= 2
            if piece in CALLS:
                results.append([3, TYPE_ERROR_RESULT, value][CALLS.index(piece)])
        if turn_count < len(turns):
            responses = "".join(f"\n<tool_response>\n{result}\n</tool_response>" for result in results)
            text = f"\n<|im_start|>user{responses}{END}\n<|im_start|>assistant\n"
            ids += tokenizer.encode(text, add_special_tokens=False)
    content_pieces = [piece for piece in map(tokenizer.decode, turns[-1][1].ids) if piece not in (*CALLS, END)]
    episode = Episode(prompt, ids, trained)
    episode.reward = value - start + 0.1 * len("".join(content_pieces).strip())
    return episode


def rebuild_episodes(model, exchanges):
    """Return all steps' episodes in order. Assert that they cover masked spans, three turns and noncanonical ids."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    turns_by_episode = {}
    for request, reply in exchanges:
        turns_by_episode.setdefault(request.seed[1:3], []).append((request, reply))
    episodes = [rebuild_episode(tokenizer, turns_by_episode[index]) for index in sorted(turns_by_episode)]
    assert sum(len(episode.trained) < len(episode.ids) for episode in episodes) >= 2
    assert max(map(len, turns_by_episode.values())) == 3
    reencoded_ids = [tokenizer.encode(tokenizer.decode(episode.ids), add_special_tokens=False) for episode in episodes]
    assert reencoded_ids != [episode.ids for episode in episodes]
    return episodes


def compute_oracle(method, model, reference, exchanges):
    episodes = rebuild_episodes(model, exchanges)
    if method == "ppo":
        rollouts = [episodes[: runs.ROWS_PER_UPDATE], episodes[runs.ROWS_PER_UPDATE :]]
        return plain.run_ppo(model, reference, rollouts, [], **SETTINGS[method])
    return plain.run_grpo(model, reference, episodes, plain.compute_group_advantages(episodes, 3), **SETTINGS[method])


LAYOUTS = {
    "zero0": (1, {}),
    "zero1": (2, {"deepspeed": runs.make_zero_config(1), "micro_batch_size": 1}),
    "zero2": (2, {"deepspeed": runs.make_zero_config(2), "micro_batch_size": 3, "padding_free": False}),
    "zero3": (2, {"deepspeed": runs.make_zero_config(3), "micro_batch_size": 3}),
    "sharded generation": (
        2,
        {"deepspeed": runs.make_zero_config(3), "micro_batch_size": 3, "ds3_gather_for_generation": False},
    ),
    "sequence parallel": (2, {"deepspeed": runs.make_zero_config(3), "sequence_parallel_size": 2}),
}
DEFAULT_CASES = [("grpo", "zero3"), ("ppo", "zero0")]
SLOW_CASES = [(method, layout) for method in SETTINGS for layout in LAYOUTS if (method, layout) not in DEFAULT_CASES]


@pytest.mark.ranks
@pytest.mark.parametrize(("method", "layout"), [*DEFAULT_CASES, *mark_slow(SLOW_CASES)])
def test_training_with_tools_matches_plain_pytorch(method, layout, tool_models, tmp_path):
    model, reference = tool_models
    world_size, settings = LAYOUTS[layout]
    settings = settings | SETTINGS[method] | {"max_tool_calling_iterations": 2, "max_steps": 1}
    if method == "ppo":
        settings |= {"use_score_norm": False, "max_steps": 2}
    result, exchanges = ranks.run(world_size, train, method, model, tmp_path, reference, **settings)

    runs.assert_equals_oracle(compute_oracle(method, model, reference, exchanges), result)
    assert 0 < result.get_column("tools/failure_frequency")[0] < 1
    assert plain.read_logged_completions(tmp_path)[0]["rewards"].keys() == {"score_length", "Counter"}


def train_with_counter(model, directory, stop_step=None, **settings):
    inputs = {"train_dataset": ROWS, "eval_dataset": ROWS[:1], "reward_funcs": None, "environment_factory": Counter}
    settings |= {"max_completion_length": 200, "max_prompt_length": 2000, "micro_batch_size": 3, "max_steps": 2}
    trainer = runs.build_trainer("ppo", model, directory, trainer_kwargs=inputs, **settings)
    if stop_step is None:
        trainer.train()
        return runs.collect_result(trainer)
    engine = runs.get_engine(trainer)
    step = engine.step

    def step_then_signal():
        is_applied = step()
        if engine.global_step == stop_step:
            os.kill(os.getpid(), signal.SIGTERM)
        return is_applied

    engine.step = step_then_signal
    with pytest.raises(SystemExit):
        trainer.train()


@pytest.mark.ranks
@pytest.mark.slow
@pytest.mark.parametrize("stop_step", [1, 2])
def test_run_with_environment_resumes_within_and_between_steps(stop_step, tool_models, tmp_path):
    model, _ = tool_models
    expected = ranks.run(2, train_with_counter, model, tmp_path / "uninterrupted")
    ranks.run(2, train_with_counter, model, tmp_path / "resumed", stop_step)
    resumed = ranks.run(2, train_with_counter, model, tmp_path / "resumed", resume_from_checkpoint=True)
    runs.assert_same_result(expected, resumed)


TOOLS_SOURCE = '''
    import itertools
    import threading

    questions = itertools.count()

    def add(a: int, b: int):
        """Adds.

        Args:
            a: One.
            b: Another.
        """
        return threading.Event().wait() if b == "x" else a + b

    class Game:
        def reset(self, **row):
            self._counted = False
            return f"Count to {next(questions)}."

        def count(self):
            """Counts."""
            self._counted = True

        def get_reward(self):
            return float(self._counted)
'''


@pytest.fixture
def train_options(tool_models, tmp_path):
    file = tmp_path / "game.py"
    file.write_text(textwrap.dedent(TOOLS_SOURCE))
    run = {"method": "grpo", "model": tool_models[0], "output_dir": tmp_path / "out", "max_prompt_length": 2000}
    return run | {"tools": f"{file}:add", "environment_factory": f"{file}:Game", "max_steps": 1}


@pytest.mark.ranks
def test_cli_trains_environment_without_dataset_and_exits_despite_hung_tool(train_options, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 400, "nproc": 2}
    settings |= {"gradient_accumulation_steps": 1, "logging_steps": 1, "log_completions": True}
    output = forked.train(**train_options, **settings, tool_timeout=0.3, report_to="tensorboard")

    logged = plain.read_logged_completions(train_options["output_dir"])
    assert len({entry["prompt"] for entry in logged}) == 4
    assert any("No result within 0.3 seconds" in entry["completion"] for entry in logged)
    assert {entry["rewards"]["Game"] for entry in logged} == {0, 1}
    assert forked.read_metrics(train_options["output_dir"])[0]["grad_norm"] > 0
    assert "Traceback" not in output
    (table,) = EventAccumulator(str(tmp_path / "out/runs")).Reload().Tensors("completions/text_summary")
    assert b"rewards/Game" in table.tensor_proto.string_val[0]


@pytest.mark.ranks
def test_dry_run_prints_prompt_with_tools(train_options, tmp_path):
    output = forked.train(
        **train_options, dataset=tiny.write_rows(tmp_path / "rows.jsonl", [{"level": 1}]), dry_run=True
    )
    assert json.dumps(transformers.utils.get_json_schema(add)) in output
    assert f"user\nCount to 0.{END}" in output


def train_with_environment_reward(model, directory):
    inputs = {"train_dataset": ROWS, "eval_dataset": None, "reward_funcs": None, "environment_factory": Counter}
    settings = {"optim": "adamw_torch", "learning_rate": 0.02, "max_steps": 12, "micro_batch_size": 3, "beta": 0.0}
    settings |= {"max_completion_length": 400, "max_prompt_length": 2000, "max_tool_calling_iterations": 1}
    return runs.train("grpo", model, directory, trainer_kwargs=inputs, **settings)


@pytest.mark.ranks
@pytest.mark.slow
def test_model_learns_to_call_rewarded_tool(tool_models, tmp_path):
    rewards = ranks.run(2, train_with_environment_reward, tool_models[0], tmp_path).get_column("reward")
    assert sum(rewards[-3:]) > 2 * sum(rewards[:3])
