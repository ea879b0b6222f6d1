"""Liger's kernels for a model's norms, rotary embedding and MLP, verified against the model's implementation."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dscompat import gather_params
from dscompat._support.log import logger
from dscompat._support.safe_text import get_first_line
from dscompat.models.runner import probe
from dscompat.models.wrapper import ModelWrapper

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Liger's losses support only plain cross-entropy, and dscompat already computes its losses in chunks.
_LOSS_OPTIONS = ("cross_entropy", "fused_linear_cross_entropy")


def _snapshot_modules(wrapper: ModelWrapper) -> Callable[[], None]:
    """Return a function that undoes Liger's changes to the layers and to the Python modules that define them."""
    names = {type(layer).__module__ for layer in wrapper.modules()}
    python_modules = [sys.modules[name] for name in names if name.startswith("transformers.models.")]
    snapshots = [(vars(target), dict(vars(target))) for target in (*python_modules, *wrapper.modules())]

    def restore() -> None:
        for attributes, saved in snapshots:
            attributes.clear()
            attributes.update(saved)

    return restore


def _apply_patch(model: PreTrainedModel) -> None:
    patches = import_module("liger_kernel.transformers.monkey_patch").MODEL_TYPE_TO_APPLY_LIGER_FN
    if (patch := patches.get(model.config.model_type)) is None:
        raise NotImplementedError(f"Liger has no kernels for {model.config.model_type}")
    parameters = inspect.signature(patch).parameters
    patch(model=model, **{name: False for name in _LOSS_OPTIONS if name in parameters})


def _run_trial(wrapper: ModelWrapper, device: torch.device) -> list[Tensor]:
    """Return the output of the language model's first layer, and its gradients."""
    layer, args, kwargs = probe.capture_first_layer_call(wrapper, device)
    hidden = args[0].detach().requires_grad_()
    with gather_params(list(layer.parameters())), probe.use_eval_mode(wrapper, device), torch.enable_grad():
        output = layer(hidden, *args[1:], **kwargs)
        output = output[0] if isinstance(output, tuple) else output
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
        trained = [param for param in layer.parameters() if param.requires_grad]
        grads = torch.autograd.grad((output * direction).sum(), [hidden, *trained], allow_unused=True)
    weight_grads = [grad.flatten().float() for grad in grads[1:] if grad is not None]
    return [output.detach() - hidden.detach(), grads[0], *([torch.cat(weight_grads)] if weight_grads else [])]


def _find_rejection_reason(wrapper: ModelWrapper, device: torch.device, expected: list[Tensor]) -> str | None:
    try:
        _apply_patch(wrapper.core)
    except Exception as exception:  # Liger may be incompatible with the installed transformers
        return get_first_line(exception).rstrip(".")
    try:
        pairs = zip(_run_trial(wrapper, device), expected, strict=True)
    except Exception as exception:  # kernels have no common exception class
        return get_first_line(exception).rstrip(".")
    error = torch.stack(
        [(actual.float() - reference.float()).norm() / reference.float().norm() for actual, reference in pairs]
    ).max()
    is_close = error < (5e-3 if expected[0].dtype == torch.float32 else 5e-2)
    return None if is_close else f"they differ from the model's implementation by {error:.1%}"


def apply_verified_kernels(
    wrapper: ModelWrapper,
    role: str,
    device: torch.device,
    all_gather: Callable[[bool | str | None], list[bool | str | None]],
) -> None:
    """Apply Liger's kernels, and undo that if verification fails on any rank.

    Call on all ranks, before the engine is created.
    """
    if not all(all_gather(find_spec("liger_kernel") is not None)):
        logger.warning(
            f"'use_liger_kernel' has no effect on the {role}, because Liger is missing. Run: pip install liger-kernel"
        )
        return
    expected = _run_trial(wrapper, device)
    restore = _snapshot_modules(wrapper)
    if reason := next(filter(None, all_gather(_find_rejection_reason(wrapper, device, expected))), None):
        restore()
        logger.warning(f"the {role} runs without Liger's kernels, because the startup check rejected them: {reason}.")
