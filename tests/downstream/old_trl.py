"""Run unmodified TRL as in users' bug reports, on ranks that have the reported package versions."""

import os
from contextlib import contextmanager

from tests import tiny


@contextmanager
def initialize_accelerate(deepspeed=True):
    import torch.distributed as dist
    from accelerate import PartialState
    from accelerate.state import AcceleratorState, GradientState

    original_environment = dict(os.environ)
    os.environ.update({"ACCELERATE_USE_DEEPSPEED": "true"} if deepspeed else {})
    PartialState(backend=dist.get_backend())
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(original_environment)
        AcceleratorState._reset_state(True)
        GradientState._reset_state()


def _load_with_value_head(path, **options):
    import torch
    import trl

    torch.manual_seed(0)
    model = trl.AutoModelForCausalLMWithValueHead.from_pretrained(path, summary_dropout_prob=0.0, **options)
    for param in model.v_head.parameters():
        torch.nn.init.zeros_(param)
    return model


def compute_ppo_oracle(path, reference, prompts, completions, scores, normalised):
    """Return the losses and weights of two steps of TRL 0.9.6's PPO, in one process without DeepSpeed."""
    import torch
    import transformers
    import trl

    config = trl.PPOConfig(
        batch_size=6,
        mini_batch_size=6,
        ppo_epochs=2,
        gamma=0.9,
        init_kl_coef=0.2,
        target=0.5,
        horizon=10,
        cliprange_value=0.02,
        use_score_scaling=normalised,
        use_score_norm=normalised,
        whiten_rewards=normalised,
        accelerator_kwargs={"cpu": True},
    )
    model, tokenizer = _load_with_value_head(path), transformers.AutoTokenizer.from_pretrained(path)
    tokenizer.padding_side = "left"  # on the right, whitened padding leaks into its advantages
    with initialize_accelerate(deepspeed=False):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
        trainer = trl.PPOTrainer(config, model, _load_with_value_head(reference), tokenizer, optimizer=optimizer)
        batch = [list(map(torch.tensor, values)) for values in (prompts, completions, scores)]
        losses = [float(trainer.step(*batch)["ppo/loss/total"]) for _ in range(2)]
    return losses, {name.replace("pretrained_", ""): weight.detach() for name, weight in model.named_parameters()}


def _build_zero_config(accumulation, micro_batch_size, stage=3):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 5000}
    batch = {"train_micro_batch_size_per_gpu": micro_batch_size, "gradient_accumulation_steps": accumulation}
    return {"zero_optimization": zero, "gradient_clipping": 1.0, "zero_allow_untested_optimizer": True, **batch}


def _build_lora_config():
    import peft

    return peft.LoraConfig(r=2, lora_alpha=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


def _gather_lora_weights(engine, stage=3):
    import dscompat

    assert type(engine).__name__ == "DeepSpeedEngine"
    assert (engine.zero_optimization_stage(), engine.world_size) == (stage, 2)
    state = dscompat.full_state_dict(engine.module.pretrained_model if hasattr(engine.module, "v_head") else engine)
    return state and {name: weight for name, weight in state.items() if "lora_B" in name}


def train_ppo(path, directory, accumulation=1, epochs=2, stage=3):
    import torch
    import transformers
    import trl
    from accelerate import DeepSpeedPlugin

    model, tokenizer = (
        _load_with_value_head(path, peft_config=_build_lora_config()),
        transformers.AutoTokenizer.from_pretrained(path),
    )
    with initialize_accelerate():
        plugin = DeepSpeedPlugin(hf_ds_config=_build_zero_config(accumulation, 2, stage), zero3_init_flag=False)
        config = trl.PPOConfig(
            batch_size=2 * accumulation,
            mini_batch_size=2,
            gradient_accumulation_steps=accumulation,
            ppo_epochs=epochs,
            learning_rate=1e-3,
            accelerator_kwargs={"deepspeed_plugin": plugin},
        )
        trainer = trl.PPOTrainer(config, model, None, tokenizer)
        for step in range(3):
            queries = [torch.tensor([3, 10 + step, 11 + row]) for row in range(2 * accumulation)]
            sampling = {"do_sample": True, "max_new_tokens": 4, "min_new_tokens": 4, "pad_token_id": 0}
            responses = trainer.generate(queries, return_prompt=False, **sampling)
            scores = tiny.share_of_early_letters([response.tolist() for response in responses])
            trainer.step(queries, responses, list(map(torch.tensor, scores)))
        return _gather_lora_weights(trainer.model, stage), {}


def _build_trainer(name, path, directory, rows, trainer_kwargs=None, **settings):
    import torch
    import transformers
    import trl
    from datasets import Dataset

    zero = _build_zero_config("auto", "auto") | {"train_batch_size": "auto"}
    args = getattr(trl, f"{name}Config")(
        output_dir=str(directory),
        deepspeed=zero,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        accelerator_config={"use_configured_state": True},
        **settings,
    )
    tokenizer, model = (
        auto_class.from_pretrained(path)
        for auto_class in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    )
    torch.manual_seed(0)
    data = Dataset.from_list(rows)
    return getattr(trl, f"{name}Trainer")(
        model=model,
        args=args,
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer,
        peft_config=_build_lora_config(),
        **(trainer_kwargs or {}),
    )


def train_and_evaluate_kto(path, directory):
    with initialize_accelerate():
        trainer = _build_trainer(
            "KTO", path, directory, tiny.make_rows("kto", 16), max_steps=2, max_length=64, max_prompt_length=32
        )
        trainer.train()
        trainer.evaluate()
        return _gather_lora_weights(trainer.model_wrapped), {}


def train_dpo(path, directory):
    """Train with DPO, and count the trace invalidations and the gathered bytes of the last update."""
    import transformers

    from tests.contract.models import record_invalidations
    from tests.counting import count_gathers

    with initialize_accelerate(), record_invalidations() as invalidations, count_gathers() as gathers:
        counts = {}

        class CountingCallback(transformers.TrainerCallback):
            def on_step_begin(self, *args, **kwargs):
                invalidations.clear()
                gathers.clear()

            def on_step_end(self, *args, **kwargs):
                counts.update(invalidations=len(invalidations), gathered=sum(gathers))

        trainer = _build_trainer(
            "DPO", path, directory, tiny.make_rows("dpo", 32), {"callbacks": [CountingCallback()]}, max_steps=4
        )
        trainer.train()
        return _gather_lora_weights(trainer.model_wrapped), counts


def train_grpo(path, directory):
    with initialize_accelerate():
        settings = {"max_steps": 3, "num_generations": 2, "max_completion_length": 4, "beta": 0.1}
        trainer_kwargs = {"reward_funcs": tiny.share_of_early_letters}
        trainer = _build_trainer("GRPO", path, directory, tiny.make_rows("grpo", 16), trainer_kwargs, **settings)
        trainer.train()
        return _gather_lora_weights(trainer.model_wrapped), {}
