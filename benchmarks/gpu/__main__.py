from __future__ import annotations

import argparse
import json
import os
import tempfile
import time
from datetime import date
from pathlib import Path
from typing import Any

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import pytest
import torch
from datasets import Dataset

from benchmarks import harness
from benchmarks.gpu import checks, results, workload
from benchmarks.versus_trl import dscompat_runner, trl_runner
from benchmarks.versus_trl.case import GENERATION_COUNT, Case
from benchmarks.versus_trl.meter import Measurement
from dscompat.trainers.reporting.run_settings import get_versions
from tests import ranks

METHODS = ("dpo", "kto", "grpo")
_STEP_COUNT = 4  # the first warms up
_CHECK_TIME_FRACTION = 0.6  # of --seconds


def _summarize_measurement(measurement: Measurement) -> dict[str, Any]:
    return {"seconds": measurement.get_mean("seconds"), "peak_mib": measurement.peak_mib, "losses": measurement.losses}


def _compare_method(
    method: str, selected_workload: workload.Workload, directory: Path, deadline: float
) -> dict[str, Any]:
    model = {
        "model": str(directory / "model"),
        "hidden_size": selected_workload.sizes["hidden_size"],
        "bf16": selected_workload.bf16,
    }
    case = Case(method, batch=4, accumulation=2, checkpointing=True, new_tokens=selected_workload.new_tokens, **model)
    row_count = (
        _STEP_COUNT
        * case.batch
        * case.accumulation
        * ranks.get_default_world_size()
        // (GENERATION_COUNT if method == "grpo" else 1)
    )
    rows = workload.make_rows(selected_workload, method, row_count)
    rows_in_trl_order = Dataset.from_list(rows).shuffle(seed=42).to_list() if method == "kto" else rows
    sides = {
        "dscompat": (dscompat_runner.run, rows_in_trl_order, {}),
        "trl": (trl_runner.run, rows, {"patched": False, "precompute": False}),
    }
    summaries: dict[str, Any] = {}
    for side, (run, side_rows, options) in sides.items():
        ranks.TIMEOUT = max(deadline - time.monotonic(), 0)
        try:
            measurement = harness.run_on_new_ranks(
                run, case, side_rows, f"{directory}/{method}-{side}", _STEP_COUNT, **options
            )
        except pytest.fail.Exception as failure:
            print(failure)
            return {"error": f"{side}: {str(failure).strip().splitlines()[-1][:200]}"}
        summaries[side] = _summarize_measurement(measurement)
    return summaries


def main(args: argparse.Namespace) -> int:
    start_time = time.monotonic()
    world_size = args.gpus or torch.cuda.device_count() or 2
    if not args.rehearse and torch.cuda.device_count() < world_size:
        raise SystemExit(f"Found {torch.cuda.device_count()} of {world_size} GPUs. Pass --rehearse to run on a CPU.")
    if args.rehearse and args.out == results.PATH:
        raise SystemExit("--rehearse requires --out, so that the results in the docs are not overwritten.")
    device = "gpu" if torch.cuda.is_available() else "cpu"
    os.environ.update(DSCOMPAT_TEST_RANKS=str(world_size), DSCOMPAT_TEST_DEVICE=device)
    selected_workload = workload.TINY if args.rehearse else workload.REAL
    report: dict[str, Any] = {
        "format_version": results.FORMAT_VERSION,
        "date": date.today().isoformat(),
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
        "ranks": world_size,
        "versions": get_versions() | {"trl": trl_runner.trl.__version__},
        "speed": {},
    }

    def write_report() -> None:
        """Write the results so far, so that an interrupted run keeps its completed parts."""
        report["seconds"] = round(time.monotonic() - start_time)
        args.out.write_text(json.dumps(report, indent=1) + "\n")

    with tempfile.TemporaryDirectory(prefix="dscompat-gpu-") as temporary:
        directory = Path(temporary)
        os.environ["DSCOMPAT_CACHE"] = str(directory / "tokens")
        report["checks"] = checks.run_checks(directory, _CHECK_TIME_FRACTION * args.seconds, args.checks)
        write_report()
        report["weights"] = workload.save_model(selected_workload, directory / "model")
        torch.cuda.empty_cache()
        for method in args.methods:
            report["speed"][method] = _compare_method(method, selected_workload, directory, start_time + args.seconds)
            write_report()
    print(results.format_markdown(report))
    print(f"The results are in {args.out}. `python -m scripts.write_tables` puts {results.PATH.name} into the docs.")
    return int(results.has_failures(report))


parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
parser.add_argument("--gpus", type=int, help="the number of GPUs to measure on; default: all")
parser.add_argument("--out", type=Path, default=results.PATH)
parser.add_argument("--seconds", type=float, default=570, help="the timeout, after which partial results are written")
parser.add_argument("--methods", nargs="*", choices=METHODS, default=list(METHODS))
parser.add_argument("--checks", default="", help="run only these tests, as pytest's -k selects them")
parser.add_argument("--rehearse", action="store_true", help="use a tiny model, and the CPU if there is no GPU")
if __name__ == "__main__":
    raise SystemExit(main(parser.parse_args()))
