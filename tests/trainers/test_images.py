"""Compare training on images with each family's processor and forward pass, applied to one sequence at a time."""

import copy
import functools
import signal
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests import ranks, tiny, vision
from tests.export import exporting
from tests.tiers import mark_slow
from tests.trainers import attempts, plain, runs
from tests.trainers.family_check import get_model_class
from tests.trainers.test_invariance import BASELINE_LAYOUT, NO_REUSE
from tests.trainers.test_stopping import train_and_signal_at_forward

pytestmark = pytest.mark.ranks
ONE_UPDATE = {"max_steps": 1, "learning_rate": 0.3, "lr_scheduler_type": "constant", "max_grad_norm": 0}


@pytest.fixture(scope="module")
def vlms(tmp_path_factory):
    root = tmp_path_factory.mktemp("vlms")

    def get_directory(name="llava", seed=0):
        path = root / f"{name}-{seed}"
        return str(path) if path.exists() else vision.save_model(path, name, seed)

    return get_directory


def make_trainer_kwargs(method, **overrides):
    return {"train_dataset": vision.make_rows(method), "eval_dataset": None, **overrides}


def build_model_inputs(processor, row, answer=""):
    """Return the model inputs as TRL builds them, and the prompt length."""
    content = [{"type": "image"}] * len(row["images"]) + [{"type": "text", "text": row["prompt"][0]["content"]}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [row["images"]] if row["images"] else None
    prompt, inputs = (processor(text=[text + end], images=images, return_tensors="pt") for end in ("", answer))
    return inputs, prompt["input_ids"].shape[1]


def run_forward(model, inputs):
    vars(model.model).update(rope_deltas=None)  # Qwen-VL would reuse the previous image's for a text-only row
    return model(**inputs, use_cache=False)


def compute_logps(model, processor, row, side):
    inputs, start = build_model_inputs(processor, row, row[side][0]["content"] + "<end>")
    logits = run_forward(model, inputs).logits[0, start - 1 : -1]
    return logits.log_softmax(1).gather(1, inputs["input_ids"][0, start:, None])


def run_dpo_oracle(directory, reference_directory, rows):
    processor = vision.load_processor(directory)
    model, reference = (get_model_class(path).from_pretrained(path).eval() for path in (directory, reference_directory))
    training = plain.TrainingLoop({"model": model}, ONE_UPDATE["learning_rate"])

    def compute_log_ratio(row, side):
        return (
            compute_logps(model, processor, row, side).sum()
            - compute_logps(reference, processor, row, side).sum().detach()
        )

    margins = torch.stack([compute_log_ratio(row, "chosen") - compute_log_ratio(row, "rejected") for row in rows])
    training.update(-torch.nn.functional.logsigmoid(0.1 * margins).mean())
    training.end_step()
    return training.get_result()


def train_with_processor(method, model, directory, trainer_kwargs, **settings):
    """Train, passing Qwen's processor as an object because loading it by name requires torchvision."""
    processor = vision.load_processor(model)
    processor_kwargs = {"processing_class": processor} if isinstance(processor, vision.QwenWithoutVideo) else {}
    if processor_kwargs and "ref_model" in trainer_kwargs:
        processor_kwargs["ref_model"] = get_model_class(model).from_pretrained(trainer_kwargs["ref_model"])
        processor_kwargs["ref_model"].config._name_or_path = ""
    return runs.train(method, model, directory, trainer_kwargs=trainer_kwargs | processor_kwargs, **settings)


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl", *mark_slow(["gemma3", "idefics3"])])
def test_dpo_with_images_on_some_ranks_matches_oracle(family, vlms, tmp_path):
    expected = run_dpo_oracle(vlms(family), vlms(family, 1), vision.make_rows("dpo"))
    settings = ONE_UPDATE | {"gradient_checkpointing": True, "deepspeed": runs.make_zero_config(3, **NO_REUSE)}
    trainer_kwargs = make_trainer_kwargs("dpo", ref_model=vlms(family, 1))
    actual = ranks.run(2, train_with_processor, "dpo", vlms(family), tmp_path, trainer_kwargs, **settings)
    actual.weights = {name: actual.weights[name] for name in expected.weights}
    runs.assert_equals_oracle(expected, actual)
    vision_names = [name for name in expected.weights if "vis" in name]
    assert any(not torch.equal(expected.initial_weights[name], actual.weights[name]) for name in vision_names)


def blacken_images(rows):
    return [row | {"images": [vision.make_image("black", image.size) for image in row["images"]]} for row in rows]


@pytest.mark.parametrize("method", ["sft", "grpo", *mark_slow(["rm", "kto", "ppo", "gkd"])])
def test_each_method_uses_images_at_any_world_size(method, vlms, tmp_path):
    trainer_kwargs = make_trainer_kwargs(method, **({"teacher_model": vlms(seed=1)} if method == "gkd" else {}))
    # A stronger random adapter amplifies PPO's rounding error, which is CPU-dependent, beyond the tolerance in step 2.
    adapter = {"init_lora_weights": False, "lora_alpha": 1}
    common = {"max_steps": 2, "adapter": adapter if method in ("kto", "ppo", "rm") else None}
    single_rank = ranks.run(
        1, runs.train, method, vlms(), tmp_path / "1", trainer_kwargs=trainer_kwargs, **common, **BASELINE_LAYOUT
    )
    stage = runs.make_zero_config(2 if method in ("sft", "kto") else 3)
    runs.assert_same_result(
        single_rank,
        ranks.run(
            2, runs.train, method, vlms(), tmp_path / "2", trainer_kwargs=trainer_kwargs, **common, deepspeed=stage
        ),
    )
    trainer_kwargs["train_dataset"] = blacken_images(trainer_kwargs["train_dataset"])
    with_black_images = ranks.run(
        1, runs.train, method, vlms(), tmp_path / "3", trainer_kwargs=trainer_kwargs, **common, **BASELINE_LAYOUT
    )
    assert with_black_images.get_column("grad_norm") != pytest.approx(single_rank.get_column("grad_norm"), rel=1e-3)


def generate_greedy_completions(model, directory):
    """Return the completion ids that the reward function received, keyed by the prompt and one pixel per image."""
    completions = {}

    def record_and_score(prompts, completion_ids, images, **_):
        for prompt, ids, row_images in zip(prompts, completion_ids, images, strict=True):
            key = (prompt[0]["content"].replace("<image>", ""), *(image.getpixel((9, 9)) for image in row_images))
            completions[key] = ids
        return [float(len(ids)) for ids in completion_ids]

    settings = {
        "top_k": 1,
        "max_steps": 1,
        "micro_batch_size": 6,
        "gradient_accumulation_steps": 3,
        "deepspeed": "zero0",
    }
    train_with_processor(
        "grpo",
        model,
        directory,
        make_trainer_kwargs("grpo", reward_funcs=record_and_score),
        **settings | {"learning_rate": 0},
    )
    return completions


@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl", *mark_slow(["idefics3"])])
def test_generation_uses_images_of_each_row(family, vlms, tmp_path):
    actual = ranks.run(1, generate_greedy_completions, vlms(family), tmp_path)
    model = get_model_class(vlms(family)).from_pretrained(vlms(family))
    reserved = [getattr(model.config, f"{modality}_token_id", None) for modality in ("image", "video")]
    processor = vision.load_processor(vlms(family))
    suppressed = [*filter(None, reserved), *range(len(processor.tokenizer), 64)]
    for row in vision.make_rows("grpo"):
        inputs, start = build_model_inputs(processor, row)
        vars(model.model).update(rope_deltas=None)
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=6, suppress_tokens=suppressed)[0, start:]
        key = (row["prompt"][0]["content"], *(image.getpixel((9, 9)) for image in row["images"]))
        assert actual[key] == ids.tolist()


FREEZE_CASES = [
    ({"freeze_vision_tower": True, "freeze_multi_modal_projector": True}, {"language_model", "lm_head"}),
    ({"freeze_vision_tower": True, "freeze_language_model": True}, {"multi_modal_projector"}),
]


@pytest.mark.parametrize(("settings", "trained_components"), FREEZE_CASES)
@pytest.mark.parametrize("adapter", [None, {}], ids=["full", "lora"])
def test_frozen_components_are_unchanged_and_saved(adapter, settings, trained_components, vlms, tmp_path):
    common = {
        "adapter": adapter,
        "trainer_kwargs": make_trainer_kwargs("sft"),
        "save": True,
        "max_steps": 1,
        "weight_decay": 0.1,
    }
    ranks.run(2, runs.train, "sft", vlms(), tmp_path, **common, **settings)
    before = transformers.AutoModelForImageTextToText.from_pretrained(vlms())
    if adapter is None:
        after = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    else:
        after = peft.PeftModel.from_pretrained(copy.deepcopy(before), tmp_path).merge_and_unload()
    changed = [name for name, param in after.named_parameters() if not torch.equal(param, before.get_parameter(name))]
    changed_components = {name.removeprefix("model.").split(".")[0] for name in changed}
    assert changed_components == (trained_components if adapter is None else trained_components - {"lm_head"})
    assert type(transformers.AutoProcessor.from_pretrained(tmp_path)) is transformers.LlavaProcessor


def test_qwen_merger_is_treated_as_projector(vlms, tmp_path):
    settings = {"freeze_vision_tower": True, "freeze_language_model": True, "max_steps": 1}
    actual = ranks.run(
        2, train_with_processor, "sft", vlms("qwen2_5_vl"), tmp_path, make_trainer_kwargs("sft"), **settings
    )
    assert {name.split(".")[3] for name in actual.weights} == {"merger"}


def test_components_use_separate_learning_rates(vlms, tmp_path):
    def compute_update(name, **rates):
        actual = ranks.run(
            2,
            runs.train,
            "sft",
            vlms(),
            tmp_path / name,
            trainer_kwargs=make_trainer_kwargs("sft"),
            record_initial_weights=True,
            **rates,
        )
        return {key: weight - actual.initial_weights[key] for key, weight in actual.weights.items()}

    baseline, scaled = (
        compute_update("baseline", **ONE_UPDATE),
        compute_update("scaled", **ONE_UPDATE, vit_lr=0.6, aligner_lr=0.9),
    )
    factors = {key: 2 if "vision_tower" in key else 3 if "projector" in key else 1 for key in baseline}
    assert {factors[key] for key in baseline if baseline[key].abs().max() > 1e-4} == {1, 2, 3}
    torch.testing.assert_close(scaled, {key: factors[key] * baseline[key] for key in baseline}, atol=1e-5, rtol=0)


def test_image_reward_model_trains_exports_and_scores(vlms, tmp_path):
    attempts.complete_training(
        "rm", vlms(), tmp_path / "rm", trainer_kwargs=make_trainer_kwargs("rm"), adapter={}, max_steps=2
    )
    log_text = exporting.run_export(tmp_path / "rm/checkpoint-2", tmp_path / "merged", "--merge")
    assert "AutoModelForImageTextToText" in log_text
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "merged")
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")
    head = load_file(tmp_path / "merged/value_head.safetensors")
    row = vision.make_rows("ppo")[0]
    trainer_kwargs = {"train_dataset": [row] * 6, "eval_dataset": None, "reward_funcs": str(tmp_path / "rm")}
    settings = {"top_k": 1, "max_steps": 1, "log_completions": True}
    outcome = attempts.complete_training("ppo", vlms(), tmp_path / "ppo", trainer_kwargs=trainer_kwargs, **settings)

    inputs, _ = build_model_inputs(processor, row, plain.read_logged_completions(tmp_path / "ppo")[0]["completion"])
    last = model.model(**inputs).last_hidden_state[0, -1]
    reward = torch.nn.functional.linear(last, head["v_head.summary.weight"], head["v_head.summary.bias"]).item()
    assert abs(reward) > 1e-3
    assert outcome.result.get_column("reward") == pytest.approx([reward], abs=1e-5)


def test_resume_within_step_keeps_images(vlms, tmp_path):
    common = {"trainer_kwargs": make_trainer_kwargs("ppo"), "max_steps": 2}
    uninterrupted = attempts.complete_training("ppo", vlms(), tmp_path / "uninterrupted", **common)
    train_until_signal = functools.partial(train_and_signal_at_forward, signal.SIGTERM, 1)
    assert (
        "a part of the next"
        in attempts.attempt_training("ppo", vlms(), tmp_path / "interrupted", train_until_signal, **common).log_text
    )
    resumed = attempts.complete_training("ppo", vlms(), tmp_path / "interrupted", resume_from_checkpoint=True, **common)
    runs.assert_same_result(uninterrupted.result, resumed.result)


def test_image_files_follow_pixel_limits_and_changes_are_reported(vlms, tmp_path):
    Path(tmp_path, "pictures").mkdir()
    vision.make_image("red", (64, 64)).save(tmp_path / "pictures/a.png")
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [row | {"images": ["a.png"]} for row in tiny.make_rows("sft", 6)])
    trainer_kwargs = {
        "train_dataset": rows,
        "eval_dataset": None,
        "processing_class": vision.load_processor(vlms("qwen2_5_vl")),
    }
    common = {"trainer_kwargs": trainer_kwargs, "media_dir": str(tmp_path / "pictures"), "size": 1, "max_steps": 1}
    common |= {"image_max_pixels": 16 * 16, "image_min_pixels": 12 * 12}
    first = attempts.complete_training("sft", vlms("qwen2_5_vl"), tmp_path / "run", **common)
    token_count = sum(
        len(row["prompt"][0]["content"] + row["completion"][0]["content"]) + 5 for row in tiny.make_rows("sft", 6)
    )
    assert f"{token_count + 6 * 4} tokens" in first.log_text  # a token covers 8 by 8 pixels

    vision.make_image("blue", (2, 8)).save(tmp_path / "pictures/a.png")
    second = attempts.attempt_training(
        "sft", vlms("qwen2_5_vl"), tmp_path / "run", **common, resume_from_checkpoint=True
    )
    assert f"{token_count + 6 * 3} tokens" in second.log_text  # scaled up to 6 by 24
    assert "now give other tokens" in second.log_text


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("sft", {"sequence_parallel_size": 2}, "'sequence_parallel_size' must be 1"),
        ("sft", {"max_length": 8}, "the dataset, row 1: with its images the row has"),
        ("grpo", {"ds3_gather_for_generation": False}, "'ds3_gather_for_generation' must be true"),
    ],
)
def test_settings_incompatible_with_images_are_rejected(method, settings, message, vlms, tmp_path):
    assert message in ranks.run(
        2, runs.get_training_error, method, vlms(), tmp_path, trainer_kwargs=make_trainer_kwargs(method), **settings
    )


def test_text_model_rejects_images(vlms, models, tmp_path):
    message = ranks.run(
        2, runs.get_training_error, "sft", models(), tmp_path, trainer_kwargs=make_trainer_kwargs("sft")
    )
    assert message == "the dataset, row 1: the row has images, but the model accepts text only."
