"""Repairs to the timing of gradient reductions, for a backward that passes through a module more than once."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Zero3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Zero2
from torch import nn

from dscompat.shims.patching.edits import Original, PatchSet, override_attributes

if TYPE_CHECKING:
    from dscompat.shims.runtime.engines import ZeroParameter

_FLUSH_METHOD_NAME = f"_{Zero3.__name__}__reduce_and_partition_ipg_grads"


def _get_bucketed_ids(optimizer: Zero2 | Zero3) -> set[int]:
    """Return the ids of the parameters whose gradient was added to a bucket in this backward."""
    bucketed_ids: set[int] = vars(optimizer).setdefault("_dscompat_bucketed_ids", set())
    return bucketed_ids


def _mark_bucketed(optimizer: Zero2 | Zero3, param: ZeroParameter) -> None:
    # Tiled layers mark a gradient as not ready, and continue to accumulate into it.
    if getattr(param, "ds_grad_is_ready", True):
        _get_bucketed_ids(optimizer).add(id(param))


def _register_gradient_hooks(
    optimizer: Zero2 | Zero3, groups: list[list[ZeroParameter]], hook: Callable[[Zero2 | Zero3, Any], None]
) -> None:
    """Call `hook(optimizer, param)` before a gradient is accumulated for each trainable parameter in `groups`."""
    optimizer_ref = weakref.ref(optimizer)

    def register(param: ZeroParameter) -> None:
        param_ref = weakref.ref(param)
        optimizer._grad_acc_hooks.append(
            param.register_hook(
                lambda _: hook(live_optimizer, param_ref()) if (live_optimizer := optimizer_ref()) else None
            )
        )

    for group in groups:
        for param in group:
            if param.requires_grad:
                register(param)


def _reduce_if_repeated(optimizer: Zero2, param: ZeroParameter) -> None:
    """Reduce and accumulate all pending gradients if `param` already has one in this backward."""
    if id(param) in _get_bucketed_ids(optimizer):
        with override_attributes(optimizer, _release_ipg_buffers=lambda: None):
            if optimizer.partition_gradients:
                optimizer.overlapping_partition_gradients_reduce_epilogue()
            else:
                optimizer.reduce_gradients()
        optimizer.grads_in_partition = None  # the accumulated gradients are views of this buffer


def reduce_repeated_gradients(edits: PatchSet) -> None:
    """Reduce all pending gradients before a parameter receives a second one, as if the backward had ended.

    In all releases stages 1 and 2 accept one gradient per parameter and backward, but each reentrant checkpoint
    produces a separate one.
    """

    @edits.wrap(Zero2, "__init__")
    def init(original: Original, self: Zero2, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.partition_gradients or self.overlap_comm:
            _register_gradient_hooks(self, self.bit16_groups, _reduce_if_repeated)

    @edits.wrap(Zero2, "reduce_independent_p_g_buckets_and_remove_grads")
    def add_to_bucket(original: Original, self: Zero2, param: ZeroParameter, group_index: int) -> None:
        original(self, param, group_index)
        _mark_bucketed(self, param)

    @edits.wrap(Zero2, "independent_gradient_partition_epilogue")
    def run_epilogue(original: Original, self: Zero2) -> object:
        _get_bucketed_ids(self).clear()
        return original(self)


def get_stage3_optimizer(offload: DeepSpeedZeRoOffload) -> Zero3 | None:
    """Return the stage-3 optimizer that `offload` belongs to, or None for a frozen engine."""
    return offload._dscompat_optimizer() if "_dscompat_optimizer" in vars(offload) else None


def _is_in_bucket(optimizer: Zero3, param: ZeroParameter) -> bool:
    if id(param) not in _get_bucketed_ids(optimizer) or param.grad is None:
        return False
    state = vars(optimizer)
    buckets = (
        [bucket.params for bucket in state["ipg_buckets"].values()]
        if "ipg_buckets" in state
        else [state["params_in_ipg_bucket"]]
    )
    return any(param is bucketed_param for bucket in buckets for bucketed_param in bucket)


def _flush_buckets(optimizer: Zero3) -> None:
    if "ipg_buckets" in vars(optimizer):
        for dtype in sorted(optimizer.ipg_buckets, key=str):
            getattr(optimizer, _FLUSH_METHOD_NAME)(dtype)
    else:
        getattr(optimizer, _FLUSH_METHOD_NAME)()


def _get_pending_leaves(optimizer: Zero3) -> dict[nn.Module, None]:
    """Return the leaf modules with gradients that are not in a bucket yet, as the keys of a dict."""
    pending_leaves: dict[nn.Module, None] = vars(optimizer).setdefault("_dscompat_pending_leaves", {})
    return pending_leaves


def _prepare_for_gradient(optimizer: Zero3, param: ZeroParameter) -> None:
    """Flush the buckets if they contain `param`, and mark its leaf module as pending."""
    if _is_in_bucket(optimizer, param):
        _flush_buckets(optimizer)
    if (leaf := getattr(param, "ds_z3_leaf_module", None)) is not None:
        _get_pending_leaves(optimizer)[leaf] = None


def _expect_input_gradient(leaf: Any, *_: object) -> None:
    """Ensure that the count of input gradients that `leaf` awaits is at least 1.

    Up to 0.17.6 a leaf is reduced when this count reaches 0, but it covers only the last forward.
    """
    if vars(leaf).get("_leaf_module_inputs_remaining", 1) < 1:
        leaf._leaf_module_inputs_remaining = 1


def _reduce_pending_leaves(optimizer: Zero3) -> None:
    for leaf, params in optimizer.leaf_parameters.items():  # in the same order on all ranks
        if leaf in _get_pending_leaves(optimizer):
            for param in params:
                if param.grad is None and param.requires_grad:
                    param.grad = torch.zeros_like(param)
                    param.grad.data = param.new_zeros(param.ds_shape)  # the weight may be sharded by now
                optimizer.reduce_ready_partitions_and_remove_grads(param)


def reduce_each_gradient(edits: PatchSet) -> None:
    """Flush the bucket before a parameter's next gradient, and reduce what the hooks missed when the backward ends.

    In all releases a stage-3 bucket accepts each parameter once, and the hooks that reduce a leaf module assume a
    single forward.
    """

    @edits.wrap(Zero3, "create_reduce_and_remove_grad_hooks")
    def create_hooks(original: Original, self: Zero3) -> None:
        original(self)
        _register_gradient_hooks(self, self.fp16_groups, _prepare_for_gradient)
        self.parameter_offload._dscompat_optimizer = weakref.ref(self)
        for leaf in self.leaf_parameters:
            self._leaf_module_hooks.append(leaf.register_forward_hook(_expect_input_gradient, prepend=True))

    @edits.wrap(DeepSpeedZeRoOffload, "pre_sub_module_backward_function")
    def prepare_backward(original: Original, self: DeepSpeedZeRoOffload, module: nn.Module) -> object:
        optimizer = get_stage3_optimizer(self)
        if optimizer is not None and module in optimizer.leaf_parameters:
            # For all of the leaf's weights, because ranks may use different ones and must flush together.
            for param in optimizer.leaf_parameters[module]:
                _prepare_for_gradient(optimizer, param)
            _expect_input_gradient(module)
        return original(self, module)

    @edits.wrap(Zero3, "reduce_independent_p_g_buckets_and_remove_grads")
    def add_to_bucket(original: Original, self: Zero3, param: ZeroParameter) -> None:
        if (leaf := getattr(param, "ds_z3_leaf_module", None)) is not None:
            if param.grad is None or param.grad.numel() != param.ds_numel:  # zeros in the shape of a sharded weight
                param.grad = None
                return
            _get_pending_leaves(self).pop(leaf, None)
            if _is_in_bucket(self, param):
                return
        original(self, param)
        _mark_bucketed(self, param)

    @edits.wrap(Zero3, "independent_gradient_partition_epilogue")
    def run_epilogue(original: Original, self: Zero3) -> object:
        _reduce_pending_leaves(self)
        _get_bucketed_ids(self).clear()
        return original(self)


def finish_backward_once(edits: PatchSet) -> None:
    """Run the backward prologue once per `loss.backward()`, and the epilogue when autograd finishes.

    From 0.18.3 the prologue runs once per forward, and the epilogue is triggered by a count of hook calls.
    """
    from deepspeed.runtime.base_optimizer import ZeROOptimizer

    @edits.wrap(DeepSpeedEngine, "_backward_prologue")
    def run_prologue_once(original: Original, self: DeepSpeedEngine) -> None:
        if vars(self).get("_dscompat_in_backward"):
            return
        original(self)
        in_autograd = torch._C._current_graph_task_id() != -1
        if in_autograd and isinstance(self.optimizer, ZeROOptimizer) and self.optimizer._backward_active_depth:
            self._dscompat_in_backward, self._dscompat_has_gradients = True, False
            torch.autograd.Variable._execution_engine.queue_callback(lambda: finish_backward(self))

    @edits.wrap(DeepSpeedEngine, "_backward_prologue_per_tensor")
    def ensure_prologue(original: Original, self: DeepSpeedEngine, grad: torch.Tensor | None) -> object:
        # On a retained graph, the forward's prologue hook has already run.
        if isinstance(self.optimizer, ZeROOptimizer):
            self._backward_prologue()
        return original(self, grad)

    def finish_backward(engine: DeepSpeedEngine) -> None:
        engine._dscompat_in_backward = False
        optimizer = engine.optimizer
        # `torch.autograd.grad` also reaches this callback, and needs no scaled loss.
        if engine._dscompat_has_gradients or engine._manual_backward_expected or not optimizer.needs_scaler():
            engine._backward_post_hook()
        elif not engine._running_engine_backward:
            optimizer.exit_backward()

    @edits.wrap(DeepSpeedEngine, "_backward_post_hook")
    def defer_post_hook(original: Original, self: DeepSpeedEngine) -> None:
        if vars(self).get("_dscompat_in_backward"):
            self._dscompat_has_gradients = True
        else:
            original(self)

    @edits.wrap(DeepSpeedEngine, "forward")
    def forward(original: Original, self: DeepSpeedEngine, /, *args: Any, **kwargs: Any) -> object:
        # The flag is set outside autograd only if the previous backward raised an exception.
        if vars(self).get("_dscompat_in_backward") and torch._C._current_graph_task_id() == -1:
            self._dscompat_in_backward = False
            self.optimizer.exit_backward()
        return original(self, *args, **kwargs)
