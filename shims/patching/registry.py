"""The registry that keeps DeepSpeed's classes patched while at least one holder requests the repairs."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

from dscompat._support.errors import DeepSpeedError
from dscompat.shims.faults.table import get_installed_faults
from dscompat.shims.patching.edits import PatchSet
from dscompat.shims.patching.import_hook import ImportHook
from dscompat.shims.patching.options import CheckMode, read_skipped_repairs, resolve_check_mode
from dscompat.shims.probes import check_release
from dscompat.shims.release import get_installed_version


@dataclass(frozen=True)
class RepairRequest:
    """The options of one caller of `acquire_repairs`."""

    skipped: frozenset[str] = frozenset()
    check: CheckMode | None = None


_requests: dict[object, RepairRequest] = {}
_edits: PatchSet | None = None
_is_importing = False
_applied_skip_ids: frozenset[str] = frozenset()
_ENGINE_HOLDER = "engines"


def get_skipped_repairs() -> frozenset[str]:
    """Return the ids of the faults whose repair the command line or any holder has disabled."""
    return read_skipped_repairs().union(*(request.skipped for request in _requests.values()))


def _get_check_mode() -> CheckMode:
    requested = [request.check for request in _requests.values() if request.check]
    return resolve_check_mode(requested[-1] if requested else "warn")


def _apply_repairs(fault_ids: Collection[str] | None = None, check: CheckMode | None = None) -> PatchSet:
    global _applied_skip_ids
    check_release()
    _applied_skip_ids = get_skipped_repairs()
    faults = [fault for fault in get_installed_faults() if fault.id not in _applied_skip_ids]
    fixes = [
        fault.repair_function
        for fault in faults
        if fault.repair_function and (fault_ids is None or fault.id in fault_ids)
    ]
    edits = PatchSet()
    try:
        for fix in dict.fromkeys(fixes):
            module, function = fix.rsplit(".", 1)
            getattr(import_module(f"dscompat.shims.repairs.{module}"), function)(edits)
        if check != "off":
            import_module("dscompat.shims.check.hooks").install_hooks(edits, lambda: check or _get_check_mode())
    except BaseException:
        edits.undo()
        raise
    return edits


@contextmanager
def patch_import() -> Iterator[None]:
    """Apply the import repairs around DeepSpeed's first import, and the requested repairs after it."""
    from dscompat.shims.patching.import_repairs import repair_import

    global _is_importing
    if _is_importing:  # under `dscompat run`, a program that has called `patch()` passes through the hook twice
        yield
        return
    _is_importing = True
    try:
        with repair_import():
            yield
    finally:
        _is_importing = False
    _import_hook.remove()
    _sync_repairs()


_import_hook = ImportHook(patch_import)


def _sync_repairs() -> None:
    """Apply or revert the repairs to match `_requests`. Before DeepSpeed is imported, only update the import hook."""
    global _edits
    if "deepspeed" not in sys.modules:
        (_import_hook.install if _requests else _import_hook.remove)()
        return
    if _edits is not None and (not _requests or _applied_skip_ids != get_skipped_repairs()):
        _edits.undo()
        _edits = None
    if _requests and _edits is None:
        _edits = _apply_repairs()


def acquire_repairs(holder: object, request: RepairRequest = RepairRequest()) -> None:
    """Apply the repairs for `holder` until `release_repairs`: immediately, or when DeepSpeed is imported."""
    _requests[holder] = request
    try:
        _sync_repairs()
    except BaseException:
        del _requests[holder]
        raise


def repair_next_import() -> None:
    """Repair DeepSpeed's import when it happens, so that other libraries can import it.

    For example, accelerate imports DeepSpeed in every `save_pretrained`, and old releases fail to import with newer
    Python, torch or numpy. This function does not import DeepSpeed, and has no effect if it is already imported.
    """
    if "deepspeed" not in sys.modules:
        _import_hook.install()


def release_repairs(holder: object) -> None:
    """Remove the request of `holder`, and revert the repairs if no request remains."""
    _requests.pop(holder, None)
    _sync_repairs()


def load_deepspeed() -> ModuleType:
    """Import DeepSpeed and keep it repaired for the rest of the process.

    The repairs are never released, because the results of an `Engine` must not depend on another caller's `undo()`.
    """
    if get_installed_version() is None:
        raise DeepSpeedError("DeepSpeed is not installed. Run `pip install deepspeed`.")
    if _ENGINE_HOLDER not in _requests or _edits is None:
        acquire_repairs(_ENGINE_HOLDER)
    return import_module("deepspeed")


@contextmanager
def restrict_repairs(fault_ids: Collection[str], check: CheckMode = "off") -> Iterator[None]:
    """Apply only the repairs of `fault_ids` inside the context, to test the effect of a repair."""
    global _edits
    load_deepspeed()
    assert _edits is not None
    _edits.undo()
    _edits = _apply_repairs(fault_ids, check)
    try:
        yield
    finally:
        _edits.undo()
        _edits = _apply_repairs()
