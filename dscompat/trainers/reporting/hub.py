"""The upload of a saved model and its model card to the Hugging Face Hub, from a single rank."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi

from dscompat._support.errors import CheckpointError, CompatError, ConfigError
from dscompat._support.managed_directory import ManagedDirectory
from dscompat._support.safe_text import get_first_line
from dscompat.config.common import Settings
from dscompat.export.from_engine import is_model_file
from dscompat.models.storage.weight_files import BASE_FINGERPRINT_FILE
from dscompat.trainers.reporting.model_card import merge_cards

_CARD_FILE = "README.md"
_ADAPTER_CONFIG_FILE = "adapter_config.json"


@contextmanager
def _wrap_hub_errors(message_prefix: str, category: type[CompatError]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub client has no common error class
        raise category(f"{message_prefix}: {get_first_line(error)}") from None


def get_repository_name(args: Settings) -> str:
    """Return `hub_model_id`, or else the name of the output directory."""
    return args.hub_model_id or Path(args.output_dir).absolute().name


def create_repository(args: Settings, token: str | None = None) -> str:
    """Create the repository if it does not exist, and return its name including the owner.

    Raise ConfigError if the token has no write access, or if `hub_private_repo` is set and the repository is public.
    """
    name = get_repository_name(args)
    message = f"'push_to_hub' cannot write to {name}. Run `hf auth login`, or set hub_token. Hub error"
    with _wrap_hub_errors(message, ConfigError):
        api = HfApi(token=token or args.hub_token)
        name = str(api.create_repo(name, private=args.hub_private_repo, exist_ok=True).repo_id)
        is_unexpectedly_public = args.hub_private_repo and not api.model_info(name).private
        api.preupload_lfs_files(
            name, [CommitOperationAdd(_CARD_FILE, b"")]
        )  # requires write access, but stores nothing
    if is_unexpectedly_public:
        raise ConfigError(
            f"'hub_private_repo' is true, but {name} exists and is public. Make it private, or change hub_model_id."
        )
    return name


def write_card(directory: ManagedDirectory, text: str) -> None:
    """Write `text` to README.md in `directory`, unless the user has written or edited that file."""
    if not (directory.path / _CARD_FILE).exists() or _CARD_FILE in directory.list_managed_files():
        with directory.create_staging_directory() as staging:
            (staging / _CARD_FILE).write_text(text, encoding="utf-8")
            directory.install(staging)


def _redact_local_path(path: Path) -> Path | bytes:
    """Return the content to upload. An absolute path of an adapter's base model is reduced to its last component."""
    key = {_ADAPTER_CONFIG_FILE: "base_model_name_or_path", BASE_FINGERPRINT_FILE: "base"}.get(path.name)
    if key is None:
        return path
    config = json.loads(path.read_bytes())
    if not os.path.isabs(config[key] or ""):
        return path
    return json.dumps(config | {key: Path(config[key]).name}, indent=2).encode()


def upload_model(
    args: Settings, file_names: list[str], message: str, token: str | None, revision: str | None
) -> CommitInfo:
    """Upload `file_names` and the model card from output_dir, and return the commit.

    Checkpoints, logs and completions are not uploaded. Other model files in the repository are deleted.
    """
    directory = Path(args.output_dir)
    repository = create_repository(args, token)
    revision = revision or args.hub_revision
    api = HfApi(token=token or args.hub_token)
    with _wrap_hub_errors(f"The model is saved in {directory}, but its upload to {repository} failed", CheckpointError):
        if revision:
            api.create_branch(repository, branch=revision, exist_ok=True)
        remote_files = api.list_repo_files(repository, revision=revision)
        contents = {name: _redact_local_path(directory / name) for name in (*file_names, _CARD_FILE)}
        if _CARD_FILE in remote_files and _CARD_FILE in ManagedDirectory(directory).list_managed_files():
            with tempfile.TemporaryDirectory(prefix="dscompat-") as cache_directory:
                remote_card = Path(
                    api.hf_hub_download(repository, _CARD_FILE, revision=revision, cache_dir=cache_directory)
                )
                cards = (path.read_text(encoding="utf-8") for path in (remote_card, directory / _CARD_FILE))
                contents[_CARD_FILE] = merge_cards(*cards).encode()
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            CommitOperationAdd(name, content) for name, content in sorted(contents.items())
        ]
        operations += [
            CommitOperationDelete(name) for name in remote_files if name not in contents and is_model_file(name)
        ]
        return api.create_commit(repository, operations, commit_message=message, revision=revision)
