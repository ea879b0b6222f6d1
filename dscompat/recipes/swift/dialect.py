"""The dialect of `swift sft` and `swift rlhf`."""

from __future__ import annotations

import math
import os
from typing import Any

from dscompat._support.errors import ConfigError
from dscompat._support.log import logger
from dscompat.config import rope
from dscompat.config.compat.key_rules import parse_bool, split_names
from dscompat.config.fields import convert_value
from dscompat.recipes.core import common_keys
from dscompat.recipes.core.dialect import Dialect, RecipeDraft
from dscompat.recipes.core.job import ensure_list
from dscompat.recipes.swift import datasets, keys
from dscompat.rewards.swift_plugins import PluginReward

_DEFAULTS = {
    "per_device_train_batch_size": 1,
    "per_device_eval_batch_size": 1,
    "lr_scheduler_type": "cosine",
    "weight_decay": 0.1,
    "adam_beta2": 0.95,
    "gradient_checkpointing": True,
    "logging_steps": 5,
    "logging_first_step": True,
    "truncation_mode": "drop",
    "lora_alpha": 32,
    "lora_dropout": 0.05,
    "max_completion_length": 512,
    "temperature": 0.9,
    "output_dir": "output",
    "use_bnb_nested_quant": True,
    "freeze_vision_tower": True,
    "freeze_multi_modal_projector": True,
}
_DEFAULTS_BY_TYPE: dict[str, dict[str, Any]] = {
    "grpo": {"beta": 0.04, "loss_type": "grpo", "truncation_mode": "keep_end"},
    "simpo": {"beta": 2.0, "simpo_gamma": 1.0},
}
_ROWS_PER_OPTIMIZER_STEP = 16


def _complete_tuner(recipe: RecipeDraft) -> None:
    key = "tuner_type" if "tuner_type" in recipe.raw_values else "train_type"  # its older name
    if recipe.get_choice("train_type") != recipe.get_choice(key):
        recipe.warn_no_effect("train_type", because="'tuner_type' is set")
    is_full = recipe.get_choice(key) == "full"
    if recipe.get_choice(key) == "bone":
        recipe.merge_entries("peft_kwargs", r=recipe.explicit.pop("lora_rank", 8))
    common_keys.select_tuner(recipe, is_full=is_full, key=key)
    recipe.add_defaults(learning_rate=1e-5 if is_full else 1e-4)
    for tuner, defaults in keys.TUNER_OPTIONS.items():
        if recipe.get_choice(key) != tuner:
            recipe.warn_no_effect(*defaults, because=f"'{key}' is not {tuner}")
            continue
        values = {
            name: convert_value(name, recipe.raw_values.get(name, default), type(default))
            for name, default in defaults.items()
        }
        recipe.merge_entries("peft_kwargs", **{name.removeprefix("fourier_"): value for name, value in values.items()})


def _complete_batch_size(recipe: RecipeDraft) -> None:
    if recipe.has("gradient_accumulation_steps") or recipe.method == "grpo":
        return
    rows_per_micro_step = recipe.get("per_device_train_batch_size") * recipe.count_ranks()
    recipe.add_defaults(gradient_accumulation_steps=math.ceil(_ROWS_PER_OPTIMIZER_STEP / rows_per_micro_step))


def _complete_length(recipe: RecipeDraft) -> None:
    if "max_model_len" in recipe.raw_values:
        positions = convert_value("max_model_len", recipe.raw_values["max_model_len"], int)
        recipe.defaults["max_length"] = positions
        if scaling := recipe.explicit.get("rope_scaling"):
            recipe.explicit["rope_scaling"] = {"max_position_embeddings": positions} | rope.parse_rope_scaling(scaling)
        else:
            logger.warning("'max_model_len' only limits the rows. The model's positions change with 'rope_scaling'.")
    if recipe.get("max_length") is None and recipe.get("packing") and recipe.has("model"):
        from dscompat.export.resolution import resolve_model

        options = {"trust_remote_code": recipe.get("trust_remote_code", False)}
        options |= recipe.get("model_init_kwargs") or {}
        config = resolve_model(recipe.get("model"), options).config.get_text_config()
        recipe.defaults["max_length"] = getattr(config, "max_position_embeddings", None)


def _complete_datasets(recipe: RecipeDraft) -> None:
    for key, name in (("cached_dataset", "dataset"), ("cached_val_dataset", "eval_dataset")):
        if cached := ensure_list(recipe.raw_values.get(key)):
            recipe.explicit[name] = [*ensure_list(recipe.explicit.get(name)), *cached]
    requests_evaluation = recipe.has("eval_steps") or recipe.get("eval_strategy") in ("steps", "epoch")
    if recipe.explicit.get("val_size") or recipe.has("eval_dataset"):
        recipe.add_defaults(eval_steps=recipe.get("save_steps", 500))
    elif requests_evaluation and not recipe.get("val_size"):
        logger.warning("as in ms-swift, nothing is evaluated without split_dataset_ratio or val_dataset.")
        recipe.explicit = {
            name: value for name, value in recipe.explicit.items() if name not in ("eval_steps", "eval_strategy")
        }

    if "dataset_shuffle" in recipe.raw_values:
        should_shuffle = parse_bool("dataset_shuffle", recipe.raw_values["dataset_shuffle"])
        if recipe.method == "grpo":
            recipe.explicit.setdefault("shuffle_dataset", should_shuffle)
        elif not should_shuffle and not recipe.has("shuffle_dataset"):
            logger.warning(
                "as in ms-swift, the rows are shuffled anyway. --train_dataloader_shuffle false keeps their order."
            )
    datasets.complete_sources(recipe)


def _complete_rewards(recipe: RecipeDraft) -> None:
    models = ensure_list(recipe.raw_values.get("reward_model"))
    adapter = recipe.raw_values.get("reward_adapters")
    if not models:
        recipe.warn_no_effect("reward_adapters", because="there is no 'reward_model'")
    elif adapter:
        models = [(model, adapter) for model in models]
    functions = ensure_list(recipe.raw_values.get("reward_funcs"))
    if "soft_overlong" in functions and recipe.method != "grpo":
        raise ConfigError(f"'reward_funcs' has soft_overlong, which is a reward of grpo, not of {recipe.method}.")
    if plugins := tuple(map(str, ensure_list(recipe.raw_values.get("external_plugins")))):
        names = [name for name in functions if isinstance(name, str) and ".py:" not in name and name != "soft_overlong"]
        if not names:
            raise ConfigError(
                "'external_plugins' can provide only rewards, and 'reward_funcs' names none. Remove the key."
            )
        functions = [PluginReward(name, plugins) if name in names else name for name in functions]
    if functions or models:
        recipe.explicit["reward"] = [*ensure_list(recipe.explicit.get("reward")), *functions, *models]


def _complete_preference_loss(recipe: RecipeDraft) -> None:
    rlhf_type = recipe.get_choice("rlhf_type")
    if rlhf_type not in ("cpo", "simpo"):
        recipe.warn_no_effect("cpo_alpha", because="'rlhf_type' is not cpo or simpo")
    loss_scale = recipe.get_choice("loss_scale") or ("default" if rlhf_type == "orpo" else "last_round")
    has_history = "last_round" not in loss_scale
    if has_history and recipe.method in ("kto", "gkd"):
        logger.warning(f"{recipe.method} trains on the last answer of a conversation, regardless of 'loss_scale'.")
    if recipe.method != "dpo":
        return
    recipe.add_defaults(train_on_history=has_history)
    losses = ensure_list(recipe.explicit.get("loss_type"))
    recipe.add_defaults(bco_reward_shift="bco_pair" in losses)
    if rlhf_type == "orpo":  # ms-swift averages its SFT term over all tokens
        recipe.add_defaults(loss_type=["odds_ratio", "sft"])
    elif rlhf_type in ("cpo", "simpo"):
        if losses not in ([], ["sigmoid"], ["simpo"]):
            raise ConfigError(f"With 'rlhf_type' {rlhf_type}, 'loss_type' must be sigmoid or simpo.")
        recipe.explicit["loss_type"] = ["cpo"] if losses == ["sigmoid"] else losses or [rlhf_type]
        recipe.add_defaults(rpo_alpha=convert_value("cpo_alpha", recipe.raw_values.get("cpo_alpha", 1.0), float))
        recipe.add_defaults(**({"simpo_gamma": 1.0} if "simpo" in recipe.explicit["loss_type"] else {}))


def _complete_objective(recipe: RecipeDraft) -> None:
    if not any(name.startswith("vllm_importance_sampling_") for name in recipe.explicit):
        recipe.add_defaults(vllm_importance_sampling_correction=False)  # rollout_importance_sampling_mode enables it
    if recipe.method == "grpo" and recipe.get("loss_type") == "cispo" and not recipe.has("epsilon_high"):
        recipe.add_defaults(epsilon_high=recipe.explicit.pop("epsilon", 0.2))
    recipe.add_defaults(use_bias_correction_kl=False, max_token_kl=10, loss_temperature=recipe.get("temperature"))
    recipe.add_defaults(ignore_empty_think=True)
    if recipe.get_choice("advantage_estimator") == "rloo":
        recipe.add_defaults(kl_in_reward=True)


def _complete_quantization(recipe: RecipeDraft) -> None:
    """Apply the policy's quantization to all models of the run, as ms-swift does."""
    if recipe.get_choice("quant_bits") != "4":
        recipe.warn_no_effect("bnb_4bit_compute_dtype", because="'quant_bits' is not 4")
    elif dtype := recipe.get_choice("bnb_4bit_compute_dtype"):
        options = recipe.defaults.get("model_init_kwargs", {})
        recipe.defaults["model_init_kwargs"] = options | {"quantization_config": {"bnb_4bit_compute_dtype": dtype}}
    for key in ("ref_model", "teacher_model", "reward_model"):
        if key in recipe.raw_values and "quant_bits" in recipe.raw_values:
            common_keys.quantize_other_model(recipe, f"{key}_init_kwargs", int(recipe.get_choice("quant_bits")))


def _complete(recipe: RecipeDraft) -> None:
    recipe.add_defaults(**_DEFAULTS | _DEFAULTS_BY_TYPE.get(recipe.get_choice("rlhf_type"), {}))
    if not recipe.has("bf16", "fp16"):
        recipe.add_defaults(model_init_kwargs={"dtype": "auto"})
    if "MAX_PIXELS" in os.environ:
        recipe.add_defaults(image_max_pixels=convert_value("MAX_PIXELS", os.environ["MAX_PIXELS"], int))
    if not parse_bool("use_hf", recipe.raw_values.get("use_hf", True)):
        recipe.warn_no_effect("use_hf", because="names are always looked up on the Hugging Face Hub")
    if parse_bool("add_version", recipe.raw_values.get("add_version", False)):
        recipe.warn_no_effect("add_version", because="the run is written to output_dir itself")
    _complete_tuner(recipe)
    _complete_batch_size(recipe)
    _complete_length(recipe)
    _complete_datasets(recipe)
    _complete_rewards(recipe)
    _complete_preference_loss(recipe)
    _complete_objective(recipe)
    _complete_quantization(recipe)
    common_keys.warn_if_reference_has_adapter(recipe, "ms-swift")
    common_keys.apply_do_eval(recipe)


DIALECT = Dialect(
    name="ms-swift",
    marker_keys=split_names("rlhf_type train_type tuner_type"),
    aliases=keys.ALIASES,
    rules=keys.RULES,
    method_rules=keys.METHOD_RULES,
    performance_keys=keys.PERFORMANCE_KEYS,
    complete=_complete,
    default_method=datasets.infer_method,
    ignores_other_methods=True,
    default_output_dir="output",
)
