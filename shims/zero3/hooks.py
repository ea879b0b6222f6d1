"""Removal and restoration of ZeRO-3's module hooks.

Registering the hooks again changes the module ids, and uses a method that 0.16.4 renamed. Instead, the same hook
objects are removed from torch's hook tables and restored in the same order, which works on every release.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn

from dscompat.shims.runtime import trace

if TYPE_CHECKING:
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
    from torch.utils.hooks import RemovableHandle

REGISTER_METHOD_NAMES = ("_register_hooks_recursively", "_register_deepspeed_module")
_STASH = "_dscompat_stash"


@dataclass
class _RemovedHooks:
    """The `hooks` that were removed from one hook `table`, and the original `order` of its keys."""

    table: OrderedDict[int, object]
    order: list[int]
    hooks: dict[int, object]

    def restore(self) -> None:
        added_keys = [key for key in self.table if key not in self.order]
        self.table.update(self.hooks)
        for key in (*self.order, *added_keys):
            if key in self.table:
                self.table.move_to_end(key)


def _is_handle_active(handle: RemovableHandle) -> bool:
    return handle.id in (handle.hooks_dict_ref() or ())


def has_registered_hooks(offload: DeepSpeedZeRoOffload) -> bool:
    """Return whether any of ZeRO-3's forward hooks is registered."""
    return any(map(_is_handle_active, offload.forward_hooks))


def _get_module_ids(offload: DeepSpeedZeRoOffload) -> list[int | None]:
    name = "ds_id" if "ds_id" in vars(offload.module) else "id"
    return [vars(module).get(name) for module in offload.module.modules()]


def _list_zero_hooks(offload: DeepSpeedZeRoOffload) -> list[tuple[OrderedDict[int, object], int]]:
    handles = filter(_is_handle_active, (*offload.forward_hooks, *offload.backward_hooks))
    listed = [(handle.hooks_dict_ref(), handle.id) for handle in handles]
    # DeepSpeed keeps no list entry for the root module's hook that resets the trace. If that hook stayed registered, it
    # would record empty traces.
    root = offload.module
    unlisted = [
        (table, key)
        for table in (root._forward_pre_hooks, root._forward_hooks)
        for key, hook in table.items()
        if (getattr(hook, "__module__", None) or "").startswith("deepspeed.")
    ]
    return listed + unlisted


def remove_hooks(offload: DeepSpeedZeRoOffload) -> None:
    """Remove ZeRO-3's hooks, and save them for `register_hooks`."""
    trace.drain_coordinators(offload)
    for param in offload.module.parameters():
        if hasattr(param, "ds_active_sub_modules"):
            param.ds_active_sub_modules.clear()
    stash: dict[int, _RemovedHooks] = vars(offload).setdefault(_STASH, {})
    for table, key in _list_zero_hooks(offload):
        if key in table:
            removed = stash.setdefault(id(table), _RemovedHooks(table, list(table), {}))
            removed.order.extend(hook_id for hook_id in table if hook_id not in removed.order)
            removed.hooks[key] = table.pop(key)


def register_hooks(offload: DeepSpeedZeRoOffload) -> None:
    """Restore the hooks that `remove_hooks` saved, or register new ones if other code discarded them."""
    stash: dict[int, _RemovedHooks] = vars(offload).pop(_STASH, {})
    if has_registered_hooks(offload):
        # Other code has registered new hooks, so only the root module's unlisted hooks are restored.
        listed = {handle.id for handle in (*offload.forward_hooks, *offload.backward_hooks)}
        for removed in stash.values():
            removed.hooks = {key: hook for key, hook in removed.hooks.items() if key not in listed}
    for removed in stash.values():
        removed.restore()
    if not has_registered_hooks(offload):
        _register_new_hooks(offload)


def move_recorder_hooks_last(model: nn.Module) -> None:
    """Move the hooks with which transformers records hidden states after ZeRO-3's hooks.

    The backward of a hidden state recorded before ZeRO-3's hook would run while the weights are sharded.
    """
    for module in model.modules():
        for key, hook in list(module._forward_hooks.items()):
            if (getattr(hook, "__module__", None) or "").startswith("transformers."):
                module._forward_hooks.move_to_end(key)  # type: ignore[attr-defined]


def _register_new_hooks(offload: DeepSpeedZeRoOffload) -> None:
    """Register new hooks. Numbering starts at the root module's id, so that every module keeps its id."""
    ids = _get_module_ids(offload)
    offload.forward_hooks, offload.backward_hooks = [], []
    root_handle = getattr(offload, "fwd_pre_hook", None)
    if root_handle is not None and not _is_handle_active(root_handle):
        offload.fwd_pre_hook = offload.module.register_forward_pre_hook(
            lambda *_: offload.get_param_coordinator().reset_step()
        )
    name = next(name for name in REGISTER_METHOD_NAMES if hasattr(offload, name))
    getattr(offload, name)(offload.module, count=[ids[0]])
    if _get_module_ids(offload) != ids:
        trace.reset_traces(offload)
