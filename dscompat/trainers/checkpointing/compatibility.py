"""Checking that a checkpoint belongs to this run, and finding the settings in which they differ."""

from __future__ import annotations

from dataclasses import fields
from pathlib import Path
from typing import Any

from dscompat import migrations
from dscompat._support.errors import (
    CheckpointError,
)
from dscompat._support.log import logger
from dscompat.config.common import OptimizerSettings, OutputSettings, PerformanceSettings
from dscompat.config.hub import HubSettings
from dscompat.config.vllm import VllmSettings
from dscompat.models.loading.model_class import has_text_class_layout
from dscompat.parameters import find_differing_weight
from dscompat.trainers.algorithms import reference_cache
from dscompat.trainers.setup.datasets import Datasets

STATE_VERSION = 2
_NEW_RUN_ADVICE = "To start a new run from its weights, give the checkpoint as 'model', with another output_dir."
# With another of these, the position in the data would mean something else.
_DATA_ORDER_SETTINGS = ("seed", "data_seed", "shuffle_dataset", "packing")
# These are refused only if they change the samples.
_SAMPLE_SETTINGS = (
    "max_length",
    "max_prompt_length",
    "truncation_mode",
    "val_size",
    "max_samples",
    "system",
    "chat_template_kwargs",
    "enable_thinking",
    "eos_token",
    "new_special_tokens",
    "tool_call_weight",
    "template",
    "train_on",
    "train_on_history",
    "ignore_empty_think",
    "image_max_pixels",
    "image_min_pixels",
)
# These leave the result as it is, or are compared by what follows from them.
_UNREPORTED_SETTINGS = {
    *(field.name for group in (OutputSettings, HubSettings) for field in fields(group)),
    *(field.name for field in fields(PerformanceSettings) if field.name != "disable_dropout"),
    *(field.name for field in fields(VllmSettings) if field.name not in ("use_vllm", "max_staleness")),
    *_SAMPLE_SETTINGS,
    "chat_template_path",
    "dataset_num_proc",
    "stream_dataset",
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "media_dir",
    "earlier_meanings",
    "legacy_defaults",
    "ref_model_init_kwargs",
    "reward_model_init_kwargs",
    "teacher_model_init_kwargs",
    "teacher_deepspeed",
    "offload_teacher_model",
    "rollout_batch_size",
    "ds3_gather_for_generation",
    "log_completions",
    "reward_timeout",
    "reward_retries",
}
# By key of an algorithm's state: the settings whose change makes it start afresh.
_STATE_DEPENDS_ON = {
    "kl_coef": {"kl_coef", "kl_target"},
    "score_moments": {"rewards", "reward_weights", "reward_label", "missing_eos_penalty"},
}
_OPTIMIZER_SETTINGS = {
    "learning_rate",
    "optim_args",
    "loraplus_lr_ratio",
    "loraplus_lr_embedding",
    "vit_lr",
    "aligner_lr",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
    "warmup_steps",
    "warmup_ratio",
    "max_steps",
    "num_train_epochs",
    "DeepSpeed's optimizer",
    "DeepSpeed's scheduler",
}
# A change of any other setting, such as beta or a reward, makes later evaluations incomparable with earlier ones.
_EVALUATION_NEUTRAL_SETTINGS = {
    *_UNREPORTED_SETTINGS,
    *_OPTIMIZER_SETTINGS,
    *(field.name for field in fields(OptimizerSettings) if field.name != "router_aux_loss_coef"),
    "rows per step",
    "precision",
    "dataloader_drop_last",
    "use_vllm",
    "max_staleness",
    "num_iterations",
    "num_ppo_epochs",
    "ppo_buffer_size",
    "steps_per_generation",
    "generation_batch_size",
}


class ResumeComparison:
    """Compares a checkpoint's trainer state with the current run, before any weight is loaded.

    It raises CheckpointError for a difference that would invalidate that state, and adjusts `state` to the others.
    """

    def __init__(
        self,
        path: Path,
        saved: dict[str, Any],
        current: dict[str, Any],
        datasets: Datasets,
    ) -> None:
        is_streamed = datasets.is_streamed
        self.state = saved
        self._path = path
        self._notices: list[str] = []
        if saved.get("version") not in (1, STATE_VERSION):
            raise CheckpointError(f"{path} was not written by a trainer, or by one of a newer dscompat.")
        if saved["trainer"] != current["trainer"]:
            raise CheckpointError(f"{path} is a checkpoint of {saved['trainer']}, not of {current['trainer']}.")

        if ("stream" in saved) != is_streamed:
            raise self._make_error(
                f"was trained in another order: {'this run' if is_streamed else 'it'} streams its rows"
            )
        if saved["version"] == 1:
            self._migrate_v1_state(datasets, current["settings"])
        old_settings = migrations.UNSTORED_SETTINGS | self.state["settings"]
        self._changes = {
            key: f"'{key}' was {old_settings[key]} and is now {value}"
            for key, value in current["settings"].items()
            if old_settings.get(key, value) != value
        }
        for key in _DATA_ORDER_SETTINGS:
            if key in self._changes:
                raise self._make_error(f"was trained in another order: {self._changes[key]}")
        if saved["version"] > 1:
            self._compare_models(current)
            self._compare_data(current["data"])
        self._adjust_state()
        self.evaluation_changes = [
            change for key, change in self._changes.items() if key not in _EVALUATION_NEUTRAL_SETTINGS
        ]
        if saved.get("evaluation_data", current["evaluation_data"]) != current["evaluation_data"]:
            self.evaluation_changes.append(str(current["evaluation_data"]))

    @property
    def changes_optimizer(self) -> bool:
        return bool(self._changes.keys() & _OPTIMIZER_SETTINGS)

    def log_differences(self) -> None:
        if reported := [change for key, change in self._changes.items() if key not in _UNREPORTED_SETTINGS]:
            logger.warning(
                f"the run differs from its checkpoint, and continues with the new values: {'; '.join(reported)}."
            )
        for notice in self._notices:
            logger.warning(notice)

    def _make_error(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self._path} {reason}. {_NEW_RUN_ADVICE}")

    def _compare_models(self, current: dict[str, Any]) -> None:
        old_adapter = self.state["adapter"]
        new_adapter = current["adapter"]
        for key in old_adapter if old_adapter and new_adapter else ():
            if old_adapter[key] != new_adapter[key]:
                change = f"'{key}' was {old_adapter[key]} and is now {new_adapter[key]}"
                raise self._make_error(f"has other LoRA settings: {change}")

        old_models = self.state["models"]
        new_models = current["models"]
        for role, new in new_models.items():
            if role in old_models:
                self._compare_model(role, old_models[role], new)
        if ("reference" in old_models) != ("reference" in new_models):
            self._compare_reference_with_policy(current)

    def _compare_model(self, role: str, old: dict[str, Any], new: dict[str, Any]) -> None:
        difference = find_differing_weight(old["weights"], new["weights"])
        if difference is None:
            return
        if role == "policy" and (old["replaceable"] or new["replaceable"]):
            self._notices.append(
                f"{new['name']} does not start as the checkpoint's run did, in '{difference}' for one. "
                "The checkpoint replaces the weights that are trained."
            )
            return
        if (
            has_text_class_layout(old["weights"]) != has_text_class_layout(new["weights"])
            and old["name"] == new["name"]
        ):
            raise CheckpointError(
                f"{self._path} is of a run that loaded {old['name']} as another class. "
                "Give resume_from_checkpoint in the config, so that the trainer loads that class."
            )
        name = "model" if role == "policy" else role
        raise self._make_error(
            f"is a checkpoint of a run with another {name}: {old['name']} and {new['name']} differ in '{difference}'"
        )

    def _compare_reference_with_policy(self, current: dict[str, Any]) -> None:
        """Compare the references if only one run loads one. The other uses its initial policy, or no reference."""
        old_models = self.state["models"]
        new_models = current["models"]
        if self.state["uses_reference"] and current["uses_reference"]:
            old = old_models.get("reference", old_models["policy"])
            new = new_models.get("reference", new_models["policy"])
            self._compare_model("reference", old, new)
        else:
            self.state["method"].pop(reference_cache.STATE_KEY, None)

    def _compare_data(self, new: dict[str, Any]) -> None:
        old = self.state["data"]
        if old["samples"] == new["samples"]:
            return
        if changed := [self._changes[key] for key in _SAMPLE_SETTINGS if key in self._changes]:
            raise self._make_error(f"was trained on other data: {'; '.join(changed)}")
        if old["rows"] != new["rows"]:
            raise self._make_error("was trained on other data: the rows or their order have changed")
        if old["vocabulary"] != new["vocabulary"]:
            raise self._make_error("was trained with another tokenizer")
        if old["template"] != new["template"] and old["rendering"] == new["rendering"]:
            raise self._make_error("was trained with another chat template")

        self._notices.append(
            "the rows are the same, but now give other tokens, as after an upgrade or with a date in the template."
        )
        self.state["method"].pop(reference_cache.STATE_KEY, None)
        if old["size"] != new["size"] and "stream" not in self.state:
            self.state["consumed"] = self.state["consumed"] * new["size"] // old["size"]
            self._notices.append("the number of samples has changed too, so the rest of this epoch is in a new order.")

    def _adjust_state(self) -> None:
        for key, settings in _STATE_DEPENDS_ON.items():
            if settings & self._changes.keys():
                self.state["method"].pop(key, None)
        if self.state["open_step"] is not None:
            size_changes = self._changes.keys() & {"rows per step", "num_generations", "ppo_buffer_size"}
            if size_changes:
                raise CheckpointError(
                    f"{self._path} was saved within a step, which must end with the same batch size, but "
                    f"{self._changes[min(size_changes)]}. Change that after the next checkpoint."
                )

    def _migrate_v1_state(self, datasets: Datasets, settings: dict[str, Any]) -> None:
        is_same_data = migrations.compare_v1_data(self.state, datasets.train, settings, datasets.chat_template)
        if is_same_data is False:
            raise self._make_error("was trained on other data, or with another max_length or template")
        unchecked = "its settings and models" if is_same_data else "its data, settings and models"
        self._notices.append(
            f"{self._path} is from an earlier release, which recorded little of {unchecked}. "
            "Make sure that they are the same."
        )
        self.state = migrations.upgrade_v1_state(self.state)
        # Nothing proves that the cached log-probabilities are of these rows and this reference.
        self.state["method"].pop(reference_cache.STATE_KEY, None)
