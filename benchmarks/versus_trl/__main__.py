from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from datasets import Dataset

from benchmarks import harness
from benchmarks.versus_trl import dscompat_runner, report, trl_runner
from benchmarks.versus_trl.case import GENERATION_COUNT, Case
from benchmarks.versus_trl.meter import Measurement
from benchmarks.versus_trl.report import Targets
from dscompat.shims.release import NEWEST_VERSION
from tests import ranks

CASES = {
    "dpo": (Case("dpo"), Targets(2.5, max_bytes_ratio=0.25)),
    "kto": (Case("kto"), Targets(2.5, max_bytes_ratio=0.25)),
    "dpo-no-reuse": (Case("dpo", reuse=False), Targets(1.7)),
    "kto-no-reuse": (Case("kto", reuse=False), Targets(1.7)),
    "dpo-full": (Case("dpo", lora=False), Targets(1.5)),
    "gkd": (Case("gkd"), Targets(1.5)),
    "grpo": (Case("grpo"), Targets(1.5)),
    "ppo": (Case("ppo"), Targets(1.5)),
    "dpo-4096": (Case("dpo", batch=1, accumulation=1, checkpointing=True), Targets(None, max_memory_ratio=0.5)),
}


def _load_rows(name: str, case: Case, data_directory: Path, step_count: int) -> list[dict[str, Any]]:
    row_count = (
        step_count
        * case.batch
        * case.accumulation
        * ranks.get_default_world_size()
        // (GENERATION_COUNT if name == "grpo" else 1)
    )
    rows = harness.load_rows(
        data_directory / f"{'dpo' if case.method == 'dpo' else 'kto'}_en_demo.json", 256, 384, row_count
    )
    if name == "dpo-4096":
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(harness.MODEL)
        for row in rows:
            for turns in row.values():
                turns[:] = [
                    {**turns[-1], "content": tokenizer.decode((tokenizer.encode(turns[-1]["content"]) * 400)[:2020])}
                ]
    return [{"prompt": row["prompt"]} for row in rows] if case.method in ("grpo", "ppo") else rows


def _compare_case(name: str, release: str, args: argparse.Namespace) -> bool:
    (case, targets), step_count = CASES[name], 1  # one update is enough for the peak of memory
    if targets.min_speed_up:
        case, step_count = replace(case, accumulation=args.accumulation), args.steps
    rows = _load_rows(name, case, args.data, step_count)
    rows_in_trl_order = Dataset.from_list(rows).shuffle(seed=42).to_list() if case.method == "kto" else rows

    def measure_side(
        side: str, run: Callable[..., Measurement], *arguments: Any, stack: str = "", **options: Any
    ) -> Measurement:
        with tempfile.TemporaryDirectory() as directory, harness.release_freed_memory(not targets.min_speed_up):
            measurement = harness.run_on_new_ranks(
                run, *arguments, directory, step_count, cell=release + stack, **options
            )
        print(report.format_measurement(side, measurement), flush=True)
        return measurement

    print(f"{name} on DeepSpeed {release}", flush=True)
    dscompat_result = measure_side("dscompat", dscompat_runner.run, case, rows_in_trl_order)
    options = {"patched": args.patched or name == "ppo", "precompute": args.reference_ahead and case.is_offline}
    trl_result = measure_side("TRL", trl_runner.run, case, rows, stack="+trl-0.9.6" * (name == "ppo"), **options)
    checks = report.compare_with_trl(dscompat_result, trl_result, targets)
    if case.is_offline:
        checks.append(report.compare_losses(dscompat_result, trl_result))
    if name == "dpo":
        checks.append(
            report.compare_stages(
                dscompat_result, measure_side("stage 0", dscompat_runner.run, replace(case, stage=0), rows)
            )
        )
    print(*checks, sep="\n", flush=True)
    return all(check.is_met for check in checks)


parser = argparse.ArgumentParser(prog="python -m benchmarks.versus_trl")
parser.add_argument("data", type=Path, help="the directory of LLaMA-Factory's dpo_en_demo.json and kto_en_demo.json")
parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
parser.add_argument("--releases", nargs="+", default=[str(NEWEST_VERSION), "0.16.3"])
parser.add_argument("--steps", type=int, default=3, help="the first warms up and is not timed")
parser.add_argument("--accumulation", type=int, default=2)
parser.add_argument("--patched", action="store_true", help="run TRL under patch(), as PPO always is")
parser.add_argument("--reference-ahead", action="store_true", help="TRL's precompute_ref_log_probs; its work counts")
if __name__ == "__main__":
    args = parser.parse_args()
    runs = [(name, release) for release in args.releases for name in args.cases]
    missed = [f"{name} on {release}" for name, release in runs if not _compare_case(name, release, args)]
    raise SystemExit(f"A target is missed in: {', '.join(missed)}." if missed else 0)
