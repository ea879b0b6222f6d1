"""Rejecting customizations that would change a trainer of transformers or TRL, but would have no effect here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, replace
from functools import cache

from dscompat._support.errors import (
    ConfigError,
)
from dscompat._support.safe_text import quote_value
from dscompat.config.common import DataSettings, OptimizerSettings, PerformanceSettings, Settings
from dscompat.config.fields import UnknownSettingError
from dscompat.config.freezing import FreezingSettings
from dscompat.data.datasets.token_cache import describe_encoding
from dscompat.trainers.method_spec import MethodSpec

_SUPPORTED_METHODS = set(
    """train evaluate save_model processing_class push_to_hub create_model_card log_metrics save_metrics save_state end
    add_callback pop_callback remove_callback is_world_process_zero is_local_process_zero""".split()
)
# The arguments of TRL's trainers that are not supported, each with its alternative.
_UNSUPPORTED_ARGUMENTS = {
    "data_collator": "Rows are packed without a collator. Give input_ids with labels, or use the setting train_on.",
    "compute_loss_func": "Give loss_func in the config.",
    "model_init": "Give the model or its name.",
    "rollout_func": "Give tools or environment_factory.",
    "value_model": "PPO trains a value head on the policy. Leave it out.",
    "tokenizer": "Give it as processing_class.",
    "formatting_func": "Only SFT takes it. Map the dataset first.",
    "reward_processing_classes": "Only a method with rewards takes it.",
}
_TRL_METHODS = """
    concatenated_forward concatenated_inputs get_batch_loss_metrics dpo_loss kto_loss tokenize_row process_row
    compute_ref_log_probs compute_reference_log_probs generalized_jsd_loss generate_on_policy_outputs store_metrics
    generate_completions _compute_loss _calculate_rewards _generate _generate_and_score_completions _prepare_dataset
    _get_per_token_logps _get_per_token_logps_and_entropies
"""
_IGNORED_ATTRIBUTES = """
    args state train_dataset eval_dataset optimizer lr_scheduler data_collator compute_metrics compute_loss_func
    ref_model teacher_model reward_model reward_funcs reward_weights beta loss_type temperature generation_config
    callbacks neftune_noise_alpha
"""
# The constructor reads these once. The others are read when they are needed, and may change.
_FIXED_SETTINGS = {
    *(
        field.name
        for group in (DataSettings, FreezingSettings, OptimizerSettings, PerformanceSettings)
        for field in fields(group)
    ),
    "output_dir",
    "loss_func",
    "early_stopping_patience",
    "max_completion_length",
    "ds3_gather_for_generation",
    "reward_weights",
    "reward_label",
    "reward_timeout",
    "reward_retries",
    "teacher_deepspeed",
    "offload_teacher_model",
} - {"per_device_eval_batch_size", "max_nonfinite_steps"}


@cache
def _list_ignored_methods() -> set[str]:
    from transformers import Trainer

    transformers_methods = {name for name in dir(Trainer) if not name.startswith("__")}
    return (transformers_methods | set(_TRL_METHODS.split())) - _SUPPORTED_METHODS


def check_overrides(subclass: type) -> None:
    """Raise ConfigError if `subclass` overrides a method of transformers or TRL that is never called."""
    for ancestor in subclass.__mro__:
        if ancestor.__module__.startswith("dscompat.") or ancestor.__module__ in ("builtins", "typing"):
            continue
        if ignored := sorted(vars(ancestor).keys() & _list_ignored_methods()):
            raise ConfigError(
                f"{ancestor.__name__} overrides '{ignored[0]}', which dscompat's trainers never call. "
                "They call train, evaluate and save_model. Use loss_func or a callback, or rename the method."
            )


def check_unsupported_arguments(trainer: object, arguments: dict[str, object]) -> None:
    """Raise UnknownSettingError for each of `arguments`, except for a known argument of TRL that is None."""
    for name, value in arguments.items():
        if name not in _UNSUPPORTED_ARGUMENTS:
            raise UnknownSettingError(
                f"{type(trainer).__name__} takes no {quote_value(name)}. A setting goes in 'args'."
            )
        if value is not None:
            raise UnknownSettingError(f"{type(trainer).__name__} takes no '{name}'. {_UNSUPPORTED_ARGUMENTS[name]}")


def check_attribute_assignment(trainer: object, name: str) -> None:
    """Raise ConfigError if assigning to `name` on a constructed trainer would have no effect."""
    if name.startswith("_") and name in vars(trainer):  # a private attribute of the trainer
        return
    if name in _IGNORED_ATTRIBUTES.split() or name in _list_ignored_methods():
        raise ConfigError(
            f"Setting '{name}' on a {type(trainer).__name__} would have no effect. "
            "Pass it to the trainer or to its config, and build the trainer again."
        )


class SettingsGuard:
    """Detects changes to a config that can no longer affect the trainer that was built from it."""

    def __init__(
        self, user_config: Settings, active_config: Settings, get_spec: Callable[[Settings], MethodSpec]
    ) -> None:
        self._active_config = active_config
        self._get_spec = get_spec
        self._spec = self._compute_spec()
        self._initial_values = self._record_values(active_config, {field.name for field in fields(active_config)})
        # The trainer has a copy if the DeepSpeed config has filled some settings in. Then no change reaches it.
        all_names = {field.name for field in fields(user_config)}
        self._watched = [(active_config, self._record_values(active_config, _FIXED_SETTINGS & all_names))]
        if user_config is not active_config:
            self._watched.append((user_config, self._record_values(user_config, all_names)))

    def _compute_spec(self) -> MethodSpec:
        spec = self._get_spec(self._active_config)
        return replace(spec, encode=describe_encoding(spec.encode))  # no two partial functions are equal

    @staticmethod
    def _record_values(args: Settings, names: set[str]) -> dict[str, str]:
        return {name: repr(getattr(args, name)) for name in sorted(names)}

    def check(self) -> None:
        watched = self._watched
        if self._compute_spec() != self._spec:  # the method would need other models or samples
            watched = [*watched, (self._active_config, self._initial_values)]
        for args, snapshot in watched:
            current = self._record_values(args, set(snapshot))
            if changes := [
                f"'{name}' ({old} -> {current[name]})" for name, old in snapshot.items() if current[name] != old
            ]:
                raise ConfigError(f"{', '.join(changes)} cannot be changed after trainer construction.")
