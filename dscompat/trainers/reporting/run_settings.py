"""run_settings.json: the resolved settings of a run, and its package versions."""

from __future__ import annotations

import json
import platform
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any

from dscompat import __version__
from dscompat._support.json_values import convert_to_json
from dscompat._support.managed_directory import ManagedDirectory
from dscompat.trainers.output.directory_checks import RUN_SETTINGS_FILE

FORMAT_VERSION = 1
_PACKAGES = ("torch", "deepspeed", "transformers", "tokenizers", "peft", "accelerate", "datasets", "safetensors")


@cache
def get_versions() -> dict[str, str]:
    """Return the versions of dscompat, Python and the installed training libraries."""
    package_versions = {"dscompat": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            package_versions[package] = metadata.version(package)
    return package_versions


def write_settings(directory: ManagedDirectory, content: dict[str, Any]) -> None:
    """Write `content` to run_settings.json in `directory`, with the format version and the package versions."""
    content = {"format_version": FORMAT_VERSION, **convert_to_json(content), "versions": get_versions()}
    with directory.create_staging_directory() as staging:
        (staging / RUN_SETTINGS_FILE).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        directory.install(staging)
