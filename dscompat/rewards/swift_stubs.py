"""Stubs for importing an ms-swift plugin without ms-swift. Its rewards need only two base classes and a dict."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import NoReturn

from dscompat._support.errors import ConfigError


class Reward:
    """The base class of a plugin's rewards."""

    def __init__(self, args: object = None, **kwargs: object) -> None:
        self.args = args


class _StubMeta(type):
    """The metaclass of stubs for unused parts of ms-swift, such as schedulers.

    A plugin can subclass a stub or register items in it, but cannot call it.
    """

    def __setitem__(cls, name: str, value: object) -> None:
        pass

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        name = cls.__mro__[-2].__name__
        raise ConfigError(f"the plugin uses {name} of ms-swift, which is not installed. Run `pip install ms-swift`.")


_IMPLEMENTED_ATTRIBUTES = {
    "ORM": Reward,
    "AsyncORM": Reward,
    "orms": {},
    "get_logger": lambda *_, **__: logging.getLogger("swift"),
}


@cache
def _get_stub_attribute(name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(name)
    return _IMPLEMENTED_ATTRIBUTES[name] if name in _IMPLEMENTED_ATTRIBUTES else _StubMeta(name, (), {})


class _StubFinder(MetaPathFinder, Loader):
    """The finder and loader of `swift` and all its submodules."""

    def find_spec(self, name: str, path: object = None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == "swift" else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _get_stub_attribute


@contextmanager
def enable_swift_imports() -> Iterator[None]:
    """Resolve imports of `swift` to stubs inside the context, unless ms-swift is installed."""
    if find_spec("swift"):
        yield
        return
    finder = _StubFinder()
    sys.meta_path.append(finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in [name for name in sys.modules if name.partition(".")[0] == "swift"]:
            del sys.modules[name]
