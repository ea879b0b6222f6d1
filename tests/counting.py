"""Counters for all-gathers, forward tokens, prefetches and host-device synchronizations."""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


@contextmanager
def count_gathers():
    """Yield a list of the byte size of each floating-point all-gather. All of torch's variants call these methods."""
    sizes, group = [], dist.ProcessGroup
    originals = {
        name: vars(group)[name]
        for name in ("_allgather_base", "allgather", "all_gather_single")
        if hasattr(group, name)
    }

    def wrap_gather(original):
        def gather(self, output, *args, **kwargs):
            parts = output[0] if isinstance(output, list) else [output]
            if parts[0].is_floating_point():
                sizes.append(sum(part.nbytes for part in parts))
            return original(self, output, *args, **kwargs)

        return gather

    for name, original in originals.items():
        setattr(group, name, wrap_gather(original))
    try:
        yield sizes
    finally:
        for name, original in originals.items():
            setattr(group, name, original)


@contextmanager
def count_forward_tokens(*models):
    """Yield a list of the token count of each forward pass on this rank, including padding."""
    counts = []
    with ExitStack() as hooks:
        for layer in (model.get_input_embeddings() for model in models):
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, args: counts.append(args[0].numel())))
        yield counts


@contextmanager
def count_prefetches():
    """Yield a counter of the elements that ZeRO-3 `gathered`, and of those fetched `on_demand` without a prefetch."""
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator as Coordinator

    counts = Counter()
    name = "_PartitionedParameterCoordinator__all_gather_params"
    gather, fetch = getattr(Coordinator, name), Coordinator.fetch_sub_module

    def count_unavailable_elements(params):
        return sum(param.ds_numel for param in params if param.ds_status.name == "NOT_AVAILABLE")

    def counted_gather(self, params, *args, **kwargs):
        counts["gathered"] += count_unavailable_elements(params)
        return gather(self, params, *args, **kwargs)

    def counted_fetch(self, module, *args, **kwargs):
        counts["on_demand"] += count_unavailable_elements(
            module.parameters(recurse=vars(module).get("_z3_leaf", False))
        )
        return fetch(self, module, *args, **kwargs)

    with mock.patch.multiple(Coordinator, **{name: counted_gather}, fetch_sub_module=counted_fetch):
        yield counts


def _get_caller_name():
    """Return the name of the innermost function on the stack outside torch and this module."""
    frame = sys._getframe()
    while frame.f_globals["__name__"].startswith(("torch", "typing_extensions", __name__)):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}.{frame.f_code.co_name}"


class HostSyncCounter:
    """Count by caller, on a CPU, the collectives and the operations that would synchronize the host with a GPU.

    A tensor counts as a device tensor if it was copied to or created on the device, or computed from such a tensor.
    """

    _HOST_READS = ("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__")
    _DATA_DEPENDENT_SHAPES = ("nonzero", "masked_select", "masked_scatter_backward", "_unique2", "_local_scalar_dense")

    def __init__(self, buffers):
        self.counts = Counter()
        self._device_storages = {}  # keeps the storages alive, so that no address is reused
        self._mark_on_device(buffers)

    def _mark_on_device(self, values):
        for tensor in filter(torch.is_tensor, tree_leaves(values)):
            self._device_storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return values

    def _has_device_tensor(self, values):
        addresses = (tensor.untyped_storage().data_ptr() for tensor in filter(torch.is_tensor, tree_leaves(values)))
        return any(address and address in self._device_storages for address in addresses)

    def _count(self, operation_name):
        self.counts[f"{_get_caller_name()}: {operation_name}"] += 1

    def _handle_function(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        is_read = name in self._HOST_READS or (name == "to" and "cpu" in args[1:2] and isinstance(args[1], str))
        if is_read and self._has_device_tensor(args[0]):
            self._count(name)
            with torch._C._DisableTorchDispatch():
                return function(args[0].detach().clone(), *args[1:], **kwargs)
        if not any(isinstance(value, torch.device) for value in (*args, kwargs.get("device"))):
            return function(*args, **kwargs)
        if name not in ("to", "tensor", "as_tensor") or self._has_device_tensor(args[0]):
            return self._mark_on_device(function(*args, **kwargs))
        if not kwargs.get("non_blocking"):
            self._count("blocking_copy")
        return self._mark_on_device(function(*args, **kwargs).clone())

    def _handle_operation(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        output = operation(*args, **(kwargs or {}))
        if operation.namespace == "c10d":
            self._count(name)
        elif self._has_device_tensor(args):
            masks = [index for index in tree_leaves(args[1:2]) if torch.is_tensor(index) and index.dtype == torch.bool]
            if name in self._DATA_DEPENDENT_SHAPES or (name.startswith("index") and masks):
                self._count(name)
            self._mark_on_device(output)
        return output

    @contextmanager
    def count_syncs(self):
        function_mode = type(
            "Functions", (TorchFunctionMode,), {"__torch_function__": lambda _, *args: self._handle_function(*args)}
        )
        dispatch_mode = type(
            "Operations", (TorchDispatchMode,), {"__torch_dispatch__": lambda _, *args: self._handle_operation(*args)}
        )
        with function_mode(), dispatch_mode():
            yield self.counts
