"""The entry point of `dscompat doctor`."""

from __future__ import annotations

import argparse
import json
import os
import sys

from dscompat._support.safe_text import remove_secrets, sanitize_text
from dscompat.cli.doctor import configs, exit_status, formatting, inspection, log_analysis, summary, verify
from dscompat.cli.doctor.report import Report

_LARGE_LOG_BYTES = 20 * 2**20  # takes a few seconds to read


def _print_progress(activity: str) -> None:
    # Write to stderr, so that stdout starts with the verdict or is all JSON.
    print(f"dscompat: {sanitize_text(activity)} ...", file=sys.stderr, flush=True)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="dscompat doctor",
        description="Reports which faults of the installed DeepSpeed your jobs are exposed to, and which are repaired "
        "under `dscompat run`.",
        epilog="Exits with 1 if DeepSpeed is missing or fails to import, the config is invalid or triggers a fault "
        "that has no repair, a repaired case is incorrect, or --fail-on finds a fault.",
    )
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="check this DeepSpeed config, preset or accelerate YAML, and list only its faults",
    )
    parser.add_argument(
        "--fail-on",
        choices=exit_status.FAILING_EFFECTS,
        help="exit with 1 if the job can trigger a silent fault, or with `crash` also one that stops it. "
        "Under `dscompat run` the repaired faults do not count",
    )
    parser.add_argument("--verify", action="store_true", help="train tiny models here, and compare with plain PyTorch")
    parser.add_argument(
        "--log",
        metavar="FILE",
        type=os.path.expanduser,
        help="find and explain the fatal error in a log; - is standard input",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    flags = parser.parse_args(arguments)
    config = None if flags.config is None else configs.read_config(flags.config)
    if flags.log and os.path.isfile(flags.log) and os.path.getsize(flags.log) > _LARGE_LOG_BYTES:
        _print_progress(f"reading {flags.log}")
    report: Report = {} if flags.log is None else log_analysis.analyze_log(flags.log)
    if flags.log is None or flags.config or flags.verify or flags.fail_on:
        _print_progress("importing DeepSpeed, which takes some seconds")
        report |= inspection.inspect_installation(flags.config, config)
    if flags.verify and report["device"]:
        _print_progress("training tiny models with and without the repairs, which takes a few minutes")
        report["verify"] = verify.run_verification()
    verdict = summary.build_verdict(report)
    if flags.fail_on and (failing_ids := exit_status.list_failing_faults(report, flags.fail_on)):
        verdict.append(f"--fail-on {flags.fail_on} FAILS for: {', '.join(failing_ids)}.")
    report = {"verdict": verdict, **report, "safe": exit_status.is_safe(report)}
    if flags.json:
        print(json.dumps(remove_secrets(report), indent=2))  # JSON escapes control characters
    else:
        print(sanitize_text("\n".join(formatting.format_report(report))))
    return exit_status.get_exit_status(report, flags.fail_on)
