"""Loading of user code from `file.py:name` or an import path, and description of its exceptions."""

from __future__ import annotations

import os
import pkgutil
import sys
import traceback
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from dscompat._support.errors import ConfigError


def describe_error(error: BaseException) -> str:
    """Format the type and message of `error`, with the file and line that raised it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"


@cache
def _import_file(path: Path, modification_time: float) -> ModuleType:
    spec = spec_from_file_location(f"_reward_{path.stem}", path)
    assert spec is not None
    module = module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.append(str(path.parent))  # for imports of sibling modules
    try:
        # An import would write __pycache__ into the user's directory.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except Exception as error:  # user code can raise anything
        raise ConfigError(f"{path} cannot be loaded: {describe_error(error)}") from None
    return module


def is_import_path(name: str) -> bool:
    """Return whether `name`, such as my_lib.rewards.exact, starts with a module that can be imported.

    The module may be installed, or in the working directory.
    """
    module, *rest = name.split(".")
    if not rest or not all(part.isidentifier() for part in (module, *rest)):
        return False
    return bool(PathFinder.find_spec(module, [os.getcwd()]) or find_spec(module))


def import_object(name: str) -> object:
    """Import the object at the dotted path `name`, searching the working directory too."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:  # user code can raise anything
        raise ConfigError(f"{name} cannot be imported: {type(error).__name__}: {error}") from None


def load_object(location: str, role: str) -> tuple[Any, Path]:
    """Load `location`, which has the form `file.py:name`. `role` names the object in error messages.

    Return the object, or None if the file does not define it, and the file's path. A file is executed once per
    modification time.
    """
    file, _, name = location.rpartition(":")
    if not file.endswith(".py"):
        raise ConfigError(f"The {role} {location} must have the form file.py:name.")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise ConfigError(f"The {role} {location}: {file} does not exist.")
    return getattr(_import_file(path, path.stat().st_mtime), name, None), path
