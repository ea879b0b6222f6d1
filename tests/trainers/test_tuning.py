"""Compare optimizers, learning rates, frozen weights, adapter types and packing with plain PyTorch and PEFT."""

import random

import numpy as np
import peft
import pytest
import torch

from dscompat.data.batching.packing import pack_rows
from tests import forked, ranks, tiny
from tests.tiers import mark_slow
from tests.trainers import plain, runs
from tests.trainers.attempts import attempt_training, complete_training

ROWS = tiny.make_rows("sft", 6)
STEP_SETTINGS = {"max_steps": 3, "lr_scheduler_type": "constant", "max_grad_norm": 0, "learning_rate": 0.01}
DATASET_KWARGS = {"train_dataset": ROWS, "eval_dataset": None}


def train_with_dscompat(model, output_directory, trainer_kwargs=None, **settings):
    return ranks.run(
        2,
        runs.train,
        "sft",
        model,
        output_directory,
        trainer_kwargs=DATASET_KWARGS | (trainer_kwargs or {}),
        save=True,
        **STEP_SETTINGS | settings,
    )


def train_with_plain_pytorch(model, model_directory, optimizer=None):
    training = plain.TrainingLoop({"model": model}, 0.01, optimizer=optimizer)
    for _ in range(3):
        training.update(plain.compute_sft_loss(model, plain.encode_episodes(model_directory, ROWS)))
        training.end_step()
    return training.get_result()


def assert_same_losses(expected, actual):
    assert expected.get_column("loss")[2] < expected.get_column("loss")[0] - 1e-4
    assert actual.get_column("loss") == pytest.approx(expected.get_column("loss"), abs=2e-5)


def make_bitsandbytes_factory(name, **options):
    return lambda params: getattr(pytest.importorskip("bitsandbytes.optim"), name)(params, lr=0.01, **options)


OPTIMIZERS = {
    "adagrad": ({}, lambda params: torch.optim.Adagrad(params, lr=0.01)),
    # With the default eps, the rounding noise of a gradient near zero becomes a full-size step.
    "rmsprop": (
        {"optim_args": "momentum=0.5,eps=1e-4"},
        lambda params: torch.optim.RMSprop(params, lr=0.01, momentum=0.5, eps=1e-4),
    ),
    "lion_32bit": ({}, make_bitsandbytes_factory("Lion", betas=(0.9, 0.999))),
    "ademamix": ({"optim_args": "alpha=300"}, make_bitsandbytes_factory("AdEMAMix", alpha=300.0, weight_decay=0)),
    "paged_adamw_8bit": ({}, lambda params: torch.optim.AdamW(params, lr=0.01, weight_decay=0)),
}


@pytest.mark.ranks
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_matches_reference_and_resumes_at_other_stage(name, models, tmp_path):
    settings, build_reference_optimizer = OPTIMIZERS[name]
    settings = {**STEP_SETTINGS, **settings, "optim": name, "trainer_kwargs": DATASET_KWARGS}
    complete_training("sft", models(), tmp_path, **settings | {"max_steps": 1, "deepspeed": "zero2"})
    outcome = complete_training("sft", models(), tmp_path, **settings, resume_from_checkpoint=True)
    model = plain.load_model(models())
    assert_same_losses(
        train_with_plain_pytorch(model, models(), build_reference_optimizer(model.parameters())), outcome.result
    )
    assert ("stays in 32 bits" in outcome.log_text) == name.endswith("8bit")


def train_with_custom_optimizer(model_directory, output_dir):
    model = plain.load_model(model_directory)
    optimizer = torch.optim.Adamax(model.model.layers.parameters(), lr=0.02)
    optimizers = (optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    return runs.train(
        "sft", model, output_dir, trainer_kwargs=DATASET_KWARGS | {"optimizers": optimizers}, **STEP_SETTINGS
    )


@pytest.mark.ranks
def test_custom_optimizer_and_scheduler_are_used(models, tmp_path):
    model = plain.load_model(models())
    optimizer = torch.optim.Adamax(model.model.layers.parameters(), lr=0.02)
    optimizer.register_step_post_hook(
        lambda *_: optimizer.param_groups[0].update(lr=optimizer.param_groups[0]["lr"] / 2)
    )
    actual = ranks.run(2, train_with_custom_optimizer, models(), tmp_path)
    assert_same_losses(train_with_plain_pytorch(model, models(), optimizer), actual)
    assert actual.get_column("learning_rate") == [0.02, 0.01, 0.005]


@pytest.mark.ranks
def test_optimizer_cls_and_kwargs_is_used_unless_unsupported(models, tmp_path):
    model = plain.load_model(models())
    actual = train_with_dscompat(models(), tmp_path, {"optimizer_cls_and_kwargs": (torch.optim.NAdam, {"lr": 0.003})})
    assert_same_losses(
        train_with_plain_pytorch(model, models(), torch.optim.NAdam(model.parameters(), lr=0.003)), actual
    )
    trainer_kwargs = {"optimizer_cls_and_kwargs": (torch.optim.Adafactor, {})}
    assert "Adafactor" in attempt_training("sft", models(), tmp_path / "rejected", trainer_kwargs=trainer_kwargs).error


def load_with_adapter(model_directory, config):
    model = plain.load_model(model_directory)
    torch.manual_seed(42)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.ranks
def test_loraplus_sets_learning_rates_per_parameter_group(models, tmp_path):
    config = runs.make_lora_config(target_modules=["q_proj", "down_proj", "embed_tokens"])
    model = load_with_adapter(models(), config)
    groups = []
    for name, param in model.named_parameters():
        rate = 0.16 if "lora_B" in name else 0.5 if "lora_embedding_B" in name else 0.01
        groups += [{"params": [param], "lr": rate}] if param.requires_grad else []
    actual = train_with_dscompat(
        models(), tmp_path, {"peft_config": config}, loraplus_lr_ratio=16, loraplus_lr_embedding=0.5
    )
    assert_same_losses(train_with_plain_pytorch(model, models(), torch.optim.SGD(groups)), actual)


ADAPTERS = {
    "oft": {"oft_block_size": 4, "target_modules": ["q_proj", "down_proj"]},
    "ia3": {},
    "boft": {"boft_block_size": 4, "target_modules": ["q_proj", "down_proj"]},
    "lokr": {"r": 2, "alpha": 64, "target_modules": ["v_proj", "down_proj"]},
    "fourierft": {"n_frequency": 20, "target_modules": ["v_proj", "down_proj"]},
    "hra": {"r": 2, "target_modules": ["v_proj", "down_proj"]},
    "miss": {"r": 4, "target_modules": ["v_proj", "down_proj"]},
}


@pytest.mark.ranks
@pytest.mark.parametrize("peft_type", ["oft", "ia3", *mark_slow(list(ADAPTERS)[2:])])
def test_adapter_type_matches_peft_and_reloads(peft_type, models, tmp_path):
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft_type.upper()](**ADAPTERS[peft_type])
    model = load_with_adapter(models(), config)
    actual = train_with_dscompat(models(), tmp_path, {"peft_config": config})
    assert_same_losses(train_with_plain_pytorch(model, models()), actual)
    loaded = peft.PeftModel.from_pretrained(plain.load_model(models()), tmp_path)
    ids = torch.tensor([[3, 7, 9, 1]])
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits, atol=1e-5, rtol=0)


@pytest.mark.ranks
def test_cli_trains_oft_with_base_model_as_reference(models, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows("dpo", 6))
    settings = {"peft_type": "oft", "peft_kwargs": {"oft_block_size": 4}, "logging_steps": 1, **STEP_SETTINGS}
    forked.train("dpo", model=models(), dataset=rows, output_dir=tmp_path / "out", dialect="dscompat", **settings)
    first, _, last = forked.read_metrics(tmp_path / "out")
    assert first["rewards/margins"] == pytest.approx(0, abs=1e-6) and last["rewards/margins"] > 0.01
    assert peft.PeftConfig.from_pretrained(tmp_path / "out").oft_block_size == 4


@pytest.mark.ranks
def test_lora_targets_combine_all_linear_with_named_module(models, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    settings = {"lora_rank": 2, "lora_target_modules": ["all-linear,", "lm_head"], "max_steps": 1}
    forked.train("sft", model=models(), dataset=rows, output_dir=tmp_path / "out", **settings)
    loaded = peft.PeftModel.from_pretrained(plain.load_model(models()), tmp_path / "out")
    trained = {name.split(".")[-4] for name, param in loaded.named_parameters() if "lora_B" in name and param.any()}
    assert trained == {"lm_head", *(f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down"))}


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("settings", "trainable_prefixes"),
    [
        ({"freeze_trainable_layers": 1, "freeze_extra_modules": ["lm_head"]}, ("model.layers.1.", "lm_head")),
        ({"freeze_trainable_layers": -1, "freeze_trainable_modules": ["mlp"]}, ("model.layers.0.mlp",)),
        ({"freeze_parameters": ["model."], "trainable_parameters_regex": r"\.norm"}, ("model.norm", "lm_head")),
        ({"freeze_parameters_ratio": 1, "trainable_parameters": ["model.layers.0"]}, ("model.layers.0.",)),
        ({"freeze_parameters_regex": "embed|layers"}, ("model.norm", "lm_head")),
    ],
)
def test_freeze_settings_select_trainable_parameters(settings, trainable_prefixes, models, tmp_path):
    model = plain.load_model(models())
    for name, param in model.named_parameters():
        param.requires_grad_(name.startswith(trainable_prefixes))
    assert_same_losses(train_with_plain_pytorch(model, models()), train_with_dscompat(models(), tmp_path, **settings))
    torch.testing.assert_close(plain.load_model(tmp_path).state_dict(), model.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.ranks
def test_train_on_history_moves_earlier_turns_into_both_answers(models, tmp_path):
    history = tiny.make_messages("user", "ab") + tiny.make_messages("assistant", "cd")
    rows = tiny.make_rows("dpo", 6)
    in_prompt = [row | {"prompt": history + row["prompt"]} for row in rows]
    in_answers = [
        {"prompt": history[:1], **{side: history[1:] + row["prompt"] + row[side] for side in ("chosen", "rejected")}}
        for row in rows
    ]
    results = [
        ranks.run(
            2,
            runs.train,
            "dpo",
            models(),
            tmp_path / name,
            trainer_kwargs={"train_dataset": data},
            **STEP_SETTINGS,
            **settings,
        )
        for name, data, settings in (
            ("prompt", in_prompt, {"train_on_history": True, "loss_type": "orpo"}),
            ("answers", in_answers, {"loss_type": "orpo"}),
        )
    ]
    runs.assert_same_result(*results)


@pytest.mark.ranks
def test_max_token_kl_clamps_per_token_kl(models, tmp_path):
    settings = {"max_token_kl": 0.05, "beta": 1, "use_bias_correction_kl": False, "log_completions": True}
    trainer_kwargs = {"ref_model": models(seed=1), "reward_funcs": "think_format_reward", "eval_dataset": None}
    actual = ranks.run(
        2, runs.train, "grpo", models(), tmp_path, trainer_kwargs=trainer_kwargs, max_steps=1, **settings
    )
    model, reference = plain.load_model(models()), plain.load_model(models(seed=1))
    log_ratios = torch.cat(
        [
            plain.compute_logps(reference, episode) - plain.compute_logps(model, episode)
            for episode in plain.read_generated_episodes(models(), tmp_path)
        ]
    )
    kl = log_ratios.exp() - log_ratios - 1
    assert kl.min() < 0.05 < kl.max()
    assert actual.get_column("loss") == pytest.approx([kl.clamp(max=0.05).mean().item()], abs=1e-6)


@pytest.mark.ranks
def test_data_seed_overrides_seed_for_row_order(models, tmp_path):
    def get_row_order(name, **seeds):
        return ranks.run(
            2, runs.train_and_record_local_batches, "sft", models(), tmp_path / name, max_steps=1, **seeds
        )[1]

    assert get_row_order("both", seed=1, data_seed=2) == get_row_order("two", seed=2) != get_row_order("one", seed=1)


@pytest.mark.ranks
def test_drop_last_matches_torch_batch_sampler(models, tmp_path):
    trainer_kwargs = {"train_dataset": tiny.make_rows("sft", 11), "eval_dataset": None}
    settings = {"dataloader_drop_last": True, "shuffle_dataset": False, "max_steps": -1, "num_train_epochs": 2}
    result, local_batches = ranks.run(
        2, runs.train_and_record_local_batches, "sft", models(), tmp_path, trainer_kwargs=trainer_kwargs, **settings
    )
    batches = list(torch.utils.data.BatchSampler(range(11), 2, drop_last=True))
    epoch = [[row for batch in batches[start : start + 3] for row in batch] for start in (0, 3)]
    assert [first + second for first, second in zip(*local_batches, strict=True)] == epoch * 2
    assert result.get_column("epoch")[1::2] == [1, 2]

    trainer_kwargs["train_dataset"] = ROWS[:1]
    assert (
        "would drop all 1 rows"
        in attempt_training("sft", models(), tmp_path / "few", trainer_kwargs=trainer_kwargs, **settings).error
    )


def test_pack_count_matches_trl():
    from datasets import Dataset
    from trl import pack_dataset

    lengths = random.Random(0).choices(range(1, 65), k=500)
    packs = pack_rows(np.array(lengths), 64)
    assert sorted(index for pack in packs for index in pack) == list(range(500))
    assert max(sum(lengths[index] for index in pack) for pack in packs) == 64
    assert len(packs) == len(pack_dataset(Dataset.from_dict({"input_ids": [[0] * length for length in lengths]}), 64))


@pytest.mark.ranks
def test_packed_step_matches_unpacked_step_on_same_rows(models, tmp_path):
    rows = tiny.make_rows("sft", 40)
    settings = {
        "packing": True,
        "max_length": 48,
        "trainer_kwargs": DATASET_KWARGS | {"train_dataset": rows},
        **STEP_SETTINGS,
    }
    settings |= {"max_steps": -1, "num_train_epochs": 1}
    actual, local_batches = ranks.run(2, runs.train_and_record_local_batches, "sft", models(), tmp_path, **settings)
    steps = [first + second for first, second in zip(*local_batches, strict=True)]
    assert sorted(index for step in steps for index in step) == list(range(40))

    model = plain.load_model(models())
    training = plain.TrainingLoop({"model": model}, 0.01)
    for step in steps:
        answers = plain.encode_episodes(models(), [rows[index] for index in step])
        token_count = sum(len(answer.prompt + answer.ids) for answer in answers)
        assert token_count <= 6 * 48 and (token_count > 5 * 48 or step is steps[-1])
        training.update(plain.compute_sft_loss(model, answers))
        training.end_step()
    runs.assert_equals_oracle(training.get_result(), actual)


@pytest.mark.ranks
def test_packed_run_resumes_exactly_and_rejects_disabled_packing(models, tmp_path):
    settings = {
        "packing": True,
        "max_length": 48,
        "trainer_kwargs": {"train_dataset": tiny.make_rows("dpo", 40)},
        **STEP_SETTINGS,
    }
    uninterrupted = complete_training("dpo", models(), tmp_path / "uninterrupted", **settings)
    complete_training("dpo", models(), tmp_path / "resumed", **settings | {"max_steps": 2})
    settings["resume_from_checkpoint"] = True
    assert (
        "'packing' was True"
        in attempt_training("dpo", models(), tmp_path / "resumed", **settings | {"packing": False}).error
    )
    resumed = complete_training("dpo", models(), tmp_path / "resumed", **settings)
    torch.testing.assert_close(resumed.result.weights, uninterrupted.result.weights, atol=0, rtol=0)


@pytest.mark.ranks
def test_bco_reward_shift_uses_running_mean_of_all_steps(models, tmp_path):
    rows = tiny.make_rows("dpo", 6)
    trainer_kwargs = {"train_dataset": rows, "eval_dataset": None, "ref_model": models(seed=1)}
    settings = {
        "loss_type": "bco_pair",
        "bco_reward_shift": True,
        "beta": 0.5,
        "trainer_kwargs": trainer_kwargs,
        **STEP_SETTINGS,
    }
    complete_training("dpo", models(), tmp_path, **settings | {"max_steps": 2})
    actual = complete_training("dpo", models(), tmp_path, **settings, resume_from_checkpoint=True).result

    def compute_logps(module):
        sides = [plain.encode_episodes(models(), rows, side) for side in ("chosen", "rejected")]
        return torch.stack(
            [torch.stack([plain.compute_logps(module, answer).sum() for answer in side]) for side in sides]
        )

    model, reference = plain.load_model(models()), compute_logps(plain.load_model(models(seed=1))).detach()
    training = plain.TrainingLoop({"model": model}, 0.01)
    means = []
    for _ in range(3):
        rewards = 0.5 * (compute_logps(model) - reference)
        means.append(rewards.mean().item())
        chosen, rejected = rewards - np.mean(means)
        training.update(-(chosen.sigmoid().log() + (-rejected).sigmoid().log()).mean())
        training.end_step()
    assert_same_losses(training.get_result(), actual)


@pytest.mark.ranks
def test_gkd_supports_packing_only_without_generation(models, tmp_path):
    trainer_kwargs = {"train_dataset": tiny.make_rows("sft", 12), "eval_dataset": None, "teacher_model": models(seed=1)}
    settings = {"packing": True, "max_length": 200, "trainer_kwargs": trainer_kwargs, **STEP_SETTINGS, "max_steps": 1}
    actual = complete_training("gkd", models(), tmp_path, lmbda=0, **settings).result
    answers = plain.encode_episodes(models(), trainer_kwargs["train_dataset"])
    runs.assert_same_result(plain.run_gkd(models(), models(seed=1), [], answers, learning_rate=0.01, beta=0.5), actual)
    assert "'packing' needs" in attempt_training("gkd", models(), tmp_path / "generating", lmbda=0.5, **settings).error
