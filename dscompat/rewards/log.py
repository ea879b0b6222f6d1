"""The values that a reward function reports through TRL's `log_metric` and `log_extra`."""

from __future__ import annotations

import re
from typing import TypedDict

from dscompat._support.errors import RolloutError
from dscompat._support.safe_text import quote_value
from dscompat.rewards.inputs import to_json_value

# A value with one of these names would be averaged into a trainer metric, or added to the loss.
_RESERVED_METRIC_NAMES = re.compile(
    r"step|epoch|format_version|loss|grad_norm|learning_rate|skipped_updates|step_time|tokens_per_second|runtime"
    r"|mfu|tflops|peak_memory_gib"
    r"|kl|entropy|reward|reward_std|frac_reward_zero_std|rewards/.*/(mean|std)|tools/(call|failure)_frequency"
    r"|(completions|prompts)/(mean_length|clipped_ratio)|eval_.*"
    r"|(loss|objective|policy|sampling|clip_ratio|dynamic_sample)/.*|time/(generation|rewards|sync|training)"
)


class LoggedValues(TypedDict):
    """One completion's part of a RewardLog."""

    metrics: dict[str, list[float]]  # [sum, count] by metric name
    extra: dict[str, object]


class RewardLog:
    """The values logged during one call of one reward, for `completion_count` completions."""

    def __init__(self, reward_name: str, completion_count: int) -> None:
        self._reward_name = reward_name
        self._completion_count = completion_count
        self._metrics: dict[str, list[float]] = {}
        self._extra: dict[str, list[object]] = {}

    def log_metric(self, name: str, value: float) -> None:
        """Record one value of the metric `name`. The step's values are averaged."""
        if not isinstance(name, str) or _RESERVED_METRIC_NAMES.fullmatch(name):
            raise RolloutError(
                f"log_metric needs a name that the trainer does not use itself, not {quote_value(name)}."
            )
        try:
            float_value = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise RolloutError(
                f"log_metric needs one number for {quote_value(name)}, not {quote_value(value)}."
            ) from None
        self._metrics.setdefault(name, []).append(float_value)

    def log_extra(self, column: str, values: list[object]) -> None:
        """Record one value per completion in `column` of the completion log."""
        items = to_json_value(values)
        if not isinstance(items, list):
            raise RolloutError(f"log_extra needs a list for {quote_value(column)}, not {quote_value(values)}.")
        self._extra.setdefault(str(column), []).extend(items)

    def split_by_completion(self) -> list[LoggedValues]:
        """Split the logged values into one record per completion.

        Each record has an equal part of every metric's sum and count, so that it can move to another rank or step.
        """
        completion_count = self._completion_count
        for column, values in self._extra.items():
            if len(values) != completion_count:
                raise RolloutError(
                    f"The reward {self._reward_name} called log_extra with {len(values)} values of "
                    f"{quote_value(column)} "
                    f"for {completion_count} completions."
                )
        metrics = {
            name: [sum(values) / completion_count, len(values) / completion_count]
            for name, values in self._metrics.items()
        }
        return [
            {"metrics": metrics, "extra": {column: values[index] for column, values in self._extra.items()}}
            for index in range(completion_count)
        ]
