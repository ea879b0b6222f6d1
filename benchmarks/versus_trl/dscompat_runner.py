from __future__ import annotations

from typing import Any
from unittest import mock

from benchmarks import harness
from benchmarks.versus_trl import case as cases
from benchmarks.versus_trl.meter import Measurement, Meter
from dscompat import trainers
from dscompat.models.runner.model_runner import ModelRunner


def run(case: cases.Case, rows: list[dict[str, Any]], output_directory: str, step_count: int) -> Measurement:
    name, settings = case.method.upper(), case.build_settings(output_directory, step_count) | {"shuffle_dataset": False}
    arguments = {"teacher_model": cases.TEACHER} if case.method == "gkd" else {}
    arguments |= {"reward_funcs": cases.compute_reward} if case.method in ("ppo", "grpo") else {}
    settings |= {"max_completion_length": case.new_tokens} if arguments else {}
    settings |= {"num_ppo_epochs": cases.PPO_EPOCHS} if case.method == "ppo" else {}
    args = getattr(trainers, f"{name}Config")(**settings, overwrite_output_dir=True)
    trainer = getattr(trainers, f"{name}Trainer")(
        case.model, args=args, train_dataset=rows, peft_config=case.build_peft_config(), **arguments
    )
    cases.initialize_adapter(trainer.model, case)
    components = trainer._run.components
    frozen_runners = [
        runner for runner in (components.reference, components.teacher) if isinstance(runner, ModelRunner)
    ]
    meter = Meter()
    harness.add_step_hooks(trainer, before=meter.start_update, after=meter.end_update)
    # The preflight runs once and is not timed; both sides warm up in their first step.
    without_preflight = mock.patch("dscompat.trainers.trainer.run_preflight")
    with without_preflight, meter.track_models(trainer.model, *(runner.wrapper.model for runner in frozen_runners)):
        trainer.train()
    return meter.build_measurement(trainer.state.log_history)
