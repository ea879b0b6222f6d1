"""The keys of transformers' TrainingArguments, which TRL, LLaMA-Factory and ms-swift all accept."""

from __future__ import annotations

from dscompat._support.errors import ConfigError
from dscompat._support.safe_text import quote_value
from dscompat.config.compat.key_rules import (
    KeyRule,
    KeyTable,
    accept_only,
    defer_key,
    forward_key,
    ignore_keys,
    map_choices,
    normalize_value,
    parse_bool,
    reject_keys,
    split_names,
)

CUSTOM_LOSS_HINT = "Pass a custom loss as loss_func"
FULL_MATRIX_REASON = "that optimizer needs full weight matrices, which ZeRO shards. To save memory use LoRA or offload"
NO_GENERATION_REASON = "evaluation does not generate. Use compute_metrics, or evaluate the saved model"
SFT_RULES = {"neftune_noise_alpha": KeyRule("the same", lambda key, value: {key: value})}


def _translate_activation_checkpointing(key: str, value: object) -> dict[str, object]:
    return {} if value is None else {"gradient_checkpointing": parse_bool(key, value)}


def _check_accelerator_config(key: str, value: object) -> dict[str, object]:
    if "'split_batches': true" in normalize_value(value).replace('"', "'"):
        raise ConfigError(
            f"'{key}' is {quote_value(value)}, but batch sizes are always per rank. Divide them by the world size."
        )
    return {}


TABLE = KeyTable(
    aliases={
        "evaluation_strategy": "eval_strategy",
        "vllm_max_model_len": "vllm_max_model_length",
        "streaming": "stream_dataset",
        "per_gpu_train_batch_size": "per_device_train_batch_size",
        "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    },
    rules={
        "activation_checkpointing": KeyRule("`gradient_checkpointing`", _translate_activation_checkpointing),
        "train_sampling_strategy": map_choices(
            "`shuffle_dataset`",
            "Micro-batches have no padding, so grouping by length would gain nothing.",
            random={"shuffle_dataset": True},
            sequential={"shuffle_dataset": False},
        ),
        "accelerator_config": KeyRule(
            "not used, and refused with `split_batches`", _check_accelerator_config, "accelerate is not used"
        ),
        **dict.fromkeys(
            ("project", "trackio_space_id", "trackio_bucket_id", "trackio_static_space_id"),
            forward_key("passed to Trackio"),
        ),
        **dict.fromkeys(("remove_unused_columns", "no_remove_unused_columns"), defer_key("all columns reach rewards")),
        "average_tokens_across_devices": accept_only(True, "the loss is always averaged over all ranks"),
        "save_safetensors": accept_only(True, "weights are always saved as safetensors"),
        **reject_keys("dscompat does not predict. Use the saved model for that", "do_predict"),
        **reject_keys(NO_GENERATION_REASON, "predict_with_generate"),
        **reject_keys(f"token labels are not smoothed. {CUSTOM_LOSS_HINT}", label_smoothing_factor=0),
        **reject_keys("only sft adds noise to embeddings. Remove the key", "neftune_noise_alpha"),
        **reject_keys("dscompat shards with DeepSpeed. Use deepspeed: zero3", "fsdp"),
        **reject_keys("it configures accelerate. Use deepspeed and sequence_parallel_size", "parallelism_config"),
        **reject_keys("the batch size is never changed. --dry-run shows what fits", "auto_find_batch_size"),
        **reject_keys(
            "a resumed run continues from its data position. For a new run, pass the checkpoint as the model",
            "ignore_data_skip",
        ),
        **reject_keys("evaluation is never delayed. Increase eval_steps", eval_delay=0),
        **reject_keys("compute_metrics gets all rows at once. See preprocess_logits_for_metrics", "batch_eval_metrics"),
        **reject_keys("compute_metrics gets only predictions and labels", "include_for_metrics"),
        **reject_keys("torch selects the kernels. Call transformers.enable_full_determinism first", "full_determinism"),
        **ignore_keys("a GPU is used if one is visible (see CUDA_VISIBLE_DEVICES)", "use_cpu no_cuda"),
        **ignore_keys("a signal always saves a checkpoint", "enable_jit_checkpoint"),
        **ignore_keys("callbacks are always restored", "restore_callback_states_from_checkpoint"),
        **ignore_keys("only the final model is uploaded", "hub_strategy hub_always_push"),
        **ignore_keys(
            "they configure a disabled feature",
            """fsdp_config optim_target_modules generation_max_length generation_num_beams generation_config
            length_column_name label_names local_rank""",
        ),
        **ignore_keys(
            "they change only what is logged",
            """log_level log_level_replica log_on_each_node logging_nan_inf_filter include_num_input_tokens_seen
            include_tokens_per_second skip_memory_metrics debug prediction_loss_only eval_do_concat_batches
            eval_use_gather_object""",
        ),
    },
    performance_keys=split_names(
        """dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
        dataloader_multiprocessing_context dataloader_in_order ddp_find_unused_parameters ddp_backend
        ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph tf32 torch_compile torch_compile_backend
        torch_compile_mode torch_empty_cache_steps gradient_checkpointing_kwargs activation_checkpointing_kwargs
        eval_accumulation_steps group_by_length sortish_sampler vllm_device liger_kernel_config use_cache
        bf16_full_eval fp16_full_eval"""
    ),
)
