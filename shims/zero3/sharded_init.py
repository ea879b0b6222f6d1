"""Model construction in which parameters are sharded as they are created."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch import nn

from dscompat.shims.patching.edits import Original, override_attributes, wrap_subclass_hook
from dscompat.shims.patching.registry import load_deepspeed
from dscompat.shims.release import get_installed_version
from dscompat.shims.zero3 import sharded_loading


@contextmanager
def set_transformers_config(config: dict[str, Any]) -> Iterator[None]:
    """Make `config` transformers' active DeepSpeed config inside the context, and restore the previous one on exit.

    `from_pretrained` loads into shards only while an `HfDeepSpeedConfig` is alive.
    """
    from transformers.integrations import deepspeed as integration

    with override_attributes(integration, _hf_deepspeed_config_weak_ref=None):
        hf_config = integration.HfDeepSpeedConfig(config)
        yield
        del hf_config


@contextmanager
def _preserve_class_decorators() -> Iterator[None]:
    """Preserve the decorated `__init__` of classes that are defined inside `zero.Init`.

    On exit, `zero.Init` restores the `__init__` that such a class had before its decorators ran, and transformers
    imports model classes lazily. These classes get an `__init__` that shards only inside this context, and can stay.
    """
    defined_classes: list[Any] = []

    def on_subclass(init_subclass: Original, cls: Any, **options: Any) -> None:
        if "__init__" not in vars(cls):  # the parent's is patched temporarily, so look it up on each call
            cls.__init__ = wraps(cls.__init__)(lambda self, *args, **kwargs: super(cls, self).__init__(*args, **kwargs))
        original_init = cls.__init__
        init_subclass(cls, **options)
        sharding_init = cls.__init__
        cls.__init__ = wraps(original_init)(
            lambda *args, **kwargs: (sharding_init if cls in defined_classes else original_init)(*args, **kwargs)
        )
        defined_classes.append(cls)

    wrap_subclass_hook(nn.Module, on_subclass)
    try:
        yield
    finally:
        while defined_classes:
            cls = defined_classes.pop()
            cls._old_init = cls.__init__


@contextmanager
def configure_model_init(config: dict[str, Any], dtype: torch.dtype) -> Iterator[None]:
    """Construct models in `dtype` inside the context, sharded if `config` specifies stage 3."""
    deepspeed = load_deepspeed()
    with ExitStack() as stack:
        if get_installed_version("transformers") and get_installed_version("accelerate"):
            stack.enter_context(set_transformers_config(config))
            stack.enter_context(sharded_loading.patch_sharded_loading(dtype))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(dtype)
        if config["zero_optimization"]["stage"] == 3:
            init = deepspeed.zero.Init(config_dict_or_path=config)
            stack.enter_context(init)
            # DeepSpeed's tensor constructors would round rotary tables to 16 bits and draw from the device's random
            # generator. Without them a module is built as at any other stage, and then sharded.
            if getattr(init, "patched", True):
                init._remove_tensor_creation_wrappers()
                stack.enter_context(_preserve_class_decorators())
            init.tensor_overrides = []  # with overrides, newer releases cast a layer that has an explicit dtype
        yield
