"""Repairs that DeepSpeed's import needs with newer Python, torch and numpy, or without the CUDA toolkit."""

from __future__ import annotations

import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from dscompat.shims.faults.table import get_installed_faults
from dscompat.shims.patching.edits import Original, PatchSet, override_attributes
from dscompat.shims.patching.import_hook import ImportHook

INTEL_MODULES = ("intel_extension_for_pytorch", "oneccl_bindings_for_pytorch")
_TORCHSCRIPT_MODULES = ("moe.sharded_moe", "runtime.zero.mics_utils", "sequence.fpdt_layer")
_METACLASSES = {
    "inference.v2.model_implementations.parameter_base": "ParameterMetaclass",
    "inference.v2.model_implementations.layer_container_base": "LayerMetaclass",
}


def _provide_attributes(module_name: str, **attributes: object) -> AbstractContextManager[None]:
    """Add the missing `attributes` temporarily, so that other libraries still detect the module's true version."""
    module = import_module(module_name)
    return override_attributes(
        module, **{name: value for name, value in attributes.items() if name not in vars(module)}
    )


def _hook_submodule(name: str, context_factory: Callable[[], AbstractContextManager[None]]) -> None:
    """Execute `deepspeed.<name>` inside `context_factory()`, even if it is imported after DeepSpeed."""

    @contextmanager
    def run_once() -> Iterator[None]:
        hook.remove()
        with context_factory():
            yield

    hook = ImportHook(run_once, f"deepspeed.{name}")
    hook.install()


def _provide_removed_names(stack: ExitStack) -> None:
    """Provide the names that releases up to 0.14.3 import, and that torch 2.3 and numpy 2 removed."""
    stack.enter_context(_provide_attributes("numpy", BUFSIZE=8192))
    stack.enter_context(
        _provide_attributes(
            "torch.distributed.elastic.agent.server.api",
            log=logging.getLogger("torch.distributed.elastic"),
            _get_socket_with_port=partial(socket.create_server, ("localhost", 0)),
        )
    )


def _select_cpu_accelerator(stack: ExitStack) -> None:
    """Select the CPU accelerator on a machine without a GPU, and stub Intel's extensions during the import.

    0.14.0 selects CUDA if those extensions are missing. Its CPU accelerator imports them but does not use them.
    """
    import torch

    accelerator = os.environ.get("DS_ACCELERATOR")
    if accelerator == "cpu" or (accelerator is None and not torch.cuda.is_available() and not find_spec("torch_npu")):
        os.environ["DS_ACCELERATOR"] = "cpu"
        for name in INTEL_MODULES:
            if not find_spec(name):
                sys.modules[name] = ModuleType(name)
                stack.callback(sys.modules.pop, name, None)


def _skip_torchscript() -> AbstractContextManager[None]:
    """Provide `torch.jit.script` as a no-op.

    Up to 0.18.5 DeepSpeed decorates some tensor functions with it. They are valid Python without it.
    """
    return _provide_attributes("torch.jit", script=lambda function: function)


@contextmanager
def _evaluate_annotations(module_name: str, metaclass_name: str) -> Iterator[None]:
    """Evaluate class annotations eagerly for the metaclass `metaclass_name`.

    Up to 0.18.5 two metaclasses read `__annotations__` from the class namespace, where Python 3.14 stores a function.
    """
    yield
    annotationlib = import_module("annotationlib")

    @PatchSet().wrap(getattr(sys.modules[f"deepspeed.{module_name}"], metaclass_name), "__new__")
    def create_class(
        original: Original, metaclass: type, name: str, bases: tuple[type, ...], namespace: dict[str, object]
    ) -> object:
        if annotate := annotationlib.get_annotate_from_class_namespace(namespace):
            namespace["__annotations__"] = annotate(annotationlib.Format.VALUE)
        return original(metaclass, name, bases, namespace)


@contextmanager
def _tolerate_missing_toolkit() -> Iterator[None]:
    """Report ops as incompatible if the CUDA toolkit is missing.

    From 0.14.1 to 0.19.4 the import calls `is_compatible` of every op, which runs `nvcc`, only to fill a report.
    """
    yield

    def is_compatible(original: Original, *args: Any, **kwargs: Any) -> object:
        try:
            return original(*args, **kwargs)
        except (import_module("deepspeed.ops.op_builder.builder").MissingCUDAException, FileNotFoundError):
            return False

    for builder in sys.modules["deepspeed.ops.op_builder.all_ops"].ALL_OPS.values():
        PatchSet().wrap(builder, "is_compatible")(is_compatible)


@contextmanager
def repair_import() -> Iterator[None]:
    """Apply, around DeepSpeed's first import, the repairs of the faults that have no `fix` in the table."""
    fault_ids = {fault.id for fault in get_installed_faults()}
    with ExitStack() as stack:
        if "import-removed-names" in fault_ids:
            _provide_removed_names(stack)
        if "cpu-needs-intel" in fault_ids:
            _select_cpu_accelerator(stack)
        if "import-torchscript" in fault_ids:
            for name in _TORCHSCRIPT_MODULES:
                _hook_submodule(name, _skip_torchscript)
        if "import-deferred-annotations" in fault_ids:
            for name, metaclass_name in _METACLASSES.items():
                _hook_submodule(name, partial(_evaluate_annotations, name, metaclass_name))
        if "import-needs-toolkit" in fault_ids:
            _hook_submodule("ops.op_builder.all_ops", _tolerate_missing_toolkit)
        yield
