"""The command-line entry point."""

from __future__ import annotations

import io
import os
import sys
from importlib import import_module

from dscompat import __version__
from dscompat._adapter.patch import repair_next_import
from dscompat._support.errors import CompatError

_COMMAND_MODULES = {"train": ".train.command", "export": ".export", "run": ".run", "doctor": ".doctor.command"}
_USAGE = """usage: dscompat COMMAND ...

  train [CONFIG.yaml] [--key value ...]   train; reads LLaMA-Factory's, ms-swift's and TRL's settings too
  export CHECKPOINT OUT [--merge]         write a checkpoint as a model or an adapter for from_pretrained
  run [--check MODE] -- COMMAND ...       run any program with DeepSpeed's faults repaired and its gradients checked
  doctor [--config F] [--fail-on silent|crash] [--verify] [--log F] [--json]
                                          report whether the installed DeepSpeed is safe

`dscompat COMMAND --help` has the details."""


def main() -> int:
    """Import and run only the command that `sys.argv` names, and return its exit status."""
    arguments = sys.argv[1:]
    if arguments and arguments[0].startswith("--local_rank="):  # added by the `deepspeed` launcher
        del arguments[0]
    command = arguments[0] if arguments else ""
    if command == "--version":
        print(f"dscompat {__version__}")
        return 0
    if command not in _COMMAND_MODULES:
        is_help_request = command in ("-h", "--help")
        print(_USAGE, file=sys.stdout if is_help_request else sys.stderr)
        return 0 if is_help_request else 2
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may not encode dataset rows
    repair_next_import()
    try:
        return int(import_module(_COMMAND_MODULES[command], __package__).main(arguments[1:]))
    except CompatError as error:
        print(f"dscompat: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # for example, stdout is piped to `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
