"""Test that every field of the tools' argument classes is handled. `tox -e *-today` has LLaMA-Factory and ms-swift."""

import dataclasses
import enum
from importlib.util import find_spec

import pytest

from dscompat import CompatError
from dscompat.config.methods import ALL_CONFIGS
from dscompat.recipes.core.job import Job
from dscompat.recipes.llamafactory import dialect as llamafactory
from dscompat.recipes.swift import dialect as swift
from dscompat.recipes.trl import dialect as trl

# dscompat train always trains, and all of the tools' recipes set do_train.
REJECTED_AT_DEFAULT = {"do_train"}


def get_default(field):
    value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return value.value if isinstance(value, enum.Enum) else value


def find_unhandled_fields(dialect, methods, *classes):
    """Return the fields of `classes` that `dialect` does not know, or rejects at the tool's default value."""
    problems = {}
    native_names = {
        field.name for config in (Job, *map(ALL_CONFIGS.get, methods)) for field in dataclasses.fields(config)
    }
    method_dialect = dialect.select_method(methods[0])
    fields = {field.name: field for cls in classes for field in dataclasses.fields(cls) if field.init}
    assert len(fields) > 100
    for name, field in fields.items():
        if name not in native_names | method_dialect.keys:
            problems[name] = "unknown"
        elif get_default(field) is not None and name not in REJECTED_AT_DEFAULT:
            try:
                method_dialect.translate(name, get_default(field))
            except CompatError as error:
                problems[name] = str(error)
    return problems


@pytest.mark.parametrize("method", ["sft", "rm", "dpo", "kto", "grpo", "rloo", "gkd", "orpo", "cpo"])
def test_every_trl_field_is_handled(method):
    tool = pytest.importorskip("trl", minversion="1.0")
    module = pytest.importorskip(f"trl.experimental.{method}") if method in ("gkd", "orpo", "cpo") else tool
    config = getattr(module, ALL_CONFIGS[method]._get_trl_class_name())
    classes = (config, tool.ModelConfig, tool.ScriptArguments, tool.DatasetMixtureConfig)
    assert find_unhandled_fields(trl.DIALECT, [method], *classes) == {}


@pytest.mark.ranks
@pytest.mark.skipif(not find_spec("llamafactory"), reason="needs tox -e llamafactory-today")
def test_every_llamafactory_field_is_handled():
    from llamafactory.hparams import parser

    assert find_unhandled_fields(llamafactory.DIALECT, list(ALL_CONFIGS), *parser._TRAIN_ARGS) == {}


@pytest.mark.ranks
@pytest.mark.skipif(not find_spec("swift"), reason="needs tox -e swift-today")
def test_every_swift_field_is_handled():
    from swift.arguments import RLHFArguments, SftArguments

    assert find_unhandled_fields(swift.DIALECT, list(ALL_CONFIGS), SftArguments, RLHFArguments) == {}
