"""The checks that import DeepSpeed. They run in a subprocess, which a broken installation may crash."""

from __future__ import annotations

import json
import logging
import subprocess
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypedDict, cast

if TYPE_CHECKING:
    from dscompat.shims.config_keys import ConfigProblem

_TIMEOUT_SECONDS = 300
_RESULT_PREFIX = "dscompat probe: "  # DeepSpeed also writes to stdout


class ProbeResult(TypedDict, total=False):
    """Either `device` and `config_problems`, or `import_error`."""

    device: str
    config_problems: list[ConfigProblem] | None
    import_error: str


def probe_deepspeed(config: dict[str, Any] | None) -> ProbeResult:
    """Import DeepSpeed in a subprocess, and check `config` against it."""
    command = [sys.executable, "-m", __name__]
    try:
        process = subprocess.run(
            command,
            input=json.dumps(config),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return {"import_error": f"the import did not finish in {_TIMEOUT_SECONDS} seconds"}
    if process.returncode:
        return {"import_error": (process.stderr.strip().splitlines() or [f"exit status {process.returncode}"])[-1]}
    return cast("ProbeResult", json.loads(process.stdout.rpartition(_RESULT_PREFIX)[2].splitlines()[0]))


def _print_result() -> None:
    from dscompat.shims import config_keys
    from dscompat.shims.patching import registry

    logging.disable(logging.WARNING)
    config = json.load(sys.stdin)
    device = registry.load_deepspeed().get_accelerator().device_name()
    problems = None
    if config is not None:
        # An untested release may parse its config differently, which is not an import failure.
        with suppress(Exception):
            problems = config_keys.find_config_problems(config)
    print(_RESULT_PREFIX + json.dumps({"device": device, "config_problems": problems}))


if __name__ == "__main__":
    _print_result()
