"""Temporary offloading of an idle engine's tensors, which frees device memory for other work."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from torch import Tensor, UntypedStorage

from dscompat._adapter.engine import Engine
from dscompat.shims.parameters import storage


def offload_weights(engines: list[Engine]) -> AbstractContextManager[None]:
    """Offload the weights of engines to the CPU for the duration of a block.

    Args:
        engines: The engines, whose weights must not be used inside the block.

    Returns:
        A context manager that frees the device memory on entry, and restores the weights on exit.
    """
    storages: dict[int, UntypedStorage] = {}
    for engine in engines:
        storages |= _find_device_storages(engine.device, storage.iter_weight_tensors(engine.native))
    return _offload_storages(storages.values())


def offload_optimizer(engines: list[Engine]) -> AbstractContextManager[None]:
    """Offload the optimizer state and master weights of engines to the CPU for the duration of a block.

    Args:
        engines: The engines. Inside the block their models can be read, but not updated.

    Returns:
        A context manager that frees the device memory on entry, and restores the tensors on exit.
    """
    storages: dict[int, UntypedStorage] = {}
    for engine in engines:
        weights = _find_device_storages(engine.device, storage.iter_weight_tensors(engine.native))
        state = _find_device_storages(engine.device, storage.iter_optimizer_tensors(engine.native))
        storages |= {address: device_storage for address, device_storage in state.items() if address not in weights}
    return _offload_storages(storages.values())


def _find_device_storages(device: torch.device, tensors: Iterable[Tensor]) -> dict[int, UntypedStorage]:
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.device.type == device.type]
    return {
        device_storage.data_ptr(): device_storage
        for device_storage in storages
        if device_storage.nbytes() and device_storage.resizable()
    }


@contextmanager
def _offload_storages(storages: Iterable[UntypedStorage]) -> Iterator[None]:
    """Move `storages` to the CPU. Resizing a storage in place keeps its views valid, whatever DeepSpeed's layout."""
    with ExitStack() as stack:
        for device_storage in storages:
            getattr(torch, device_storage.device.type).synchronize(device_storage.device)
            host_copy = UntypedStorage(device_storage.nbytes()).copy_(device_storage)
            device_storage.resize_(0)
            stack.callback(_restore_storage, device_storage, host_copy)
        yield


def _restore_storage(device_storage: UntypedStorage, host_copy: UntypedStorage) -> None:
    device_storage.resize_(host_copy.nbytes())
    device_storage.copy_(host_copy)
