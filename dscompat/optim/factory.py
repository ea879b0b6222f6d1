"""The construction of the optimizer and the learning-rate scheduler, from settings or user-provided objects."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from transformers import get_scheduler

from dscompat._support.errors import ConfigError
from dscompat._support.log import logger
from dscompat._support.safe_text import get_first_line
from dscompat.config.common import ADAM_SETTINGS, Settings
from dscompat.config.compat import optimizer_names
from dscompat.config.compat.transformers_keys import FULL_MATRIX_REASON
from dscompat.models.loading import model_class
from dscompat.models.loading.source import ModelSource
from dscompat.models.tuning import multimodal_components
from dscompat.models.wrapper import ModelWrapper
from dscompat.optim import shardable
from dscompat.parameters import get_full_shape

if TYPE_CHECKING:
    from torch.optim.lr_scheduler import LRScheduler

_LEARNING_RATE_SETTINGS = ("loraplus_lr_ratio", "vit_lr", "aligner_lr")
_SCHEDULER_SETTINGS = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio")


class CustomOptimizer(NamedTuple):
    """A trainer's `optimizers` and `optimizer_cls_and_kwargs` arguments."""

    optimizer: Optimizer | None = None
    scheduler: LRScheduler | None = None
    class_and_arguments: tuple[type, dict[str, Any]] | None = None


def _get_optimizer_factory(args: Settings) -> Callable[..., Optimizer]:
    betas = (args.adam_beta1, args.adam_beta2)
    fused = True if torch.__version__ >= "2.4" else None  # torch 2.4 added the fused CPU kernel
    factories: dict[str, Callable[..., Optimizer]] = {
        "adamw": partial(torch.optim.AdamW, betas=betas, eps=args.adam_epsilon, fused=fused),
        "sgd": torch.optim.SGD,
        "adagrad": shardable.Adagrad,
        "rmsprop": torch.optim.RMSprop,
        "lion": partial(shardable.Lion, betas=betas),
        "ademamix": partial(shardable.AdEMAMix, betas=betas, eps=args.adam_epsilon),
    }
    options = {"lr": args.learning_rate} | optimizer_names.parse_optimizer_args(args.optim_args)
    return partial(factories[optimizer_names.get_optimizer_type(args.optim)], **options)


def _run_trial_steps(create_optimizer: Callable[..., Optimizer], split: Callable[[Tensor], Sequence[Tensor]]) -> Tensor:
    """Return the flattened weights after three steps on a random matrix that `split` divides into parameters."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    initial, *gradients = torch.randn(4, 64, 128, generator=torch.Generator().manual_seed(0)).to(device)
    params = [shard.clone().requires_grad_() for shard in split(initial)]
    optimizer = create_optimizer([{"params": params, "lr": 0.1}])
    for gradient in gradients:
        for param, shard in zip(params, split(gradient), strict=True):
            param.grad = shard.clone()
        optimizer.step()
    for key, value in optimizer.state[params[0]].items():
        if isinstance(value, Tensor) and value.numel() > 1 and value.shape != params[0].shape:
            raise ValueError(
                f"its state '{key}' has shape {tuple(value.shape)}; expected one value per parameter element"
            )
    return torch.cat([param.detach().flatten() for param in params])


def _check_shardable(create_optimizer: Callable[..., Optimizer], name: str) -> None:
    """Raise unless stepping flat shards, as ZeRO does, gives the same result as stepping the full matrix."""
    try:
        unsharded = _run_trial_steps(create_optimizer, lambda matrix: [matrix])
        sharded = _run_trial_steps(create_optimizer, lambda matrix: matrix.flatten().split(5000))
    except Exception as error:  # a user-provided class or argument can raise anything
        raise ConfigError(f"{name} cannot step ZeRO's flat parameter shards: {get_first_line(error)}") from None
    if not torch.allclose(unsharded, sharded, atol=1e-5):
        raise ConfigError(f"{name} is not supported, because {FULL_MATRIX_REASON}.")


def check_optimizer(args: Settings, custom: CustomOptimizer, policy: ModelSource, *, has_new_adapter: bool) -> None:
    """Validate the optimizer settings and `custom`, and warn about unused settings. Call before any model loads."""
    unused: tuple[str, ...] = ("optim", "optim_args", *ADAM_SETTINGS)
    if custom.optimizer is not None:
        if policy.module is None or has_new_adapter or custom.class_and_arguments:
            raise ConfigError(
                "An optimizer in 'optimizers' requires 'model' to be a loaded model with any adapter "
                "already attached. Pass only optimizer_cls_and_kwargs, and the trainer builds the "
                "optimizer."
            )
        optimizer_class = type(custom.optimizer)
        parameters = inspect.signature(optimizer_class).parameters
        options = {key: value for key, value in custom.optimizer.defaults.items() if key in parameters}
        unused += ("learning_rate", "weight_decay", *_LEARNING_RATE_SETTINGS)
    elif custom.scheduler is not None:
        raise ConfigError("'optimizers' has a scheduler, but not the optimizer that it belongs to.")
    elif custom.class_and_arguments:
        optimizer_class, options = custom.class_and_arguments
    else:
        if args.optim_args:
            _check_shardable(_get_optimizer_factory(args), f"{args.optim} with optim_args={args.optim_args!r}")
        return

    if issubclass(optimizer_class, torch.optim.Adagrad):
        raise ConfigError("DeepSpeed drops the parameter groups of torch's Adagrad. Set optim: adagrad.")
    _check_shardable(partial(optimizer_class, **options), optimizer_class.__name__)
    for notice in args._describe_unused(
        *unused, *(_SCHEDULER_SETTINGS if custom.scheduler else ()), because="a custom optimizer is passed"
    ):
        logger.warning(notice)


def _get_learning_rate_overrides(wrapper: ModelWrapper, args: Settings, source: ModelSource) -> dict[Tensor, float]:
    """Return the learning rate of each parameter that does not use `learning_rate`."""
    rates: dict[Tensor, float] = {}
    trained = {name: param for name, param in wrapper.core.named_parameters() if param.requires_grad}
    if args.loraplus_lr_ratio is not None:
        if not any(".lora_" in name for name in trained):
            raise ConfigError("'loraplus_lr_ratio' is set, but no LoRA adapter is trained. Set lora_rank.")
        for name, param in trained.items():
            if ".lora_embedding_B." in name:
                rates[param] = args.loraplus_lr_embedding
            elif ".lora_B." in name or len(get_full_shape(param)) == 1:
                rates[param] = args.learning_rate * args.loraplus_lr_ratio

    for key, component in (("vit_lr", "vision_tower"), ("aligner_lr", "multi_modal_projector")):
        if (rate := getattr(args, key)) is None:
            continue
        prefixes = (
            multimodal_components.list_component_names(wrapper.core, component)
            if model_class.is_image_text_source(source)
            else []
        )
        component_params = [
            param
            for name, param in trained.items()
            if any(multimodal_components.is_descendant(name, prefix) for prefix in prefixes)
        ]
        rates |= dict.fromkeys(component_params, rate)
        if not component_params:
            logger.warning(f"'{key}' has no effect, because no {component.replace('_', ' ')} is trained.")
    return rates


def _build_parameter_groups(wrapper: ModelWrapper, args: Settings, source: ModelSource) -> list[dict[str, Any]]:
    """Group by learning rate and weight decay.

    Biases and norms do not decay, as in transformers. The first group's rate is logged.
    """
    rates = _get_learning_rate_overrides(wrapper, args, source)
    decays: dict[Tensor, bool] = {}
    for module in wrapper.modules():
        is_norm = "norm" in type(module).__name__.lower()
        for name, param in module.named_parameters(recurse=False):
            if param.requires_grad:
                decays[param] = name != "bias" and not is_norm
    params_by_group = defaultdict(list)
    for weight, decay in decays.items():
        params_by_group[rates.get(weight, -1), not decay].append(weight)
    return [
        {"params": params, "weight_decay": 0.0 if is_exempt else args.weight_decay}
        | ({"lr": rate} if rate >= 0 else {})
        for (rate, is_exempt), params in sorted(params_by_group.items(), key=lambda item: item[0])
    ]


def build_optimizer(wrapper: ModelWrapper, args: Settings, custom: CustomOptimizer, source: ModelSource) -> Optimizer:
    """Return the optimizer for the trainable parameters of `wrapper`.

    An optimizer instance in `custom` receives the value head's parameters, and the model parameters that it does not
    contain are frozen.
    """
    if custom.optimizer is not None:
        optimized_params = {param for group in custom.optimizer.param_groups for param in group["params"]}
        if wrapper.v_head is not None:
            custom.optimizer.param_groups[0]["params"] += wrapper.v_head.parameters()
        for param in set(wrapper.model.parameters()) - optimized_params:
            param.requires_grad_(False)
        return custom.optimizer

    groups = _build_parameter_groups(wrapper, args, source)
    if not groups:
        raise ConfigError("The model has no trainable parameters. Load an adapter with is_trainable=True.")
    if custom.class_and_arguments is None:
        return _get_optimizer_factory(args)(groups)
    optimizer_class, options = custom.class_and_arguments
    optimizer: Optimizer = optimizer_class(groups, **{"lr": args.learning_rate} | options)
    return optimizer


def build_scheduler_factory(args: Settings, update_count: int, warmup_steps: int) -> Callable[[Optimizer], LRScheduler]:
    """Validate the scheduler settings, and return a function that builds the scheduler for an optimizer."""

    def build_scheduler(optimizer: Optimizer) -> LRScheduler:
        try:
            return get_scheduler(
                args.lr_scheduler_type, optimizer, warmup_steps, update_count, args.lr_scheduler_kwargs
            )
        except (TypeError, ValueError) as error:
            raise ConfigError(f"'lr_scheduler_kwargs' is invalid for {args.lr_scheduler_type}: {error}") from None

    build_scheduler(torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate or 1))  # fails before any model loads
    return build_scheduler
