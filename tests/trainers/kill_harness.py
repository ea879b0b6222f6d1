"""Kill a run at a seeded random time, and resume it."""

import random
import time

from tests import forked, tiny


class KillHarness:
    def __init__(self, model, directory):
        self.directory = directory
        self.settings = {
            "method": "dpo", "model": model,
            "dataset": tiny.write_rows(directory / "rows.jsonl", tiny.make_rows("dpo", 20)),
            "deepspeed": "zero3", "nproc": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-3, "max_steps": 8,
            "save_steps": 1, "save_total_limit": 2, "logging_steps": 1,
        }  # fmt: skip
        forked.train(output_dir=directory / "uninterrupted", **self.settings)

    def read_outputs(self, name):
        directory = self.directory / name
        return (directory / "model.safetensors").read_bytes(), [
            (entry["step"], entry["loss"]) for entry in forked.read_metrics(directory)
        ]

    def kill_and_resume(self, seed):
        """Return whether the kill interrupted a save. Seeds that are not multiples of 3 wait for a save to start."""
        rng, directory = random.Random(seed), self.directory / str(seed)
        command = forked.Command("train", *forked.build_flags(output_dir=directory, **self.settings))
        step = rng.randint(2, 6)
        partial_checkpoint, checkpoint = directory / f".checkpoint-{step}.partial", directory / f"checkpoint-{step}"
        command.wait_until(lambda: (directory / "checkpoint-1").exists() or (directory / "checkpoint-2").exists())
        target_rank = rng.choice([*command.ranks, None])
        command.wait_until(lambda: checkpoint.exists() or (seed % 3 and partial_checkpoint.exists()))
        time.sleep(rng.uniform(0, 0.015 if seed % 3 else 0.15))
        if target_rank is None:
            command.kill()
        else:
            target_rank.kill()
            assert command.wait(30) == 137, command.output
            assert "was terminated by SIGKILL" in command.output.strip().splitlines()[-1]
        was_saving = any(directory.glob(".checkpoint-*.partial"))
        forked.train(output_dir=directory, resume_from_checkpoint=True, **self.settings)
        assert self.read_outputs(str(seed)) == self.read_outputs("uninterrupted")
        assert sorted(path.name for path in directory.glob("*checkpoint*")) == ["checkpoint-7", "checkpoint-8"]
        return was_saving
