"""Snapshots of an engine: one rank's part of a checkpoint, which can be written immediately or later."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Size, Tensor

from dscompat._adapter.checkpoint import contents, state_encoding
from dscompat._support import collectives
from dscompat._support.errors import CheckpointError
from dscompat._support.random_state import get_random_state
from dscompat.shims.runtime import master_weights, training_state

if TYPE_CHECKING:
    from dscompat._adapter.optimizer import Scheduler
    from dscompat.shims.runtime.engines import DeepSpeedEngine


class Piece(NamedTuple):
    """A slice of the flattened tensor `key`, from index `start`. `shape` is the shape of the full tensor."""

    key: str
    tensor: Tensor
    shape: Size
    start: int = 0


@dataclass
class Snapshot:
    """One rank's part of a checkpoint. `Engine.take_snapshot` creates it, and `write_snapshot` writes it.

    Until `copy_to_host` is called, it refers to the engine's tensors, which the next update modifies.

    Attributes:
        pieces: The tensor slices that this rank writes.
        scalars: The optimizer state that is not element-wise, by weight name.
        random_state: The encoded state of this rank's random number generators.
        manifest_entries: On rank 0, the remaining entries of the manifest. On the other ranks it is empty.
    """

    pieces: list[Piece] = field(default_factory=list)
    scalars: dict[str, Any] = field(default_factory=dict)
    random_state: object = None
    manifest_entries: dict[str, Any] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        """The total size of the tensors in bytes, which is the host memory that `copy_to_host` allocates."""
        return sum(piece.tensor.nbytes for piece in self.pieces)

    def copy_to_host(self) -> None:
        """Replace the tensors with CPU copies, so that training can continue while the snapshot is written."""
        self.pieces = [piece._replace(tensor=piece.tensor.detach().to("cpu", copy=True)) for piece in self.pieces]

    def add_fragment(self, name: str, fragment: master_weights.Fragment, state: dict[str, Any]) -> None:
        """Add a fragment of a weight, and its optimizer state.

        Args:
            name: The weight's name in the model.
            fragment: This rank's slice of the master weight.
            state: The optimizer's state for the flat tensor that contains `fragment`.

        Raises:
            CheckpointError: A tensor of `state` is neither a scalar nor element-wise.
        """
        shape = training_state.get_full_shape(fragment.param)
        self.pieces.append(Piece(f"weights/{name}", fragment.slice_flat(fragment.flat), shape, fragment.start))
        scalars = self.scalars[name] = {}
        for key, value in state.items():
            if not isinstance(value, Tensor):
                scalars[key] = {"value": value, "tensor": False}
            elif key != "step" and value.shape == fragment.flat.shape:
                self.pieces.append(Piece(f"optimizer/{key}/{name}", fragment.slice_flat(value), shape, fragment.start))
            elif value.numel() == 1:
                scalars[key] = {"value": value.item(), "tensor": True}
            else:
                raise CheckpointError(
                    f"The optimizer state '{key}' has shape {list(value.shape)}, which is neither a scalar nor "
                    "one value per weight element, so it cannot be checkpointed."
                )


def take_snapshot(
    native: DeepSpeedEngine, scheduler: Scheduler | None, global_step: int, state: dict[str, Any]
) -> Snapshot:
    """Collect this rank's part of a checkpoint. Call it on all ranks."""
    master_weights.copy_direct_writes(native)
    optimizer = master_weights.get_torch_optimizer(native)
    states, param_groups = (optimizer.state, optimizer.param_groups) if optimizer else ({}, [])
    names = {id(param): name for name, param in native.module.named_parameters()}
    fragments = {
        (names[id(fragment.param)], fragment.start, fragment.length): fragment
        for fragment in contents.list_fragments(native)
    }
    keys_by_rank = collectives.all_gather_values(list(fragments))
    # If several ranks hold the same fragment, as at stage 0, the lowest rank writes it.
    lower_rank_keys = {key for keys in keys_by_rank[: collectives.get_rank()] for key in keys}
    snapshot = Snapshot()
    tensor_indices = count()

    def store_tensor(tensor: Tensor) -> str:
        snapshot.pieces.append(Piece(f"values/{collectives.get_rank()}/{next(tensor_indices)}", tensor, tensor.shape))
        return snapshot.pieces[-1].key

    with collectives.raise_on_all_ranks():
        for key, fragment in fragments.items():
            if key not in lower_rank_keys:
                snapshot.add_fragment(key[0], fragment, states.get(fragment.flat, {}))
        snapshot.random_state = state_encoding.encode_state(
            get_random_state(native.device), "The random state", store_tensor
        )
        if collectives.get_rank() == 0:
            for name, buffer in contents.get_persistent_buffers(native.module).items():
                snapshot.pieces.append(Piece(f"buffers/{name}", buffer, buffer.shape))
            groups = [
                {key: value for key, value in group.items() if key not in contents.UNSAVED_GROUP_KEYS}
                for group in param_groups
            ]
            trained_names = {name for keys in keys_by_rank for name, _, _ in keys}
            snapshot.manifest_entries = {
                "global_step": global_step,
                "param_groups": state_encoding.encode_state(groups, "The optimizer's settings", store_tensor),
                "scheduler": state_encoding.encode_state(
                    scheduler and scheduler.state_dict(), "The scheduler's state", store_tensor
                ),
                "loss_scale": training_state.get_loss_scale_state(native),
                "state": state_encoding.encode_state(state, "state", store_tensor),
                "frozen": state_encoding.encode_state(
                    contents.sample_frozen_weights(native.module, trained_names), "A frozen weight", store_tensor
                ),
            }
    return snapshot
