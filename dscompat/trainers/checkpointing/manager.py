"""Saving a run's checkpoints and its model, pruning the checkpoints, and finding the one to resume from."""

from __future__ import annotations

import os
import socket
from collections import Counter
from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from dscompat import Engine
from dscompat._support import collectives
from dscompat._support.errors import (
    CheckpointError,
    CompatError,
)
from dscompat._support.log import logger
from dscompat._support.managed_directory import ManagedDirectory
from dscompat.checkpoints import (
    NodeReplicas,
    Snapshot,
    is_deepspeed_checkpoint,
    read_state,
    repair_replicas,
    write_snapshot,
)
from dscompat.config.common import Settings
from dscompat.distributed.background import run_in_background
from dscompat.distributed.context import DistributedContext
from dscompat.distributed.memory import get_free_host_bytes
from dscompat.distributed.watchdog import format_ranks
from dscompat.export import adapter_base
from dscompat.export.auxiliary_files import AuxiliaryFiles
from dscompat.export.from_engine import save_pretrained
from dscompat.trainers.checkpointing import deepspeed_progress
from dscompat.trainers.output import directory_checks
from dscompat.trainers.output.checkpoint_index import CheckpointIndex, list_checkpoint_paths

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# A checkpoint's path, or True for the latest valid checkpoint in the output directory.
ResumeRequest: TypeAlias = bool | str | os.PathLike[str]

_MAX_MEMORY_FRACTION = 0.5  # of a node's free memory, for the host copies of its ranks' snapshots
_FINAL_SAVE_TIMEOUT_SECONDS = 600  # after an error, when another rank may be stuck


@dataclass(frozen=True)
class SaveOptions:
    """How a checkpoint is written, and what it replaces."""

    is_provisional: bool  # it does not count toward save_total_limit, and the next checkpoint replaces it
    should_prune: bool
    replaces_overwritten_run: bool = False
    may_overlap: bool = False  # with training


class CheckpointManager:
    """Manages the output directory's checkpoints. Call its methods on all ranks. Disk access has no timeout."""

    def __init__(
        self,
        args: Settings,
        context: DistributedContext,
        engine: Engine,
        directory: ManagedDirectory,
        replicas: NodeReplicas,
    ) -> None:
        self.best: Path | None = None  # it is never pruned
        self._args = args
        self._context = context
        self._engine = engine
        self._directory = directory
        self._replicas = replicas
        self._index = CheckpointIndex(directory)
        self._pending: futures.Future[None] | None = None
        self._has_logged_low_memory = False

    def get_path(self, number: int) -> Path:
        return self._directory.path / f"checkpoint-{number}"

    def is_in_output_directory(self, path: Path) -> bool:
        return path.resolve().parent == self._directory.path.resolve()

    def normalize_path(self, path: Path) -> Path:
        """Return `path` in the form of `get_path` if it is in the output directory, so that paths can be compared."""
        return self._directory.path / path.resolve().name if self.is_in_output_directory(path) else path

    def begin_run(self, resumed_from: Path | None, number: int) -> None:
        """Recover interrupted saves. Unless the run resumes from this directory, supersede its checkpoints."""
        with self._access_disk(f"Preparing {self._directory.path}"):
            if self._replicas.is_writer:
                self._index.recover_interrupted_saves()
                self._index.scan()
                if resumed_from is not None and self.is_in_output_directory(resumed_from):
                    self._index.resume_run(resumed_from, number)
                else:
                    self._index.supersede_run()

    def save(self, number: int, state: dict[str, Any], auxiliary_files: AuxiliaryFiles, options: SaveOptions) -> Path:
        """Save `checkpoint-<number>`, and return its path. The other methods wait for a background save."""
        path = self.get_path(number)
        model_only = self._args.save_only_model
        state = {**state, "number": number, "provisional": options.is_provisional}
        self._context.watchdog.begin_activity("save", f"saving {path.name}")
        with self._access_disk(f"Saving {path}"):
            if self._replicas.is_writer:
                self._index.prepare_save_path(path, for_model_only=model_only)

        if model_only:
            self._write_model(path, auxiliary_files, self._replicas)
            logger.warning(f"{path} holds the model only (save_only_model), so the run cannot resume from it.")
            with self._access_disk(f"Saving {path}"):
                if self._replicas.is_writer:
                    summary = {key: state[key] for key in ("trainer", "number", "provisional")}
                    ManagedDirectory(path).update_record(state=summary)
                    self._register_checkpoint(path, options)
            return path

        with self._context.disable_timeout():
            snapshot = self._engine.take_snapshot(state)
        write = partial(self._write, snapshot, path, options, self._context.get_checkpoint_group())
        if options.may_overlap and self._args.async_save and self._has_memory_for(snapshot):
            snapshot.copy_to_host()
            self._pending = run_in_background(write)
        else:
            write()
        return path

    def _write(self, snapshot: Snapshot, path: Path, options: SaveOptions, group: ProcessGroup | None) -> None:
        with collectives.use_group(group):
            write_snapshot(snapshot, path, self._replicas)
            with collectives.raise_on_all_ranks("Removing old checkpoints"):
                if self._replicas.is_writer:
                    self._register_checkpoint(path, options)

    def _register_checkpoint(self, path: Path, options: SaveOptions) -> None:
        self._index.add(path)
        if options.should_prune:
            self._index.prune(self._args.save_total_limit, self.best)
        if options.replaces_overwritten_run:
            self._index.delete_overwritten_run()

    def _has_memory_for(self, snapshot: Snapshot) -> bool:
        local_usage = (socket.gethostname(), snapshot.nbytes, get_free_host_bytes())
        required_bytes: Counter[str] = Counter()
        for host, size, free in self._context.all_gather("the free memory", local_usage):
            required_bytes[host] += size
            if required_bytes[host] > free * _MAX_MEMORY_FRACTION:
                if not self._has_logged_low_memory:
                    logger.warning(
                        f"{host} has too little memory for a copy of a checkpoint, so training waits for each save."
                    )
                self._has_logged_low_memory = True
                return False
        return True

    def wait(self) -> None:
        """Wait for the background save. If it has failed, raise its error on all ranks."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def raise_if_failed(self) -> None:
        if self._pending is not None and any(self._context.all_gather("whose save has ended", self._pending.done())):
            self.wait()

    @contextmanager
    def wait_on_exit(self) -> Iterator[None]:
        """Wait for the background save when the block exits, even with an error."""
        try:
            yield
        except Exception:
            pending, self._pending = self._pending, None
            if pending is not None:
                futures.wait([pending], _FINAL_SAVE_TIMEOUT_SECONDS)
            raise
        self.wait()

    def prune(self) -> None:
        with self._access_disk("Removing old checkpoints"):
            if self._replicas.is_writer:
                self._index.prune(self._args.save_total_limit, self.best)

    def abandon_from(self, number: int) -> Path | None:
        """Exclude checkpoints from `number` on from later resumes, and return the newest remaining one."""
        with self._access_disk(f"Writing to {self._directory.path}"):
            if self._replicas.is_writer:
                self._index.abandon_from(number)
        return next(map(self.get_path, self.list_current_numbers()), None)

    def list_current_numbers(self) -> list[int]:
        """Return the numbers of this run's checkpoints on all nodes, in descending order."""
        self.wait()
        local_entries = [checkpoint.number for checkpoint in self._index.list_current()]
        return sorted(set(chain(*self._context.all_gather("checkpoints", local_entries))), reverse=True)

    def is_on_any_node(self, path: Path) -> bool:
        return any(self._context.all_gather("who has a checkpoint", path.is_dir()))

    def replicate(self, path: Path) -> None:
        """Copy a checkpoint to the nodes that lack it. With save_on_each_node, a node may be new."""
        self.wait()
        with self._context.disable_timeout():
            if repaired_ranks := repair_replicas(path, self._replicas):
                logger.warning(
                    f"{path} was missing or damaged on the node of {format_ranks(repaired_ranks)}, and is copied there."
                )

    def save_model(self, path: Path, auxiliary_files: AuxiliaryFiles, replicas: NodeReplicas) -> list[str]:
        """Save the model for `from_pretrained`, and return the file names on rank 0."""
        self._context.watchdog.begin_activity("save", "saving the model")
        self._context.checked_barrier("a save")
        file_names = self._write_model(path, auxiliary_files, replicas)
        self._context.checked_barrier("the end of a save")  # which tells all ranks of a signal
        return file_names

    def _write_model(self, path: Path, auxiliary_files: AuxiliaryFiles, replicas: NodeReplicas) -> list[str]:
        self.wait()
        with self._context.disable_timeout():
            return save_pretrained(self._engine, auxiliary_files, path, replicas, self._args._max_shard_bytes)

    def delete_overwritten_run(self, *, replaced_in: Path, base_name: str | None) -> None:
        if replaced_in.resolve() != self._directory.path.resolve():
            return
        with self._access_disk("Removing the earlier run"):
            if self._replicas.is_writer:
                self._index.delete_overwritten_run()
                adapter_base.delete_unused_bases(self._directory.path, [base_name, *self._index.list_base_names()])

    def read_checkpoint(self, request: ResumeRequest) -> tuple[Path, dict[str, Any] | deepspeed_progress.Progress]:
        """Return the path and the trainer state of the requested checkpoint. DeepSpeed's have only a position."""
        self._context.watchdog.begin_activity("start", "reading the checkpoint")
        if request is not True:
            path = Path(str(request)).expanduser()
            return path, self._read_state(path)

        local_entries = []
        with self._access_disk(f"Reading {self._directory.path}"):
            if self._replicas.is_writer:
                self._index.scan()
                local_entries = [
                    (self._index.is_superseded(path), path.name) for path in list_checkpoint_paths(self._directory.path)
                ]
        superseded: dict[int, bool] = {}
        for is_superseded, name in chain(*self._context.all_gather("checkpoints", local_entries)):
            number = int(name.removeprefix("checkpoint-"))
            superseded[number] = superseded.get(number) or is_superseded
        errors = []
        for number in sorted((number for number in superseded if not superseded[number]), reverse=True):
            path = self.get_path(number)
            try:
                state = self._read_state(path)
            except CompatError as error:
                errors.append(str(error))
                continue
            for message in errors:
                logger.warning(f"skipping a checkpoint: {message}")
            return path, state
        if numbers := [number for number in superseded if superseded[number]]:
            errors.append(
                f"{self.get_path(max(numbers))} is of a run that was overwritten, abandoned or had diverged. "
                "Give its path as resume_from_checkpoint to continue that run, or start again with "
                "overwrite_output_dir: true."
            )
        raise CheckpointError(" ".join([f"{self._directory.path} holds no checkpoint to resume from.", *errors]))

    def _read_state(self, path: Path) -> dict[str, Any] | deepspeed_progress.Progress:
        self.replicate(path)
        with self._context.disable_timeout():
            if is_deepspeed_checkpoint(path):
                with self._context.raise_on_all_ranks(f"Reading {path}"):
                    progress = deepspeed_progress.read_progress(path)
                return progress
            return read_state(path)

    def check_disk_space(self, count: int, checkpoint_bytes: int, model_bytes: int) -> None:
        """Raise CheckpointError if the disk cannot hold `count` more checkpoints and the final model."""
        args = self._args
        with self._access_disk(f"Checking the disk of {self._directory.path}"):
            if not self._replicas.is_writer:
                return
            size = model_bytes if args.save_only_model else checkpoint_bytes
            required_bytes = count * size
            if args.save_total_limit or args.overwrite_output_dir:
                # Existing checkpoints are deleted as soon as one new checkpoint is complete.
                self._index.scan()
                existing = [*self._index.list_current(), *self._index.list_abandoned(), *self._index.list_overwritten()]
                freed = sum(sum(checkpoint.file_sizes.values()) for checkpoint in existing)
                required_bytes = max(required_bytes - freed, min(required_bytes, size))
            directory_checks.check_disk_space(
                self._directory.path, required_bytes + model_bytes, f"{count} checkpoints and the model"
            )

    @contextmanager
    def _access_disk(self, action: str) -> Iterator[None]:
        self.wait()
        with self._context.disable_timeout(), self._context.raise_on_all_ranks(action):
            yield
