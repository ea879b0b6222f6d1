"""Compare the estimates of `--dry-run` with measured runs: python -m benchmarks.estimates [CASE ...]"""

from __future__ import annotations

import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import harness
from tests import devices, forked, ranks, tiny
from tests.counting import count_gathers

TOLERANCE = 0.2
SIZES = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 8, "vocab_size": 16000}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
_AUTO = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
# The limits are divided by 64, as the weights of Llama 8B's blocks are.
_LIMITS = dict.fromkeys(("stage3_max_live_parameters", "stage3_max_reuse_distance"), 10**9 // 64)
_SCALED = {"deepspeed": {"zero_optimization": {"stage": 3, **dict.fromkeys(_AUTO, "auto"), **_LIMITS}}}
_CHECKPOINTING = {"gradient_checkpointing": True}
CASES = {
    "sft-zero0": {"method": "sft", "deepspeed": "zero0"},
    "sft-zero2": {"method": "sft", "deepspeed": "zero2", **_CHECKPOINTING},
    "dpo": {"method": "dpo", **_SCALED, **_CHECKPOINTING},
    "dpo-lora": {"method": "dpo", **_SCALED, "lora_rank": 8},
    "dpo-lora-checkpointing": {"method": "dpo", **_SCALED, "lora_rank": 8, **_CHECKPOINTING},
    "kto-resident": {"method": "kto", "deepspeed": "zero3", "lora_rank": 8},
    "sft-bf16": {"method": "sft", **_SCALED, "bf16": True, "max_length": 64},
    "sft-sequence-parallel": {"method": "sft", **_SCALED, "sequence_parallel_size": 2},
    "grpo": {"method": "grpo", **_SCALED, "lora_rank": 8, "num_generations": 2, "max_completion_length": 16},
    "gkd": {"method": "gkd", **_SCALED, "lora_rank": 8, "lmbda": 0, "max_completion_length": 1},
}


class Comparison(NamedTuple):
    """Pairs of an estimated and a measured value."""

    memory: tuple[float, float]  # in MiB
    gathers: tuple[int, int]
    gathered: tuple[int, int]  # in bytes

    def __str__(self) -> str:
        return ", ".join(
            f"{name} {estimated:,.0f} / {measured:,.0f} ({estimated / max(measured, 1):.2f})"
            for name, (estimated, measured) in self._asdict().items()
        )


def _compare_on_rank(flags: list[str], warm_up_flags: list[str]) -> Comparison:
    import torch.distributed as dist

    from dscompat.cli.train import dry_run, execute
    from dscompat.planning import traffic
    from dscompat.planning.memory import estimate_device_memory
    from dscompat.recipes import resolve
    from dscompat.recipes.core import argument_parsing

    def resolve_flags(arguments: list[str]) -> Any:
        return resolve.resolve_recipe(argument_parsing.read_layers(arguments), lambda _: dist.get_world_size())

    execute.build_trainer(*resolve_flags(warm_up_flags)).train()  # so that no library loads while it is measured
    plan = dry_run.DryRun(*resolve_flags(flags), dist.get_world_size()).plan()
    baseline_mib = harness.reset_peak_memory()
    trainer = execute.build_trainer(*resolve_flags(flags))
    harness.reset_peak_memory()
    with count_gathers() as gathers:
        steps: list[list[int]] = []
        harness.add_step_hooks(trainer, before=gathers.clear, after=lambda: steps.append(list(gathers)))
        trainer.train()
    memory = (
        sum(estimate_device_memory(plan).values()) / 2**20,
        harness.reduce_over_ranks(max, harness.get_memory_mib() - baseline_mib),
    )
    count, size = traffic.estimate_gathers(plan)
    return Comparison(memory, (count, len(steps[-1])), (size, sum(steps[-1])))


def compare_estimates(name: str, directory: Path) -> Comparison:
    """Compare the case `name`. On a CPU, any running ranks must have been started by this function."""
    settings = CASES[name]
    if isinstance(settings["deepspeed"], dict):
        (directory / "ds.json").write_text(json.dumps(settings["deepspeed"]))
        settings = settings | {"deepspeed": directory / "ds.json"}
    rng = random.Random(0)
    rows = tiny.make_rows(settings["method"], 24)
    for turns in (value for row in rows for value in row.values() if isinstance(value, list)):
        turns[0]["content"] = "".join(rng.choices(tiny.LETTERS, k=rng.randint(100, 150)))
    (directory / "reward.py").write_text(
        "def length(completions):\n    return [len(str(item)) for item in completions]\n"
    )

    def build_flags(model: str, output: str, **overrides: Any) -> list[str]:
        defaults = {"model": model, "dataset": tiny.write_rows(directory / f"{output}-{name}.jsonl", rows)}
        defaults |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "save_strategy": "no"}
        defaults |= {"bf16": devices.get_selected() == "gpu"}
        defaults |= {"teacher_model": model} if settings["method"] == "gkd" else {}
        defaults |= {"reward": f"{directory}/reward.py:length"} if settings["method"] == "grpo" else {}
        return forked.build_flags(
            **defaults | settings | overrides, output_dir=directory / f"{output}-{name}", disable_tqdm=True
        )

    models = tiny.ModelFactory(directory)
    with harness.release_freed_memory(True):
        measured, warm_up = (
            build_flags(models(**SIZES), "run", max_steps=2),
            build_flags(models(), "warm-up", max_steps=1),
        )
        return ranks.run(ranks.get_default_world_size(), _compare_on_rank, measured, warm_up)


if __name__ == "__main__":
    from benchmarks import estimates  # under a name that the ranks can import

    failed_cases = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        for case in sys.argv[1:] or CASES:
            comparison = estimates.compare_estimates(case, Path(temporary_directory))
            print(f"{case}: {comparison}", flush=True)
            failed_cases += [case] if abs(comparison.memory[0] / comparison.memory[1] - 1) > TOLERANCE else []
    ranks.close_all()
    raise SystemExit(
        f"The estimate is off by more than {TOLERANCE:.0%} in: {', '.join(failed_cases)}." if failed_cases else 0
    )
