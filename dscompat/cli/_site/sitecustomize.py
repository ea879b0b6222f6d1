"""The start-up hook of `dscompat run`, which loads nothing from dscompat until the program imports DeepSpeed.

The program's environment may contain another version of dscompat, so the repairs need only the public `patch()`.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

_SITE_DIRECTORY = os.path.dirname(os.path.abspath(__file__))
_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(_SITE_DIRECTORY))


def _load_module(spec: ModuleSpec | None) -> None:
    from importlib.util import module_from_spec

    if spec is not None and spec.loader is not None:
        sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


def _execute_with_repairs(module: ModuleType) -> None:
    """Execute `module`, the new and still empty `deepspeed` package, through the import hook of `dscompat.patch()`."""
    from contextlib import suppress
    from importlib.util import find_spec, spec_from_file_location

    if _finder in sys.meta_path:
        sys.meta_path.remove(_finder)
    if "dscompat" not in sys.modules and not find_spec("dscompat"):  # the program runs in another environment
        _load_module(spec_from_file_location("dscompat", os.path.join(_PACKAGE_DIRECTORY, "__init__.py")))

    # `patch()` installs its import hook only if DeepSpeed is not in `sys.modules`.
    sys.modules.pop("deepspeed", None)
    try:
        import dscompat

        dscompat.patch()
        spec = find_spec("deepspeed")
    finally:
        sys.modules["deepspeed"] = module
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(module)

    with suppress(ImportError):  # another version of dscompat may lack this optional, private function
        from dscompat.shims.patching.launcher import patch_multinode_launcher

        patch_multinode_launcher(_SITE_DIRECTORY)


class _DeepSpeedFinder:
    """A meta path finder that defers to the loader, because libraries call `find_spec` without importing DeepSpeed."""

    _is_searching = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != "deepspeed" or self._is_searching:
            return None
        from importlib.util import find_spec

        self._is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = _execute_with_repairs  # type: ignore[method-assign]
        return spec


_finder = _DeepSpeedFinder()
sys.meta_path.insert(0, _finder)
# Run the user's sitecustomize, which this file shadows.
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _SITE_DIRECTORY]
_load_module(PathFinder.find_spec("sitecustomize"))
