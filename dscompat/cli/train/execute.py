"""Running a job on one rank."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from dscompat import trainers
from dscompat._support.errors import (
    ConfigError,
)
from dscompat._support.safe_text import get_first_line, sanitize_text
from dscompat.config.common import Settings
from dscompat.config.methods import ALL_CONFIGS
from dscompat.data.formats.column_mapping import check_targets
from dscompat.data.io.sources import DatasetSource, normalize_sources
from dscompat.export.resolution import resolve_model
from dscompat.models.loading.model_class import format_load_expression
from dscompat.recipes.core.job import Job, ensure_list

if TYPE_CHECKING:
    from peft import PeftConfig

    from dscompat.export.resolution import ModelArgument
    from dscompat.trainers.trainer import Trainer


def get_trainer_class(job: Job) -> type[Trainer[Settings]]:
    selected_class: type[Trainer[Settings]] = getattr(
        trainers, ALL_CONFIGS[str(job.method)].__name__.replace("Config", "Trainer")
    )
    return selected_class


def list_job_sources(datasets: object, job: Job, split: str) -> list[DatasetSource] | None:
    """Return the sources of the job's `dataset` or `eval_dataset`, with its `columns`, or None if there are none."""
    check_targets(job.columns or {}, has_rewards=bool(job.reward or job.environment_factory))
    names: list[Any] = []
    for entry in ensure_list(datasets):
        if isinstance(entry, str) and not Path(entry).exists():
            names += [name.strip() for name in entry.split(",")]
        else:
            names.append(entry)
    return [
        replace(source, columns={**source.columns, **(job.columns or {})})
        for source in (normalize_sources(names, split) if names else ())
    ] or None


def get_job_model(job: Job) -> ModelArgument:
    return cast("ModelArgument", (job.model, job.adapter) if job.adapter else job.model)


def build_peft_config(job: Job, args: Settings) -> PeftConfig | None:
    from peft import PEFT_TYPE_TO_CONFIG_MAPPING

    if not job.has_new_adapter:
        return None
    targets = job.target_modules or ["peft-default" if job.peft_type == "ia3" else "all-linear"]
    options: dict[str, Any] = {
        "target_modules": {"all-linear": "all-linear", "peft-default": None}.get(" ".join(targets), targets),
        "modules_to_save": job.lora_modules_to_save,
    }
    if job.peft_type == "lora" and job.lora_rank:
        alpha = job.lora_alpha or 2 * job.lora_rank
        options |= {
            "r": job.lora_rank,
            "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
            "lora_dropout": 0.0 if args.disable_dropout else job.lora_dropout,
            "use_rslora": job.use_rslora,
            "use_dora": job.use_dora,
        }
    try:
        return PEFT_TYPE_TO_CONFIG_MAPPING[job.peft_type.upper()](**options | (job.peft_kwargs or {}))
    except (KeyError, TypeError, ValueError) as error:
        raise ConfigError(
            f"The adapter's settings do not fit PEFT's {job.peft_type}: {get_first_line(error)}"
        ) from None


def check_trainable(job: Job, args: Settings) -> None:
    trains_all_weights = job.lora_rank == 0 and not job.has_new_adapter
    if trains_all_weights and resolve_model(get_job_model(job), args.model_init_kwargs).adapter:
        raise ConfigError(
            f"{job.adapter or job.model} is an adapter. To train all weights, merge it first with `dscompat export`."
        )


def _format_summary(trainer: Trainer[Settings], loss: float) -> str:
    directory = trainer.args.output_dir
    is_adapter = hasattr(trainer.model, "peft_config")
    description = trainer._run.model_description
    return (
        f"Trained for {trainer.state.global_step} steps, with a mean loss of {loss:.4g}.\n"
        f"The {'adapter' if is_adapter else 'model'} and metrics.jsonl are saved in {directory}. Load it with\n"
        f"    {format_load_expression(directory, description['class'], description['base'] if is_adapter else None, 1)}"
    )


def build_trainer(job: Job, args: Settings) -> Trainer[Settings]:
    check_trainable(job, args)
    auxiliary: dict[str, Any] = {
        "ref_model": job.reference,
        "teacher_model": job.teacher_model,
        "reward_funcs": ensure_list(job.reward),
    }
    auxiliary |= {"tools": ensure_list(job.tools), "environment_factory": job.environment_factory}
    return get_trainer_class(job)(
        get_job_model(job),
        args=args,
        train_dataset=list_job_sources(job.dataset, job, "train"),
        eval_dataset=list_job_sources(job.eval_dataset, job, "test"),
        peft_config=build_peft_config(job, args),
        **{name: value for name, value in auxiliary.items() if value},
    )


def train(job: Job, args: Settings) -> None:
    trainer = build_trainer(job, args)
    # No signal and no other run may come between the last step and the save.
    with trainer._guard_output(Path(args.output_dir)):
        output = trainer.train()
        trainer.save_model()
    if os.environ.get("RANK", "0") == "0":
        print(sanitize_text(_format_summary(trainer, output.training_loss)))
