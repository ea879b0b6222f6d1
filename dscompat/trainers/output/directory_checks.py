"""Validation and locking of a run's output directory."""

from __future__ import annotations

import os
import shutil
import socket
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from dscompat._support.errors import CheckpointError, ConfigError
from dscompat._support.log import logger
from dscompat._support.managed_directory import BASE_DIRECTORY_PATTERN, PRIVATE_DIRECTORY
from dscompat.trainers.output import jsonl

RUN_SETTINGS_FILE = "run_settings.json"
_RUN_OUTPUT_PATTERNS = (
    jsonl.METRICS_FILE,
    jsonl.COMPLETIONS_FILE,
    "checkpoint-*",
    "training_*.png",
    "*.safetensors",
    "pytorch_model*.bin",
    "adapter_model.bin",
)


def _resolve_with_link_targets(path: Path) -> list[Path]:
    """Return the resolved `path`, followed by the targets of the symbolic links directly in it."""
    links = [entry for entry in path.iterdir() if entry.is_symlink()] if path.is_dir() else []
    return [Path(os.path.realpath(location)) for location in (path, *links)]


def check_no_input_overlap(directory: Path, inputs: Iterable[Path], datasets: Iterable[Path] = ()) -> None:
    """Raise ConfigError if `directory` is, contains or links to one of `inputs` or `datasets`.

    It must not be inside a dataset either, because its files would be read as rows of that dataset.
    """
    with suppress(OSError):  # an unreadable directory fails the write check instead
        resolved_directory, *directory_targets = _resolve_with_link_targets(directory)
        datasets = list(datasets)
        for path in (*inputs, *datasets):
            resolved_input, *input_targets = _resolve_with_link_targets(path)
            relation = None
            if resolved_input == resolved_directory:
                relation = "is"
            elif any(
                location.is_relative_to(resolved_directory)
                for location in (path.parent.resolve() / path.name, resolved_input, *input_targets)
            ):
                relation = "contains"
            elif any(
                _is_overlapping(target, location)
                for target in directory_targets
                for location in (resolved_input, *input_targets)
            ):
                relation = "links to"
            elif path in datasets and resolved_directory.is_relative_to(resolved_input):
                relation = "is inside"
            if relation:
                raise ConfigError(
                    f"output_dir {directory} {relation} {path}, which is an input of this run. "
                    "Choose another output_dir."
                )


def _is_overlapping(first: Path, second: Path) -> bool:
    return first.is_relative_to(second) or second.is_relative_to(first)


def check_unused(directory: Path, *, require_empty: bool = False) -> None:
    """Raise CheckpointError if `directory` is a file, or contains the output of a run.

    With `require_empty`, any entry that is not hidden counts. run_settings.json and base models never count.
    """
    if directory.exists() and not directory.is_dir():
        raise CheckpointError(f"output_dir {directory} is a file. Choose a directory.")
    patterns = ("[!.]*",) if require_empty else _RUN_OUTPUT_PATTERNS
    paths = (path for pattern in patterns for path in directory.glob(pattern))
    conflicts = (
        path for path in paths if path.name != RUN_SETTINGS_FILE and not BASE_DIRECTORY_PATTERN.fullmatch(path.name)
    )
    if conflict := next(conflicts, None):
        raise CheckpointError(
            f"output_dir {directory} already contains {conflict.name}. Choose another output_dir, or set "
            "resume_from_checkpoint: true to resume, or overwrite_output_dir: true to replace dscompat's files there."
        )


def check_writable(directory: Path) -> None:
    """Create `directory`, and raise CheckpointError if no file can be written in it."""
    try:
        (directory / PRIVATE_DIRECTORY).mkdir(parents=True, exist_ok=True)
        probe_file = directory / PRIVATE_DIRECTORY / f"probe-{socket.gethostname()}-{os.getpid()}"
        probe_file.touch()
        probe_file.unlink()
    except OSError as error:
        raise CheckpointError(f"output_dir {directory} cannot be written: {error.strerror}.") from None


def check_disk_space(directory: Path, required_bytes: int, purpose: str) -> None:
    """Raise CheckpointError if fewer than `required_bytes` are free. `purpose` names the files in the message."""
    free_bytes = shutil.disk_usage(directory).free
    if free_bytes < required_bytes:
        raise CheckpointError(
            f"{directory} has {free_bytes / 2**20:,.0f} MiB of free disk space, but {purpose} need "
            f"{required_bytes / 2**20:,.0f} MiB. Free disk space, choose another output_dir, or set "
            "save_total_limit or save_only_model."
        )


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` for the block, or raise CheckpointError if another run has locked it. Call it on one rank.

    The operating system releases the lock when its process exits, so a crashed run leaves no stale lock.
    """
    check_writable(directory)
    owner_file = directory / PRIVATE_DIRECTORY / "holder"
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(directory / PRIVATE_DIRECTORY / "lock", timeout=0))
        except Timeout:
            owner = owner_file.read_text(errors="replace")[:200] if owner_file.is_file() else "another process"
            raise CheckpointError(
                f"output_dir {directory} is in use by another run ({owner}). "
                "Wait for it to exit, or choose another output_dir."
            ) from None
        except (NotImplementedError, OSError):
            logger.warning(
                f"the file system of {directory} does not support locks, so a concurrent run could write there."
            )
        owner_file.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        yield


def check_unlocked(directory: Path) -> None:
    """Raise CheckpointError if another run has locked `directory`."""
    if (directory / PRIVATE_DIRECTORY / "lock").exists():
        with lock_directory(directory):
            pass
