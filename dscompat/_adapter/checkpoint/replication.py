"""Replication of a directory between nodes that have no shared file system."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from dscompat._adapter.checkpoint import files
from dscompat._support import collectives
from dscompat._support.errors import CheckpointError, CompatError
from dscompat._support.managed_directory import fsync_path


@dataclass(frozen=True)
class NodeReplicas:
    """The replicas of a directory, each with one writer: the only rank that moves and deletes files in it.

    The default describes a directory that all ranks share, with rank 0 as its writer.

    Attributes:
        writers: The writer rank of each replica.
        group: A CPU process group of the writers, or None if there is only one.
    """

    writers: tuple[int, ...] = (0,)
    group: dist.ProcessGroup | None = None

    @property
    def is_writer(self) -> bool:
        """Whether this rank is the writer of a replica."""
        return collectives.get_rank() in self.writers

    def exchange(self, outgoing_files: dict[str, Path], directory: Path | None, operation: str) -> None:
        """Send each writer's files to the other writers. Call it on all ranks. With one replica it does nothing.

        Args:
            outgoing_files: The files that this rank sends, by their name relative to the receivers' `directory`.
            directory: Where this rank stores the files that it receives, or None to discard them.
            operation: A description for error messages, such as "Saving PATH".

        Raises:
            CheckpointError: A writer cannot read or write a file. All ranks raise it.
        """
        if self.group is None:
            return
        sizes = {}
        with collectives.raise_on_all_ranks(operation, CheckpointError):
            sizes = {name: path.stat().st_size for name, path in outgoing_files.items()}
        with collectives.raise_on_all_ranks(operation, CheckpointError):
            if not self.is_writer:
                return
            sizes_by_writer: list[Any] = [None] * len(self.writers)
            dist.all_gather_object(sizes_by_writer, sizes, group=self.group)
            errors: list[Exception] = []
            for writer, writer_sizes in zip(self.writers, sizes_by_writer, strict=True):
                for name, size in writer_sizes.items():
                    broadcast = _FileBroadcast(size, writer, self.group)
                    try:
                        if writer == collectives.get_rank():
                            _send_file(outgoing_files[name], broadcast)
                        elif directory is not None:
                            _receive_file(directory / name, broadcast)
                    except (OSError, CompatError) as error:
                        errors.append(error)
                    broadcast.finish()  # the other writers expect this one in every broadcast, also after an error
            if errors:
                raise errors[0]


class _FileBroadcast:
    """The broadcast of one file's bytes, in blocks."""

    def __init__(self, size: int, source: int, group: dist.ProcessGroup) -> None:
        self._remaining_bytes = size
        self._source = source
        self._group = group

    def iter_blocks(self, fill: Callable[[bytearray], object] | None = None) -> Iterator[bytearray]:
        while self._remaining_bytes:
            block = bytearray(min(self._remaining_bytes, files.SHARD_BYTES))
            if fill is not None:
                fill(block)
            dist.broadcast(torch.frombuffer(block, dtype=torch.uint8), self._source, group=self._group)
            self._remaining_bytes -= len(block)
            yield block

    def finish(self, fill: Callable[[bytearray], object] | None = None) -> None:
        for _ in self.iter_blocks(fill):
            pass


def _send_file(path: Path, broadcast: _FileBroadcast) -> None:
    with path.open("rb") as file:
        broadcast.finish(file.readinto)


def _receive_file(path: Path, broadcast: _FileBroadcast) -> None:
    digest = hashlib.sha256()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for block in broadcast.iter_blocks():
            file.write(block)
            digest.update(block)
    fsync_path(path)
    files.check_written_file(path, digest.hexdigest())
