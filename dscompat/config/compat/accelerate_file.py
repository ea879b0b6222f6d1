"""The content of accelerate's config file, and the DeepSpeed config that accelerate builds from it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from dscompat._support import deepspeed_config
from dscompat._support.errors import ConfigError

_UNSET_LITERALS = ("", "none", "no", "auto", "false")


def select_set_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items of `values` that are neither empty, disabled nor "auto"."""
    return {key: value for key, value in values.items() if str(value).strip().lower() not in _UNSET_LITERALS}


def flatten_accelerate_config(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that are set, with the sections merged and without the prefix `deepspeed_`."""
    values = dict(content)
    for section in ("deepspeed_config", "parallelism_config"):
        if not isinstance(values.get(section) or {}, dict):
            raise ConfigError(f"The accelerate config's '{section}' must contain lines of `key: value`.")
        values |= values.pop(section, None) or {}
    return select_set_values({str(key).removeprefix("deepspeed_"): value for key, value in values.items()})


def build_deepspeed_config(values: Mapping[str, Any]) -> object:
    """Return the ZeRO settings of `values` as a DeepSpeed config, or the path of the one that they name."""
    if "config_file" in values:
        return values["config_file"]
    config = deepspeed_config.read_config(f"zero{values.get('zero_stage', 2)}")
    for target in ("optimizer", "param"):
        if device := values.get(f"offload_{target}_device"):
            offload = config["zero_optimization"][f"offload_{target}"] = {"device": device}
            if nvme_path := values.get(f"offload_{target}_nvme_path"):
                offload["nvme_path"] = os.path.expanduser(nvme_path)
    return config
