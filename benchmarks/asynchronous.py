"""Compare asynchronous rollouts with synchronous ones: python -m benchmarks.asynchronous

The reward waits as long as an update takes, like a judge behind an API. vLLM generates if it is installed.
"""

from __future__ import annotations

import os
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import harness
from tests import tiny
from tests.rollout import with_vllm
from tests.trainers import runs

MIN_SPEED_UP = 1.7
_ROUND_COUNT = 3
_SETTINGS = {"max_steps": 10, "learning_rate": 1e-4, "beta": 0, "max_completion_length": 4}
_PHASES = ("step_time", "time/generation", "time/rewards", "time/sync", "time/training")


def _compute_delayed_reward(seconds: float, completion_ids: list[list[int]]) -> list[float]:
    time.sleep(seconds)
    return tiny.share_of_early_letters(completion_ids)


def _measure_step_phases(model: str, directory: Path, reward_seconds: float, **settings: Any) -> dict[str, float]:
    """Return each phase's median time, excluding the first and last steps, in which the queue fills and drains."""
    rows = [{"prompt": tiny.LETTERS[index:] + tiny.LETTERS[:index]} for index in range(24)]
    arguments = {
        "reward_funcs": partial(_compute_delayed_reward, reward_seconds),
        "train_dataset": rows,
        "eval_dataset": None,
    }
    result = runs.train(
        "grpo", model, directory, trainer_kwargs=arguments, overwrite_output_dir=True, **_SETTINGS, **settings
    )
    return {name: median(result.get_column(name)[2:-1]) for name in _PHASES}


def _run_rounds(model: str, directory: Path, uses_vllm: bool) -> list[list[dict[str, float]]]:
    """Alternate synchronous and asynchronous runs, because a machine's speed drifts."""
    measure = partial(_measure_step_phases, model, directory, **with_vllm.COLOCATED if uses_vllm else {})
    rounds = []
    for _ in range(_ROUND_COUNT):
        update_seconds = harness.reduce_over_ranks(max, measure(0)["time/training"])
        rounds.append([measure(update_seconds, max_staleness=staleness) for staleness in (0, 1)])
    return rounds


def main(directory: Path) -> None:
    os.environ.update(with_vllm.ENVIRONMENT)
    model = tiny.ModelFactory(directory)(hidden_size=512, intermediate_size=2048, head_dim=64, num_hidden_layers=8)
    rounds = harness.run_on_new_ranks(_run_rounds, model, directory / "out", find_spec("vllm") is not None)
    for pair in rounds:
        for staleness, seconds in enumerate(pair):
            print(f"max_staleness {staleness}:", ", ".join(f"{name} {seconds[name]:.2f} s" for name in _PHASES))
    speed_ups = [baseline["step_time"] / overlapped["step_time"] for baseline, overlapped in rounds]
    print(f"Speed-up: {median(speed_ups):.2f}, from {min(speed_ups):.2f} to {max(speed_ups):.2f}")
    if median(speed_ups) < MIN_SPEED_UP:
        raise SystemExit(f"The median speed-up is below the target of {MIN_SPEED_UP}.")


if __name__ == "__main__":
    from benchmarks import asynchronous  # under a name that the ranks can import

    with tempfile.TemporaryDirectory() as temporary_directory:
        asynchronous.main(Path(temporary_directory))
