"""Build and train a short run of any method on the ranks, and compare the results of two runs.

The accessors for a trainer's private attributes are defined here.
"""

import dataclasses
from concurrent import futures

import pytest
import torch
import torch.distributed as dist

import dscompat
from dscompat import trainers
from dscompat.config.methods import ALL_CONFIGS, CONFIGS
from tests import devices, tiny

METHODS = tuple(CONFIGS)
OFFLINE_METHODS = ("sft", "rm", "dpo", "kto")
ROWS_PER_UPDATE = 6
# Settings for one rank. Each update changes the weights by gradient * learning_rate.
PLAIN_SGD = {
    "deepspeed": "zero0",
    "micro_batch_size": ROWS_PER_UPDATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
}
_METHOD_SETTINGS = {
    "ppo": {
        "max_completion_length": 6,
        "num_ppo_epochs": 2,
        "kl_target": 0.5,
        "kl_horizon": 10,
        "use_score_norm": True,
    },
    "grpo": {"max_completion_length": 6, "num_generations": 3, "beta": 0.1},
    "gkd": {"max_completion_length": 6},
}


def make_zero_config(stage, **overrides):
    sizes = {"stage3_param_persistence_threshold": 0, "reduce_bucket_size": 5000}
    return {"zero_optimization": {"stage": stage, **sizes, **overrides}}


def make_lora_config(**overrides):
    import peft

    return peft.LoraConfig(**{"r": 2, "lora_alpha": 8, "target_modules": "all-linear", **overrides})


def build_trainer(method, model, directory, *, adapter=None, trainer_kwargs=None, micro_batch_size=1, **settings):
    """Build a trainer. `adapter` overrides the LoRA config, and `trainer_kwargs` the constructor's arguments."""
    data_parallel_size = dist.get_world_size() // settings.get("sequence_parallel_size", 1)
    defaults = {
        "output_dir": str(directory),
        "deepspeed": make_zero_config(3),
        "optim": "sgd",
        "learning_rate": 0.05,
        "max_steps": 3,
        "per_device_train_batch_size": micro_batch_size,
        "gradient_accumulation_steps": ROWS_PER_UPDATE // (micro_batch_size * data_parallel_size),
        "per_device_eval_batch_size": micro_batch_size,
        "logging_steps": 1,
        "disable_tqdm": True,
        "save_strategy": "no",
        "disable_dropout": True,
        **_METHOD_SETTINGS.get(method, {}),
    }
    if devices.get_selected() == "gpu" and not {"bf16", "fp16"} & settings.keys():
        defaults["bf16"] = False  # the tolerances are those of fp32
    trainer_arguments = {"train_dataset": tiny.make_rows(method), "eval_dataset": tiny.make_rows(method, 5, seed=1)}
    trainer_arguments |= {"reward_funcs": tiny.share_of_early_letters} if method in ("ppo", "grpo") else {}
    trainer_arguments |= {
        "peft_config": None if adapter is None else make_lora_config(**adapter),
        **(trainer_kwargs or {}),
    }
    config_class = ALL_CONFIGS[method]
    return getattr(trainers, config_class.__name__.replace("Config", "Trainer"))(
        model, args=config_class(**defaults | settings), **trainer_arguments
    )


@dataclasses.dataclass
class Result:
    history: list
    weights: dict
    initial_weights: dict | None = None

    def get_column(self, name):
        return [entry[name] for entry in self.history if name in entry]


def get_components(trainer):
    return trainer._run.components


def get_runners(trainer):
    return trainer._run.builder.runners


def get_train_dataset(trainer):
    return trainer._run.datasets.train


def run_step(trainer):
    """Run one step without the checks, logging and saving that `train` adds."""
    trainer._train_step()


def record_local_batches(trainer):
    """Return a list that receives the dataset indices of this rank's local batch in each training step."""
    local_batches = []
    prepare = trainer._loop.algorithm.prepare

    def prepare_and_record(samples, step):
        if step.training:
            local_batches.append([sample.index for sample in samples])
        return prepare(samples, step)

    trainer._loop.algorithm.prepare = prepare_and_record
    return local_batches


def get_engine(trainer):
    return get_components(trainer).policy.engine


def get_backend(trainer):
    return get_components(trainer).policy._backend


def gather_weights(trainer):
    return dscompat.full_state_dict(get_engine(trainer), trainable_only=True)


def get_generator(trainer):
    return get_components(trainer).rollouts.generator


def get_vllm_engine(trainer):
    return get_generator(trainer)._llm


def get_weight_reader(trainer):
    return get_generator(trainer)._weights


def gather_from_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def collect_result(trainer, initial_weights=None):
    return Result(trainer.state.log_history, gather_weights(trainer), initial_weights)


def train(*args, save=False, record_initial_weights=False, environment=None, **kwargs):
    trainer = build_trainer(*args, **kwargs)
    if environment:
        get_components(trainer).rollouts.environment_factory = environment
    initial_weights = gather_weights(trainer) if record_initial_weights else None
    trainer.train()
    if save:
        trainer.save_model()
    return collect_result(trainer, initial_weights)


def train_and_record_local_batches(*args, **kwargs):
    """Return the result, and each rank's local batch in each step."""
    trainer = build_trainer(*args, **kwargs)
    local_batches = record_local_batches(trainer)
    trainer.train()
    return collect_result(trainer), gather_from_ranks(local_batches)


def get_training_error(*args, **kwargs):
    with pytest.raises(dscompat.CompatError) as exc_info:
        train(*args, **kwargs)
    return str(exc_info.value)


def get_auxiliary_models(method, models, model_type="llama"):
    """Return the trainer arguments for the auxiliary models that `method` requires."""
    return {"teacher_model": models(model_type, seed=1)} if method == "gkd" else {}


def assert_same_result(first, second, tolerance=1e-5, weights=True):
    for name in ("loss", "grad_norm", "eval_loss", "reward"):
        assert first.get_column(name) == pytest.approx(second.get_column(name), abs=tolerance, rel=tolerance), name
    assert first.get_column("loss")
    assert min(first.get_column("grad_norm")) > 0
    if weights:
        torch.testing.assert_close(first.weights, second.weights, atol=tolerance, rtol=0)


def assert_same_update(expected, actual, tolerance):
    """Compare relative to the norm of the expected update, which an absolute tolerance for 16 bits would exceed."""
    assert actual.weights.keys() == expected.weights.keys()

    def compute_distance(weights):
        return torch.cat(
            [
                (weights[name].float() - final_weight.float()).flatten()
                for name, final_weight in expected.weights.items()
            ]
        ).norm()

    update_norm = compute_distance(expected.initial_weights)
    assert update_norm > 0, "the expected update has norm 0"
    assert compute_distance(actual.weights) / update_norm < tolerance


def assert_equals_oracle(expected, actual):
    assert_same_result(expected, actual, tolerance=2e-5)
    assert_same_update(expected, actual, tolerance=1e-3)


def add_micro_batch_hook(trainer, action):
    """Call `action(samples)` before the loss of each micro-batch that is computed with gradients."""
    compute_loss = trainer._loop.algorithm.compute_loss

    def compute_loss_with_action(samples):
        if torch.is_grad_enabled():
            action(samples)
        return compute_loss(samples)

    trainer._loop.algorithm.compute_loss = compute_loss_with_action


def wait_for_save(trainer):
    """Wait for the pending checkpoint write. This is not a collective operation."""
    futures.wait(filter(None, [trainer._checkpoints._pending]))
