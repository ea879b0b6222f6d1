"""Test the configs with the real argument parsers of transformers and TRL."""

from __future__ import annotations

import subprocess
import sys
from dataclasses import dataclass, field
from typing import Literal

import pytest
from transformers import HfArgumentParser

from dscompat import ConfigError
from dscompat.config import deepspeed
from dscompat.config.fields import setting
from dscompat.config.methods import CONFIGS, DPOConfig
from tests.config.test_fields import get_explicit_names

RECIPE_YAML = """
learning_rate: 1e-6
gradient_accumulation_steps: 1
eval_strategy: no
report_to: wandb
model_init_kwargs: {dtype: auto}
deepspeed: {zero_optimization: {stage: 2}}
"""


@pytest.fixture(params=["transformers", "trl"])
def parser_class(request):
    return HfArgumentParser if request.param == "transformers" else pytest.importorskip("trl").TrlParser


def parse_flags(parser_class, config, flags):
    (args,) = parser_class(config).parse_args_into_dataclasses(flags, look_for_args_file=False)
    return args


@pytest.mark.parametrize("config", CONFIGS.values())
def test_parser_defaults_are_not_explicit(parser_class, config):
    args = parse_flags(parser_class, config, [])
    assert (args, get_explicit_names(args)) == (config(), set())
    assert "Set the peak learning rate." in parser_class(config).format_help()


@pytest.mark.parametrize("config", CONFIGS.values())
def test_flags_are_parsed_as_explicit_settings(parser_class, config):
    flags = "--learning_rate 1e-6 --gradient_accumulation_steps 1 --optim adamw_torch --bf16 --no_padding_free"
    flags += ' --max_length 64 --max-steps 1e3 --report_to wandb tensorboard --model_init_kwargs {"a":1}'
    flags += " --deepspeed zero3 --resume_from_checkpoint true --save_steps 0.5"
    expected = {
        "learning_rate": 1e-6,
        "gradient_accumulation_steps": 1,
        "optim": "adamw_torch",
        "bf16": True,
        "padding_free": False,
        "max_length": 64,
        "max_steps": 1000,
        "report_to": ["wandb", "tensorboard"],
        "model_init_kwargs": {"a": 1},
        "deepspeed": "zero3",
        "resume_from_checkpoint": True,
        "save_steps": 0.5,
    }
    args = parse_flags(parser_class, config, flags.split())
    assert (args, get_explicit_names(args)) == (config(**expected), set(expected))


@pytest.mark.parametrize("config", CONFIGS.values())
def test_yaml_is_parsed_as_explicit_settings(parser_class, config, tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text(RECIPE_YAML)
    parser = parser_class(config)
    if parser_class is HfArgumentParser:
        (args,) = parser.parse_yaml_file(path)
    else:
        (args,) = parser.parse_args_and_config(["--config", str(path)])
    expected = {
        "learning_rate": 1e-6,
        "gradient_accumulation_steps": 1,
        "eval_strategy": "no",
        "report_to": ["wandb"],
        "model_init_kwargs": {"dtype": "auto"},
        "deepspeed": {"zero_optimization": {"stage": 2}},
    }
    assert (args, get_explicit_names(args)) == (config(**expected), set(expected))


def test_flag_at_default_value_conflicts_with_deepspeed_config(parser_class, tmp_path):
    path = tmp_path / "ds.json"
    path.write_text('{"optimizer": {"type": "AdamW", "params": {"lr": 1e-3}}}')
    args = parse_flags(parser_class, DPOConfig, ["--deepspeed", str(path)])
    assert deepspeed.reconcile_deepspeed_config(args, 1)[0].learning_rate == 1e-3
    with pytest.raises(ConfigError, match="'learning_rate' is 1e-06"):
        deepspeed.reconcile_deepspeed_config(
            parse_flags(parser_class, DPOConfig, ["--deepspeed", str(path), "--learning_rate", "1e-6"]), 1
        )


def test_invalid_flag_raises_config_error(parser_class):
    with pytest.raises(ConfigError, match="'seed' must be an integer, not 'x'"):
        parse_flags(parser_class, DPOConfig, ["--seed", "x"])


@dataclass
class Extended(DPOConfig):
    project: str = "a"
    tags: list[str] = field(default_factory=list)
    alpha: float = setting(1.0, "Weigh 5% of it.", ge=0)
    mode: Literal["x", "y"] = setting("x", "Choose a mode.")


def test_subclass_with_postponed_annotations_is_parsed(parser_class):
    assert get_explicit_names(parse_flags(parser_class, Extended, [])) == set()
    args = parse_flags(parser_class, Extended, "--tags p q --alpha 1 --mode y --loss_type ipo,sft".split())
    assert (args.tags, args.alpha, args.mode, args.loss_type) == (["p", "q"], 1.0, "y", ["ipo", "sft"])
    assert get_explicit_names(args) == {"tags", "alpha", "mode", "loss_type"}
    assert "Weigh 5% of it." in parser_class(Extended).format_help()


def test_unresolvable_postponed_annotation_accepts_the_value():
    class Local:
        pass

    @dataclass
    class WithLocal(DPOConfig):
        plain: Local | None = None
        declared: Local | None = setting(None, "Give one.")

    value = Local()
    args = WithLocal(plain=value, declared=value, beta="0.5")
    assert (args.plain, args.declared, args.beta) == (value, value, 0.5)


@pytest.mark.ranks
def test_config_does_not_import_torch():
    program = (
        "import sys; from dscompat.config import deepspeed, methods; "
        "deepspeed.reconcile_deepspeed_config(methods.PPOConfig(), 1); "
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
