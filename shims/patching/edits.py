"""Reversible monkey patches of third-party classes and modules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dscompat._support.errors import DeepSpeedError
from dscompat.shims.release import get_installed_version

Original = Callable[..., Any]
_MISSING = object()


class PatchSet:
    """A set of monkey patches that are reverted together."""

    def __init__(self) -> None:
        self._assignments: list[tuple[object, str, object, object]] = []
        self._is_active = True
        self._cleanups: list[Callable[[], None]] = []

    def set(self, owner: object, name: str, value: object) -> None:
        """Set the attribute `name` of `owner` to `value` until `undo` is called."""
        self._assignments.append((owner, name, vars(owner).get(name, _MISSING), value))
        setattr(owner, name, value)

    def wrap(self, owner: object, name: str) -> Callable[[Original], Original]:
        """Return a decorator that routes calls of `owner.name` to a function, with the original as first argument."""
        original = getattr(owner, name, None)
        if original is None:
            raise DeepSpeedError(
                f"DeepSpeed {get_installed_version()} has no {getattr(owner, '__name__', owner)}.{name}, "
                "which a repair needs. "
                "Install a release from PyPI that `dscompat doctor` lists as tested."
            )

        def install(replacement: Original) -> Original:
            @functools.wraps(original)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return replacement(original, *args, **kwargs) if self._is_active else original(*args, **kwargs)

            self.set(owner, name, wrapper)
            return replacement

        return install

    def on_undo(self, cleanup: Callable[[], None]) -> None:
        """Register `cleanup` to run when the patches are reverted."""
        self._cleanups.append(cleanup)

    def undo(self) -> None:
        """Run the cleanup callbacks and restore the attributes, in reverse order."""
        # A wrapper that other code has since wrapped stays installed, and only forwards calls to the original.
        self._is_active = False
        while self._cleanups:
            self._cleanups.pop()()
        while self._assignments:
            owner, name, previous, patched = self._assignments.pop()
            if vars(owner).get(name) is not patched:
                continue
            if previous is _MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, previous)


def wrap_subclass_hook(base: Any, replacement: Original) -> None:
    """Route new subclasses of `base` to `replacement`, with `zero.Init`'s `__init_subclass__` as first argument.

    This needs no undo, because `zero.Init` restores torch's hook on exit.
    """
    init_subclass = vars(base)["__init_subclass__"].__func__
    base.__init_subclass__ = classmethod(lambda cls, **options: replacement(init_subclass, cls, **options))


@contextmanager
def override_attributes(owner: object, **values: object) -> Iterator[None]:
    """Set the attributes `values` on `owner` for the duration of the context."""
    state = vars(owner)
    previous = {name: state.get(name, _MISSING) for name in values}
    state.update(values)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is _MISSING:
                state.pop(name, None)
            else:
                state[name] = value
