"""The keys of `dscompat train` that correspond to a trainer's constructor arguments."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dscompat._support.errors import ConfigError
from dscompat._support.safe_text import quote_value
from dscompat.config.fields import BaseConfig, setting
from dscompat.config.methods import ALL_CONFIGS, get_base_method
from dscompat.config.setting_rules import get_description

_METHODS_BY_KEY = {
    "ref_model": ("dpo", "kto", "ppo", "grpo"),
    "ref_adapter": ("dpo", "kto", "ppo", "grpo"),
    "teacher_model": ("gkd",),
    "reward": ("ppo", "grpo"),
    "tools": ("ppo", "grpo"),
    "environment_factory": ("ppo", "grpo"),
}
_REQUIRED_KEYS = ("method", "model", "dataset", "teacher_model", "reward")
_LORA_SETTINGS = (
    "lora_alpha",
    "lora_dropout",
    "lora_target_modules",
    "lora_modules_to_save",
    "use_rslora",
    "use_dora",
)
MAX_ERRORS = 50  # the search for a similar name is slow, so validation stops at this count
_GENERIC_ADAPTER_SETTINGS = ("lora_target_modules", "lora_modules_to_save")


def ensure_list(value: object) -> list[Any]:
    """Return `value` as a list: empty for None, a copy for a list, and one item otherwise."""
    if value is None:
        return []
    return list(value) if isinstance(value, list) else [value]


def raise_errors(errors: list[str]) -> None:
    """Raise one ConfigError that lists the distinct `errors`, if there are any."""
    errors = list(dict.fromkeys(errors))
    if len(errors) > 1:
        count = f"at least {MAX_ERRORS}" if len(errors) >= MAX_ERRORS else len(errors)
        raise ConfigError("\n  ".join([f"there are {count} problems.", *errors[:MAX_ERRORS]]))
    if errors:
        raise ConfigError(errors[0])


def build_quantization_config(bits: int, quant_type: str, is_nested: bool) -> dict[str, Any]:
    """Build the arguments of a BitsAndBytesConfig for 4 or 8 `bits`."""
    if bits == 8:
        return {"load_in_8bit": True}
    return {"load_in_4bit": True, "bnb_4bit_quant_type": quant_type, "bnb_4bit_use_double_quant": is_nested}


def applies_to(key: str, method: str | None) -> bool:
    """Return whether `method` accepts the job setting `key`."""
    return key not in _METHODS_BY_KEY or (method is not None and get_base_method(method) in _METHODS_BY_KEY[key])


@dataclass(kw_only=True)
class Job(BaseConfig):
    """The inputs of `dscompat train`: the method, the models, the datasets and the adapter."""

    method: str | None = setting(None, "Choose the training method.", *ALL_CONFIGS)
    model: str | None = setting(
        None, "Train this model: a Hub name, or the directory of a model or an adapter.", path=True
    )
    adapter: str | None = setting(None, "Continue training this adapter, with `model` as its base.", path=True)
    dataset: Any = setting(None, "Train on these files, directories or Hub datasets. Several are mixed.", path=True)
    eval_dataset: Any = setting(None, "Evaluate on these files, directories or Hub datasets.", path=True)
    columns: dict[str, Any] | None = setting(None, 'Rename columns of the data, as in {"your_name": "prompt"}.')
    ref_model: str | None = setting(None, "Use this reference model. The default is the initial policy.", path=True)
    ref_adapter: str | None = setting(None, "Load this adapter on the reference model.", path=True)
    teacher_model: str | None = setting(None, "Distil from this teacher model (gkd).", path=True)
    reward: Any = setting(
        None, "Compute rewards with these models, URLs, built-in names or file.py:function (ppo, grpo).", path=True
    )
    tools: Any = setting(
        None, "Let the model call these functions, each specified as file.py:function (ppo, grpo).", path=True
    )
    environment_factory: str | None = setting(
        None, "Run each episode in an environment of this class, specified as file.py:name (ppo, grpo).", path=True
    )
    lora_rank: int | None = setting(
        None, "Train a new LoRA adapter of this rank. By default, or with 0, all weights are trained.", ge=0
    )
    lora_alpha: float | None = setting(None, "Set LoRA's alpha. The default is twice the rank.", gt=0)
    lora_dropout: float = setting(0, "Set LoRA's dropout. It applies only if disable_dropout is false.", ge=0, lt=1)
    lora_target_modules: list[str] | None = setting(None, "Apply LoRA to these modules. The default is all-linear.")
    lora_modules_to_save: list[str] | None = setting(
        None, "Train all parameters of these modules, and save them with the adapter."
    )
    use_rslora: bool = setting(False, "Use rank-stabilised LoRA, which divides alpha by the square root of the rank.")
    use_dora: bool = setting(False, "Use weight-decomposed LoRA (DoRA).")
    peft_type: str = setting(
        "lora",
        "Train a new adapter of this type.",
        "lora",
        "oft",
        "boft",
        "ia3",
        "lokr",
        "fourierft",
        "hra",
        "miss",
    )
    peft_kwargs: dict[str, Any] | None = setting(None, "Pass this JSON object of arguments to the adapter's config.")
    load_in_4bit: bool = setting(False, "Quantize the adapter's base model to 4 bits with bitsandbytes (QLoRA).")
    load_in_8bit: bool = setting(False, "Quantize the adapter's base model to 8 bits with bitsandbytes.")
    bnb_4bit_quant_type: str = setting("nf4", "Choose the 4-bit data type.", "nf4", "fp4")
    use_bnb_nested_quant: bool = setting(False, "Quantize the 4-bit quantization scales too (double quantization).")
    trust_remote_code: bool = setting(False, "Allow the code in a model's repository to run.")
    model_revision: str | None = setting(None, "Load this branch, tag or commit of the model from the Hub.")
    nproc: int | None = setting(None, "Start this many ranks. The default is one per GPU, or 1 without a GPU.", ge=1)
    env: dict[str, Any] | None = setting(None, "Set this JSON object of environment variables for the run.")
    dialect: str | None = setting(
        None,
        "Interpret the keys as this tool does, with its defaults. "
        "The default is inferred from keys such as stage or rlhf_type.",
        "dscompat",
        "llamafactory",
        "swift",
        "trl",
    )
    dry_run: bool = setting(
        False, "Validate the run and print its settings, steps, memory estimate and first example, without training."
    )
    gpu_memory: float | None = setting(
        None,
        "Plan a dry run for GPUs with this many GiB. The default is the local GPU's memory, or 80 without a GPU.",
        gt=0,
    )

    @property
    def reference(self) -> str | tuple[str | None, str] | None:
        return (self.ref_model or self.model, self.ref_adapter) if self.ref_adapter else self.ref_model

    @property
    def target_modules(self) -> list[str]:
        """Return the distinct names in `lora_target_modules`, without the commas that users often type between them."""
        return list(dict.fromkeys(filter(None, (name.strip(", ") for name in self.lora_target_modules or ()))))

    @property
    def has_new_adapter(self) -> bool:
        return bool(self.lora_rank) or self.peft_type != "lora"

    def _check_consistency(self) -> None:
        errors = []
        for key in _REQUIRED_KEYS:
            # An environment may provide the prompts and the reward.
            is_optional = key in ("dataset", "reward") and self.environment_factory
            if applies_to(key, self.method) and not getattr(self, key) and not is_optional:
                errors.append(f"'{key}' is missing. {get_description(Job, key)}")
        for key, methods in _METHODS_BY_KEY.items():
            if getattr(self, key) and not applies_to(key, self.method):
                errors.append(f"'{key}' is a setting of {', '.join(methods)}, not of {self.method}.")
        raise_errors(errors)
        self._check_names()
        if self.load_in_4bit and self.load_in_8bit:
            raise ConfigError("'load_in_4bit' and 'load_in_8bit' are both true. Set only one of them.")

        if self.has_new_adapter and "peft-default" in self.target_modules and len(self.target_modules) > 1:
            raise ConfigError("'lora_target_modules' has peft-default among other names. Name every module.")

    def _check_names(self) -> None:
        for key in ("dataset", "eval_dataset", "reward", "tools"):
            for value in ensure_list(getattr(self, key)):
                if isinstance(value, bool | int | float | dict | list):
                    raise ConfigError(f"'{key}' must be a name, or a list of names, not {quote_value(value)}.")
        for name, value in (self.env or {}).items():
            if isinstance(value, dict | list) or not name or "=" in name or "\0" in f"{name}{value}":
                raise ConfigError(f"'env' must give each variable one value, and cannot set {quote_value(name)}.")
        for column, name in (self.columns or {}).items():
            if isinstance(name, dict | list):
                raise ConfigError(f"'columns' must give one name for {quote_value(column)}, not {quote_value(name)}.")

    def _iter_warnings(self) -> Iterator[str]:
        if not self.dry_run:
            yield from self._describe_unused("gpu_memory", because="'dry_run' is false")
        if not self.load_in_4bit:
            yield from self._describe_unused(
                "bnb_4bit_quant_type", "use_bnb_nested_quant", because="'load_in_4bit' is false"
            )
        enabled_names = [name for name in _LORA_SETTINGS if getattr(self, name)]
        if self.peft_type != "lora":
            lora_names = [name for name in ("lora_rank", *enabled_names) if name not in _GENERIC_ADAPTER_SETTINGS]
            yield from self._describe_unused(*lora_names, because=f"the adapter is {self.peft_type}. See peft_kwargs")
        elif not self.lora_rank:
            enabled_names += ["peft_kwargs"]
            yield from self._describe_unused(*enabled_names, because="no new adapter is created (lora_rank is 0)")
