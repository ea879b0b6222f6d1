"""Rendering the public API's docstrings as the Markdown of docs/api.md."""

from __future__ import annotations

import inspect
import pkgutil
import re
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module

from dscompat import objectives

_MODULE_NAMES = (
    "dscompat",
    "dscompat.trainers",
    *(module.name for module in pkgutil.iter_modules(objectives.__path__, "dscompat.objectives.")),
    "dscompat.parameters",
    "dscompat.checkpoints",
)
_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?: {4}.*\n?)+)", re.MULTILINE)


def list_public_objects() -> dict[str, dict[str, object]]:
    """Return the public objects by module and name: `__all__`, or else those that the module defines."""
    objects_by_module = {}
    for module_name in _MODULE_NAMES:
        module = import_module(module_name)
        defined = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module_name]
        names = [name for name in getattr(module, "__all__", defined) if not name.startswith("_")]
        objects_by_module[module_name] = {name: getattr(module, name) for name in names}
    return objects_by_module


def list_parameters(function: object) -> list[inspect.Parameter]:
    """Return the parameters of a function, without `self`, `cls` and annotations."""
    parameters = inspect.signature(function).parameters.values()  # type: ignore[arg-type]
    return [
        parameter.replace(annotation=parameter.empty)
        for parameter in parameters
        if parameter.name not in ("self", "cls")
    ]


def list_members(cls: type) -> dict[str, object]:
    """Return the public methods and properties that `cls` defines, or inherits from a mixin."""
    owners = [cls, *(base for base in cls.__bases__ if base.__name__.endswith("Mixin"))]
    members = {name: getattr(cls, name, None) for owner in owners for name in vars(owner)}
    return {
        name: member
        for name, member in members.items()
        if (not name.startswith("_") or name == "__call__")
        and (callable(member) or isinstance(member, property | cached_property))
    }


def _format_section(match: re.Match[str]) -> str:
    title, body = match.groups()
    if title in ("Returns", "Yields"):
        return f"{title}: {' '.join(body.split())}\n"
    entries = [" ".join(entry.split()).partition(": ") for entry in re.split(r"\n(?= {4}\S)", body)]
    prefix = "Raises " if title == "Raises" else ""
    return "".join(f"- {prefix}`{name}`: {description}\n" for name, _, description in entries)


def _format_entry(level: int, name: str, value: object) -> str:
    function = vars(value).get("__init__") if inspect.isclass(value) else value
    has_signature = callable(function) and not name.endswith(("Config", "Error"))
    signature = f"`{name}{inspect.Signature(list_parameters(function))}`\n\n" if has_signature else ""
    is_documented = inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, property)
    docstring = inspect.cleandoc(value.__doc__ or "") if is_documented else ""
    description = _SECTION.sub(_format_section, docstring).strip()
    return f"{'#' * level} `{name}`\n\n{signature}{description}".strip() + "\n"


def _iter_entries() -> Iterator[str]:
    for module_name, objects in list_public_objects().items():
        yield f"## {module_name}\n\n{inspect.getdoc(import_module(module_name))}\n"
        if module_name == "dscompat.trainers":
            objects = {"Trainer": import_module("dscompat.trainers.trainer").Trainer} | objects
        for name, value in objects.items():
            yield _format_entry(3, name, value)
            if inspect.isclass(value):
                for member_name, member in list_members(value).items():
                    yield _format_entry(4, f"{name}.{member_name}", member)


def render_reference() -> str:
    return "\n".join(_iter_entries())
