"""Measure the fraction of an update's time that the repairs take: python -m benchmarks.patch_cost

Runs with and without them differ by less than the noise, so the time inside the wrappers is measured instead.
"""

from __future__ import annotations

import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import harness
from tests import tiny
from tests.trainers import runs

RELEASES = ("0.18.3", "0.20.3")  # the one with the most repairs on the path of a step, and a recent one


def time_wrappers() -> Counter[str]:
    from dscompat.shims.patching.edits import PatchSet

    seconds, wrap = Counter(), PatchSet.wrap

    def add_timer(function: Callable[..., Any], category: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start_time = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                seconds[category] += time.perf_counter() - start_time

        return call

    def wrap_with_timer(edits: PatchSet, owner: Any, name: str) -> Callable[..., Any]:
        def install(around: Callable[..., Any]) -> Callable[..., Any]:
            def inner(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
                return around(add_timer(original, "DeepSpeed"), *args, **kwargs)

            wrap(edits, owner, name)(add_timer(inner, "all"))
            return around

        return install

    PatchSet.wrap = wrap_with_timer
    return seconds


def measure_overhead(path: str) -> list[str]:
    import torch
    from transformers import AutoModelForCausalLM

    from dscompat.shims import unwrapped_training
    from dscompat.shims.faults import table
    from dscompat.shims.patching import registry

    seconds, lines = time_wrappers(), []
    for stage in (2, 3):
        batch = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2}
        with registry.restrict_repairs([row.id for row in table.FAULTS]):
            model, config = (
                AutoModelForCausalLM.from_pretrained(path),
                runs.make_zero_config(stage, reduce_bucket_size=10**6),
            )
            engine = unwrapped_training.initialize_engine(
                model.train(), config | batch, optimizer=torch.optim.AdamW(model.parameters())
            )
            ids = torch.arange(256, device=engine.device)[None]
            for update_count in (2, 10):  # the first two record the trace
                seconds.clear()
                start_time = time.perf_counter()
                for _ in range(2 * update_count):
                    engine.backward(engine(ids, labels=ids).loss)
                    engine.step()
        total_seconds, repair_seconds = time.perf_counter() - start_time, seconds["all"] - seconds["DeepSpeed"]
        lines.append(
            f"stage {stage}: {repair_seconds / total_seconds:.1%} of an update of {total_seconds / update_count:.2f} s"
        )
    return lines


if __name__ == "__main__":
    from benchmarks import patch_cost  # under a name that the ranks can import

    with tempfile.TemporaryDirectory() as directory:
        model_directory = tiny.ModelFactory(Path(directory))(
            hidden_size=256, intermediate_size=704, head_dim=64, num_hidden_layers=4, vocab_size=4000
        )
        results = {
            release: harness.run_on_new_ranks(patch_cost.measure_overhead, model_directory, cell=release)
            for release in RELEASES
        }
    print(*(f"{release} {line}" for release, lines in results.items() for line in lines), sep="\n")
