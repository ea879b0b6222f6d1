"""Test episodes with tools and environments on scripted replies, without running a model."""

import asyncio
import datetime
import pickle
import sqlite3
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dscompat import ConfigError, DataError, RolloutError
from dscompat.config.methods import GRPOConfig
from dscompat.data.formats.rows import Row
from dscompat.data.tokenization.encoder import Encoder
from dscompat.distributed.metrics import MetricAccumulator
from dscompat.export.resolution import resolve_model
from dscompat.rewards.inputs import encode_optional_prompt
from dscompat.rewards.manager import RewardManager
from dscompat.rollout.episode import EpisodeBatch, record_metrics
from dscompat.rollout.generator import Generation
from dscompat.trainers.setup.tools import ToolInputs
from tests.data import chat
from tests.rollout.tool_model import END, add, format_tool_call

pytestmark = pytest.mark.skipif(not chat.TEMPLATE_PATHS, reason="needs TRL's templates")

ROW = {"prompt": [chat.make_user_turn("Go.")]}


class ScriptedEpisodeRunner:
    """Runs one episode for each list of scripted replies, with a run's tools and environment factory."""

    def __init__(self, model, tools=None, factory=None, **settings):
        self.tokenizer = chat.build_tokenizer("qwen2_5")
        self.args = GRPOConfig(**{"max_completion_length": 2000, "max_prompt_length": 4000} | settings)
        self.tools = ToolInputs(tools, factory, self.args, self.tokenizer, resolve_model(model, None))

    def run_episodes(self, *scripts, rows=None):
        encoder = Encoder(self.tokenizer)
        samples = [encode_optional_prompt(Row(row), encoder)[0] for row in rows or [ROW] * len(scripts)]
        seeds = [(index,) for index in range(len(scripts))]
        episodes = EpisodeBatch(samples, seeds, self.tools.create_environment, self.args.max_completion_length)
        replies = [iter(script) for script in scripts]
        while requests := episodes.get_requests():
            episodes.advance([self._build_generation(next(replies[request.seed[0]]), request) for request in requests])
        return episodes.get_finished_samples()

    def _build_generation(self, text, request):
        ids = self.tokenizer.encode(text + END, add_special_tokens=False)
        reason = "stop" if len(ids) <= request.max_tokens else "length"
        ids = ids[: request.max_tokens]
        return Generation(ids, [-1.0] * len(ids), reason, 0)

    def build_reward_manager(self, *functions):
        return RewardManager(list(functions), self.args, self.tokenizer, None, self.tools.environment_classes)


@pytest.fixture
def runner_factory(models):
    return lambda *args, **kwargs: ScriptedEpisodeRunner(models(), *args, **kwargs)


def get_tool_results(sample):
    return [turn["content"] for turn in sample.fields["turns"] if turn["role"] == "tool"]


def compute_metrics(samples):
    accumulator = MetricAccumulator()
    record_metrics(samples, accumulator)
    return accumulator.compute_means()


def test_episode_matches_chat_template_and_trains_only_replies(runner_factory):
    runner = runner_factory([add])
    script = [
        format_tool_call("add", a=1, b=2) + "\n" + format_tool_call("add", a=3, b=4),
        "So.\n" + format_tool_call("add", a=3, b=7),
        "It is 10.",
    ]
    (sample,) = runner.run_episodes(script)

    turns = ROW["prompt"] + sample.fields["turns"]
    assert [turn["role"] for turn in turns] == ["user", "assistant", "tool", "tool", "assistant", "tool", "assistant"]
    assert get_tool_results(sample) == ["3", "7", "10"]
    expected = runner.tokenizer.apply_chat_template(turns, tools=[add], tokenize=False)
    assert chat.decode_sample(sample, runner.tokenizer) + "\n" == expected
    assert chat.decode_supervised_tokens(sample, runner.tokenizer) == END.join(script) + END
    completion = sample.completions[0]
    assert (completion.per_token["sampling_logps"] == -1).tolist() == completion.mask
    assert compute_metrics([sample])["tools/call_frequency"] == 3


def simulate_failure(mode: str):
    """Simulate a failure.

    Args:
        mode: The failure mode.
    """
    if mode == "raise":
        raise KeyError("k")
    if mode == "exit":
        sys.exit(3)
    if mode == "block":
        threading.Event().wait(20)
    while mode == "spin":
        simulate_failure.spin_count += 1
    return "bad \udc80 byte"


async def simulate_async_failure(mode: str):
    """Simulate a failure.

    Args:
        mode: The failure mode.
    """
    if mode == "wait":
        await asyncio.sleep(20)
    if mode == "block":
        time.sleep(20)
    return 1 / 0


def test_tool_errors_and_timeouts_become_tool_results(runner_factory, caplog):
    timeout_result = "{'error': 'No result within 0.5 seconds.'}"
    expected = {
        format_tool_call("simulate_failure", mode="raise"): """{'error': "'k'"}""",
        format_tool_call("simulate_failure", mode="exit"): "{'error': 'SystemExit(3)'}",
        format_tool_call("simulate_failure", mode="block"): timeout_result,
        format_tool_call("simulate_failure", mode="spin"): timeout_result,
        format_tool_call("simulate_async_failure", mode="wait"): timeout_result,
        format_tool_call("simulate_async_failure", mode="raise"): "{'error': 'division by zero'}",
        format_tool_call("missing"): "{'error': 'Tool missing not found.'}",
        format_tool_call("add", a=1): """{'error': "add() missing 1 required positional argument: 'b'"}""",
        format_tool_call("simulate_failure", mode="not"): "bad ? byte",
    }
    simulate_failure.spin_count = 0
    runner = runner_factory([add, simulate_failure, simulate_async_failure], tool_timeout=0.5)
    start_time = time.monotonic()
    samples = runner.run_episodes(*([first, format_tool_call("add", a=1, b=1), "Done."] for first in expected))

    assert time.monotonic() - start_time < 10
    assert [get_tool_results(sample) for sample in samples] == [[result, "2"] for result in expected.values()]
    assert compute_metrics(samples)["tools/failure_frequency"] == pytest.approx(8 / 18)
    assert caplog.text.count("the tool simulate_failure took more than tool_timeout") == 1
    assert "the tool simulate_failure raised KeyError" in caplog.text
    spin_count = simulate_failure.spin_count
    time.sleep(0.1)
    assert simulate_failure.spin_count == spin_count > 0


def test_async_tool_that_blocks_event_loop_does_not_affect_later_calls(runner_factory):
    script = [
        format_tool_call("simulate_async_failure", mode="block"),
        format_tool_call("simulate_async_failure", mode="raise"),
        "Done.",
    ]
    (sample,) = runner_factory([simulate_async_failure], tool_timeout=0.3).run_episodes(script)
    assert get_tool_results(sample) == ["{'error': 'No result within 0.3 seconds.'}", "{'error': 'division by zero'}"]


def test_calls_are_concurrent_across_episodes_and_sequential_within_one(runner_factory):
    barrier = threading.Barrier(3)
    order = []

    def synchronize(step: int):
        """Wait for the other episodes.

        Args:
            step: The position of the call in its episode.
        """
        time.sleep(0.05 * (2 - step))
        order.append(step)
        return barrier.wait(5) >= 0

    samples = runner_factory([synchronize]).run_episodes(
        *[[format_tool_call("synchronize", step=1) + format_tool_call("synchronize", step=2), "Done."]] * 3
    )
    assert [get_tool_results(sample) for sample in samples] == [["True", "True"]] * 3
    assert order == [1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize("limit", [0, 2])
def test_max_tool_calling_iterations_limits_turns(limit, runner_factory):
    (sample,) = runner_factory([add], max_tool_calling_iterations=limit).run_episodes(
        [format_tool_call("add", a=1, b=2)] * 5
    )
    assert get_tool_results(sample) == ["3"] * limit
    assert sample.fields["turns"][-1]["tool_calls"]
    assert sample.completions[0].mask[-1]


def test_tool_results_count_toward_length_and_never_end_a_completion(runner_factory):
    script = [format_tool_call("add", a=1, b=2), "It is three."]
    (expected,) = runner_factory([add]).run_episodes(script)
    ids, mask = expected.completions[0].ids, expected.completions[0].mask
    result_start = mask.index(False)
    result_end = mask.index(True, result_start)
    for limit, token_count, turn_count in [
        (result_end, result_start, 1),
        (result_end + 2, result_end + 2, 3),
        (9, 9, 1),
    ]:
        (sample,) = runner_factory([add], max_completion_length=limit).run_episodes(script)
        completion = sample.completions[0]
        assert (completion.ids, completion.mask, completion.finish_reason) == (
            ids[:token_count],
            mask[:token_count],
            "length",
        )
        assert len(sample.fields["turns"]) == turn_count


class Notes:
    """An environment whose SQLite connection works only in the thread that created it."""

    def __init__(self):
        self._db = sqlite3.connect(":memory:")
        self._db.execute("create table notes (text)")

    def reset(self, topic, **row):
        self._db.execute("delete from notes")
        self.row = row
        return f" On {topic}."

    def note(self, text: str):
        """Store a note.

        Args:
            text: The note.
        """
        if text == "hang":
            threading.Event().wait(20)
        self._db.execute("insert into notes values (?)", [text])
        return self.get_reward()

    def get_reward(self):
        return self._db.execute("select count(*) from notes").fetchone()[0]


class Quiz:
    async def reset(self, topic):
        return f"What is {topic}?"

    async def get_reward(self):
        return 0.5


def get_rewards(samples, name):
    return [sample.fields["reward_outcomes"][name]["reward"] for sample in samples]


def test_environment_is_reused_only_after_rewards_are_computed(runner_factory):
    runner = runner_factory([add], Notes)
    day = datetime.date(2024, 2, 29)
    used_environments = []

    def inspect_environments(environments, prompts):
        used_environments.extend(environments)
        assert [environment.row for environment in environments] == [ROW | {"day": day}] * 2
        assert prompts == [[chat.make_user_turn("Go. On cats.")], [chat.make_user_turn("Go. On dogs.")]]
        return [0, 0]

    rewards = runner.build_reward_manager(inspect_environments)
    rows = [ROW | {"topic": topic, "day": day} for topic in ("cats", "dogs")]
    scripts = [
        [format_tool_call("note", text="a"), format_tool_call("note", text="b"), "Done."],
        [format_tool_call("note", text="c"), "Done."],
    ]
    first, second = (runner.run_episodes(*scripts, rows=rows) for _ in range(2))  # as with max_staleness > 0
    with ThreadPoolExecutor(1) as pool:
        finished = list(pool.map(rewards.precompute_rewards, [first, second]))
    finished.append(rewards.precompute_rewards(runner.run_episodes(*scripts, rows=rows)))

    assert rewards.needs_environments
    assert [get_rewards(samples, "Notes") for samples in pickle.loads(pickle.dumps(finished))] == [[2, 1]] * 3
    # The third rollout reused the environments.
    assert len(set(used_environments[:4])) == len(set(used_environments)) == 4
    tools = [add, used_environments[0].note]
    prompt = runner.tokenizer.apply_chat_template(
        [chat.make_user_turn("Go. On cats.")], tools=tools, add_generation_prompt=True, tokenize=False
    )
    assert runner.tokenizer.decode(first[0].prompt) == prompt


def test_needs_environments_is_false_without_environment_factory(runner_factory):
    assert not runner_factory([add]).build_reward_manager(len).needs_environments


def test_environment_is_discarded_after_call_timeout(runner_factory):
    class IdentifiedNotes(Notes):
        def get_reward(self):
            return float(id(self))

    runner = runner_factory(None, IdentifiedNotes, tool_timeout=0.5)
    rewards = runner.build_reward_manager()
    rows = [ROW | {"topic": "cats"}]
    samples = [
        rewards.precompute_rewards(runner.run_episodes([format_tool_call("note", text=text), "Done."], rows=rows))[0]
        for text in ("a", "hang", "a")
    ]
    before, hung, after = get_rewards(samples, "IdentifiedNotes")
    assert before == hung != after


def test_rows_select_environment_and_may_omit_prompt(runner_factory):
    runner = runner_factory(None, {"notes": Notes, "quiz": Quiz})
    rows = [ROW | {"environment": "notes", "topic": "cats"}, {"environment": "quiz", "topic": "rain"}]
    notes, quiz = runner.build_reward_manager().precompute_rewards(
        runner.run_episodes([format_tool_call("note", text="a"), "Done."], ["Water."], rows=rows)
    )
    assert (get_rewards([notes, quiz], "Notes"), get_rewards([notes, quiz], "Quiz")) == ([1, None], [None, 0.5])
    assert runner.tokenizer.decode(quiz.prompt) == runner.tokenizer.apply_chat_template(
        [chat.make_user_turn("What is rain?")], add_generation_prompt=True, tokenize=False
    )
    assert "Store a note" in runner.tokenizer.decode(notes.prompt)


def test_overlong_prompt_is_truncated_and_keeps_tools(runner_factory, caplog):
    runner = runner_factory([add], Quiz, max_prompt_length=1000)
    (sample,) = runner.run_episodes(["Done."], rows=[{"topic": "z" * 2000}])
    assert len(sample.prompt) == 1000
    assert '"name": "add"' in runner.tokenizer.decode(sample.prompt)
    assert compute_metrics([sample])["prompts/clipped_ratio"] == 1
    assert "max_prompt_length" in caplog.text


def build_environment_class(function):
    return type("Env", (), {"reset": lambda self, **row: function()})


def draw_image():
    """Return image content."""
    return [{"type": "image", "image": object()}]


@pytest.mark.parametrize(
    ("tools", "factory", "settings", "row", "error_type", "pattern"),
    [
        ([lambda text: text], None, {}, ROW, ConfigError, "cannot be described to the model.*type hints"),
        ([3], None, {}, ROW, ConfigError, "must be a function or a method, not 3"),
        ([add, add], None, {}, ROW, ConfigError, "2 tools are named add"),
        (["absent.py:add"], None, {}, ROW, ConfigError, "absent.py does not exist"),
        ([f"{__file__}:absent"], None, {}, ROW, ConfigError, "has no 'absent'"),
        (["add"], None, {}, ROW, ConfigError, "must have the form file.py:name"),
        (
            [add],
            None,
            {"max_prompt_length": 50},
            ROW,
            ConfigError,
            "with the tools the prompt has .* Raise 'max_prompt_length'",
        ),
        ([add], None, {}, {"prompt": "Go."}, DataError, "must be a list of messages"),
        ([draw_image], None, {}, ROW, RolloutError, "The tool draw_image returned image content"),
        (None, object, {}, ROW, ConfigError, "has no method reset"),
        (None, Quiz(), {}, ROW, ConfigError, "must be a class or a function"),
        (None, {"quiz": Quiz}, {}, ROW, DataError, "the column 'environment' must be one of quiz, not None"),
        (None, Quiz, {}, ROW, RolloutError, "Quiz.reset raised TypeError.*'topic'"),
        (
            None,
            build_environment_class(lambda: 1 / 0),
            {},
            ROW,
            RolloutError,
            r"Env.reset raised ZeroDivisionError.*episodes.py, line \d+",
        ),
        (
            None,
            build_environment_class(lambda: time.sleep(20)),
            {"tool_timeout": 0.3},
            ROW,
            RolloutError,
            "Env.reset took more than 0.3 s",
        ),
        (None, build_environment_class(lambda: 7), {}, ROW, RolloutError, "must return text or None, not 7"),
        (None, build_environment_class(lambda: None), {}, {"topic": "a"}, DataError, "has no prompt"),
    ],
)
def test_invalid_tool_or_environment_is_rejected(tools, factory, settings, row, error_type, pattern, runner_factory):
    with pytest.raises(error_type, match=pattern):
        runner_factory(tools, factory, **settings).run_episodes([format_tool_call("draw_image"), "Done."], rows=[row])
