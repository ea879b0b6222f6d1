"""Migrations of data that earlier releases stored. They run only on a resume or an export."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from dscompat._support.errors import CheckpointError
from dscompat._support.log import logger
from dscompat.config.common import Settings
from dscompat.config.fields import was_given

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

    from dscompat.data.datasets.token_cache import TokenizedDataset

ConfigT = TypeVar("ConfigT", bound=Settings)

_TEMPLATE_SETTINGS = ("system", "chat_template_kwargs", "enable_thinking", "template")
_LEGACY_MAX_LENGTHS = {"llamafactory": 2048, "swift": None}  # by dialect; 1,024 in the others
# Settings that trainer state 2 did not store at first, with the values that its runs had.
UNSTORED_SETTINGS = {"packing": False, "data_seed": None, "rope_scaling": None}


# True or absent in the stored settings of a run whose release interpreted some of the other tools' keys differently.
LEGACY_SEMANTICS_KEY = "earlier_meanings"
# Earlier releases accepted these defaults of GRPO's settings in every method.
_GRPO_ONLY_DEFAULTS = {"mask_truncated_completions": "false", "importance_sampling_level": "token"}
# By dialect, the settings that a release with legacy semantics computed differently.
# The values apply if the checkpoint lacks the setting.
LEGACY_RECIPE_DEFAULTS: dict[str, dict[str, object]] = {
    "trl": {"train_on": "answers", "shuffle_dataset": True},
    "swift": {
        "train_on_history": False,
        "ignore_empty_think": False,
        "image_max_pixels": None,
        "rpo_alpha": None,
        "loss_temperature": 1.0,
        "use_bias_correction_kl": True,
        "max_token_kl": None,
        "kl_in_reward": None,
    },
}


def restore_legacy_defaults(args: ConfigT, stored_settings: Mapping[str, Any]) -> ConfigT:
    """Return `args`, or a copy with the defaults before version 0.2.0 if the stored run started with those."""
    if not stored_settings.get("legacy_defaults", True):
        return args
    defaults = {"max_length": _LEGACY_MAX_LENGTHS.get(args._dialect or "", 1024), "train_on": "answers"}
    args = copy(args)
    args._other_keys = args._other_keys | {"legacy_defaults": True}
    for name, default in defaults.items():
        if hasattr(args, name) and not was_given(args, name):
            setattr(args, name, stored_settings.get(name, default))
    return args


def compare_v1_data(
    state: Mapping[str, Any], dataset: TokenizedDataset, settings: Mapping[str, Any], chat_template: str
) -> bool | None:
    """Return whether a trainer state of version 1 was trained on `dataset`, or None if that cannot be determined.

    Version 1 stored only a digest of the sample lengths and the first prompt. A different digest proves other data
    only for rows whose tokenization has not changed since: untruncated text or simple conversations.
    """
    digest = hashlib.sha256(dataset.lengths.tobytes() + repr(dataset[0].prompt).encode()).hexdigest()[:16]
    if state["data"].partition("/")[0] == digest:
        return True
    stats = dataset.stats
    has_special_rows = stats.truncated_rows or stats.unused_keys or stats.notes.keys() - {"conversation"}
    has_template_inputs = "strftime_now" in chat_template or any(settings.get(name) for name in _TEMPLATE_SETTINGS)
    return None if has_special_rows or has_template_inputs or state["trainer"] == "GKDTrainer" else False


def upgrade_v1_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Add the keys of version 2 that a trainer state of version 1 determines. It has no fingerprints."""
    _, seed, shuffle = state["data"].split("/")
    settings = {**state["optimizer"], "seed": int(seed), "shuffle_dataset": shuffle == "True"}
    added = {"number": state["step"], "open_step": None, "best": None, "settings": settings}
    return {**state, **added, "method": dict(state["method"])}


def is_legacy_classifier(trainer_name: str, trained_names: Iterable[str]) -> bool:
    """Return whether a legacy checkpoint with the weights `trained_names` is of a sequence classifier."""
    return trainer_name == "RewardTrainer" or any("score" in name.split(".")[:3] for name in trained_names)


def infer_legacy_dtype(frozen: Mapping[str, tuple[float, torch.dtype]]) -> torch.dtype | None:
    """Return the dtype of the run, which is that of its frozen weights, or None if they have no common dtype."""
    dtypes = {dtype for _, dtype in frozen.values()}
    return dtypes.pop() if len(dtypes) == 1 else None


def load_legacy_tokenizer(
    checkpoint_directory: Path,
    base_tokenizer: PreTrainedTokenizerBase | None,
    load_tokenizer: Callable[[Path], PreTrainedTokenizerBase | None],
) -> PreTrainedTokenizerBase | None:
    """Return the tokenizer in the run's output directory if it extends `base_tokenizer`, else `base_tokenizer`.

    A finished run has saved its tokenizer, with the chat template that it used.
    """
    run_directory = checkpoint_directory.resolve().parent
    run_tokenizer = load_tokenizer(run_directory) if (run_directory / "metrics.jsonl").is_file() else None
    if run_tokenizer is not None and (
        base_tokenizer is None or base_tokenizer.get_vocab().items() <= run_tokenizer.get_vocab().items()
    ):
        logger.warning(f"{checkpoint_directory} contains no tokenizer, so the one in {run_directory} is used.")
        return run_tokenizer
    if base_tokenizer is not None:
        logger.warning(
            f"{checkpoint_directory} contains no tokenizer, so the base model's is used. "
            "Check that its chat template matches the run's."
        )
    return base_tokenizer


def read_legacy_adapter_config(checkpoint_directory: Path) -> bytes:
    """Return the content of adapter_config.json in the run's output directory, or b"" if there is none."""
    path = checkpoint_directory.resolve().parent / "adapter_config.json"
    return path.read_bytes() if path.is_file() else b""


def check_legacy_checkpoint_as_model(checkpoint_directory: Path, *, has_base: bool, has_adapter: bool) -> None:
    """Raise CheckpointError unless a legacy checkpoint is used as the adapter of a (base, adapter) pair."""
    if not (has_base and has_adapter):
        raise CheckpointError(
            f"The checkpoint {checkpoint_directory} does not store the name of its base model. "
            f"Run `dscompat export {checkpoint_directory} OUT --model BASE`, and use OUT instead."
        )


def get_stored_checkpoint_number(state: dict[str, Any]) -> int | None:
    """Return the checkpoint number in `state`. Version 1 has no "number", and names a checkpoint after its step."""
    number: int | None = state.get("number", state.get("step"))
    return number


def is_removed_key(key: str, value: object) -> bool:
    """Return whether only earlier releases accepted `key` with `value`. The command of a resumed run may contain it."""
    return key == LEGACY_SEMANTICS_KEY or _GRPO_ONLY_DEFAULTS.get(key) == str(value).lower()
