"""The keys of LLaMA-Factory that can be translated independently of other keys."""

from __future__ import annotations

import os

from dscompat._support.errors import ConfigError
from dscompat.config.compat.key_rules import (
    KeyRule,
    accept_only,
    defer_key,
    forward_key,
    ignore_keys,
    map_choices,
    map_flag,
    map_loading_option,
    negate_flag,
    reject_keys,
    split_names,
)
from dscompat.config.compat.transformers_keys import CUSTOM_LOSS_HINT, FULL_MATRIX_REASON, SFT_RULES
from dscompat.config.compat.trl_keys import SAMPLING_OPTIONS_REASON
from dscompat.config.fields import convert_value
from dscompat.recipes.core import common_keys
from dscompat.recipes.core.argument_parsing import PRETRAINING_HINT

_BIT_CHOICES: dict[str, dict[str, object]] = {"4": {}, "8": {}}


def translate_targets(key: str, value: object) -> dict[str, object]:
    """Translate a list of target modules, in which LLaMA-Factory's `all` means `all-linear`."""
    names = convert_value(key, value, list[str] | None) or []
    return {"lora_target_modules": ["all-linear" if name == "all" else name for name in names] or None}


def _translate_special_tokens(key: str, value: object) -> dict[str, object]:
    tokens = value.split(",") if isinstance(value, str) else convert_value(key, value, list[str])
    return {"new_special_tokens": [token.strip() for token in tokens]}


def _check_tokenized_path(key: str, value: object) -> dict[str, object]:
    path = convert_value(key, value, str)
    if os.path.isdir(path) and os.listdir(path):
        raise ConfigError(f"'{key}' contains rows that LLaMA-Factory would use. Pass it as dataset, or remove the key.")
    return {}


ALIASES = {
    **common_keys.ALIASES,
    "model_name_or_path": "model",
    "adapter_name_or_path": "adapter",
    "ref_model_adapters": "ref_adapter",
    "additional_target": "lora_modules_to_save",
    "cutoff_len": "max_length",
    "buffer_size": "shuffle_buffer_size",
    "default_system": "system",
    "preprocessing_num_workers": "dataset_num_proc",
    "pref_beta": "beta",
    "pref_loss": "loss_type",
    "dpo_label_smoothing": "label_smoothing",
    "kto_chosen_weight": "desirable_weight",
    "kto_rejected_weight": "undesirable_weight",
    "reward_model": "reward",
    "ppo_epochs": "num_ppo_epochs",
    "ppo_target": "kl_target",
    "ppo_score_norm": "use_score_norm",
    "ppo_whiten_rewards": "whiten_rewards",
    "max_new_tokens": "max_completion_length",
    "quantization_type": "bnb_4bit_quant_type",
    "double_quantization": "use_bnb_nested_quant",
    "enable_liger_kernel": "use_liger_kernel",
    "moe_aux_loss_coef": "router_aux_loss_coef",
    "early_stopping_steps": "early_stopping_patience",
    "swanlab_run_name": "run_name",
}
METHOD_RULES = {
    "sft": {
        **SFT_RULES,
        "train_on_prompt": map_flag(train_on="all"),
        "mask_history": map_flag(train_on="last_answer"),
        **{f"use_{loss_type}_loss": map_flag(loss_type=loss_type) for loss_type in ("dft", "asft", "eaft")},
        **ignore_keys("sft has no such loss", "pref_loss"),
    }
}
RULES = {
    **common_keys.RULES,
    "stage": map_choices(
        "`method`", PRETRAINING_HINT, **{name: {"method": name} for name in ("sft", "rm", "dpo", "kto", "ppo")}
    ),
    "finetuning_type": map_choices(
        "LoRA, of rank 8 by default, all weights, the last layers, or OFT",
        lora={},
        full={},
        freeze={},
        oft={"peft_type": "oft"},
    ),
    "lora_target": KeyRule("`lora_target_modules`", translate_targets),
    **dict.fromkeys(("oft_target", "oft_rank", "oft_block_size", "module_dropout"), defer_key("a setting of OFT")),
    "pure_bf16": map_flag(bf16=True),  # false only means mixed precision
    "neat_packing": map_flag(packing=True),
    "dataset_dir": defer_key("the directory of `dataset_info.json`"),
    "tokenized_path": KeyRule("refused if it contains rows", _check_tokenized_path, "tokens are cached automatically"),
    "reward_model_type": map_choices("inferred from `reward_model` itself", lora={}, full={}, api={}),
    "reward_model_adapters": defer_key("an adapter on `reward_model`"),
    "disable_gradient_checkpointing": negate_flag("gradient_checkpointing"),
    "disable_shuffling": negate_flag("shuffle_dataset"),
    "cache_dir": map_loading_option("cache_dir"),
    "hf_hub_token": KeyRule(
        "`hub_token`, and `token` in `model_init_kwargs`",
        lambda key, value: {"hub_token": value, "model_init_kwargs": {"token": value}},
    ),
    "use_swanlab": defer_key("swanlab in `report_to`"),
    **common_keys.map_environment_variables(
        swanlab_api_key="SWANLAB_API_KEY",
        swanlab_project="SWANLAB_PROJECT",
        swanlab_workspace="SWANLAB_WORKSPACE",
        swanlab_mode="SWANLAB_MODE",
        swanlab_logdir="SWANLAB_LOG_DIR",
    ),
    "do_sample": accept_only(True, "rollouts are always sampled"),
    "mix_strategy": accept_only("concat", "datasets are joined and shuffled. Set their proportions with num_samples"),
    "ignore_pad_token_for_loss": accept_only(True, "padding is never trained on"),
    "quantization_bit": common_keys.QUANT_BITS_RULE,
    "quantization_method": common_keys.QUANT_METHOD_RULE,
    "ref_model_quantization_bit": map_choices("the bits of `ref_model`", **_BIT_CHOICES),
    "reward_model_quantization_bit": map_choices("the bits of `reward_model`", **_BIT_CHOICES),
    "flash_attn": common_keys.map_attention(
        auto=None,
        disabled="eager",
        fa2="flash_attention_2",
        fa3="flash_attention_3",
        true="flash_attention_2",
        false=None,
    ),
    **reject_keys("training continues the existing adapter. Merge it first to train a new one", "create_new_adapter"),
    **reject_keys("pass the adapter's directory as adapter_name_or_path", "adapter_folder"),
    **reject_keys("only sft has that choice", "train_on_prompt use_dft_loss use_asft_loss use_eaft_loss"),
    **ignore_keys("only the last answer is trained on anyway", "mask_history"),
    "add_special_tokens": KeyRule("`new_special_tokens`", _translate_special_tokens),
    "resize_vocab": defer_key("only with `add_special_tokens`, for which the embeddings always grow"),
    **reject_keys("only special tokens are added. Use add_special_tokens", "add_tokens new_special_tokens_config"),
    "init_special_tokens": accept_only("noise_init", "a new embedding starts at the mean of the others"),
    **reject_keys(common_keys.MODEL_CONFIG_REASON, "shift_attn mixture_of_depths"),
    **reject_keys("the model's weights are loaded. Save a new model first", "train_from_scratch"),
    "use_llama_pro": forward_key("with `finetuning_type: freeze`, the trained layers are spread evenly"),
    "pissa_init": defer_key("`init_lora_weights: pissa` in `peft_kwargs`"),
    "pissa_iter": defer_key("the iterations of PiSSA's fast SVD, or -1 for an exact one"),
    **ignore_keys("PiSSA is always saved as an ordinary adapter", "pissa_convert"),
    **reject_keys(FULL_MATRIX_REASON, "use_galore use_apollo use_badam use_adam_mini use_muon"),
    **reject_keys("DeepSpeed is the only back end. Use deepspeed: zero3", "use_kt use_mca use_hyper_parallel"),
    **reject_keys("dscompat trains in bf16, fp16 or fp32", "fp8"),
    **reject_keys("DeepSpeed places the weights. Use deepspeed: zero3", "quantization_device_map"),
    **reject_keys(
        "the tokenizer's chat template renders all text. Pass another template as chat_template_path",
        "tool_format preserve_thinking split_special_tokens",
    ),
    **reject_keys(
        "the model's processor creates the patches. Edit its config", "image_do_pan_and_scan crop_to_patches"
    ),
    **reject_keys(SAMPLING_OPTIONS_REASON, num_beams=1),
    **reject_keys(f"dscompat lacks that variant of the loss. {CUSTOM_LOSS_HINT}", "ld_alpha", pref_bco_weight=0),
    **ignore_keys(
        "dscompat trains on no video or audio",
        "video_max_pixels video_min_pixels video_fps video_maxlen use_audio_in_video audio_sampling_rate",
    ),
    **ignore_keys("they change only rounding", "upcast_layernorm upcast_lmhead_output"),
    **ignore_keys("names are looked up on the Hugging Face Hub", "ms_hub_token om_hub_token"),
    **ignore_keys("MASTER_ADDR, MASTER_PORT and NNODES start the ranks", "ray_num_workers ray_init_kwargs"),
    **ignore_keys("MASTER_ADDR, MASTER_PORT and NNODES start the ranks", "master_addr master_port"),
    **ignore_keys(
        "they belong to chat or export",
        """infer_backend infer_dtype offload_folder use_kv_cache export_dir export_size export_device
        export_quantization_bit export_quantization_dataset export_quantization_nsamples export_quantization_maxlen
        export_legacy_format export_hub_model_id vllm_maxlen vllm_gpu_util vllm_max_lora_rank vllm_config
        sglang_maxlen sglang_mem_fraction sglang_tp_size sglang_config sglang_lora_backend skip_special_tokens""",
    ),
    **ignore_keys(
        "they change only what is logged",
        """print_param_status compute_accuracy include_effective_tokens_per_second eval_on_each_dataset
        swanlab_lark_webhook_url swanlab_lark_secret enable_torch_profiler profiler_output_dir profiler_wait_steps
        profiler_warmup_steps profiler_active_steps profiler_repeat profiler_record_shapes profiler_profile_memory
        profiler_with_stack profile_modules""",
    ),
    **ignore_keys(
        "they configure a disabled feature",
        """kt_weight_path kt_expert_checkpoint_path kt_use_lora_experts kt_lora_expert_num
        kt_lora_expert_intermediate_size interleave_probs eval_num_beams length_penalty fp8_backend
        fp8_enable_fsdp_float8_all_gather galore_target galore_rank galore_update_interval
        galore_scale galore_proj_type galore_layerwise apollo_target apollo_rank apollo_update_interval apollo_scale
        apollo_proj apollo_proj_type apollo_scale_type apollo_layerwise apollo_scale_front badam_mode
        badam_start_block badam_switch_mode badam_switch_interval badam_update_ratio badam_mask_mode badam_verbose
        hyper_parallel_args""",
    ),
}
PERFORMANCE_KEYS = common_keys.PERFORMANCE_KEYS | split_names(
    """overwrite_cache preprocessing_batch_size use_unsloth use_unsloth_gc use_reentrant_gc low_cpu_mem_usage
    use_fast_tokenizer use_v1_kernels data_shared_file_system"""
)
