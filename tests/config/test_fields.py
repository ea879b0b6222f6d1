"""Test conversion, validation and tracking of explicit settings. Unlike test_parsers.py, this evaluates annotations."""

import copy
import enum
import json
import pickle
import re
from dataclasses import InitVar, asdict, dataclass, field, fields, replace
from pathlib import Path

import numpy as np
import pytest
import yaml

from dscompat import ConfigError
from dscompat.config.fields import build_config, replace_defaults, setting, was_given
from dscompat.config.methods import CONFIGS, DPOConfig, GKDConfig, GRPOConfig


def get_explicit_names(args):
    return {config_field.name for config_field in fields(args) if was_given(args, config_field.name)}


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("learning_rate", "1e-5", 1e-5),
        ("learning_rate", 1, 1.0),
        ("learning_rate", np.float32(0.5), 0.5),
        ("max_steps", "1e3", 1000),
        ("max_steps", 2.0, 2),
        ("max_steps", np.int64(7), 7),
        ("max_steps", 2**53 + 1, 2**53 + 1),
        ("max_steps", str(2**64 + 1), 2**64 + 1),
        ("max_length", "None", None),
        ("max_length", "null", None),
        ("bf16", "Yes", True),
        ("bf16", 0, False),
        ("save_strategy", False, "no"),
        ("eval_strategy", False, "no"),
        ("output_dir", Path("a/b"), "a/b"),
        ("output_dir", "None", "None"),
        ("run_name", 7, "7"),
        ("resume_from_checkpoint", "true", True),
        ("resume_from_checkpoint", "on", "on"),
        ("report_to", "wandb, tensorboard", ["wandb", "tensorboard"]),
        ("report_to", ("wandb",), ["wandb"]),
        ("reward_weights", 2, [2.0]),
        ("reward_weights", "1,0.5", [1.0, 0.5]),
        ("scale_rewards", False, "none"),
        ("scale_rewards", "True", "group"),
        ("model_init_kwargs", '{"a": [1]}', {"a": [1]}),
    ],
)
def test_value_is_converted_on_init_and_assignment(name, value, expected):
    assigned = GRPOConfig()
    setattr(assigned, name, value)
    for args in (GRPOConfig(**{name: value}), assigned):
        assert getattr(args, name) == expected
        assert type(getattr(args, name)) is type(expected)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("learning_rate", "fast", "'learning_rate' must be a number, not 'fast'."),
        ("learning_rate", True, "'learning_rate' must be a number, not True."),
        ("learning_rate", None, "'learning_rate' must be a number, not None."),
        ("learning_rate", "nan", "'learning_rate' must be a number, not 'nan'."),
        ("learning_rate", "inf", "'learning_rate' must be a number, not 'inf'."),
        ("learning_rate", "-1", "'learning_rate' must be at least 0, not -1."),
        ("beta", 0, "'beta' must be above 0, not 0."),
        ("warmup_ratio", 1.5, "'warmup_ratio' must be at most 1, not 1.5."),
        ("seed", 2**32, "'seed' must be below 4294967296, not 4294967296."),
        ("seed", 1.5, "'seed' must be an integer, not 1.5."),
        ("seed", "1e999999999", "'seed' must be an integer, not '1e999999999'."),
        ("bf16", 2, "'bf16' must be true or false, not 2."),
        ("save_strategy", "best", "'save_strategy' must be one of no, steps, epoch, not 'best'."),
        ("loss_weights", "a", "'loss_weights' must be a list of numbers, not 'a'."),
        ("output_dir", ["a"], "'output_dir' must be a string, not ['a']."),
        ("output_dir", "a\0", r"'output_dir' must be a path, not 'a\x00'."),
        ("model_init_kwargs", "[1]", '\'model_init_kwargs\' must be a JSON object, such as {"key": "value"}.'),
    ],
)
def test_invalid_value_is_rejected_on_init_and_assignment(name, value, message):
    with pytest.raises(ConfigError, match=f"^{re.escape(message)}$"):
        DPOConfig(**{name: value})
    args = DPOConfig()
    with pytest.raises(ConfigError, match=f"^{re.escape(message)}$"):
        setattr(args, name, value)
    assert (args, get_explicit_names(args)) == (DPOConfig(), set())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bf16": True, "fp16": True}, "both true"),
        ({"max_steps": 0}, "'max_steps' is 0"),
        ({"loss_type": "ipo,ipo"}, "names a loss twice"),
        ({"loss_weights": [1, 2]}, "one number for each of sigmoid"),
        *(
            ({name: 2.5}, f"'{name}' must be an integer, or a fraction below 1, not 2.5")
            for name in ("save_steps", "eval_steps", "logging_steps", "warmup_steps", "val_size")
        ),
    ],
)
def test_conflicting_values_are_rejected(settings, message):
    with pytest.raises(ConfigError, match=message):
        DPOConfig(**settings)


@pytest.mark.parametrize(
    "name",
    ["output_dir", "logging_dir", "resume_from_checkpoint", "chat_template_path", "deepspeed", "teacher_deepspeed"],
)
@pytest.mark.parametrize("path_type", [str, Path])
def test_home_directory_is_expanded(name, path_type, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    assert getattr(GKDConfig(**{name: path_type("~/x")}), name) == "/home/someone/x"


@pytest.mark.parametrize("config", CONFIGS.values())
def test_config_round_trips_through_yaml_and_json(config):
    args = config()
    assert get_explicit_names(args) == set()
    assert vars(args) == asdict(args) == yaml.safe_load(yaml.safe_dump(asdict(args)))
    assert config(**json.loads(json.dumps(asdict(args)))) == args


def test_passed_default_is_explicit():
    args = DPOConfig(learning_rate=1e-6, gradient_accumulation_steps=1, padding_free=True)
    assert get_explicit_names(args) == {"learning_rate", "gradient_accumulation_steps", "padding_free"}


def test_replace_marks_only_changed_settings_explicit():
    args = build_config(DPOConfig, {"seed": 42}, defaults={"weight_decay": 0.1})
    changed = replace(args, gradient_accumulation_steps=1, padding_free=True, beta="0.3")
    assert get_explicit_names(changed) == {"seed", "gradient_accumulation_steps", "padding_free", "beta"}
    assert (changed.beta, changed.weight_decay) == (0.3, 0.1)
    assert get_explicit_names(args) == get_explicit_names(replace(args)) == {"seed"}


def test_replace_defaults_does_not_mark_settings_explicit():
    args = DPOConfig(seed=1)
    filled = replace_defaults(args, beta="0.3")
    assert (filled.beta, args.beta, get_explicit_names(filled)) == (0.3, 0.1, {"seed"})


def test_full_dump_marks_only_non_defaults_explicit():
    assert get_explicit_names(DPOConfig(**asdict(DPOConfig(beta=0.3)))) == {"beta"}


@pytest.mark.parametrize(
    "copy_config",
    [
        copy.copy,
        copy.deepcopy,
        lambda config: pickle.loads(pickle.dumps(config)),
        lambda config: pickle.loads(pickle.dumps(config, 0)),
    ],
)
def test_copy_keeps_explicit_names_and_is_independent(copy_config):
    args = DPOConfig(seed=42)
    copied = copy_config(args)
    assert copied == args
    copied.beta = 0.1
    assert (get_explicit_names(args), get_explicit_names(copied)) == ({"seed"}, {"seed", "beta"})
    with pytest.raises(ConfigError, match="not a setting"):
        copied.colour = True


def test_unknown_setting_is_rejected_with_suggestion():
    with pytest.raises(ConfigError, match=r"'lerning_rate' is not a setting of DPOConfig\. Did you mean 'learning_r"):
        DPOConfig().lerning_rate = 1
    with pytest.raises(ConfigError, match="add a field in a subclass"):
        DPOConfig().colour = True
    with pytest.raises(ConfigError, match="Did you mean 'seed'"):
        was_given(DPOConfig(), "sed")
    with pytest.raises(TypeError, match="Did you mean 'beta'") as caught:
        DPOConfig(betta=1)
    assert isinstance(caught.value, ConfigError)


class Colour(enum.Enum):
    RED = "red"


class Scorer:
    pass


@dataclass
class Shape:
    sides: int


@dataclass
class Extended(DPOConfig):
    name: str = "a"
    anything: Scorer | None = None
    tags: list[str] = field(default_factory=list)
    scale: InitVar[int] = 1
    learning_rate: float = 5e-5
    alpha: float = setting(1.0, "Weigh 5% of it.", ge=0)
    count: int = setting(1, "Set a positive integer.", ge=1)
    colour: Colour = setting(Colour.RED, "Choose a colour.")
    directory: Path | None = setting(None, "Name a directory.")
    pair: tuple[int, int] = setting((1, 2), "Give two numbers.")
    sizes: list[int] = setting([1], "Give sizes.", gt=0)
    scorer: Scorer | None = setting(None, "Give a scorer.")
    shape: Shape | None = setting(None, "Give a shape.")

    def __post_init__(self, scale):
        if self.beta == "auto":
            self.beta = 0.25
        super().__post_init__()
        self.scaled = self.alpha * scale
        if self.name == "long":
            self.max_length = "4096"


def test_subclass_accepts_fields_of_any_type():
    scorer = Scorer()
    args = Extended(1e-3, "b", alpha="2", scale=3, colour="red", directory="x", pair=[3, 4], sizes="5,6", scorer=scorer)
    assert (args.name, args.scaled, args.colour, args.directory) == ("b", 6.0, Colour.RED, Path("x"))
    assert (args.pair, args.sizes, args.scorer) == ((3, 4), [5, 6], scorer)
    assert get_explicit_names(args) == {
        "learning_rate",
        "name",
        "alpha",
        "colour",
        "directory",
        "pair",
        "sizes",
        "scorer",
    }
    assert Extended(shape=Shape(3)).shape == Shape(3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alpha": -1}, "'alpha' must be at least 0"),
        ({"count": 0}, "'count' must be at least 1"),
        ({"sizes": [1, 0]}, "'sizes' must be above 0"),
        ({"learning_rate": -1}, "'learning_rate' must be at least 0"),
        ({"colour": "blue"}, "'colour' cannot be 'blue'"),
        ({"scorer": 1}, "'scorer' cannot be 1"),
    ],
)
def test_subclass_fields_are_validated(settings, message):
    with pytest.raises(ConfigError, match=message):
        Extended(**settings)


def test_subclass_post_init_sets_attributes_and_settings():
    args = Extended(name="long", beta="auto")
    assert (args.beta, args.max_length, args.learning_rate) == (0.25, 4096, 5e-5)
    assert get_explicit_names(args) == {"name", "beta", "max_length"}
    args.scaled = 9
    assert pickle.loads(pickle.dumps(args)).scaled == 9
    assert replace(args, alpha=4).scaled == 4


def test_subclass_with_custom_init_tracks_explicit_settings():
    class Fast(DPOConfig):
        def __init__(self, speed, **settings):
            super().__init__(learning_rate=speed * 1e-6, **settings)

    assert get_explicit_names(Fast(1, seed=3)) == {"learning_rate", "seed"}
