"""Repairs to the constructors that `zero.Init` leaves on subclasses of `nn.Module`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from deepspeed.runtime.zero.partition_parameters import InsertPostInitMethodToModuleSubClasses as Init
from deepspeed.runtime.zero.partition_parameters import get_all_subclasses
from torch import nn

from dscompat.shims.patching.edits import Original, PatchSet, wrap_subclass_hook


@contextmanager
def _preserve_inheritance(classes: Iterable[type[nn.Module]]) -> Iterator[None]:
    """Remove any `__init__` that the block adds to a class in `classes` that had only an inherited one."""
    inheriting_classes = [cls for cls in classes if "__init__" not in vars(cls)]
    yield
    for cls in inheriting_classes:
        if "__init__" in vars(cls):
            del cls.__init__


def keep_inherited_constructors(edits: PatchSet) -> None:
    """Keep each class's `__init__` inherited across `zero.Init`.

    Up to 0.17.5 a class that inherits it is left with a copy of the wrong one: up to 0.15.0 the parent's, still wrapped
    to shard, and in later releases the nearest module's, which skips a mixin.
    """

    def init_subclass(original: Original, cls: type[nn.Module], **options: Any) -> None:
        with _preserve_inheritance([cls]):
            original(cls, **options)

    @edits.wrap(Init, "patch_init_and_builtins")
    def patch_constructors(original: Original, self: Init) -> None:
        with _preserve_inheritance(get_all_subclasses(nn.Module)):
            original(self)
        wrap_subclass_hook(nn.Module, init_subclass)

    @edits.wrap(Init, "unpatch_init_and_builtins")
    def unpatch_constructors(original: Original, self: Init) -> None:
        with _preserve_inheritance(get_all_subclasses(nn.Module)):
            original(self)
