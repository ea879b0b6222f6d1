"""The fingerprints of a run's data, models and settings, which a checkpoint stores."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from dscompat._support.json_values import convert_to_json
from dscompat.config.common import Settings
from dscompat.data.datasets.token_cache import TokenizedDataset
from dscompat.data.tokenization.encoder import RENDERING_VERSION
from dscompat.models.builder import ModelBuilder
from dscompat.trainers.setup.inputs import ModelInputs

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

# With another of these, an adapter's stored weights would mean something else.
_LORA_SETTINGS = ("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")


def _compute_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def compute_data_fingerprint(dataset: TokenizedDataset, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    return {
        "rows": dataset.stats.rows_digest,
        "samples": dataset.compute_digest(),
        "size": len(dataset),
        "vocabulary": _compute_digest(tokenizer.get_vocab()),
        "template": _compute_digest(tokenizer.chat_template),  # its text, which is the same on any day
        "rendering": RENDERING_VERSION,
    }


def compute_model_fingerprints(inputs: ModelInputs, builder: ModelBuilder) -> dict[str, Any]:
    models = {}
    for role, source in inputs.get_all_models().items():
        models[role] = {"name": source.label, "weights": builder.fingerprints[role], "replaceable": False}
    # A model that the user has built may have random weights. If they are all trained, a checkpoint replaces them.
    models["policy"]["replaceable"] = inputs.policy.module is not None and inputs.peft_config is None
    return models


def compute_adapter_fingerprint(model: PreTrainedModel | PeftModel) -> dict[str, Any] | None:
    if not hasattr(model, "peft_config"):
        return None
    return convert_to_json({key: getattr(model.active_peft_config, key, None) for key in _LORA_SETTINGS})


def compute_settings_fingerprint(
    args: Settings, inputs: ModelInputs, builder: ModelBuilder, rows_per_step: int
) -> dict[str, Any]:
    """Return the settings, with the derived values that affect the result."""
    derived = {
        "earlier_meanings": bool(args._other_keys.get("earlier_meanings")),
        "legacy_defaults": args._has_legacy_defaults,
        "rows per step": rows_per_step,
        "precision": builder.precision,
        "DeepSpeed's optimizer": builder.zero.get("optimizer"),
        "DeepSpeed's scheduler": builder.zero.get("scheduler"),
        "rewards": inputs.rewards.describe_rewards() if inputs.rewards else None,
        "tools": inputs.tools.describe() if inputs.tools else None,
    }
    return convert_to_json(asdict(args) | derived)
