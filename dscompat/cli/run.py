"""The `dscompat run` command, which applies the repairs in every Python process of a program."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from pathlib import Path

from dscompat._support.safe_text import sanitize_text
from dscompat.shims.patching import options

_SITE_DIRECTORY = str(Path(__file__).parent / "_site")


def is_active() -> bool:
    """Return whether this process was started under `dscompat run`."""
    return _SITE_DIRECTORY in os.environ.get("PYTHONPATH", "").split(os.pathsep)


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dscompat run",
        usage="dscompat run [--check MODE] [--skip-repair ID] -- COMMAND [ARGUMENT ...]",
        description="Runs COMMAND with dscompat.patch() applied in every Python process that it starts, "
        "when that imports DeepSpeed.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--check",
        choices=options.CHECK_MODES,
        help="what a mismatch in the gradient check does; it overrides the program's setting. Default: warn",
    )
    parser.add_argument(
        "--skip-repair", metavar="ID", action="append", default=[], help="leave this fault unrepaired; repeatable"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def main(arguments: list[str]) -> int:
    parser = _create_parser()
    parsed = parser.parse_args(arguments)
    command = parsed.command[1:] if parsed.command[:1] == ["--"] else parsed.command
    if not command:
        parser.error("COMMAND is missing")
    if parsed.check:
        os.environ[options.CHECK_VARIABLE] = parsed.check
    if parsed.skip_repair:
        skipped = options.parse_skipped_repairs(parsed.skip_repair) | options.read_skipped_repairs()
        os.environ[options.SKIP_VARIABLE] = ",".join(sorted(skipped))
    python_path = os.pathsep.join(filter(None, (_SITE_DIRECTORY, os.environ.get("PYTHONPATH"))))
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would inherit that
        signal.signal(signal_number, signal.SIG_DFL)
    try:
        # exec replaces this process, so the command receives signals and sets the exit status directly.
        os.execvpe(command[0], command, {**os.environ, "PYTHONPATH": python_path})
    except OSError as error:
        print(f"dscompat: error: {sanitize_text(command[0])} cannot be run: {error.strerror}.", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
