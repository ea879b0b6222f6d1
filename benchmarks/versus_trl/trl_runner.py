"""The installed TRL, or 0.9.6 for PPO, on a DeepSpeed with only the repairs that it cannot run without."""

from __future__ import annotations

from typing import Any

import torch
import transformers
import trl
from datasets import Dataset

from benchmarks.versus_trl import case as cases
from benchmarks.versus_trl.meter import Measurement, Meter
from dscompat._adapter.verify.run import BASELINE_REPAIRS
from dscompat.shims.faults import table
from dscompat.shims.patching import registry
from tests.downstream.old_trl import initialize_accelerate


def _run_ppo(case: cases.Case, rows: list[dict[str, Any]], step_count: int) -> Measurement:
    from accelerate import DeepSpeedPlugin

    tokenizer, batch_size = transformers.AutoTokenizer.from_pretrained(case.model), case.batch * case.accumulation
    model = trl.AutoModelForCausalLMWithValueHead.from_pretrained(case.model, peft_config=case.build_peft_config())
    plugin = DeepSpeedPlugin(hf_ds_config=case.build_deepspeed_config(), zero3_init_flag=False)
    config = trl.PPOConfig(
        batch_size=batch_size,
        mini_batch_size=case.batch,
        gradient_accumulation_steps=case.accumulation,
        ppo_epochs=cases.PPO_EPOCHS,
        learning_rate=cases.LEARNING_RATE,
        accelerator_kwargs={"deepspeed_plugin": plugin},
    )
    trainer, meter = trl.PPOTrainer(config, model, None, tokenizer), Meter()
    local_rows = rows[trainer.accelerator.process_index :: trainer.accelerator.num_processes]
    with meter.track_models(model.pretrained_model):
        for step in range(step_count):
            prompts = [row["prompt"] for row in local_rows[step * batch_size : (step + 1) * batch_size]]
            queries = list(map(torch.tensor, tokenizer.apply_chat_template(prompts, add_generation_prompt=True)))
            sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": case.new_tokens}
            responses = trainer.generate(queries, batch_size=batch_size, return_prompt=False, **sampling)
            trainer.step(
                queries,
                responses,
                list(map(torch.tensor, cases.compute_reward([response.tolist() for response in responses]))),
            )
            meter.end_update()
    return meter.build_measurement([])


def _save_dataset(rows: list[dict[str, Any]], directory: str) -> Dataset:
    """Return `rows` as a dataset on disk. TRL's ranks exchange precomputed reference scores through a file there."""
    if torch.distributed.get_rank() == 0:
        Dataset.from_list(rows).save_to_disk(f"{directory}/rows")
    torch.distributed.barrier()
    return Dataset.load_from_disk(f"{directory}/rows")


def _run_trainer(
    case: cases.Case, rows: list[dict[str, Any]], directory: str, step_count: int, precompute: bool
) -> Measurement:
    from trl.experimental import gkd

    meter, precompute_meter, name, trl_module = (
        Meter(),
        Meter(),
        case.method.upper(),
        gkd if case.method == "gkd" else trl,
    )

    class Trainer(getattr(trl_module, f"{name}Trainer")):
        def compute_ref_log_probs(self, *args: Any) -> Any:
            with precompute_meter.track_models(self.model):
                scores = super().compute_ref_log_probs(*args)
                precompute_meter.end_update()
            return scores

    class TimingCallback(transformers.TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            meter.start_update()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            meter.end_update()

    settings = case.build_settings(directory, step_count) | {"accelerator_config": {"use_configured_state": True}}
    settings |= {"train_sampling_strategy": "sequential"} if case.method != "grpo" else {}
    settings |= {"max_new_tokens": case.new_tokens} if case.method == "gkd" else {}
    if precompute:  # one call then scores the rows of one update
        settings |= {"precompute_ref_log_probs": True, "precompute_ref_batch_size": case.batch * case.accumulation}
    args = getattr(trl_module, f"{name}Config")(**settings)

    def load_model(name: str) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.bfloat16 if case.bf16 else torch.float32
        )

    arguments = {"reward_funcs": cases.compute_reward} if case.method == "grpo" else {}
    if case.method == "gkd":
        arguments, rows = (
            {"teacher_model": load_model(cases.TEACHER)},
            [{"messages": row["prompt"] + row["completion"]} for row in rows],
        )
    elif not case.lora and not precompute:
        arguments = {"ref_model": load_model(case.model)}
    trainer = Trainer(
        model=load_model(case.model),
        args=args,
        train_dataset=_save_dataset(rows, directory),
        peft_config=case.build_peft_config(),
        processing_class=transformers.AutoTokenizer.from_pretrained(case.model),
        callbacks=[TimingCallback()],
        **arguments,
    )
    cases.initialize_adapter(trainer.model, case)
    with meter.track_models(trainer.model, arguments.get("teacher_model"), arguments.get("ref_model")):
        trainer.train()
    assert trainer.model_wrapped.zero_optimization_stage() == case.stage
    return meter.build_measurement(trainer.state.log_history, precompute_meter)


def run(
    case: cases.Case, rows: list[dict[str, Any]], directory: str, step_count: int, patched: bool, precompute: bool
) -> Measurement:
    repairs = [row.id for row in table.FAULTS if patched or row.effect == "crash" or row.id in BASELINE_REPAIRS]
    with registry.restrict_repairs(repairs), initialize_accelerate():
        return (
            _run_ppo(case, rows, step_count)
            if case.method == "ppo"
            else _run_trainer(case, rows, directory, step_count, precompute)
        )
