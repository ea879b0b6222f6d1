"""Test each tool's keys for quantization, attention, Liger and images."""

import pytest

from dscompat import ConfigError
from tests.cli.resolution import FACTORY, NATIVE, SWIFT, TRL, resolve_settings

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
INT8 = {"load_in_8bit": True}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"{NATIVE} --load_in_8bit", INT8),
        (f"{TRL} dpo --use_peft --load_in_4bit", NF4 | {"bnb_4bit_use_double_quant": False}),
        (f"{FACTORY} dpo --quantization_bit 4 --quantization_method bnb", NF4),
        (f"{FACTORY} dpo --quantization_bit 4 --quantization_type fp4", NF4 | {"bnb_4bit_quant_type": "fp4"}),
        (f"{SWIFT} dpo --quant_bits 8 --quant_method bnb", INT8),
        (f"{SWIFT} dpo --quant_bits 4 --bnb_4bit_compute_dtype float16", NF4 | {"bnb_4bit_compute_dtype": "float16"}),
    ],
)
def test_quantization_keys_resolve_to_quantization_config(line, expected):
    assert resolve_settings(line)["model_init_kwargs"]["quantization_config"] == expected


def test_reward_and_teacher_models_get_quantization_config():
    settings = resolve_settings(
        f"{FACTORY} ppo --reward_model r --ref_model f --reward_model_quantization_bit 8 --quantization_bit 4"
    )
    assert (settings["reward_model_init_kwargs"], settings["ref_model_init_kwargs"]) == (
        {"quantization_config": INT8},
        None,
    )
    settings = resolve_settings(f"{SWIFT} gkd --teacher_model t --quant_bits 4")
    assert settings["teacher_model_init_kwargs"] == {"quantization_config": NF4}


@pytest.mark.parametrize("line", [f"{FACTORY} dpo --quantization_method hqq", f"{SWIFT} dpo --quant_bits 3"])
def test_unsupported_quantization_is_rejected(line):
    with pytest.raises(ConfigError, match="does not support"):
        resolve_settings(line)


@pytest.mark.parametrize(
    "line",
    [
        f"{TRL} dpo --attn_implementation flash_attention_2 --use_liger_kernel",
        f"{FACTORY} dpo --flash_attn fa2 --enable_liger_kernel",
        f"{SWIFT} dpo --attn_impl flash_attn --use_liger_kernel true",
    ],
)
def test_attention_and_liger_keys_are_translated(line):
    settings = resolve_settings(line)
    assert (settings["model_init_kwargs"]["attn_implementation"], settings["use_liger_kernel"]) == (
        "flash_attention_2",
        True,
    )


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"{TRL} dpo", [False, False, False, None]),
        (f"{FACTORY} dpo", [True, True, False, 768 * 768]),
        (f"{FACTORY} dpo --freeze_multi_modal_projector false --image_max_pixels 5000", [True, False, False, 5000]),
        (f"{SWIFT} dpo", [True, True, False, None]),
        (
            f"{SWIFT} dpo --freeze_vit false --freeze_aligner false --freeze_llm true --max_pixels 9",
            [False, False, True, 9],
        ),
    ],
)
def test_freezing_and_pixel_keys_are_translated(line, expected):
    names = ("freeze_vision_tower", "freeze_multi_modal_projector", "freeze_language_model", "image_max_pixels")
    assert [resolve_settings(line)[name] for name in names] == expected
