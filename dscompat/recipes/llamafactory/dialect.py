"""The dialect of LLaMA-Factory's YAML files."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from dscompat._support.errors import ConfigError
from dscompat._support.log import logger
from dscompat.config.compat.key_rules import parse_bool, split_names
from dscompat.config.fields import convert_value
from dscompat.recipes.core import common_keys
from dscompat.recipes.core.dialect import Dialect, RecipeDraft
from dscompat.recipes.llamafactory import dataset_info, keys

_DEFAULTS = {
    "learning_rate": 5e-5,
    "logging_steps": 500,
    "shuffle_buffer_size": 16384,
    "gradient_checkpointing": True,
    "use_bnb_nested_quant": True,
    "image_max_pixels": 768 * 768,
    "image_min_pixels": 32 * 32,
    "freeze_vision_tower": True,
    "freeze_multi_modal_projector": True,
}
_FREEZE_KEYS = ("freeze_trainable_layers", "freeze_trainable_modules", "freeze_extra_modules")
_OFT_DEFAULTS = {"oft_rank": 0, "oft_block_size": 32, "module_dropout": 0.0}
_PPO_DEFAULTS = {
    "kl_coef": 0.2,
    "kl_target": 6,
    "max_completion_length": 1024,
    "temperature": 0.95,
    "top_p": 0.7,
    "top_k": 50,
}


def _complete_datasets(recipe: RecipeDraft) -> None:
    dataset_dir = Path(
        os.path.expanduser(convert_value("dataset_dir", recipe.raw_values.get("dataset_dir", "data"), str))
    )
    recipe.add_defaults(media_dir=str(dataset_dir))
    for key, split in (("dataset", "train"), ("eval_dataset", "test")):
        if key in recipe.explicit:
            names = convert_value(key, recipe.explicit[key], list[str])
            sources = [
                replace(dataset_info.resolve_source(name, dataset_dir, split), seed=recipe.get("seed", 42))
                for name in names
            ]
            recipe.explicit[key] = sources


def _complete_reward(recipe: RecipeDraft) -> None:
    """Resolve the reward model. An adapter is represented as a pair of its base model and itself."""
    reward = recipe.explicit.get("reward")
    if "reward_model_adapters" in recipe.raw_values:
        recipe.explicit["reward"] = [(reward, recipe.raw_values["reward_model_adapters"])]
    elif isinstance(reward, str) and os.path.isfile(Path(reward, "value_head.safetensors")):
        has_adapter = os.path.isfile(Path(reward, "adapter_config.json"))
        is_on_policy_base = has_adapter and recipe.get_choice("reward_model_type") in ("", "lora")
        recipe.explicit["reward"] = [(recipe.explicit.get("model"), reward) if is_on_policy_base else reward]


def _complete_other_models(recipe: RecipeDraft) -> None:
    for model, name in (("ref_model", "ref_model"), ("reward", "reward_model")):
        key = f"{name}_quantization_bit"
        if not recipe.has(model):
            recipe.warn_no_effect(key, because=f"there is no '{name}'")
        elif key in recipe.raw_values:
            common_keys.quantize_other_model(recipe, f"{name}_init_kwargs", int(recipe.get_choice(key)))


def _complete_pissa(recipe: RecipeDraft) -> None:
    if not parse_bool("pissa_init", recipe.raw_values.get("pissa_init", False)):
        recipe.warn_no_effect("pissa_iter", because="'pissa_init' is not true")
        return
    iterations = convert_value("pissa_iter", recipe.raw_values.get("pissa_iter", 16), int)
    recipe.merge_entries("peft_kwargs", init_lora_weights="pissa" if iterations < 0 else f"pissa_niter_{iterations}")


def _complete_vocabulary(recipe: RecipeDraft) -> None:
    if recipe.has("new_special_tokens") and recipe.get("lora_rank"):
        recipe.add_defaults(lora_modules_to_save=["embed_tokens", "lm_head"])
    elif not recipe.has("new_special_tokens") and parse_bool(
        "resize_vocab", recipe.raw_values.get("resize_vocab", False)
    ):
        raise ConfigError("'resize_vocab' needs 'add_special_tokens'. List the tokens that have no embedding in it.")


def _complete_tuner(recipe: RecipeDraft) -> None:
    finetuning_type = recipe.get_choice("finetuning_type")
    common_keys.select_tuner(recipe, is_full=finetuning_type in ("full", "freeze"), key="finetuning_type")
    if finetuning_type == "freeze":
        recipe.add_defaults(freeze_trainable_layers=2)
    else:
        recipe.warn_no_effect(*_FREEZE_KEYS, because="'finetuning_type' is not freeze")
        recipe.explicit = {name: value for name, value in recipe.explicit.items() if name not in _FREEZE_KEYS}
    if "use_llama_pro" in recipe.raw_values:
        recipe.raw_values["use_llama_pro"] = parse_bool("use_llama_pro", recipe.raw_values["use_llama_pro"])
        if recipe.raw_values["use_llama_pro"] and finetuning_type != "freeze":
            raise ConfigError("'use_llama_pro' needs 'finetuning_type' freeze. For LoRA see peft_kwargs.")
    _complete_pissa(recipe)
    if finetuning_type != "oft":
        recipe.warn_no_effect("oft_target", *_OFT_DEFAULTS, because="'finetuning_type' is not oft")
        return
    options = {
        key: convert_value(key, recipe.raw_values.get(key, default), type(default))
        for key, default in _OFT_DEFAULTS.items()
    }
    recipe.merge_entries("peft_kwargs", r=options.pop("oft_rank"), **options)
    if "oft_target" in recipe.raw_values:
        recipe.explicit |= keys.translate_targets("oft_target", recipe.raw_values["oft_target"])


def _complete(recipe: RecipeDraft) -> None:
    recipe.add_defaults(**_DEFAULTS, disable_dropout=recipe.method in ("dpo", "kto", "ppo"))
    if recipe.get("packing"):
        recipe.add_defaults(max_length=2048)  # the size of a pack
    if recipe.method == "ppo":
        recipe.add_defaults(**_PPO_DEFAULTS)
    if not recipe.has("bf16", "fp16"):
        recipe.add_defaults(model_init_kwargs={"dtype": "auto"})
    if recipe.explicit.get("packing") and not parse_bool("neat_packing", recipe.raw_values.get("neat_packing", False)):
        logger.warning("the rows of a pack never attend to each other, as with LLaMA-Factory's neat_packing.")
    if parse_bool("use_swanlab", recipe.raw_values.get("use_swanlab", False)):
        recipe.explicit["report_to"] = [
            *(name for name in recipe.explicit.get("report_to") or () if name != "none"),
            "swanlab",
        ]
    _complete_tuner(recipe)
    _complete_vocabulary(recipe)
    _complete_datasets(recipe)
    _complete_reward(recipe)
    _complete_other_models(recipe)
    common_keys.warn_if_reference_has_adapter(recipe, "LLaMA-Factory")
    common_keys.apply_do_eval(recipe)


DIALECT = Dialect(
    name="LLaMA-Factory",
    marker_keys=split_names("stage finetuning_type"),
    aliases=keys.ALIASES,
    rules=keys.RULES,
    method_rules=keys.METHOD_RULES,
    performance_keys=keys.PERFORMANCE_KEYS,
    complete=_complete,
    default_method=lambda raw_values: "sft",
    ignores_other_methods=True,
)
