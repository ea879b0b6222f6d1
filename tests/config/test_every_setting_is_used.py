"""Detect settings that are declared, but that the source never reads or that no test sets."""

import ast
import dataclasses
from pathlib import Path

import pytest

from dscompat.config.methods import ALL_CONFIGS
from dscompat.recipes.core.job import Job

TESTS = Path(__file__).parents[1]
PACKAGE = TESTS.parent / "dscompat"
SETTINGS = {field.name for config in (Job, *ALL_CONFIGS.values()) for field in dataclasses.fields(config)}
# The variables and attributes in which the source keeps a config or a Job.
CONFIG_VARIABLES = {"args", "_args", "job"}
# The functions in config/ and recipes/ that derive a value from settings, as the properties there do.
ACCESSOR_FUNCTIONS = {"get_server_url", "uses_server"}
# By setting: a module that reads it with getattr or merges it into another setting, and the code that selects it.
INDIRECT_READS = {
    **{
        f"cosine_{end}_len_value_{correctness}": ("rewards/builtin.py", 'getattr(args, f"cosine_{end}_len_value_{')
        for end in ("min", "max")
        for correctness in ("correct", "wrong")
    },
    **{
        name: ("models/tuning/freezing.py", f'args, "{name}", named_params')
        for name in (
            "freeze_extra_modules",
            "freeze_parameters",
            "freeze_parameters_regex",
            "trainable_parameters",
            "trainable_parameters_regex",
        )
    },
    **{
        name: ("models/tuning/multimodal_components.py", f'"{name}"')
        for name in ("freeze_vision_tower", "freeze_multi_modal_projector")
    },
    **{
        name: ("recipes/resolve.py", f"job.{name}")
        for name in ("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type", "use_bnb_nested_quant")
    },
    "aligner_lr": ("optim/factory.py", '("aligner_lr", "multi_modal_projector")'),
    "dialect": ("recipes/dialect_selection.py", 'values["dialect"]'),
    "max_grad_norm": ("config/deepspeed.py", '"gradient_clipping": "max_grad_norm"'),
    "model_revision": ("recipes/resolve.py", '("model_revision", "revision")'),
    "trust_remote_code": ("recipes/resolve.py", '("trust_remote_code", "trust_remote_code")'),
    "vit_lr": ("optim/factory.py", '("vit_lr", "vision_tower")'),
}
# These tests only parse settings, or pass them to other tools and to the bare adapter.
NON_TRAINER_TESTS = ("config/", "cli/test_dialect", "cli/test_doctor_config", "cli/test_doctor_log", "cli/test_limits")
NON_TRAINER_TESTS += ("cli/test_safe_text", "contract/", "downstream/", "gradients/", "libraries/", "search/")


def find_attribute_reads(tree, variables):
    """Return the attributes that `tree` reads from a variable or attribute whose name is in `variables`."""
    return {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Load)
        and getattr(node.value, "id", getattr(node.value, "attr", None)) in variables
    }


def find_called_names(tree):
    functions = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return {getattr(function, "id", getattr(function, "attr", None)) for function in functions}


def is_accessor(node):
    return isinstance(node, ast.FunctionDef) and (
        node.name in ACCESSOR_FUNCTIONS or "property" in map(ast.unparse, node.decorator_list)
    )


def find_config_reads(package):
    """Return the config attributes that `package` reads outside config/ and recipes/, directly or through accessors.

    Validation and warnings in config/ and recipes/ do not count, because they do not apply a setting.
    """
    reads, accessors = set(), []
    for path in package.rglob("*.py"):
        tree = ast.parse(path.read_text("utf-8"))
        if path.relative_to(package).parts[0] in ("config", "recipes"):
            accessors += filter(is_accessor, ast.walk(tree))
        else:
            reads |= find_attribute_reads(tree, CONFIG_VARIABLES) | (find_called_names(tree) & ACCESSOR_FUNCTIONS)
    while used_accessors := [accessor for accessor in accessors if accessor.name in reads]:
        for accessor in used_accessors:
            accessors.remove(accessor)
            reads |= find_attribute_reads(accessor, {"self", *CONFIG_VARIABLES})
    return reads


def test_every_setting_is_read_by_the_source():
    assert SETTINGS - find_config_reads(PACKAGE) == set(INDIRECT_READS)


@pytest.mark.parametrize("name", INDIRECT_READS)
def test_indirect_read_exists(name):
    path, code = INDIRECT_READS[name]
    assert code in (PACKAGE / path).read_text("utf-8")


EXAMPLE_CONFIG = """
class Config:
    @property
    def _outer(self): return self._inner
    @property
    def _inner(self): return self.indirect
    @property
    def _unused(self): return self.in_unused_property
    def validate(self): assert self.only_validated
"""
EXAMPLE_TRAINER = """
args.assigned = call(args.direct, self._args._outer, other.unrelated, "quoted", keyword=1)
"""


def test_find_config_reads_excludes_ignored_settings(tmp_path):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/methods.py").write_text(EXAMPLE_CONFIG)
    (tmp_path / "trainer.py").write_text(EXAMPLE_TRAINER)
    assert find_config_reads(tmp_path) == {"direct", "_outer", "_inner", "indirect"}


def find_passed_keys(path):
    """Return the call keywords, dict keys and flags in `path`. Comments and variable names do not count."""
    keys = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.keyword):
            keys.add(node.arg)
        elif isinstance(node, ast.Dict):
            keys.update(key.value for key in node.keys if isinstance(key, ast.Constant))
        elif isinstance(node, ast.Constant) and str(node.value).startswith("--"):
            keys.add(node.value.removeprefix("--"))
    return keys


def test_every_setting_is_named_in_a_trainer_test():
    """Detect a new setting without a test. A key of that name does not prove that the test depends on the setting."""
    passed_keys = set()
    for path in TESTS.rglob("test_*.py"):
        if not path.relative_to(TESTS).as_posix().startswith(NON_TRAINER_TESTS):
            passed_keys |= find_passed_keys(path)
    assert sorted(SETTINGS - passed_keys) == []
