"""The keys of ms-swift that can be translated independently of other keys."""

from __future__ import annotations

import re
from typing import Any

from dscompat._support.errors import ConfigError
from dscompat._support.file_reading import read_text
from dscompat._support.safe_text import quote_value
from dscompat.config.compat.key_rules import (
    KeyRule,
    accept_only,
    defer_key,
    ignore_keys,
    map_choices,
    map_flag,
    map_loading_option,
    parse_bool,
    reject_keys,
    split_names,
)
from dscompat.config.compat.transformers_keys import (
    CUSTOM_LOSS_HINT,
    FULL_MATRIX_REASON,
    NO_GENERATION_REASON,
    SFT_RULES,
)
from dscompat.config.compat.trl_keys import FIXED_REFERENCE_REASON, SAMPLING_OPTIONS_REASON
from dscompat.config.fields import convert_value
from dscompat.recipes.core import common_keys
from dscompat.recipes.core.job import ensure_list

_TRAIN_ON = {"default": "answers", "last_round": "last_answer", "all": "all"}
# Template names that denote a different format in ms-swift than in LLaMA-Factory.
_TEMPLATES = {
    "qwen": "chatml_helpful",
    "qwen3_nothinking": "chatml",
    "qwen2_5": "qwen",
    "default": "swift_default",
}
_TUNER_HINT = "See peft_type for other adapter types."


def _read_text_file(key: str, name: str) -> str:
    try:
        return read_text(name)
    except (OSError, ValueError) as error:
        raise ConfigError(f"'{key}' names the file {quote_value(name)}, which cannot be read: {error}") from None


def _translate_system(key: str, value: object) -> dict[str, object]:
    text = convert_value(key, value, str | None)
    if text is None or not text.endswith(".txt"):
        return {"system": text and text.replace("\\n", "\n")}  # as ms-swift does, for shells
    return {"system": _read_text_file(key, text)}


def _translate_special_tokens(key: str, value: object) -> dict[str, object]:
    tokens = []
    for item in map(str, ensure_list(value)):
        tokens += _read_text_file(key, item).split() if item.endswith(".txt") else [item]
    return {key: tokens}


def _build_loss_scale_rule(**turn_options: dict[str, Any]) -> KeyRule:
    options = turn_options | {"ignore_empty_think": {"ignore_empty_think": True}}
    single_rule = map_choices("these, alone or joined by +", "A turn can set `loss_scale` in the row.", **options)

    def apply(key: str, value: object) -> dict[str, object]:
        return {
            name: native_value
            for part in str(value).split("+")
            for name, native_value in single_rule.apply(key, part).items()
        }

    return KeyRule(single_rule.description, apply)


def _check_agent_template(key: str, value: object) -> dict[str, object]:
    return accept_only("hermes", "the chat template renders tools. Pass another as chat_template_path").apply(
        key, value
    )


def _translate_scale_rewards(key: str, value: object) -> dict[str, object]:
    return {"multi_objective_aggregation": "normalize_then_sum"} if value == "gdpo" else {key: value}


def _map_tuner_option(name: str, value_type: object) -> KeyRule:
    return KeyRule(
        f"`{name}` in `peft_kwargs`", lambda key, value: {"peft_kwargs": {name: convert_value(key, value, value_type)}}
    )


_TUNER = map_choices(
    "LoRA, of rank 8 by default, all weights, or `peft_type`",
    _TUNER_HINT,
    lora={},
    full={},
    bone={"peft_type": "miss"},  # PEFT's current name for it
    boft={"peft_type": "boft"},
    fourierft={"peft_type": "fourierft"},
)
_INITIALIZATION = map_choices(
    "`init_lora_weights` in `peft_kwargs`",
    "The others need a pass over the data, or a quantizer.",
    true={},
    false={"peft_kwargs": {"init_lora_weights": False}},
    **{name: {"peft_kwargs": {"init_lora_weights": name}} for name in ("gaussian", "orthogonal", "olora", "pissa")},
)


def _translate_initialization(key: str, value: object) -> dict[str, object]:
    is_fast_pissa = re.fullmatch(r"pissa_niter_\d+", str(value))
    return {"peft_kwargs": {"init_lora_weights": value}} if is_fast_pissa else _INITIALIZATION.apply(key, value)


TUNER_OPTIONS = {
    "boft": {"boft_block_size": 4, "boft_block_num": 0, "boft_n_butterfly_factor": 1, "boft_dropout": 0.0},
    "fourierft": {"fourier_n_frequency": 2000, "fourier_scaling": 300.0},
}
ALIASES = {
    **common_keys.ALIASES,
    "ENV": "env",
    "adapters": "adapter",
    "ref_adapters": "ref_adapter",
    "val_dataset": "eval_dataset",
    "split_dataset_ratio": "val_size",
    "train_dataloader_shuffle": "shuffle_dataset",
    "target_modules": "lora_target_modules",
    "modules_to_save": "lora_modules_to_save",
    "lorap_lr_ratio": "loraplus_lr_ratio",
    "max_new_tokens": "max_completion_length",
    "response_length": "max_completion_length",
    "local_rollout_forward_batch_size": "rollout_batch_size",
    "early_stop_interval": "early_stopping_patience",
    "bnb_4bit_use_double_quant": "use_bnb_nested_quant",
    "use_liger": "use_liger_kernel",
    "max_pixels": "image_max_pixels",
    "freeze_vit": "freeze_vision_tower",
    "freeze_aligner": "freeze_multi_modal_projector",
    "freeze_llm": "freeze_language_model",
    "tau_pos": "sapo_temperature_pos",
    "tau_neg": "sapo_temperature_neg",
    "vllm_server_group_port": "vllm_group_port",
    "swanlab_exp_name": "run_name",
}
METHOD_RULES = {
    "sft": {
        **SFT_RULES,
        "loss_scale": _build_loss_scale_rule(
            **{name: {"train_on": native_value} for name, native_value in _TRAIN_ON.items()},
            hermes={"tool_call_weight": 2},
        ),
        "enable_dft_loss": map_flag(loss_type="dft"),
    },
    "kto": {"loss_type": accept_only("kto", f"only the standard KTO loss is supported. {CUSTOM_LOSS_HINT}")},
}
RULES = {
    **common_keys.RULES,
    "rlhf_type": map_choices(
        "`method`",
        **{name: {"method": name} for name in ("dpo", "kto", "ppo", "grpo", "gkd", "rm")},
        **{name: {"method": "dpo"} for name in ("orpo", "simpo", "cpo")},
    ),
    "cpo_alpha": defer_key("`rpo_alpha` of cpo and simpo"),
    "train_type": _TUNER,
    "tuner_type": _TUNER,
    **{key: defer_key(f"a setting of {tuner}") for tuner, options in TUNER_OPTIONS.items() for key in options},
    "target_regex": common_keys.map_peft_option("target_modules"),
    "target_parameters": _map_tuner_option("target_parameters", list[str]),
    **dict.fromkeys(("init_weights", "init_lora_weights"), _INITIALIZATION._replace(apply=_translate_initialization)),
    "optimizer": map_choices("inferred from the learning rates", "See optim.", default={}, lorap={}, multimodal={}),
    "torch_dtype": common_keys.DTYPE_RULE,
    "template": KeyRule("the same", lambda key, value: {"template": _TEMPLATES.get(str(value), value)}),
    "truncation_strategy": map_choices(
        "`truncation_mode`",
        delete={"truncation_mode": "drop"},
        left={"truncation_mode": "keep_end"},
        right={"truncation_mode": "keep_start"},
    ),
    "dataset_shuffle": defer_key("`shuffle_dataset` of grpo. The other methods take `train_dataloader_shuffle`"),
    "model_name": defer_key("fills `{{NAME}}` in swift/self-cognition"),
    "model_author": defer_key("fills `{{AUTHOR}}` in swift/self-cognition"),
    "reward_model": defer_key("`reward`"),
    "reward_adapters": defer_key("an adapter on `reward_model`"),
    "reward_funcs": defer_key("`reward`: a built-in one, one of a plugin, or `file.py:function`"),
    "external_plugins": defer_key("files that register rewards"),
    "scale_rewards": KeyRule(
        "the same. gdpo is `multi_objective_aggregation: normalize_then_sum`", _translate_scale_rewards
    ),
    "advantage_estimator": map_choices(
        "`baseline`",
        grpo={"baseline": "mean"},
        **{name: {"baseline": name} for name in ("rloo", "reinforce_plus_plus")},
    ),
    "agent_template": KeyRule(
        "only hermes, and only if the chat template calls tools that way", _check_agent_template, is_forwarded=True
    ),
    "async_generate": map_flag(max_staleness=1),
    "system": KeyRule("`system`, as text or as a `.txt` file", _translate_system),
    "loss_scale": _build_loss_scale_rule(default={}, last_round={}),
    "disable_ignore_empty_think": KeyRule(
        "`ignore_empty_think: false`",
        lambda key, value: {"ignore_empty_think": False} if parse_bool(key, value) else {},
    ),
    "log_entropy": defer_key("entropy is always logged, regardless of this key"),
    "log_rollout_offpolicy_metrics": defer_key("the `sampling/` metrics are always logged with vLLM"),
    "use_hf": defer_key("names are looked up on the Hugging Face Hub. False logs a warning"),
    "add_version": defer_key("the run is written to `output_dir` itself. True logs a warning"),
    "num_mini_batches": accept_only(1, "each update uses the full batch. See ppo_buffer_size"),
    "quant_bits": common_keys.QUANT_BITS_RULE,
    "quant_method": common_keys.QUANT_METHOD_RULE,
    "bnb_4bit_compute_dtype": map_choices("the same in `quantization_config`", float16={}, bfloat16={}, float32={}),
    "bnb_4bit_quant_storage": common_keys.QUANT_STORAGE_RULE,
    "attn_impl": common_keys.map_attention(flash_attn="flash_attention_2"),
    "experts_impl": map_loading_option("experts_implementation"),
    "task_type": map_choices("only language models are trained", "A reward model is `rlhf_type: rm`.", causal_lm={}),
    "packing_strategy": accept_only("binpack", "packs are filled by best fit. Remove the key"),
    "callbacks": map_choices(
        "`early_stop_interval` enables it", "Pass other callbacks to a trainer in Python.", early_stop={}
    ),
    **common_keys.map_environment_variables(
        swanlab_token="SWANLAB_API_KEY",
        swanlab_project="SWANLAB_PROJECT",
        swanlab_workspace="SWANLAB_WORKSPACE",
        swanlab_mode="SWANLAB_MODE",
    ),
    **reject_keys("only sft has that loss", "enable_dft_loss"),
    **reject_keys("a pack has max_length tokens. Set that", "packing_length"),
    **reject_keys("the run ends after num_train_epochs or max_steps. Set one", "max_epochs"),
    **reject_keys("resuming restores the full training state. Pass the checkpoint as the model", "resume_only_model"),
    **reject_keys("no settings are read from a model's directory. Pass them as flags", "load_args load_data_args"),
    **reject_keys("safetensors are the only format", safe_serialization=True),
    **reject_keys(FULL_MATRIX_REASON, "use_galore"),
    **reject_keys("the trained layers never change. See freeze_trainable_layers", lisa_activated_layers=0),
    **reject_keys("a bias belongs to the base model. Train it through modules_to_save", "lora_bias"),
    **reject_keys("adapters are PEFT's. Remove the key", "use_swift_lora"),
    **reject_keys("it is not a task of dscompat", "num_labels problem_type mrl_dims"),
    **reject_keys(NO_GENERATION_REASON, "eval_use_evalscope eval_metric"),
    **reject_keys("ranks are started by srun, mpirun, torchrun or NNODES", "use_ray"),
    **reject_keys("DeepSpeed places the weights. Use deepspeed: zero3", "device_map max_memory deepspeed_autotp_size"),
    "new_special_tokens": KeyRule("the same, as tokens or as `.txt` files", _translate_special_tokens),
    "max_model_len": defer_key("the length that `rope_scaling` reaches, and the default of `max_length`"),
    **reject_keys(common_keys.MODEL_CONFIG_REASON, "model_kwargs init_strategy local_repo_path"),
    **reject_keys("pass that model's directory", "ref_model_revision reward_model_revision teacher_model_revision"),
    **reject_keys("pass the adapter's directory as teacher_model", "teacher_adapters"),
    **reject_keys("the teacher's full distribution is used. Set teacher_model", "teacher_model_server gkd_logits_topk"),
    **reject_keys(
        "the tokenizer's chat template renders all text. Pass another as chat_template_path",
        "response_prefix preserve_thinking reward_template norm_bbox",
        use_chat_template=True,
        add_non_thinking_prefix=True,
    ),
    "cached_dataset": defer_key("joins `dataset`"),
    "cached_val_dataset": defer_key("joins `eval_dataset`"),
    **reject_keys("datasets are joined and shuffled. Set their proportions with name#rows", "interleave_prob"),
    **reject_keys(
        "no code is registered. Give files, with columns",
        "custom_dataset_info custom_register_path disable_auto_column_mapping",
    ),
    **reject_keys("a reward model is a classifier. Wrap another in a function, or give its URL", "reward_model_plugin"),
    **reject_keys(
        "ms-swift's schedulers do not run here. Use tools or environment_factory",
        "multi_turn_scheduler use_gym_env gym_env",
    ),
    **reject_keys(FIXED_REFERENCE_REASON, "sync_ref_model"),
    **reject_keys(SAMPLING_OPTIONS_REASON, "structured_outputs_regex", min_p=0, num_beams=1),
    **reject_keys("pass it in vllm_engine_kwargs", "vllm_quantization", vllm_pipeline_parallel_size=1),
    **reject_keys(
        f"dscompat lacks that variant of the loss. {CUSTOM_LOSS_HINT}",
        "ld_alpha chord_sft_dataset advantage_reweight off_policy_sequence_mask_delta",
        top_entropy_quantile=1,
        sdar_loss_coef=0,
    ),
    **ignore_keys(
        "the model's config names its type", "model_type ref_model_type reward_model_type teacher_model_type"
    ),
    **ignore_keys("bad rows and unknown keys always stop the run", "strict ignore_args_error"),
    **ignore_keys("evaluation takes as many completions as training", "num_generations_eval"),
    **ignore_keys(
        "they cannot change the weights here",
        """check_model download_mode create_checkpoint_symlink val_dataset_shuffle padding_side template_backend
        is_binary_loss_scale enable_npu_model_patch stream logprobs top_logprobs""",
    ),
    **ignore_keys(
        "they change only what is logged",
        """acc_strategy enable_channel_loss num_sample_generations wandb_log_unique_prompts
        swanlab_notification_method swanlab_webhook_url swanlab_secret swanlab_sender_email swanlab_receiver_email
        swanlab_smtp_server swanlab_smtp_port swanlab_email_language""",
    ),
    **ignore_keys(
        "they configure a disabled feature",
        """eval_dataset_args eval_limit eval_generation_config extra_eval_args galore_target_modules galore_rank
        galore_update_proj_gap galore_scale galore_proj_type galore_optim_per_parameter galore_with_embedding
        galore_quantization galore_proj_quant galore_proj_bits galore_proj_group_size galore_cos_threshold
        galore_gamma_proj galore_queue_size lisa_step_interval ray_exp_name device_groups stopping_strategy
        decision_drop_instructions decision_subsample_options decision_state_as_text decision_shuffle_fields hqq_axis
        lora_ga_batch_size lora_ga_iters lora_ga_max_length lora_ga_direction lora_ga_scale lora_ga_stable_gamma
        vera_rank vera_projection_prng_key vera_dropout vera_d_initial adapter_act adapter_length adalora_target_r
        adalora_init_r adalora_tinit adalora_tfinal adalora_deltaT adalora_beta1 adalora_beta2
        adalora_orth_reg_weight llamapro_num_new_blocks llamapro_num_groups reft_layer_key reft_layers reft_rank
        reft_intervention_type reft_args teacher_tag_key teacher_kl_coef chord_sft_per_device_train_batch_size
        chord_enable_phi_function chord_mu_warmup_steps chord_mu_decay_steps chord_mu_peak chord_mu_valley
        ref_model_sync_steps ref_model_mixup_alpha max_turns completion_length_limit_scope vllm_server_pass_dataset
        vllm_reasoning_parser rlsd_lambda rlsd_reweight_clip_range rlsd_lambda_warmup_steps rlsd_lambda_decay_steps
        rlsd_negative_only sdar_gate_beta real_tau""",
    ),
}
PERFORMANCE_KEYS = common_keys.PERFORMANCE_KEYS | split_names(
    """gc_collect_after_offload lazy_tokenize load_from_cache_file use_logits_to_keep num_infer_workers tuner_backend
    vit_gradient_checkpointing use_flash_ckpt packing_num_proc lora_dtype zero_hpz_partition_size
    enable_flattened_weight_sync vllm_enable_expert_parallel vllm_disable_custom_all_reduce vllm_limit_mm_per_prompt
    vllm_max_lora_rank vllm_use_async_engine vllm_disable_cascade_attn vllm_mm_processor_cache_gb
    vllm_speculative_config vllm_data_parallel_size use_cce"""
)
