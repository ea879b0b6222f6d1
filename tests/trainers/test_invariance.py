"""Test that results are independent of the parallel layout. The 11 rows divide unevenly among ranks and steps."""

import copy

import pytest
import torch

from tests import ranks, tiny
from tests.tiers import mark_slow
from tests.trainers import runs

pytestmark = pytest.mark.ranks

BASELINE_LAYOUT = {
    "deepspeed": runs.make_zero_config(0),
    "padding_free": False,
    "micro_batch_size": runs.ROWS_PER_UPDATE,
}
NO_REUSE = {"stage3_max_live_parameters": 0, "stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
LAYOUTS = {
    "stage 1": (2, {"deepspeed": runs.make_zero_config(1), "micro_batch_size": 3}),
    "stage 2, recomputed": (2, {"deepspeed": runs.make_zero_config(2), "gradient_checkpointing": True}),
    "stage 3": (2, {"micro_batch_size": 3}),
    "stage 3, nothing resident": (
        2,
        {"deepspeed": runs.make_zero_config(3, **NO_REUSE), "gradient_checkpointing": True},
    ),
    "sequence parallel": (2, {"sequence_parallel_size": 2, "micro_batch_size": 2, "gradient_checkpointing": True}),
}
METHOD_TUNING_CASES = list(zip(runs.METHODS * 2, ("lora", "full") * 7, strict=True))


@pytest.mark.parametrize(
    ("method", "tuning"), [*METHOD_TUNING_CASES[2:4], *mark_slow(METHOD_TUNING_CASES[:2] + METHOD_TUNING_CASES[4:])]
)
def test_result_is_independent_of_stage_ranks_and_micro_batches(method, tuning, models, tmp_path):
    common = {"adapter": {} if tuning == "lora" else None, "trainer_kwargs": runs.get_auxiliary_models(method, models)}
    baseline = ranks.run(1, runs.train, method, models(), tmp_path / "plain", **common, **BASELINE_LAYOUT)
    for name, (size, layout) in LAYOUTS.items():
        print(name)
        runs.assert_same_result(
            baseline, ranks.run(size, runs.train, method, models(), tmp_path / name, **common, **layout)
        )


@pytest.mark.parametrize(("method", "tuning"), [*METHOD_TUNING_CASES[10:], *mark_slow(METHOD_TUNING_CASES[:10])])
def test_optimized_paths_match_baseline_gradients(method, tuning, models, tmp_path):
    """Run one unclipped update with learning_rate=1, which changes each weight by its gradient."""
    common = {"adapter": {"init_lora_weights": False} if tuning == "lora" else None, "max_steps": 1}
    common |= {"learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    common |= {
        "trainer_kwargs": runs.get_auxiliary_models(method, models),
        **({"num_ppo_epochs": 1} if method == "ppo" else {}),
    }
    baseline = ranks.run(1, runs.train, method, models(), tmp_path / "plain", **common, **BASELINE_LAYOUT)
    for name, config in {
        "resident": runs.make_zero_config(3),
        "by block": runs.make_zero_config(3, **NO_REUSE),
    }.items():
        optimized = ranks.run(
            2, runs.train, method, models(), tmp_path / name, **common, micro_batch_size=3, deepspeed=config
        )
        runs.assert_same_result(baseline, optimized)


def run_dpo_oracle(directory, rows, eval_rows, *, beta, learning_rate, max_steps):
    """Run DPO one sequence at a time with only transformers and PyTorch. Each update uses all rows."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, policy = AutoTokenizer.from_pretrained(directory), AutoModelForCausalLM.from_pretrained(directory).eval()
    reference = copy.deepcopy(policy).requires_grad_(False)

    def compute_log_prob(model, prompt, answer):
        prefix = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True)["input_ids"]
        ids = torch.tensor(tokenizer.apply_chat_template(prompt + answer, return_dict=True)["input_ids"])
        token_logps = model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])
        return token_logps[len(prefix) - 1 :].sum()

    def compute_log_ratio(row, side):
        return compute_log_prob(policy, row["prompt"], row[side]) - compute_log_prob(
            reference, row["prompt"], row[side]
        )

    def compute_mean_loss(pairs):
        margins = torch.stack([compute_log_ratio(row, "chosen") - compute_log_ratio(row, "rejected") for row in pairs])
        return -torch.nn.functional.logsigmoid(beta * margins).mean()

    optimizer, history = torch.optim.SGD(policy.parameters(), lr=learning_rate), []
    for _ in range(max_steps):
        optimizer.zero_grad()
        loss = compute_mean_loss(rows)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        history.append({"loss": loss.item(), "grad_norm": norm.item()})
    history.append({"eval_loss": compute_mean_loss(eval_rows).item()})
    weights, initial_weights = (
        dict(model.named_parameters("model", remove_duplicate=False)) for model in (policy, reference)
    )
    return runs.Result(history, weights, initial_weights)


def train_and_count_rows(*args, **settings):
    """Return the result, and the maximum row count of a forward pass."""
    trainer, row_counts = runs.build_trainer(*args, **settings), set()
    embeddings = trainer.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda module, inputs: row_counts.add(len(inputs[0])))
    trainer.train()
    return runs.collect_result(trainer), max(row_counts)


@pytest.mark.parametrize(
    "model_type", ["llama", "gpt2", "bloom", *mark_slow(["mistral", "qwen2", "qwen3", "gpt_neox"])]
)
def test_packed_and_padded_batches_match_oracle(model_type, models, tmp_path):
    model, rows, eval_rows = (
        models(model_type),
        tiny.make_rows("dpo", runs.ROWS_PER_UPDATE),
        tiny.make_rows("dpo", 5, seed=1),
    )
    common = {"beta": 0.1, "learning_rate": 0.05, "max_steps": 2}
    expected = run_dpo_oracle(model, rows, eval_rows, **common)
    common |= {"trainer_kwargs": {"train_dataset": rows, "eval_dataset": eval_rows}, "lr_scheduler_type": "constant"}
    padded = ranks.run(1, runs.train, "dpo", model, tmp_path / "padded", **common, **BASELINE_LAYOUT)
    packed, max_row_count = ranks.run(
        2, train_and_count_rows, "dpo", model, tmp_path / "packed", **common, micro_batch_size=3
    )
    # Three pairs are packed in one row, or padded in six.
    assert max_row_count == (6 if model_type == "bloom" else 1)
    for actual in (padded, packed):
        runs.assert_same_result(expected, actual)
        runs.assert_same_update(expected, actual, tolerance=1e-4)


@pytest.mark.parametrize("method", ["gkd", *mark_slow(["dpo"])])
@pytest.mark.parametrize(
    "adapter",
    [
        None,
        {"target_modules": ["q_proj", "lm_head"]},
        {"modules_to_save": ["lm_head"]},
        {"use_dora": True},
        {"trainable_token_indices": [7, 9]},
    ],
    ids=["trained", "wrapped", "copied", "dora", "tokens"],
)
def test_chunked_tied_output_layer_matches_baseline(method, adapter, models, tmp_path):
    long_rows = [
        {**row, "chosen": tiny.make_messages("assistant", "abc" * 25 * repeat_count)}
        for repeat_count, row in enumerate(tiny.make_rows("dpo", 6), 1)
    ]
    model = models(tie_word_embeddings=True)
    common = {
        "adapter": adapter,
        "trainer_kwargs": {"train_dataset": long_rows, **runs.get_auxiliary_models(method, models)},
        "max_steps": 2,
    }
    common["learning_rate"] = 0.005
    baseline = ranks.run(1, runs.train, method, model, tmp_path / "plain", **common, **BASELINE_LAYOUT)
    sharded = ranks.run(
        2, runs.train, method, model, tmp_path / "sharded", **common, deepspeed=runs.make_zero_config(3, **NO_REUSE)
    )
    runs.assert_same_result(baseline, sharded, weights=True, tolerance=1e-5)


@pytest.mark.parametrize("length", [150, *mark_slow([2100])])  # below and above CHUNK_TOKENS
def test_long_completions_with_sliced_vocabulary_match_baseline(length, models, tmp_path):
    answer = tiny.make_messages("assistant", "abcde" * (length // 5))
    rows = [{**row, "completion": answer} for row in tiny.make_rows("sft", 6)]
    common = {"adapter": {"init_lora_weights": False}, "trainer_kwargs": {"train_dataset": rows}, "max_length": 4096}
    common |= {"learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0, "max_steps": 1}
    model = models(vocab_size=1300)
    baseline = ranks.run(1, runs.train, "sft", model, tmp_path / "plain", **common, **BASELINE_LAYOUT)
    sharded = {"micro_batch_size": 3, "deepspeed": runs.make_zero_config(3, **NO_REUSE)}
    runs.assert_same_result(baseline, ranks.run(2, runs.train, "sft", model, tmp_path / "fast", **common, **sharded))


@pytest.mark.parametrize("method", ["ppo", *mark_slow(["gkd"])])
def test_generation_with_sharded_weights_matches_baseline(method, models, tmp_path):
    common = {"trainer_kwargs": runs.get_auxiliary_models(method, models), "max_completion_length": 30, "max_steps": 2}
    common |= {"seq_kd": True} if method == "gkd" else {}
    baseline = ranks.run(1, runs.train, method, models(), tmp_path / "plain", **common, **BASELINE_LAYOUT)
    sharded = {
        "ds3_gather_for_generation": False,
        "rollout_batch_size": 2,
        "deepspeed": runs.make_zero_config(3, **NO_REUSE),
    }
    runs.assert_same_result(
        baseline, ranks.run(2, runs.train, method, models(), tmp_path / "sharded", **common, **sharded)
    )
    assert 0 < baseline.get_column("completions/clipped_ratio")[0] < 1


@pytest.mark.parametrize("adapter", [None, {}], ids=["full", "lora"])
@pytest.mark.parametrize("stage", [3, *mark_slow([2])])
def test_experts_used_by_one_rank_match_baseline(stage, adapter, models, tmp_path):
    model, common = models("qwen3_moe"), {"adapter": adapter, "max_length": 4, "save": True}
    baseline = ranks.run(1, runs.train, "ppo", model, tmp_path / "plain", **common, **BASELINE_LAYOUT)
    runs.assert_same_result(
        baseline,
        ranks.run(2, runs.train, "ppo", model, tmp_path / "z", **common, deepspeed=runs.make_zero_config(stage)),
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("stage", [3, *mark_slow([0])])
def test_half_precision_approximates_fp32(stage, precision, models, tmp_path):
    config = runs.make_zero_config(stage) | {"fp16": {"initial_scale_power": 8}}
    # At a lower rate, rounding the weights to bf16 moves them about as far as training does.
    common = {"adapter": {}, "learning_rate": 0.5}
    fp32_result = ranks.run(2, runs.train, "dpo", models(), tmp_path / "fp32", **common, record_initial_weights=True)
    half_result = ranks.run(
        2, runs.train, "dpo", models(), tmp_path / "16", **common, deepspeed=config, **{precision: True}
    )
    assert {str(weight.dtype) for weight in half_result.weights.values()} == {
        {"bf16": "torch.bfloat16", "fp16": "torch.float16"}[precision]
    }
    runs.assert_same_result(fp32_result, half_result, tolerance=0.05, weights=False)
    runs.assert_same_update(fp32_result, half_result, tolerance={"bf16": 0.05, "fp16": 0.01}[precision])


def test_offload_matches_baseline(models, tmp_path):
    settings = {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-4}
    baseline = ranks.run(
        1,
        runs.train,
        "gkd",
        models(),
        tmp_path / "plain",
        trainer_kwargs=runs.get_auxiliary_models("gkd", models),
        **settings,
        **BASELINE_LAYOUT,
    )
    settings |= {"deepspeed": "zero3_offload", "teacher_deepspeed": "zero0", "offload_teacher_model": True}
    runs.assert_same_result(
        baseline,
        ranks.run(
            2,
            runs.train,
            "gkd",
            models(),
            tmp_path / "z",
            trainer_kwargs=runs.get_auxiliary_models("gkd", models),
            **settings,
        ),
    )
