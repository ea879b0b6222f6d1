"""The keys and defaults of TRL's configs, for the command line and for Python."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from dscompat.config.compat import transformers_keys
from dscompat.config.compat.key_rules import (
    KeyRule,
    KeyTable,
    accept_only,
    defer_key,
    forward_key,
    ignore_keys,
    map_choices,
    parse_bool,
    reject_keys,
    split_names,
)
from dscompat.config.compat.transformers_keys import CUSTOM_LOSS_HINT

FIXED_REFERENCE_REASON = "the reference model is never updated. Start a new run from the trained model"
SAMPLING_OPTIONS_REASON = "sampling supports only temperature, top_k, top_p and repetition_penalty"


def _translate_completion_only_loss(key: str, value: object) -> dict[str, object]:
    return {} if value is None or parse_bool(key, value) else {"train_on": "all"}


def _translate_assistant_only_loss(key: str, value: object) -> dict[str, object]:
    return {"train_on": "answers" if parse_bool(key, value) else "whole_messages"}


_ANSWER_ONLY_RULES = {
    "assistant_only_loss": accept_only(True, "only the assistant's turns are trained on"),
    "completion_only_loss": accept_only(True, "only the completion is trained on"),
}
_PAIR_LENGTH_RULES = reject_keys(
    "only max_length and truncation_mode truncate rows", "max_prompt_length max_completion_length"
)
TABLE = KeyTable(
    aliases={
        **transformers_keys.TABLE.aliases,
        "max_seq_length": "max_length",
        "max_new_tokens": "max_completion_length",
        "response_length": "max_completion_length",
        "local_rollout_forward_batch_size": "rollout_batch_size",
    },
    rules={
        **transformers_keys.TABLE.rules,
        **_ANSWER_ONLY_RULES,
        **ignore_keys("train, evaluate and predict are methods of the trainer", "do_train do_eval"),
        "trust_remote_code": forward_key("the same in `model_init_kwargs`"),
        "teacher_model_name_or_path": forward_key("`teacher_model`"),
        "dataset_text_field": forward_key("the column that contains plain text"),
        "packing_strategy": map_choices(
            "`packing` never splits a row", "Rows are truncated to max_length.", bfd={}, ffd={}
        ),
        "num_mini_batches": accept_only(1, "each update uses the full batch. See ppo_buffer_size"),
        "stop_token": map_choices("completions always end at the end-of-sequence token", eos={}, none={}),
        **reject_keys("pass the token as a string in stop_words", "stop_token_id"),
        **reject_keys("rows are always prepared. A row with input_ids is used unchanged", "dataset_kwargs"),
        **reject_keys(FIXED_REFERENCE_REASON, "sync_ref_model"),
        **reject_keys("only decoder models are trained", "is_encoder_decoder"),
        **reject_keys(
            SAMPLING_OPTIONS_REASON, "min_p generation_kwargs vllm_structured_outputs_regex vllm_guided_decoding_regex"
        ),
        **reject_keys("the output layer has the model's precision. Train in fp32", "cast_lm_head_to_fp32"),
        **reject_keys(
            f"dscompat lacks that variant of the loss. {CUSTOM_LOSS_HINT}",
            "ld_alpha use_weighting use_adaptive_entropy off_policy_mask_threshold reference_free",
            f_divergence_type="reverse_kl",
            top_entropy_quantile=1,
            entropy_coef=0,
            kl_estimator="k1",
            alpha=0,
        ),
        **ignore_keys("padding is never trained on", "pad_token padding_value label_pad_token_id"),
        **ignore_keys("evaluation takes as many completions as training", "num_generations_eval"),
        **ignore_keys(
            "they configure a disabled feature",
            """f_alpha_divergence_coef ref_model_mixup_alpha ref_model_sync_steps vespo_k_pos vespo_lambda_pos
            vespo_k_neg vespo_lambda_neg entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target""",
        ),
        **ignore_keys(
            "they change only what is logged",
            """log_multimodal num_completions_to_print log_unique_prompts wandb_log_unique_prompts
            log_completions_hub_repo num_sample_generations exp_name generate_during_eval""",
        ),
    },
    method_rules={
        "sft": {
            **transformers_keys.SFT_RULES,
            "assistant_only_loss": KeyRule(
                "`train_on: answers`, or if false `whole_messages`", _translate_assistant_only_loss
            ),
            "completion_only_loss": KeyRule("`train_on: all`, if false", _translate_completion_only_loss),
        },
        "kto": {
            "loss_type": accept_only("kto", f"only the standard KTO loss is supported. {CUSTOM_LOSS_HINT}"),
            **_PAIR_LENGTH_RULES,
        },
        "gkd": {
            "loss_type": accept_only("nll", "GKD uses the distillation loss"),
            "assistant_only_loss": defer_key("GKD trains on the answers"),
        },
        "cpo": {"cpo_alpha": KeyRule("`rpo_alpha`", lambda key, value: {"rpo_alpha": value}), **_PAIR_LENGTH_RULES},
        **dict.fromkeys(("dpo", "orpo"), _PAIR_LENGTH_RULES),
    },
    performance_keys=transformers_keys.TABLE.performance_keys
    | split_names(
        """precompute_ref_log_probs precompute_ref_batch_size activation_offloading pad_to_multiple_of eval_packing
        cache_implementation use_transformers_continuous_batching transformers_continuous_batching_config
        use_transformers_paged use_logits_to_keep"""
    ),
)


def get_defaults(method: str) -> dict[str, object]:
    """Return TRL's defaults for `method` that differ from those of the native config."""
    values: dict[str, object] = {"gradient_checkpointing": True}
    if method in ("grpo", "rloo"):
        values["disable_dropout"] = False
    if method == "sft":
        values["train_on"] = "whole_messages"
    if method == "kto":
        values["shuffle_dataset"] = False
    return values


def drop_ignored_settings(method: str, raw_values: Mapping[str, Any], explicit: dict[str, object]) -> Iterator[str]:
    """Remove the settings from `explicit` that TRL ignores but dscompat would apply, and yield a warning for each."""
    shuffles_in_sampler = method in ("sft", "gkd") and "train_sampling_strategy" not in raw_values
    if shuffles_in_sampler and "shuffle_dataset" in raw_values and not explicit.pop("shuffle_dataset", True):
        yield "as in TRL, the rows are shuffled anyway. train_sampling_strategy: sequential keeps their order."
    losses = explicit.get("loss_type", "sigmoid")
    if method == "dpo" and explicit.get("label_smoothing") and losses in ("sigmoid", ["sigmoid"]):
        del explicit["label_smoothing"]
        yield "as in TRL, 'label_smoothing' has no effect on the sigmoid loss. The robust loss applies it."
