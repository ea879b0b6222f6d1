"""The adapter's functions that accept a DeepSpeed engine, a model prepared by accelerate, an Engine or a module."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from dscompat._adapter.engine import Engine
from dscompat._support import collectives
from dscompat._support.errors import ConfigError
from dscompat.shims.parameters import full_parameters, gather
from dscompat.shims.runtime import engines, no_sync, trace
from dscompat.shims.zero3 import forward_cleanup, hooks


def _unwrap_engine(model: nn.Module | Engine) -> nn.Module:
    return model.native if isinstance(model, Engine) else model


def register_hooks(model: nn.Module | Engine) -> None:
    """Register ZeRO-3's hooks again, with unchanged module ids. Call it on all ranks.

    It does nothing if the hooks are registered, or without ZeRO-3.

    Args:
        model: A DeepSpeed engine, a model prepared by accelerate, an `Engine` or a plain module.

    Raises:
        ModelError: The model is sharded, and its engine cannot be found.
    """
    if offload := engines.get_parameter_offload(_unwrap_engine(model)):
        hooks.register_hooks(offload)


def remove_hooks(model: nn.Module | Engine) -> None:
    """Remove ZeRO-3's hooks, so that a forward pass neither gathers nor frees parameters. Call it on all ranks.

    It does nothing if the hooks are already removed, or without ZeRO-3.

    Args:
        model: A DeepSpeed engine, a model prepared by accelerate, an `Engine` or a plain module.

    Raises:
        ModelError: The model is sharded, and its engine cannot be found.
    """
    if offload := engines.get_parameter_offload(_unwrap_engine(model)):
        hooks.remove_hooks(offload)


def reset_trace_cache(model: nn.Module | Engine) -> None:
    """Clear ZeRO-3's recorded module order, and wait for in-flight parameters. Call it on all ranks.

    It does nothing without ZeRO-3.

    Args:
        model: A DeepSpeed engine, a model prepared by accelerate, an `Engine` or a plain module.

    Raises:
        ModelError: The model is sharded, and its engine cannot be found.
    """
    if offload := engines.get_parameter_offload(_unwrap_engine(model)):
        trace.reset_traces(offload)


def disable_no_sync(model: nn.Module | Engine) -> None:
    """Make the engine's `no_sync()` a no-op, which is safe at every ZeRO stage. Call it on all ranks.

    Args:
        model: A DeepSpeed engine, a model prepared by accelerate, an `Engine` or a plain module.

    Raises:
        ModelError: The model is sharded, and its engine cannot be found.
    """
    if (engine := engines.get_engine(_unwrap_engine(model))) is not None:
        no_sync.disable_no_sync(engine)


def _list_parameters(model_or_params: object) -> list[Tensor]:
    source = model_or_params.native if isinstance(model_or_params, Engine) else model_or_params
    if isinstance(source, nn.Module):
        return list(engines.unwrap_module(source).parameters())
    params = list(source) if isinstance(source, Iterable) and not isinstance(source, Tensor) else [source]
    for param in params:
        if param is not None and not isinstance(param, Tensor):
            raise ConfigError(f"gather_params takes a model or parameters, not {type(param).__name__}.")
    return [param for param in params if isinstance(param, Tensor)]


@contextmanager
def gather_params(
    model_or_params: nn.Module | Engine | Tensor | Iterable[Tensor | None] | None, *, modifier_rank: int | None = None
) -> Iterator[None]:
    """Gather the full parameters on every rank for the duration of the block. Call it on all ranks.

    Blocks can be nested. Tied parameters and mixed dtypes are supported.

    Args:
        model_or_params: A DeepSpeed engine, a model prepared by accelerate, an `Engine`, a plain module, a parameter
            or an iterable of parameters. None is ignored.
        modifier_rank: The rank whose writes are kept, or None for read-only access. Its values reach all ranks and
            the optimizer if the block exits without an exception.

    Raises:
        ConfigError: `model_or_params` has another type, or `modifier_rank` is out of range.
    """
    if modifier_rank is not None and not 0 <= modifier_rank < collectives.get_world_size():
        raise ConfigError(
            f"modifier_rank is {modifier_rank}, but the ranks are 0 to {collectives.get_world_size() - 1}."
        )
    with gather.gather_parameters(_list_parameters(model_or_params), modifier_rank):
        yield


@contextmanager
def unwrap_for_generation(model: nn.Module | Engine, *, gather: bool = True) -> Iterator[nn.Module]:
    """Prepare a model for `generate`, and restore its state when the block exits. Call it on all ranks.

    Args:
        model: A DeepSpeed engine, a model prepared by accelerate, an `Engine` or a plain module.
        gather: Gather ZeRO-3's weights for the duration of the block. If False, they stay sharded, and all ranks
            must run the same number of forward passes.

    Yields:
        The unwrapped module, in evaluation mode.

    Raises:
        ModelError: The model is sharded, and its engine cannot be found.
    """
    module, offload = engines.unwrap_module(_unwrap_engine(model)), engines.get_parameter_offload(_unwrap_engine(model))
    with ExitStack() as stack:
        for submodule in module.modules():
            stack.callback(setattr, submodule, "training", submodule.training)
        module.eval()
        if offload and gather:
            if hooks.has_registered_hooks(offload):
                hooks.remove_hooks(offload)
                stack.callback(hooks.register_hooks, offload)
            stack.enter_context(gather_params(module))
        elif offload:
            # `generate` may call submodules directly, and those calls must not be recorded in the training trace.
            trace.reset_traces(offload)
            stack.callback(trace.reset_traces, offload)
            stack.enter_context(forward_cleanup.clean_up_on_error(offload))
        yield module


def full_state_dict(model: nn.Module | Engine, *, trainable_only: bool = False) -> dict[str, Tensor] | None:
    """Gather the model's full state dict on rank 0. Call it on all ranks.

    Args:
        model: A DeepSpeed engine, a model prepared by accelerate, an `Engine` or a plain module.
        trainable_only: Include only the parameters that require a gradient.

    Returns:
        On rank 0, the state dict as CPU tensors, in which tied weights stay tied. On the other ranks, None.
    """
    state = engines.unwrap_module(_unwrap_engine(model)).state_dict(keep_vars=True)
    if trainable_only:
        state = {name: value for name, value in state.items() if getattr(value, "requires_grad", False)}
    return full_parameters.gather_to_cpu(state, keep=collectives.get_rank() == 0)
