"""Compare DPO losses with LoRA under ZeRO-3 on four releases: python -m benchmarks.same_losses dpo_en_demo.json"""

from __future__ import annotations

import math
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import harness

RELEASES = ("0.14.5", "0.16.3", "0.17.6", "0.20.3")


def train(rows: list[dict[str, Any]], output_directory: str) -> list[float]:
    from peft import LoraConfig

    from dscompat.trainers import DPOConfig, DPOTrainer

    args = DPOConfig(
        output_dir=output_directory,
        deepspeed="zero3",
        per_device_train_batch_size=2,
        learning_rate=1e-4,
        max_steps=6,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        overwrite_output_dir=True,
    )
    trainer = DPOTrainer(
        harness.MODEL, args=args, train_dataset=rows, peft_config=LoraConfig(target_modules="all-linear")
    )
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history]


if __name__ == "__main__":
    from benchmarks import same_losses  # under a name that the ranks can import

    with tempfile.TemporaryDirectory() as output:
        short_rows = harness.load_rows(Path(sys.argv[1]), 0, 140, 8)
        curves = [harness.run_on_new_ranks(same_losses.train, short_rows, output, cell=release) for release in RELEASES]
    for release, curve in zip(RELEASES, curves, strict=True):
        print(release, *(f"{loss:.6f}" for loss in curve))
    max_difference = max(max(losses) - min(losses) for losses in zip(*curves, strict=True))
    print(f"The releases differ by at most {max_difference:.1e}.")
    sys.exit(max_difference > 1e-3 or abs(curves[0][0] - math.log(2)) > 1e-5 or curves[0][-1] >= curves[0][0])
