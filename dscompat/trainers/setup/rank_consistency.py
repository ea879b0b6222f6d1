"""Checking that all ranks run the same thing. Files and packages can differ between nodes."""

from __future__ import annotations

import hashlib
import socket
from dataclasses import asdict
from typing import Any

from dscompat._support.errors import (
    DistributedError,
)
from dscompat._support.json_values import convert_to_json
from dscompat._support.safe_text import quote_value
from dscompat.config.common import Settings
from dscompat.distributed.context import DistributedContext
from dscompat.trainers.reporting import run_settings
from dscompat.trainers.setup.datasets import Datasets
from dscompat.trainers.setup.inputs import ModelInputs

_PACKAGES = ("dscompat", "torch", "deepspeed", "transformers", "tokenizers", "peft")
# Paths on a node, whose content is compared instead, and settings that may differ between ranks.
_PER_RANK_KEYS = frozenset(
    """output_dir logging_dir media_dir chat_template_path deepspeed teacher_deepspeed dataset_num_proc run_name
    report_to hub_token disable_tqdm stall_seconds vllm_server_base_url vllm_server_host
    cache_dir device_map nvme_path output_path _name_or_path transformers_version _commit_hash""".split()
)


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if key not in _PER_RANK_KEYS:
            flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _check_equal(context: DistributedContext, values: dict[str, object], advice: str) -> None:
    """Compare `values` with rank 0's. Only those are broadcast, so a rank's cost is independent of the rank count."""
    main_host, main_values = context.broadcast("what rank 0 runs", (socket.gethostname(), values))
    with context.raise_on_all_ranks("Comparing the ranks"):
        for name in dict.fromkeys([*main_values, *values]):
            if main_values.get(name) != values.get(name):
                raise DistributedError(
                    f"The ranks disagree on {name}: {quote_value(main_values.get(name))} on rank 0 ({main_host}), and "
                    f"{quote_value(values.get(name))} on rank {context.rank} ({socket.gethostname()}). {advice}"
                )


def check_same_setup(
    context: DistributedContext, args: Settings, zero_config: dict[str, Any], inputs: ModelInputs
) -> None:
    if context.world_size == 1:
        return
    versions = run_settings.get_versions()
    _check_equal(
        context,
        {f"the version of {package}": versions.get(package) for package in _PACKAGES},
        "Install the same versions on all nodes.",
    )

    settings = asdict(args) | {"resume_from_checkpoint": bool(args.resume_from_checkpoint)}
    settings["lora"] = inputs.peft_config and vars(inputs.peft_config) | {"base_model_name_or_path": None}
    settings["DeepSpeed's config"] = zero_config
    values = {f"'{name}'": value for name, value in _flatten(convert_to_json(settings)).items()}
    _check_equal(context, values, "Give all nodes the same settings.")


def check_same_inputs(context: DistributedContext, datasets: Datasets, inputs: ModelInputs) -> None:
    if context.world_size == 1:
        return
    values: dict[str, object] = {}
    for role, source in inputs.get_all_models().items():  # their weights all come from rank 0
        config = _flatten(convert_to_json(source.config.to_dict()))
        values |= {f"'{name}' of the {role}": value for name, value in config.items()}
    for file_index, path in enumerate(inputs.list_code_files(), 1):
        checksum = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
        values[f"the checksum of the code in file {file_index}, {path.name}"] = checksum
    evaluated = {f"evaluation {name}".strip(): dataset for name, dataset in datasets.eval_sets.items()}
    for name, dataset in {"training": datasets.train, **evaluated}.items():
        values[f"the number of rows of the {name} data"] = dataset.stats.rows
        values[f"the checksum of the {name} data's tokens"] = dataset.compute_digest()[:12]
    _check_equal(context, values, "Give all nodes the same data, tokenizer, models and code.")
