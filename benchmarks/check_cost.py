"""Measure the time and memory that the gradient check adds to a run: python -m benchmarks.check_cost

Runs with and without it differ by less than the noise, so the time inside the check is measured instead.
"""

from __future__ import annotations

import gc
import time
from typing import Any

from benchmarks import harness, patch_cost
from tests.trainers import runs

_RUN_STEP_COUNT = 1000
_MEASURED_STEP_COUNT = 3


def _count_tensor_bytes() -> int:
    import torch

    gc.collect()
    tensors = (tensor for tensor in gc.get_objects() if issubclass(type(tensor), torch.Tensor) and not tensor.is_meta)
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def measure_overhead() -> list[str]:
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    from dscompat.shims import unwrapped_training
    from dscompat.shims.check import checker, hooks
    from dscompat.shims.faults import table
    from dscompat.shims.patching import registry
    from dscompat.shims.patching.edits import PatchSet

    gc.unfreeze()
    lines = []
    with registry.restrict_repairs([row.id for row in table.FAULTS]):
        seconds = patch_cost.time_wrappers()  # the repairs are installed already, so only the check is timed
        edits = PatchSet()
        hooks.install_hooks(edits, lambda: "strict")
        for stage, uses_lora in ((2, False), (3, True)):
            model: Any = AutoModelForCausalLM.from_pretrained(harness.MODEL, dtype=torch.float32).train()
            model = peft.get_peft_model(model, runs.make_lora_config(r=8)) if uses_lora else model
            config = runs.make_zero_config(stage, reduce_bucket_size=10**7) | {"train_micro_batch_size_per_gpu": 1}
            optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=1e-5)
            engine = unwrapped_training.initialize_engine(model, config, optimizer=optimizer)
            ids = torch.arange(256, device=engine.device)[None]
            durations, wrapper_durations, sizes = [], [], []
            for _ in range(2 * _MEASURED_STEP_COUNT):  # the first three are checked
                seconds.clear()
                start_time = time.perf_counter()
                engine.backward(engine(ids, labels=ids).loss)
                pause_time = time.perf_counter()
                sizes.append(_count_tensor_bytes())
                start_time += time.perf_counter() - pause_time
                engine.step()
                durations.append(time.perf_counter() - start_time)
                wrapper_durations.append(seconds["all"] - seconds["DeepSpeed"])
            step_seconds = min(durations[-3:])
            checked_seconds, unchecked_seconds = min(wrapper_durations[:3]), min(wrapper_durations[-3:])
            # The hooks in the backward pass run outside the wrappers.
            extra_seconds = max(checked_seconds, min(durations[:3]) - step_seconds)
            checked_count = checker.INITIAL_STEP_COUNT + _RUN_STEP_COUNT // checker.STEP_INTERVAL
            overhead_fraction = (checked_count * extra_seconds / _RUN_STEP_COUNT + unchecked_seconds) / step_seconds
            lines.append(
                f"stage {stage}, {'LoRA' if uses_lora else 'all weights'}: a step takes {step_seconds:.2f} s, "
                f"and a checked one {extra_seconds:.2f} s more; {overhead_fraction:.2%} of {_RUN_STEP_COUNT} steps; "
                f"{sizes[2] / sizes[-1] - 1:.2%} more memory"
            )
        edits.undo()
    return lines


if __name__ == "__main__":
    from benchmarks import check_cost  # under a name that the ranks can import

    print(*harness.run_on_new_ranks(check_cost.measure_overhead), sep="\n")
