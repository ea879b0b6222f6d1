"""Propagation of `dscompat run` to the nodes that the `deepspeed` launcher starts from a hostfile."""

from __future__ import annotations

import os
import shlex
import sys
from typing import Any

from dscompat.shims.patching.edits import Original, PatchSet
from dscompat.shims.patching.options import CHECK_VARIABLE, SKIP_VARIABLE

_MISSING_SITE_MESSAGE = (
    "dscompat: error: $(hostname) has no {}, so it would run without the repairs. Install dscompat there too."
)


def patch_multinode_launcher(site_directory: str) -> None:
    """Patch the multi-node launcher so that every node loads `sitecustomize` from `site_directory`.

    The launcher exports PYTHONPATH, which contains `site_directory`, but .deepspeed_env may replace that variable.
    """
    from deepspeed.launcher.multinode_runner import MultiNodeRunner, PDSHRunner

    edits = PatchSet()

    @edits.wrap(MultiNodeRunner, "add_export")
    def add_export(original: Original, self: MultiNodeRunner, key: str, value: str) -> None:
        if key.strip() == "PYTHONPATH" and site_directory not in value:
            value = site_directory + os.pathsep + value.strip().strip("\"'")
        original(self, key, value)
        # Ranks that disagree about the gradient check would deadlock in its collectives.
        for name in {CHECK_VARIABLE, SKIP_VARIABLE} & os.environ.keys():
            original(self, name, os.environ[name])

    @edits.wrap(PDSHRunner, "get_cmd")
    def get_cmd(original: Original, self: PDSHRunner, *args: Any, **kwargs: Any) -> tuple[object, ...]:
        # Python silently ignores a PYTHONPATH entry that does not exist on a node.
        command, *other_results = original(self, *args, **kwargs)
        message = _MISSING_SITE_MESSAGE.format(site_directory)
        check_command = f'test -d {shlex.quote(site_directory)} || {{ echo "{message}" >&2; exit 1; }};'
        command.insert(command.index(sys.executable), check_command)
        return command, *other_results
