"""Tiny models of every family in the installed transformers, built by shrinking the family's default config."""

import dataclasses
import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests import tiny

CLASSES = {
    "text": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "image-text": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
# Samples of the families, as (model type, key of CLASSES, whether it must run packed).
# The newest release of each popular family, and if that one needs padding, also the newest that supports packing.
NEWEST = [
    ("gemma4", "image-text", True),
    ("gpt_oss", "text", True),
    ("qwen4_moe", "text", False),
    ("qwen3_5", "image-text", False),
    ("qwen3_vl_moe", "image-text", True),
    ("llama4", "text", False),
    ("mistral_large4", "image-text", False),
    ("ministral3", "text", True),
    ("deepseek_v4", "text", False),
    ("kimi_k25", "image-text", True),
    ("glm5_next", "image-text", False),
    ("phi3", "text", True),
    ("olmo3", "text", True),
]
UNUSUAL = [(name, "text", True) for name in ("gemma2", "granitemoe", "laguna", "phimoe", "youtu", "glm4_moe_lite")]
UNUSUAL += [("gemma3", "image-text", True), ("llava_onevision1_5", "image-text", True), ("falcon_h1", "text", False)]
VOCABULARY_SIZE = 64  # ids beyond the tokenizer's vocabulary are image and other media tokens
_MAX_PARAMETER_COUNT = 40_000_000
_NAMES_BY_SIZE = {
    32: "hidden_size d_model n_embd n_embed embed_dim emb_dim dim word_embed_proj_dim embedding_size "
    "out_hidden_size projection_dim attention_hidden_size lru_width input_embedding_size output_embedding_size "
    "projector_hidden_size vision_hidden_size text_hidden_size embedding_dim output_dim mamba_d_ssm",
    24: "intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff d_inner "
    "intermediate_size_mlp dense_intermediate_size shared_intermediate_size mlp_dim prefix_dense_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size q_lora_rank "
    "kv_lora_rank expert_ffn_hidden_size o_lora_rank share_expert_dim",
    8: "head_dim attention_head_dim v_head_dim global_head_dim linear_key_head_dim linear_value_head_dim d_head d_kv "
    "index_head_dim mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size kv_channels swa_head_dim "
    "hidden_size_per_layer_input linear_head_dim qk_head_dim laurel_rank",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim qk_nope_head_dim rotary_dim "
    "linear_num_key_heads linear_num_value_heads index_n_heads linear_num_heads zero_expert_num",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts depth num_global_key_value_heads",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
    # Shorter than the rows, so that an ignored window changes the result.
    5: "sliding_window attention_window_size",
    VOCABULARY_SIZE: "vocab_size vocab_size_per_layer_input",
}
SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_LAYER_COUNT_NAMES = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers")
_TOKENS = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
_HEAD = {"head_dim": 8}
_EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_GEMMA4 = {"global_head_dim": 16, "num_kv_shared_layers": 0}
_INKLING = {"unpadded_vocab_size": VOCABULARY_SIZE}


def _make_rope_config(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


# Overrides for default configs that lack a value, or whose sizes depend on each other.
_FAMILY_OVERRIDES = {
    "blt": {"encoder_hash_byte_group_vocab": 16},
    "chameleon": {"vocabulary_map": {"<image>": VOCABULARY_SIZE - 1}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]} | _EXPERTS,
    "emu3": {"vocabulary_map": {"<image>": VOCABULARY_SIZE - 1, "<|extra_200|>": VOCABULARY_SIZE - 2}},
    "hunyuan_vl_text": _HEAD | _make_rope_config(1, 1, 1, 1),
    "kolibri1_1": {"head_dim": 16},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 40},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 40},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "local_attn_chunk_length": 64},
    "step3p5": {"sliding_window": 5},
    "wavtokenizer": {"codebook_dim": 32},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA | {"mamba_d_head": 8},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "mamba2": {"head_dim": 16},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "dory": {"initializer_range": 1.0},  # the model divides its scales by this value
    "dots1": _EXPERTS,
    "gemma3n_text": {"altup_coef_clip": None, "num_kv_shared_layers": 0, "intermediate_size": 24},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD,
    "ministral": _HEAD,
    "inkling2_text": _INKLING,
    "inkling2_loop_text": _INKLING,
    "longcat_flash": {"head_dim": 4},
    "nemotron": {"num_key_value_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "youtu": {"pad_token_id": None},  # transformers zeroes that row whenever it loads the model
    "zaya": {"num_experts_per_tok": 1},
    "glm4v_text": _make_rope_config(2, 1, 1),
    "glm4v_moe_text": _make_rope_config(1, 1, 0),
    "glm_ocr_text": _make_rope_config(2, 1, 1),
    "paddleocr_vl_text": _make_rope_config(2, 1, 1),
    "qwen2_vl_text": _make_rope_config(2, 1, 1),
    "qwen2_5_vl_text": _make_rope_config(2, 1, 1),
    "qwen2_5_omni_text": _make_rope_config(2, 1, 1),
    "ernie4_5_vl_moe_text": _make_rope_config(1, 1, 2) | {"moe_intermediate_size": [16, 16]},
}


def list_families():
    """Return all (model type, key of CLASSES) pairs. A class that is in both mappings occurs once."""
    families_by_class = {}
    for modality, classes in CLASSES.items():
        for name in classes:
            families_by_class.setdefault(get_class_name(name, modality), (name, modality))
    return sorted(families_by_class.values())


def _get_argument_names(config):
    if dataclasses.is_dataclass(config):
        return [field.name for field in dataclasses.fields(config)]
    return list(inspect.signature(type(config).__init__).parameters)


def _shrink_config(config, media_ids):
    """Return the arguments of a small config of the same class as `config`."""
    values = {name: vars(config)[name] for name in _get_argument_names(config) if name in vars(config)}
    depth = next((values[name] for name in _LAYER_COUNT_NAMES if isinstance(values.get(name), int)), None)
    per_layer_values = {
        name: value for name, value in values.items() if isinstance(value, list) and len(value) == depth
    }
    # Keep one layer of each layer type, and at least two layers.
    layer_types = list(zip(*(map(str, value) for value in per_layer_values.values()), strict=True))
    layer_indices = (
        sorted({0, 1, *(layer_types.index(layer_type) for layer_type in layer_types)})[:4] if depth != 1 else [0]
    )
    small_values = {name: [value[index] for index in layer_indices] for name, value in per_layer_values.items()}
    for name, value in values.items():
        if isinstance(value, transformers.PretrainedConfig):
            small_values[name] = _shrink_config(value, media_ids) | {"model_type": value.model_type}
            small_values[name] = _add_parent_overrides(value, small_values[name])
        elif name in _LAYER_COUNT_NAMES and isinstance(value, int):
            small_values[name] = len(layer_indices)
        elif name in SIZES and type(value) is int and value > 0:
            small_values[name] = SIZES[name]
        elif name in _TOKENS:
            small_values[name] = _TOKENS[name]
        elif name.endswith(("token_id", "token_index")) and type(value) is int:
            small_values[name] = media_ids.setdefault(value, VOCABULARY_SIZE - 1 - len(media_ids))
        elif name == "vision_feature_layer" and isinstance(value, list):
            small_values[name] = [0, 1]
        elif name == "is_decoder":
            small_values[name] = True
        elif ("drop" in name or "jitter" in name) and type(value) is float:
            small_values[name] = 0.0
        elif name == "rope_parameters" and value and "mrope_section" in value:
            small_values[name] = value | {"mrope_section": [2, 1, 1]}
    if "kv_lora_rank" in small_values and "num_key_value_heads" in small_values:  # latent attention has no shared heads
        small_values["num_key_value_heads"] = 4
        small_values.pop("head_dim", None)
    return small_values | _FAMILY_OVERRIDES.get(config.model_type, {})


def _add_parent_overrides(config, small_values):
    """Return `small_values` and the values that the parent config sets differently from the sub-config's defaults."""
    try:
        defaults = vars(type(config)())
    except Exception:
        defaults = {}
    values = {name: value for name, value in vars(config).items() if name in _get_argument_names(config)}
    return {name: value for name, value in values.items() if defaults.get(name, value) != value} | small_values


def get_class_name(name, modality):
    names = CLASSES[modality][name]
    return names if isinstance(names, str) else names[0]


def build_model(name, modality="text", seed=0, **overrides):
    cls = getattr(transformers, get_class_name(name, modality))
    config_class = cls.config_class
    arguments = _shrink_config(config_class(), {})
    for key, value in overrides.items():
        arguments[key] = arguments[key] | value if key.endswith("_config") else value
    config = config_class(**arguments)
    with torch.device("meta"):
        meta_model = cls(config)
    parameter_count = sum(tensor.numel() for tensor in (*meta_model.parameters(), *meta_model.buffers()))
    if parameter_count > _MAX_PARAMETER_COUNT:
        raise ValueError(
            f"the shrunk model has {parameter_count:,} parameters; the maximum is {_MAX_PARAMETER_COUNT:,}"
        )
    torch.manual_seed(seed)
    model = cls(config).float()
    with torch.no_grad():
        for param in model.parameters():
            param.add_(torch.randn(param.shape) * 0.15 - param * (param.dim() > 1))
    return model.eval()


def save_model(directory, name, modality="text", **overrides):
    build_model(name, modality, **overrides).save_pretrained(directory)
    tiny.save_tokenizer(directory)
    return str(directory)
