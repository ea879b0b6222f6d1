"""The `--verify` check, which trains tiny models on the local devices."""

from __future__ import annotations

import gc
import json
import os
import tempfile
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import cast

from dscompat._support.errors import TrainingError
from dscompat.cli import launch
from dscompat.cli.doctor.report import Verification

_TIMEOUT_SECONDS = 600


def _run_cases(result_path: Path) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # DeepSpeed writes to stdout, which --json reserves
    from dscompat import init_distributed
    from dscompat._adapter.verify import run
    from dscompat._adapter.verify.cases import CASES
    from dscompat._support.precision import DTYPES
    from dscompat.shims import distributed
    from dscompat.shims.faults import table

    if not launch.count_accelerators() and hasattr(os, "SCHED_BATCH"):
        # gloo's threads otherwise preempt each other, and tiny collectives take three times as long.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    device, cases = init_distributed(), {}
    for case in CASES:
        gc.collect()
        gc.freeze()  # DeepSpeed collects garbage many times per engine
        if distributed.is_dtype_supported(DTYPES[case.precision]):
            unpatched, repaired = (
                run.run_on_native_engine(case, fault_ids)
                for fault_ids in (run.BASELINE_REPAIRS, [fault.id for fault in table.FAULTS])
            )
            cases[case.name] = {"bare": asdict(unpatched), "repaired": asdict(repaired)}
    if os.environ["RANK"] == "0":
        skipped = [case.name for case in CASES if case.name not in cases]
        verification = {
            "device": device.type,
            "ranks": int(os.environ["WORLD_SIZE"]),
            "cases": cases,
            "skipped": skipped,
        }
        result_path.write_text(json.dumps(verification).replace("Infinity", "null"))


def run_verification() -> Verification:
    """Train each case with and without the repairs, on at most two ranks, and return the outcomes."""
    world_size = min(launch.count_accelerators() or 2, 2)
    with tempfile.TemporaryDirectory() as directory:
        result_path = Path(directory, "outcomes.json")
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        if launch.launch_local_ranks(partial(_run_cases, result_path), world_size, timeout_seconds=_TIMEOUT_SECONDS):
            raise TrainingError("--verify could not train on this machine; the cause is above.")
        return cast("Verification", json.loads(result_path.read_text()))
