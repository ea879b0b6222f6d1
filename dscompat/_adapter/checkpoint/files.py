"""The files of a checkpoint: safetensors shards with slices of flattened tensors, and a manifest that indexes them."""

from __future__ import annotations

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

import torch
from safetensors import safe_open
from safetensors.torch import save as serialize
from torch import Tensor

from dscompat._support.errors import CheckpointError, CompatError
from dscompat._support.file_reading import compute_file_digest
from dscompat._support.managed_directory import fsync_path

FORMAT, VERSION = "dscompat-checkpoint", 1
MANIFEST_FILE = "manifest.json"
SHARD_BYTES = 64 * 2**20
_SHARD_NAME_PATTERN = re.compile(r"rank\d+-\d+\.safetensors")


class ShardRecord(TypedDict):
    """The manifest's entry for one shard file."""

    bytes: int
    sha256: str


class PieceRecord(TypedDict):
    """The location of `length` elements of a flattened tensor, from index `start`."""

    file: str
    start: int
    length: int


class TensorRecord(TypedDict):
    """The manifest's entry for one tensor."""

    shape: list[int]
    dtype: str
    pieces: list[PieceRecord]


def check_written_file(path: Path, digest: str) -> None:
    """Raise CheckpointError unless the file that was just written to `path` has the SHA-256 `digest`."""
    if compute_file_digest(path) != digest:
        raise CheckpointError(f"{path} does not match the data that was written to it. Check the disk.")


def _write_verified(path: Path, content: bytes) -> str:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    digest = hashlib.sha256(content).hexdigest()
    check_written_file(path, digest)
    return digest


def _compute_json_digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def write_manifest(directory: Path, content: dict[str, Any]) -> None:
    """Write `content` as the manifest of `directory`, with the format version and a checksum."""
    content = {"format": FORMAT, "version": VERSION, **content}
    _write_verified(
        directory / MANIFEST_FILE, json.dumps({**content, "sha256": _compute_json_digest(content)}).encode()
    )
    fsync_path(directory)


def read_manifest(directory: Path) -> dict[str, Any]:
    """Read and validate the manifest of a checkpoint. The shard files are not verified.

    Args:
        directory: The checkpoint directory.

    Returns:
        The manifest's JSON content, in which `files` describes the shard files and `tensors` the stored tensors.

    Raises:
        CheckpointError: The manifest is missing, is damaged, or has an unsupported format version.
    """
    path = directory / MANIFEST_FILE
    if not path.is_file():
        raise CheckpointError(f"{directory} is not a resumable checkpoint: it has no {MANIFEST_FILE}.")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise CheckpointError(f"{path} is damaged, or is not a dscompat manifest.")
    if content.get("version") != VERSION:
        raise CheckpointError(f"{path} has format version {content.get('version')}. Upgrade dscompat to read it.")
    if content.pop("sha256", None) != _compute_json_digest(content):
        raise CheckpointError(f"{path} is damaged: its checksum does not match.")
    return content


def list_checkpoint_files(directory: Path) -> list[Path]:
    """List the files that dscompat wrote to a checkpoint directory. Any other file there belongs to the user.

    Args:
        directory: The checkpoint directory, which may be incomplete or missing.

    Returns:
        The paths of the existing shard files, followed by the manifest's. It is empty if there is no checkpoint.
    """
    existing_names = [path.name for path in directory.iterdir()] if directory.is_dir() else []
    try:
        shards = read_manifest(directory)["files"].keys() & existing_names
    except CompatError:
        # The save was interrupted before it wrote the manifest, or the manifest is damaged.
        shards = set(filter(_SHARD_NAME_PATTERN.fullmatch, existing_names))
        if not shards:
            return []
    return [directory / name for name in (*shards, MANIFEST_FILE) if name in existing_names]


def delete_checkpoint(directory: Path) -> None:
    """Delete a checkpoint's files, and its directory if that is then empty.

    Args:
        directory: The checkpoint directory. If it is a symbolic link, only the link is deleted.

    Raises:
        OSError: A file cannot be deleted.
    """
    if directory.is_symlink():
        directory.unlink()
        return
    for path in list_checkpoint_files(directory):
        path.unlink()
    with suppress(OSError):
        directory.rmdir()


def verify_shard(directory: Path, name: str, record: ShardRecord) -> None:
    """Verify the size and checksum of a shard file.

    Args:
        directory: The checkpoint directory.
        name: The file name, which is a key of the manifest's `files`.
        record: The manifest's entry for `name`.

    Raises:
        CheckpointError: The file is missing or damaged.
    """
    path = directory / name
    if not path.is_file():
        raise CheckpointError(f"{path} is missing from the checkpoint.")
    if (size := path.stat().st_size) != record["bytes"]:
        raise CheckpointError(f"{path} is damaged: it has {size} bytes, not {record['bytes']}.")
    if compute_file_digest(path) != record["sha256"]:
        raise CheckpointError(f"{path} is damaged: its checksum does not match.")


class ShardWriter:
    """The writer of one rank's shard files. It buffers at most `SHARD_BYTES` of tensor copies at a time."""

    def __init__(self, directory: Path, rank: int) -> None:
        self._directory, self._rank = directory, rank
        self._pending: dict[str, Tensor] = {}
        self._free_bytes = SHARD_BYTES
        self.files: dict[str, ShardRecord] = {}
        self.tensors: dict[str, TensorRecord] = {}

    @property
    def _file_name(self) -> str:
        return f"rank{self._rank}-{len(self.files)}.safetensors"

    def add(self, key: str, piece: Tensor, shape: torch.Size, start: int) -> None:
        """Store `piece`, which begins at element `start` of the flattened tensor `key`."""
        record: TensorRecord = {"shape": list(shape), "dtype": str(piece.dtype).split(".")[1], "pieces": []}
        pieces = self.tensors.setdefault(key, record)["pieces"]
        remainder = piece.detach().reshape(-1)
        while remainder.numel():
            if self._free_bytes < remainder.element_size():
                self.flush()
            part, remainder = remainder.tensor_split([self._free_bytes // remainder.element_size()])
            self._pending[f"{key}@{start}"] = part.to("cpu", copy=True)
            pieces.append({"file": self._file_name, "start": start, "length": part.numel()})
            self._free_bytes -= part.numel() * part.element_size()
            start += part.numel()

    def flush(self) -> None:
        """Write the buffered pieces to a new shard file."""
        if self._pending:
            content, name = serialize(self._pending), self._file_name
            self._pending, self._free_bytes = {}, SHARD_BYTES
            self.files[name] = {"bytes": len(content), "sha256": _write_verified(self._directory / name, content)}


class ShardReader:
    """A reader of the tensors in a checkpoint's shard files. It does not verify checksums; see `verify_shard`.

    Args:
        directory: The checkpoint directory.
        tensors: The manifest's `tensors` entry.

    Attributes:
        tensors: The shape, dtype and location of each stored tensor, by key.
    """

    def __init__(self, directory: Path, tensors: dict[str, TensorRecord]) -> None:
        self._directory, self.tensors = directory, tensors

    def read_into(self, target: Tensor, key: str, start: int = 0) -> None:
        """Read a slice of a stored tensor, however it was sharded when it was saved.

        Args:
            target: The one-dimensional tensor to fill.
            key: A key of `tensors`.
            start: The index in the flattened stored tensor that corresponds to `target[0]`.

        Raises:
            KeyError: The checkpoint has no tensor `key`.
        """
        for piece in self.tensors[key]["pieces"]:
            offset = piece["start"]
            low, high = max(start, offset), min(start + target.numel(), offset + piece["length"])
            if low < high:
                with safe_open(self._directory / piece["file"], "pt") as shard:
                    target[low - start : high - start] = shard.get_slice(f"{key}@{offset}")[
                        low - offset : high - offset
                    ]

    def read(self, key: str) -> Tensor:
        """Read a full tensor.

        Args:
            key: A key of `tensors`.

        Returns:
            The tensor, with its stored shape and dtype.

        Raises:
            KeyError: The checkpoint has no tensor `key`.
        """
        record = self.tensors[key]
        tensor = torch.empty(record["shape"], dtype=getattr(torch, record["dtype"]))
        self.read_into(tensor.view(-1), key)
        return tensor
