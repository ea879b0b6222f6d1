"""An import hook that executes DeepSpeed, or one of its modules, inside a context manager."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from contextlib import AbstractContextManager
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class ImportHook:
    """A meta path finder that executes the module `module_name` inside `context_factory()`."""

    def __init__(
        self, context_factory: Callable[[], AbstractContextManager[None]], module_name: str = "deepspeed"
    ) -> None:
        self._context_factory = context_factory
        self._module_name = module_name
        self._is_searching = False

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._module_name or self._is_searching:
            return None
        from importlib.util import find_spec

        self._is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return spec
        # Libraries call `find_spec` without importing DeepSpeed, so the context is entered in the loader.
        execute = spec.loader.exec_module

        def execute_in_context(module: ModuleType) -> None:
            with self._context_factory():
                execute(module)

        spec.loader.exec_module = execute_in_context  # type: ignore[method-assign]
        return spec
