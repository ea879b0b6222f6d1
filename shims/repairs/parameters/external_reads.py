"""The error for a sharded weight that is used without calling its module, as fused losses use `lm_head.weight`."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload, ZeROOrderedDict
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from dscompat._support.errors import DeepSpeedError
from dscompat.shims.patching.edits import Original, PatchSet
from dscompat.shims.runtime.engines import is_sharded

_MATRIX_OPERATIONS = {
    *(nn.functional.linear, nn.functional.embedding, torch.matmul, torch.mm, torch.addmm, torch.einsum),
    *(Tensor.matmul, Tensor.__matmul__, Tensor.__rmatmul__, Tensor.t, Tensor.transpose),
    Tensor.T.__get__,  # type: ignore[attr-defined]
}


class _GuardedParameter(nn.Parameter):
    """A sharded weight that was read from its module between a forward and its backward."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        with torch._C.DisableTorchFunctionSubclass():
            weights = tree_leaves((args, kwargs)) if func in _MATRIX_OPERATIONS else ()
            if any(type(weight) is cls and weight.numel() == 0 for weight in weights):
                raise DeepSpeedError(
                    "A weight was used outside the engine's forward, where ZeRO stage 3 keeps it sharded and empty. "
                    "Compute the loss inside the model's `forward`, or put both the loss and the backward inside "
                    "`with dscompat.gather_params(weight):`."
                )
            return func(*args, **(kwargs or {}))


def explain_external_reads(edits: PatchSet) -> None:
    """Raise an error with the remedy if a sharded weight is used in a matrix operation outside the forward.

    In all releases the weight is empty there. Gathering it could hang, because only one rank may be reading it.
    """
    guarded_params: list[weakref.ref[nn.Parameter]] = []
    awaits_backward = False

    @edits.wrap(ZeROOrderedDict, "__getitem__")
    def get_parameter(original: Original, self: ZeROOrderedDict, key: str) -> object:
        param = original(self, key)
        is_outside_forward = awaits_backward and not self._in_forward and torch.is_grad_enabled()
        if is_outside_forward and type(param) is nn.Parameter and is_sharded(param) and param.numel() == 0:
            param.__class__ = _GuardedParameter  # type: ignore[assignment]
            guarded_params.append(weakref.ref(param))
        return param

    def remove_guards() -> None:
        while guarded_params:
            if (param := guarded_params.pop()()) is not None:
                param.__class__ = nn.Parameter

    @edits.wrap(DeepSpeedZeRoOffload, "pre_sub_module_forward_function")
    def prepare_forward(original: Original, self: DeepSpeedZeRoOffload, module: nn.Module) -> object:
        nonlocal awaits_backward
        remove_guards()
        awaits_backward = torch.is_grad_enabled() and torch._C._current_graph_task_id() == -1
        return original(self, module)

    @edits.wrap(DeepSpeedZeRoOffload, "pre_sub_module_backward_function")
    def prepare_backward(original: Original, self: DeepSpeedZeRoOffload, module: nn.Module) -> object:
        nonlocal awaits_backward
        remove_guards()
        awaits_backward = False
        return original(self, module)
