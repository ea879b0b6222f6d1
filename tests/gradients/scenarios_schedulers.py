"""Scenarios that compare DeepSpeed's learning rate schedulers with their documented formulas."""

import pytest
import torch

from dscompat.shims.patching import registry
from tests.contract import models
from tests.gradients.repairs import reproduces
from tests.gradients.scenarios_engines import create_native_engine
from tests.gradients.scenarios_weights import create_two_groups

WRONG_RATES = "wrong rates"


def create_scheduler(name, **settings):
    return getattr(registry.load_deepspeed().runtime.lr_schedules, name)(create_two_groups(models.TinyLM()), **settings)


def assert_learning_rates(scheduler, expected):
    rates = [group["lr"] for group in scheduler.optimizer.param_groups]
    assert rates == pytest.approx(expected), f"{WRONG_RATES}: {rates}"


def advance_scheduler(scheduler, step_count):
    for _ in range(step_count):
        scheduler.step()
    return scheduler


@reproduces("warmup-peak-ignored", symptom=WRONG_RATES)
def warm_up_without_max_lr(directory):
    assert_learning_rates(advance_scheduler(create_scheduler("WarmupLR", warmup_num_steps=2), 3), [0.05, 0.1])
    assert_learning_rates(
        advance_scheduler(create_scheduler("WarmupDecayLR", total_num_steps=9, warmup_num_steps=2), 3), [0.05, 0.1]
    )
    assert_learning_rates(
        advance_scheduler(create_scheduler("WarmupLR", warmup_max_lr=0.3, warmup_num_steps=2), 3), [0.3, 0.3]
    )


@reproduces("cosine-first-group-only", symptom=WRONG_RATES)
def start_cosine_schedule_with_two_groups(directory):
    assert_learning_rates(create_scheduler("WarmupCosineLR", total_num_steps=9, warmup_num_steps=2), [0, 0])


@reproduces("cosine-rises-again", symptom=WRONG_RATES)
def step_past_end_of_cosine_schedule(directory):
    for total_steps in (6, 2):
        scheduler = create_scheduler(
            "WarmupCosineLR", total_num_steps=total_steps, warmup_num_steps=2, cos_min_ratio=0.1
        )
        assert_learning_rates(advance_scheduler(scheduler, 9), [0.005, 0.01])


@reproduces("cosine-resumed-rate", symptom=f"{WRONG_RATES}|need to call step")
def resume_cosine_schedule(directory):
    saved, resumed = (create_scheduler("WarmupCosineLR", total_num_steps=9, warmup_num_steps=2) for _ in range(2))
    resumed.load_state_dict(advance_scheduler(saved, 4).state_dict())
    assert resumed.get_last_lr() == saved.get_last_lr(), WRONG_RATES


@reproduces("stair-counts-ignored", symptom=WRONG_RATES)
def run_one_cycle_with_stair_counts(directory):
    settings = {"cycle_first_step_size": 4, "cycle_second_step_size": 6, "cycle_momentum": False}
    stair_counts = {"cycle_first_stair_count": 2, "cycle_second_stair_count": 3}
    scheduler = create_scheduler("OneCycle", cycle_min_lr=0.0, cycle_max_lr=6.0, **settings, **stair_counts)
    for rate in (0, 3, 3, 6, 4, 4, 2, 2, 0):
        assert_learning_rates(advance_scheduler(scheduler, 1), [rate, rate])


@reproduces("torch-scheduler-refused", symptom="is not an Optimizer")
def configure_torch_scheduler(directory):
    engine = create_native_engine(
        models.build_config(2) | {"scheduler": {"type": "StepLR", "params": {"step_size": 1, "gamma": 0.5}}}
    )
    models.run_steps(engine, "raw", 2)
    assert_learning_rates(engine.lr_scheduler, [0.025])


@reproduces("given-scheduler-ignored", symptom=WRONG_RATES)
def override_config_scheduler(directory):
    model = models.TinyLM()
    optimizer = models.create_sgd(model)
    config = models.build_config(1) | {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.7}}}
    user_scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    deepspeed = registry.load_deepspeed()
    engine = deepspeed.initialize(model=model, config=config, optimizer=optimizer, lr_scheduler=user_scheduler)[0]
    models.train_step(engine)
    assert_learning_rates(user_scheduler, [0.05])
