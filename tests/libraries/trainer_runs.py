"""Helpers that run transformers' Trainer on DeepSpeed, on ranks that other tests reuse."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dscompat
from dscompat.shims.patching import registry
from tests.contract import models as contract_models
from tests.gradients import repairs

ROWS = [{"input_ids": list(range(6, 12)), "labels": list(range(6, 12))}] * 12


@contextmanager
def create_trainer(model_directory, output_directory, config, *, adapt=lambda model: model, **arguments):
    """Yield a Trainer on `ROWS`, and afterwards reset the global state that it leaves."""
    import transformers
    from accelerate import PartialState
    from accelerate.state import AcceleratorState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    config = {**config, "train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
    config |= {"gradient_clipping": "auto"} if "gradient_clipping" in config else {}
    defaults = {"per_device_train_batch_size": 1, "max_steps": 1, "optim": "sgd", "learning_rate": 1.0}
    defaults |= {"lr_scheduler_type": "constant", "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    defaults["accelerator_config"] = {"use_configured_state": True}  # the default state detects no ranks on a CPU
    rows = arguments.pop("rows", ROWS)
    model = adapt(transformers.AutoModelForCausalLM.from_pretrained(model_directory))
    with mock.patch.dict(os.environ, ACCELERATE_USE_DEEPSPEED="true"):
        try:
            PartialState(backend=dist.get_backend())
            args = transformers.TrainingArguments(str(output_directory), deepspeed=config, **defaults | arguments)
            trainer = transformers.Trainer(model, args, train_dataset=rows, eval_dataset=rows[:2])
            assert trainer.is_deepspeed_enabled and args.world_size == dist.get_world_size()
            yield trainer
        finally:
            AcceleratorState._reset_state(True)
            unset_hf_deepspeed_config()


def measure_update(model_directory, output_directory, max_grad_norm):
    """Return the norm of one SGD step with learning_rate=1, which equals the norm of the clipped gradient."""
    config = contract_models.build_config(2)
    del config["gradient_clipping"]
    with create_trainer(model_directory, output_directory, config, max_grad_norm=max_grad_norm) as trainer:
        before = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach().cpu()
        trainer.train()
        return float((torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach().cpu() - before).norm())


def evaluate_before_training(model_directory, output_directory):
    def evaluate_and_train(stage):
        with create_trainer(model_directory, output_directory, contract_models.build_config(stage)) as trainer:
            trainer.evaluate()
            trainer.train()

    with (
        registry.restrict_repairs(repairs.list_fault_ids_except("evaluate-before-train")),
        pytest.raises(ValueError, match="ZeRO inference"),
    ):
        evaluate_and_train(2)
    for stage in (2, 3):
        with pytest.raises(dscompat.ConfigError, match="eval_on_start=True"):
            evaluate_and_train(stage)
    with create_trainer(
        model_directory, output_directory, contract_models.build_config(3), eval_on_start=True
    ) as trainer:
        trainer.train()
    assert "eval_loss" in trainer.state.log_history[0] and trainer.state.global_step == 1
