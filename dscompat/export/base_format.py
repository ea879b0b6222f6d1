"""Config and tokenizer files in the base model's format, so that a saved model loads wherever its base does.

transformers writes the format of the installed release. Only the run's changes are applied to the base's files, and
the result is kept if it loads as the same config or tokenizer.
"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from dscompat._support.atomic_replacement import list_files
from dscompat.models.storage.weight_files import TOKENIZER_FILES

if TYPE_CHECKING:
    from transformers import PretrainedConfig

FileContents = dict[str, bytes]
_TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
_CHAT_TEMPLATE_FILE = "chat_template.jinja"
_SPECIAL_TOKENS_FILE = "special_tokens_map.json"
_TOP_LEVEL_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")


def restore_base_format(directory: Path, base_directory: Path, *, trust_remote_code: bool) -> None:
    """Rewrite the config and tokenizer files in `directory` in the format of those in `base_directory`."""
    load_config = partial(AutoConfig.from_pretrained, trust_remote_code=trust_remote_code)
    for name, load in (("config.json", load_config), ("generation_config.json", GenerationConfig.from_pretrained)):
        _restore_files(directory, base_directory, [name], partial(_normalize_config, load, name))
    _restore_files(directory, base_directory, TOKENIZER_FILES, partial(_normalize_tokenizer, trust_remote_code))


def _normalize_config(
    load: Callable[[Path], PretrainedConfig | GenerationConfig], name: str, directory: Path
) -> FileContents:
    return {name: load(directory).to_json_string().encode()}


def _normalize_tokenizer(trust_remote_code: bool, directory: Path) -> FileContents:
    with tempfile.TemporaryDirectory(prefix="dscompat-") as temp_directory:
        AutoTokenizer.from_pretrained(directory, trust_remote_code=trust_remote_code).save_pretrained(temp_directory)
        return {name: path.read_bytes() for name, path in list_files(Path(temp_directory)).items()}


def _read_files(directory: Path, names: Iterable[str]) -> FileContents:
    return {name: (directory / name).read_bytes() for name in names if (directory / name).is_file()}


def _write_files(directory: Path, names: Iterable[str], files: FileContents) -> None:
    for name in names:
        (directory / name).unlink(missing_ok=True)
        if name in files:
            (directory / name).write_bytes(files[name])


def _restore_files(
    directory: Path, base_directory: Path, names: Iterable[str], normalize: Callable[[Path], FileContents]
) -> None:
    """Convert the files `names` to the base's format, and revert them if the result is not equivalent.

    `normalize` loads the files from a directory, and returns them as transformers saves them.
    """
    saved_files, original = _read_files(directory, names), _read_files(base_directory, names)
    if not saved_files or not original or saved_files == original:
        return
    try:
        expected = normalize(directory)
        _write_files(directory, names, _merge_files(original, normalize(base_directory), expected))
        is_equivalent = normalize(directory) == expected
    except Exception:  # the loaders have no common exception class
        is_equivalent = False
    if not is_equivalent:
        _write_files(directory, names, saved_files)


def _merge_files(original: FileContents, before: FileContents, after: FileContents) -> FileContents:
    """Return `original` with the changes from `before` to `after` applied."""
    merged = dict(original)
    changed_names = {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}
    for name in changed_names:
        if name not in after:
            merged.pop(name, None)
        elif name.endswith("config.json") and name in original:
            merged[name] = _serialize_json(
                _merge_settings(*(json.loads(files[name]) for files in (original, before, after)))
            )
        else:
            merged[name] = after[name]

    # transformers 4 stores duplicates of the chat template and the special tokens.
    if _CHAT_TEMPLATE_FILE in changed_names and "chat_template" in (
        settings := json.loads(merged[_TOKENIZER_CONFIG_FILE])
    ):
        merged[_TOKENIZER_CONFIG_FILE] = _serialize_json(
            settings | {"chat_template": after[_CHAT_TEMPLATE_FILE].decode()}
        )
    if _TOKENIZER_CONFIG_FILE in changed_names and _SPECIAL_TOKENS_FILE in original.keys() - changed_names:
        old, new = (json.loads(files[_TOKENIZER_CONFIG_FILE]) for files in (before, after))
        changed_tokens = {key: new[key] for key in new if key.endswith("_token") and new[key] != old.get(key)}
        merged[_SPECIAL_TOKENS_FILE] = _serialize_json(json.loads(original[_SPECIAL_TOKENS_FILE]) | changed_tokens)
    return merged


def _serialize_json(settings: dict[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2, ensure_ascii=False) + "\n").encode()


def _merge_settings(original: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """Apply the changes from `before` to `after`, under the keys that `original` uses for them."""
    merged = {key: value for key, value in original.items() if key in after or key not in before}
    for key, value in after.items():
        if key in before and before[key] == value:
            continue
        if key.endswith("_config") and isinstance(value, dict) and isinstance(before.get(key), dict):
            if key == "text_config" and key not in original:  # as in Qwen2-VL, whose text keys are at the top level
                merged = _merge_settings(merged, before[key], value)
            else:
                merged[key] = _merge_settings(original.get(key) or {}, before[key], value)
        elif key == "rope_parameters" and key not in original:
            merged |= {name: value[name] for name in _TOP_LEVEL_ROPE_KEYS if name in value}
            merged["rope_scaling"] = {name: value[name] for name in value if name not in _TOP_LEVEL_ROPE_KEYS}
        else:
            merged["torch_dtype" if key == "dtype" and "torch_dtype" in original else key] = value
    return merged
