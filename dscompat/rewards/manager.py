"""The weighted sum of a run's rewards."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from dscompat._support.errors import CompatError, ConfigError, RolloutError
from dscompat._support.log import logger
from dscompat._support.safe_text import quote_value, suggest_name
from dscompat.config.fields import was_given
from dscompat.config.methods import GRPOConfig, PPOConfig
from dscompat.data.batching.step import SampleLookup, Step
from dscompat.data.datasets.token_cache import TokenizedDataset
from dscompat.data.sample import Completion, Sample
from dscompat.data.tokenization.encoder import RowNote
from dscompat.distributed.context import DistributedContext
from dscompat.distributed.metrics import MetricAccumulator
from dscompat.distributed.redistribution import Redistribution
from dscompat.export.resolution import resolve_auxiliary_model
from dscompat.models.builder import ModelBuilder
from dscompat.models.loading.processor import Processor
from dscompat.models.loading.source import ModelSource
from dscompat.rewards import builtin, user_code
from dscompat.rewards.environment import EnvironmentReward
from dscompat.rewards.function import FunctionReward, add_error_context
from dscompat.rewards.inputs import RewardInput, to_json_value
from dscompat.rewards.log import LoggedValues, RewardLog
from dscompat.rewards.model import ModelReward
from dscompat.rewards.service import ServiceReward
from dscompat.rewards.swift_plugins import PluginReward

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class _RewardResult(LoggedValues):
    """One reward's value for one completion, with what it has logged."""

    reward: float | None


Reward = FunctionReward | ServiceReward | ModelReward | EnvironmentReward
_CompletionResults = dict[str, _RewardResult]  # for one completion, by reward name
_RESULTS_FIELD = "reward_outcomes"  # a key of Sample.fields
_STREAKS_TO_REPORT = (1, 10, 100, 1000)  # consecutive steps in which all rewards are equal


class RewardScores(NamedTuple):
    """The rewards of this rank's samples."""

    total: Tensor  # [samples], weighted, with NaN where every reward returned None
    per_reward: Tensor  # [samples, rewards], with NaN where a reward returned None


def _validate_rewards(name: str, rewards: object, inputs: list[RewardInput]) -> list[float | None]:
    """Validate a reward's return value, and convert it to floats. None means that the reward skips that row."""
    if hasattr(rewards, "tolist"):
        rewards = rewards.tolist()
    if not isinstance(rewards, list | tuple):
        raise RolloutError(f"The reward {name} returned {rewards!r:.60} for {len(inputs)} completions.")
    if len(rewards) != len(inputs):
        raise RolloutError(f"The reward {name} returned {len(rewards)} scores for {len(inputs)} completions.")
    for reward, item in zip(rewards, inputs, strict=True):
        if reward is not None and not _is_finite_number(reward):
            raise RolloutError(
                f"The reward {name} returned {reward!r:.60}, not a finite number, for {item.sample.source}."
            )
    return [None if reward is None else float(reward) for reward in rewards]


def _replace_none_with_nan(reward: float | None) -> float:
    return math.nan if reward is None else reward


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


class RewardManager:
    """A run's rewards. Each is specified as a function, `file.py:function`, a URL, a model or a model name."""

    def __init__(
        self,
        reward_specs: Sequence[object],
        args: PPOConfig | GRPOConfig,
        tokenizer: PreTrainedTokenizerBase,
        trainer_state: object,
        environment_classes: Sequence[type] = (),
        tokenizers: Sequence[PreTrainedTokenizerBase | None] = (),
    ) -> None:
        """Resolve `reward_specs`. `tokenizers` is empty, or has one entry per reward: None for the model's default."""
        if tokenizers and len(tokenizers) != len(reward_specs):
            raise ConfigError(
                f"'reward_processing_classes' has {len(tokenizers)} entries for {len(reward_specs)} rewards."
            )
        environment_rewards = [EnvironmentReward(cls) for cls in environment_classes if hasattr(cls, "get_reward")]
        if not reward_specs and not environment_rewards:
            hint = " Or add a get_reward method to the environment." if environment_classes else ""
            raise ConfigError(f"There is no reward. Specify a function, file.py:function, a URL or a model.{hint}")
        # If true, `precompute_rewards` must run on the rank that ran the episodes, before they are redistributed.
        self.needs_environments = bool(environment_classes)
        self._sparse_columns: set[str] = set()
        self._args = args
        self._tokenizer = tokenizer
        self._weights = args.reward_weights or [1.0] * len(reward_specs)
        if len(self._weights) != len(reward_specs):
            raise ConfigError(f"'reward_weights' has {len(self._weights)} numbers for {len(reward_specs)} rewards.")
        self._weights = [*self._weights, *[1.0] * len(environment_rewards)]

        self._rewards: dict[str, Reward] = {}
        rewards = [
            self._make_reward(spec, tokenizer, trainer_state)
            for spec, tokenizer in zip_longest(reward_specs, tokenizers)
        ]
        for position, reward in enumerate([*rewards, *environment_rewards], 1):
            name = f"{reward.name}_{position}" if reward.name in self._rewards else reward.name
            self._rewards[name] = reward
        models = [reward for reward in self._rewards.values() if isinstance(reward, ModelReward)]
        self._models = {f"reward model {position}": reward for position, reward in enumerate(models, 1)}
        for name in ("reward_label", "reward_model_init_kwargs"):
            if getattr(args, name) is not None and was_given(args, name) and not self._models:
                logger.warning(f"'{name}' has no effect, because no reward is a model.")
        builtin.report_unused_settings(list(self._rewards), args)
        self._steps_without_signal = 0
        self._reported_streak = 0

    def _make_reward(self, spec: Any, tokenizer: PreTrainedTokenizerBase | None, trainer_state: object) -> Reward:
        if isinstance(spec, os.PathLike):
            spec = os.fspath(spec)
        if isinstance(spec, PluginReward):
            spec = spec.load(self._args)
        if isinstance(spec, str) and not spec.endswith(".py") and not os.path.exists(spec):
            if spec in builtin.REWARD_NAMES:
                spec = builtin.get_builtin_reward(spec, self._args)
            elif user_code.is_import_path(spec):
                spec = user_code.import_object(spec)
        if isinstance(spec, str) and spec.lower().startswith(("http://", "https://")):
            return ServiceReward(spec, self._args)
        if isinstance(spec, str) and spec.endswith(".py"):
            raise ConfigError(f"The reward {spec} needs the function's name too: {spec}:function.")
        if isinstance(spec, str) and ".py:" in spec:
            return FunctionReward.from_file(spec, trainer_state)
        if callable(spec) and not isinstance(spec, nn.Module):
            return FunctionReward(spec, trainer_state)
        try:
            options = self._args.model_init_kwargs
            source = resolve_auxiliary_model(spec, options, None, self._args.reward_model_init_kwargs)
            return ModelReward(source, self._tokenizer, self._args.reward_label, tokenizer)
        except CompatError as error:
            if not (isinstance(spec, str) and spec.isidentifier()) or os.path.exists(spec):
                raise
            hint = suggest_name(
                spec, builtin.REWARD_NAMES, default=f"The built-in ones are {', '.join(builtin.REWARD_NAMES)}."
            )
            raise ConfigError(f"The reward {quote_value(spec)} is not built in. {hint} As a model: {error}") from None

    @property
    def model_sources(self) -> dict[str, ModelSource]:
        return {role: reward.source for role, reward in self._models.items()}

    @property
    def files(self) -> list[Path]:
        return [reward.file for reward in self._rewards.values() if isinstance(reward, FunctionReward) and reward.file]

    def describe_rewards(self) -> list[str]:
        """Describe each reward, without secrets.

        Checkpoints store this text and compare it on resume, so it must not change. A model's path is omitted, because
        a model is identified by its weights.
        """
        descriptions = []
        for reward in self._rewards.values():
            if isinstance(reward, ServiceReward):
                descriptions.append(reward.public_url)
            else:
                descriptions.append("a model" if isinstance(reward, ModelReward) else reward.name)
        return descriptions

    def check_columns(self, dataset: TokenizedDataset) -> None:
        """Check that `dataset` has the columns that the reward functions require."""
        self._record_sparse_columns(dataset)
        item = RewardInput(dataset[0].replace_completions(Completion([], [])), self._tokenizer)
        for reward in self._rewards.values():
            if isinstance(reward, FunctionReward) and not self.needs_environments:
                reward.check_columns(item, self._sparse_columns)

    def load_models(
        self, builder: ModelBuilder, context: DistributedContext, *datasets: TokenizedDataset | None
    ) -> None:
        """Load the reward models. Call on all ranks, before `compute_rewards`."""
        self._context = context
        for dataset in filter(None, datasets):
            self._record_sparse_columns(dataset)
        has_images = any(dataset.stats.count_rows_with_note(RowNote.IMAGES) for dataset in filter(None, datasets))
        for role, reward in self._models.items():
            reward.load(builder, role, Processor(reward.source).build_image_encoder(self._args) if has_images else None)
            if has_images and not reward.accepts_images:
                logger.warning(f"the reward {reward.name} is a text-only model, so it does not see the images.")

    def _record_sparse_columns(self, dataset: SampleLookup) -> None:
        """Record the columns that some rows lack. A function receives them even if no row of its call has them."""
        stats = dataset.stats
        sparse = {name for name, uses in stats.columns.items() if sum(uses.values()) < stats.rows}
        self._sparse_columns = self._sparse_columns | sparse

    def precompute_rewards(self, samples: list[Sample]) -> list[Sample]:
        """Return the samples with the results of all non-model rewards, and release their environments.

        It runs no collective, so any thread may call it.
        """
        for names in self._get_execution_groups():
            samples = self._attach_results(names, samples)
        finished = []
        for sample in samples:
            fields = dict(sample.fields)
            if environment := fields.pop("environment", None):
                environment.release()
            finished.append(replace(sample, fields=fields))
        return finished

    @property
    def weights(self) -> Tensor:
        return torch.tensor(self._weights)

    def compute_rewards(self, samples: list[Sample], step: Step) -> RewardScores:
        """Compute and log the rewards of this rank's `samples`. Call on all ranks; the work is balanced across them."""
        self._record_sparse_columns(step.dataset)
        with self._context.stopwatch.measure_phase("rewards"):
            results = self._compute_results(samples)
        rows = [[_replace_none_with_nan(result[name]["reward"]) for name in self._rewards] for result in results]
        table = torch.tensor(rows).view(len(samples), len(self._rewards))
        rewards = (self._fill_from_groups(samples, table) * self.weights).nansum(1)
        is_skipped = table.isnan().all(1)
        rewards = rewards.masked_fill(is_skipped, math.nan)

        self._record_metrics(table, results, step.metrics)
        step.metrics.add_values("reward", rewards[~is_skipped])
        for sample, total, result in zip(samples, rewards.tolist(), results, strict=True):
            step.completions.append((sample, self._build_log_entry(total, result)))
        self._report_skipped_rows(samples, is_skipped.tolist())
        if step.training:
            self._report_missing_signal(samples, rewards, step)
        return RewardScores(rewards, table)

    def _fill_from_groups(self, samples: list[Sample], table: Tensor) -> Tensor:
        """Replace a reward's None by its mean in the completion's group, which favors no completion of that group."""
        if len(self._rewards) == 1 or not isinstance(self._args, GRPOConfig):
            return table
        rows = torch.tensor(self._context.gather_local_batches("the rewards of the groups", table.tolist()))
        groups = rows.view(-1, self._args.num_generations, len(self._rewards))
        filled = groups.where(~groups.isnan(), groups.nanmean(1, keepdim=True)).flatten(0, 1)
        indices, _ = self._context.compute_local_range("completions", len(samples))
        return filled[indices.start : indices.stop]

    def _compute_results(self, samples: list[Sample]) -> list[_CompletionResults]:
        context = self._context
        local_batch_sizes = context.gather_dp("the number of completions", len(samples))
        indices = range(sum(local_batch_sizes))
        samples_per_rank = math.ceil(len(indices) / context.world_size)
        # A rank without work still gets one sample, because a sharded model needs all ranks in each forward.
        indices_by_rank = [
            indices[rank * samples_per_rank : (rank + 1) * samples_per_rank] for rank in range(context.world_size)
        ]
        plan = Redistribution(context, local_batch_sizes, [part or [0] for part in indices_by_rank])
        assigned_samples = list(plan.send("completions", samples).values())
        local_indices = indices_by_rank[context.rank]

        local_samples = assigned_samples[: len(local_indices)]
        for names in self._get_execution_groups():
            local_samples = self._run_reward_group(names, local_samples)
        results = [dict(sample.fields.get(_RESULTS_FIELD, {})) for sample in local_samples]
        inputs = [RewardInput(sample, self._tokenizer) for sample in assigned_samples]
        for name, reward in self._rewards.items():
            if isinstance(reward, ModelReward):
                context.watchdog.phase = f"the reward {name}"
                for result, value in zip(
                    results, self._run_model(name, reward, inputs, samples_per_rank), strict=False
                ):
                    result[name] = {"reward": value, "metrics": {}, "extra": {}}
        return plan.send_back("rewards", dict(zip(local_indices, results, strict=True)))

    def _get_execution_groups(self) -> list[list[str]]:
        """Group the non-model rewards in execution order: each synchronous one alone, then all async ones together."""
        groups = []
        async_names = []
        for name, reward in self._rewards.items():
            if isinstance(reward, FunctionReward) and reward.is_async:
                async_names.append(name)
            elif not isinstance(reward, ModelReward):
                groups.append([name])
        return [*groups, async_names] if async_names else groups

    def _run_reward_group(self, names: list[str], samples: list[Sample]) -> list[Sample]:
        context = self._context
        label = " and ".join(names)
        context.watchdog.phase = f"the reward {label}"
        # A service has a separate timeout, and its retries may exceed the process group's.
        is_service = isinstance(self._rewards[names[0]], ServiceReward)
        timeout_context = context.disable_timeout() if is_service else nullcontext()
        with timeout_context, context.raise_on_all_ranks(f"The reward {label}"), context.signals.allow_abort():
            samples = self._attach_results(names, samples)
        context.check_stop_request("the end of a reward")
        return samples

    def _attach_results(self, names: list[str], samples: list[Sample]) -> list[Sample]:
        """Run the rewards `names` concurrently, on the samples that have no precomputed result for them."""
        results: list[_CompletionResults] = [dict(sample.fields.get(_RESULTS_FIELD, {})) for sample in samples]
        with ExitStack() as stack:
            calls = []
            for name in names:
                if rows := [row for row, sample_results in enumerate(results) if name not in sample_results]:
                    inputs = [RewardInput(samples[row], self._tokenizer) for row in rows]
                    log = RewardLog(name, len(rows))
                    calls.append((name, rows, inputs, log, self._start_reward(name, inputs, log, stack)))
            for name, rows, inputs, log, wait in calls:
                rewards = _validate_rewards(name, wait(), inputs)
                for row, reward, logged in zip(rows, rewards, log.split_by_completion(), strict=True):
                    results[row][name] = {"reward": reward, **logged}
        return [
            sample.merge_fields(**{_RESULTS_FIELD: sample_results})
            for sample, sample_results in zip(samples, results, strict=True)
        ]

    def _start_reward(
        self, name: str, inputs: list[RewardInput], log: RewardLog, stack: ExitStack
    ) -> Callable[[], object]:
        """Start the reward `name`, and return a function that waits for its result."""
        reward = self._rewards[name]
        assert not isinstance(reward, ModelReward)
        if not isinstance(reward, FunctionReward):
            return partial(reward, inputs)
        future = reward.start_call(inputs, log, self._sparse_columns)
        stack.callback(future.cancel)  # if another reward fails, or the run is stopped
        return add_error_context(name)(future.result)

    def _record_metrics(self, table: Tensor, results: list[_CompletionResults], metrics: MetricAccumulator) -> None:
        global_table = torch.tensor(self._context.gather_local_batches("each reward", table.tolist()))
        global_table = global_table.view(-1, len(self._rewards))
        for name, local_rewards, global_rewards in zip(
            self._rewards, table.unbind(1), global_table.unbind(1), strict=True
        ):
            metrics.add_values(f"rewards/{name}/mean", local_rewards[~local_rewards.isnan()])
            valid_rewards = global_rewards[~global_rewards.isnan()]
            if len(valid_rewards) > 1:
                metrics.add(f"rewards/{name}/std", float(valid_rewards.std()))
            for result in results:
                metrics.merge(result[name]["metrics"])

    def _build_log_entry(self, total: float, result: _CompletionResults) -> dict[str, object]:
        entry = {"reward": to_json_value(total), "rewards": {name: result[name]["reward"] for name in self._rewards}}
        extra: dict[str, object] = {}
        for name in self._rewards:
            for column, value in result[name]["extra"].items():
                extra[f"{name}/{column}" if column in extra else column] = value
        return {**entry, "extra": extra} if extra else entry

    def _run_model(
        self, name: str, reward: ModelReward, inputs: list[RewardInput], samples_per_rank: int
    ) -> list[float | None]:
        context = self._context
        with context.raise_on_all_ranks(f"The reward {name}"):
            samples = [reward.encode_input(item) for item in inputs]
        batch_size = 2 * self._args.per_device_train_batch_size
        batches = [
            samples[start : start + batch_size] or samples[:1] for start in range(0, samples_per_rank, batch_size)
        ]
        rewards = torch.cat(
            [reward.compute_scores(batch) for batch in context.iter_micro_batches(name, batches)]
        ).tolist()
        with context.raise_on_all_ranks(f"The reward {name}"):
            validated_rewards = _validate_rewards(name, rewards[: len(inputs)], inputs)
        return validated_rewards

    def _report_skipped_rows(self, samples: list[Sample], is_skipped: list[bool]) -> None:
        local_sources = [sample.source for sample, skipped in zip(samples, is_skipped, strict=True) if skipped]
        if sources := self._context.gather_local_batches("skipped rows", local_sources[:1]):
            logger.warning(f"every reward returned None for a completion of {sources[0]}, so it is not trained on.")

    def _report_missing_signal(self, samples: list[Sample], rewards: Tensor, step: Step) -> None:
        local_pairs = [(sample.group, reward) for sample, reward in zip(samples, rewards.tolist(), strict=True)]
        global_pairs = [
            pair for pair in self._context.gather_local_batches("rewards", local_pairs) if not math.isnan(pair[1])
        ]
        groups = {group for group, _ in global_pairs}
        if len(global_pairs) <= 1 or len(set(global_pairs)) > len(groups):
            self._steps_without_signal = 0
            return
        self._steps_without_signal += 1
        streak = self._steps_without_signal
        if streak in _STREAKS_TO_REPORT and streak > self._reported_streak:
            self._reported_streak = streak
            steps = f"step {step.index}" if streak == 1 else f"the last {streak} steps"
            scope = "" if groups == {None} else " of the same prompt"
            logger.warning(
                f"in {steps} all completions{scope} got the same reward, so there is no learning signal. "
                "If this persists, check the reward, max_completion_length and temperature."
            )
