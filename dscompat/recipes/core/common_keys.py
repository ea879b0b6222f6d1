"""The keys and rules that the command lines of TRL, LLaMA-Factory and ms-swift share."""

from __future__ import annotations

from typing import Any

from dscompat._support.errors import ConfigError
from dscompat._support.log import logger
from dscompat.config import accelerate
from dscompat.config.common import Settings
from dscompat.config.compat import transformers_keys
from dscompat.config.compat.key_rules import KeyRule, accept_only, defer_key, map_choices, parse_bool
from dscompat.recipes.core.dialect import RecipeDraft
from dscompat.recipes.core.job import build_quantization_config

MODEL_CONFIG_REASON = "the model's config is used. Edit its config.json, or use model_init_kwargs"


def apply_accelerate(recipe: RecipeDraft, values: dict[str, Any]) -> None:
    """Apply the `values` of an accelerate config to the settings that the user did not set."""
    for name, value in accelerate.select_unset_settings(accelerate.translate_config(values), recipe.explicit).items():
        # accelerate exports its defaults too.
        (recipe.defaults if value == getattr(Settings, name) else recipe.explicit)[name] = value


def apply_do_eval(recipe: RecipeDraft) -> None:
    """Enable or disable evaluation according to `do_eval`, unless `eval_strategy` is steps or epoch."""
    if "do_eval" not in recipe.raw_values:
        return
    do_eval = parse_bool("do_eval", recipe.raw_values["do_eval"])
    strategy = recipe.explicit.get("eval_strategy")
    if strategy in ("steps", "epoch"):
        if not do_eval:
            recipe.warn_no_effect("do_eval", because=f"'eval_strategy' is {strategy}")
    elif not do_eval:
        recipe.explicit["eval_strategy"] = "no"
    elif not (recipe.get("eval_dataset") or recipe.get("val_size")):
        recipe.warn_no_effect("do_eval", because="there is no eval_dataset or val_size")
    elif strategy == "no":
        recipe.warn_no_effect("eval_steps", because="'eval_strategy' is no")
        recipe.explicit.update(eval_strategy=None, eval_steps=None)  # once, at the end


def select_tuner(recipe: RecipeDraft, *, is_full: bool, key: str) -> None:
    """Select full fine-tuning, or else a new adapter with the default rank 8 of LLaMA-Factory and ms-swift."""
    if is_full or recipe.get("peft_type", "lora") != "lora":
        if recipe.explicit.get("lora_rank"):
            recipe.warn_no_effect("lora_rank", because=f"'{key}' is {recipe.get_choice(key)}")
        recipe.explicit["lora_rank"] = 0 if is_full else None
    elif "adapter" not in recipe.explicit:
        recipe.add_defaults(lora_rank=8)
    if not is_full and recipe.explicit.get("lora_rank") == 0:
        recipe.warn_no_effect(key, because="'lora_rank' is 0")


def warn_if_reference_has_adapter(recipe: RecipeDraft, tool: str) -> None:
    """Warn if the reference model includes the initial adapter, because `tool` would use the base model."""
    has_reference = recipe.method in ("dpo", "kto", "ppo", "grpo") and recipe.get("beta") != 0
    if has_reference and "adapter" in recipe.explicit and not recipe.has("ref_model", "ref_adapter"):
        logger.warning(
            f"the reference model includes the initial adapter. {tool} uses the base model: set ref_model for that."
        )


def quantize_other_model(recipe: RecipeDraft, name: str, bits: int) -> None:
    """Add a quantization config to the loading arguments in the setting `name`. The 4-bit options are the policy's."""
    options = (recipe.get("bnb_4bit_quant_type", "nf4"), recipe.get("use_bnb_nested_quant"))
    values = recipe.explicit if name in recipe.explicit else recipe.defaults
    values[name] = {"quantization_config": build_quantization_config(bits, *options)} | (values.get(name) or {})


def map_attention(**names: str | None) -> KeyRule:
    """Build a rule for the attention implementation. `names` maps the tool's names to those of transformers."""

    def apply(key: str, value: object) -> dict[str, object]:
        name = names.get(str(value).lower(), str(value))
        return {"model_init_kwargs": {"attn_implementation": name}} if name else {}

    return KeyRule("`attn_implementation` in `model_init_kwargs`", apply)


def map_peft_option(name: str) -> KeyRule:
    """Build a rule that sets the entry `name` of `peft_kwargs`."""
    return KeyRule(f"`{name}` in `peft_kwargs`", lambda key, value: {"peft_kwargs": {name: value}} if value else {})


def map_environment_variables(**variables: str) -> dict[str, KeyRule]:
    """Build rules that set environment variables for a logger. `variables` maps each key to its variable."""

    def apply(key: str, value: object) -> dict[str, object]:
        if isinstance(value, dict | list):
            raise ConfigError(f"'{key}' must be a string.")
        return {"env": {variables[key]: value}}

    return {key: KeyRule(f"`{variable}` in `env`", apply) for key, variable in variables.items()}


DTYPE_RULE = map_choices(
    "`bf16`, `fp16`, unless one of them is true",
    bfloat16={"bf16": True, "fp16": False},
    float16={"fp16": True, "bf16": False},
    float32={"bf16": False, "fp16": False},
    auto={"model_init_kwargs": {"dtype": "auto"}},
)
QUANT_BITS_RULE = map_choices(
    "`load_in_4bit`, `load_in_8bit`", **{str(bits): {f"load_in_{bits}bit": True} for bits in (4, 8)}
)
QUANT_METHOD_RULE = map_choices(
    "only bitsandbytes", "A model that is stored quantized needs no key.", bnb={}, bitsandbytes={}
)
QUANT_STORAGE_RULE = defer_key("quantized weights are always stored and sharded as bytes")
ALIASES = transformers_keys.TABLE.aliases
RULES = {
    **transformers_keys.TABLE.rules,
    "do_train": accept_only(True, "dscompat train always trains. To only evaluate, call a trainer's evaluate"),
    "do_eval": defer_key("whether to evaluate at all, unless `eval_strategy` is steps or epoch"),
}
PERFORMANCE_KEYS = transformers_keys.TABLE.performance_keys
