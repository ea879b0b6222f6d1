"""Count the example recipes of other tools that `--dry-run` accepts, with only their models and data replaced.

    python -m benchmarks.recipes DIRECTORY...

Each directory is a checkout of a tool, or holds its recipes: YAML files, and scripts with a `swift` or `trl` command.
Its name selects the dialect, which is LLaMA-Factory's unless it contains `swift` or `trl`.
Duplicates are ignored. A recipe with a key that the tool's newest release also lacks is counted separately.
"""

from __future__ import annotations

import io
import logging
import operator
import os
import re
import sys
import tempfile
from collections import Counter
from contextlib import chdir, redirect_stdout
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard
from unittest import mock

import yaml

from dscompat import CompatError
from dscompat.cli.train import command
from dscompat.recipes.core import argument_parsing
from tests import tiny

_MODELS = "model model_name_or_path ref_model teacher_model teacher_model_name_or_path sft_model_path".split()
_REWARD_MODELS = ("reward_model", "reward_model_path", "reward_model_name_or_path")
_ADAPTERS = ("adapters", "ref_adapters", "adapter_name_or_path", "reward_adapters")
_DATASETS = ("dataset", "dataset_name", "eval_dataset", "val_dataset", "cached_dataset", "cached_val_dataset")
_DATASET_OPTIONS = ("dataset_config", "dataset_train_split", "dataset_test_split", "columns", "dataset_dir")
_OUT_OF_SCOPE = re.compile("megatron|fsdp|ktransformers|ascend|accelerate|/v1/|/ray|_ray|infer|merge_lora|pretrain")
# As in real models, so that the layers and heads can be divided, and the embedding has unused rows.
_SIZES = {"num_attention_heads": 8, "num_key_value_heads": 8, "num_hidden_layers": 8, "vocab_size": 256}
_SIZES |= {"max_position_embeddings": 32768}
_COMMANDS = "sft rlhf dpo kto grpo rloo reward ppo gkd orpo cpo".split()
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
# The tests check that dscompat knows every key of the tools, so the tool also lacks an unknown key.
_UNKNOWN_KEY_ERROR = re.compile("is not a setting that dscompat has|, but the other keys are")
_ROW_FORMATS = {"orpo": "dpo", "cpo": "dpo", "simpo": "dpo", "reward": "rm", "rloo": "grpo", "rlhf": "dpo"}


class Recipe(NamedTuple):
    """A YAML file or shell command. `subcommand` is the argument after the tool's name."""

    path: Path
    subcommand: str | None
    values: dict[str, Any]
    environment: dict[str, str]


def _expand_script(script: str) -> str:
    """Expand the variables and arithmetic in `script` as a shell would, without running it."""
    variables: dict[str, str] = {}

    def lookup(match: re.Match[str]) -> str:
        return variables.get(match["bare"] or match["braced"], match["default"] or match[0])

    def calculate(match: re.Match[str]) -> str:
        first, *rest = re.findall(r"\w+|[-+*/]", match["expr"] or match["double"])
        total = int(variables.get(first, first))
        for symbol, operand in zip(rest[::2], rest[1::2], strict=True):
            total = _OPERATORS[symbol](total, int(variables.get(operand, operand)))
        return str(total)

    lines = []
    for line in script.splitlines():
        line = re.sub(r"\$(?:(?P<bare>\w+)|\{(?P<braced>\w+)(?::-(?P<default>[^}]*))?\})", lookup, line)
        line = re.sub(r"\$\(expr (?P<expr>[^)$]+)\)|\$\(\((?P<double>[^()$]+)\)\)", calculate, line)
        if assigned := re.fullmatch(r"""\s*(?:export )?(\w+)=["']?([^"'\s]*)["']?\s*(#.*)?""", line):
            variables[assigned[1]] = assigned[2]
        lines.append(line)
    return "\n".join([*lines, ""])


def _read_recipe(path: Path) -> Recipe | None:
    text = path.read_text()
    if path.suffix == ".yaml":
        values = yaml.safe_load(text)
        is_recipe = isinstance(values, dict) and values.keys() & {"model", "model_name_or_path"}
        return Recipe(path, Path(path.stem).suffix[1:] or None, values, {}) if is_recipe else None
    arguments = argument_parsing.split_shell_arguments(_expand_script(text))
    pairs = enumerate(pairwise(arguments))
    start = next(
        (index for index, (tool, argument) in pairs if tool in ("swift", "trl") and argument in _COMMANDS), None
    )
    if start is None:
        return None
    environment = dict(
        argument.split("=", 1)
        for argument in arguments[:start]
        if re.fullmatch(r"(NPROC_PER_NODE|NNODES)=\d+", argument)
    )
    values = argument_parsing.merge_flags(argument_parsing.split_flags(arguments[start + 2 :])[1])
    # A command without further flags only runs a YAML file, which is counted separately.
    return Recipe(path, arguments[start + 1], values, environment) if len(values) > 1 else None


def _is_in_scope(recipe: Recipe | None) -> TypeGuard[Recipe]:
    return recipe is not None and not any(recipe.values.get(key) for key in ("fsdp", "use_ray", "do_predict"))


def _replace_models_and_data(recipe: Recipe, directory: Path) -> dict[str, Any]:
    values = {key: value for key, value in recipe.values.items() if key not in (*_DATASET_OPTIONS, *_ADAPTERS)}
    models = tiny.ModelFactory(directory)
    for key in values.keys() & {*_MODELS, *_REWARD_MODELS}:
        # Keep the original name, from which the model family is inferred.
        link = directory / key / Path(str(values[key])).name
        if not link.exists():
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(models(classifier=key in _REWARD_MODELS, **_SIZES))
        values[key] = str(link)

    values |= {"eos_token": "<end>"} if "eos_token" in values else {}  # of the replacement model
    method = values.get("stage") or values.get("rlhf_type") or recipe.subcommand or "sft"
    rows = [row | {"solution": "1"} for row in tiny.make_rows(_ROW_FORMATS.get(method, method), 200)]
    data = directory / f"data-{method}"
    data.mkdir(exist_ok=True)
    for split in ("train", "test"):
        tiny.write_rows(data / f"{split}.jsonl", rows)
    if "datasets" in values:
        values["datasets"] = [entry | {"path": str(data)} for entry in values["datasets"]]
    elif not values.keys() & _DATASETS:
        values["dataset_name"] = ""
    values |= {key: str(data) for key in values.keys() & _DATASETS}
    return values | {"output_dir": str(directory / "output"), "dry_run": True}


def _get_dry_run_error(recipe: Recipe, directory: Path, dialect: str) -> str | None:
    file = directory / "recipe.yaml"
    file.write_text(yaml.safe_dump(_replace_models_and_data(recipe, directory) | {"dialect": dialect}, sort_keys=False))
    environment = {"NPROC_PER_NODE": "8", "NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1"} | recipe.environment
    with mock.patch.dict(os.environ, environment), redirect_stdout(io.StringIO()):
        try:
            command.main([*filter(None, [recipe.subcommand]), str(file)])
        except CompatError as error:
            return str(error).replace(f"{file}: ", "").replace("\n", "")
    return None


def main(roots: list[Path]) -> None:
    logging.getLogger("dscompat").setLevel(logging.ERROR)
    counts: Counter[tuple[Path, str]] = Counter()
    for root in roots:
        dialect = next((name for name in ("swift", "trl") if name in root.resolve().name.lower()), "llamafactory")
        examples_directory = root / "examples" if (root / "examples").is_dir() else root
        paths = sorted(path for path in examples_directory.rglob("*") if path.suffix in (".yaml", ".sh", ".txt"))
        recipes = [_read_recipe(path) for path in paths if not _OUT_OF_SCOPE.search(f"/{path.relative_to(root)}")]
        with tempfile.TemporaryDirectory() as temporary, chdir(root):
            for recipe in {
                (recipe.path.suffix, repr(recipe[1:])): recipe for recipe in recipes if _is_in_scope(recipe)
            }.values():
                error = _get_dry_run_error(recipe, Path(temporary), dialect)
                verdict = "accepted" if error is None else "stale" if _UNKNOWN_KEY_ERROR.search(error) else "refused"
                counts[root, verdict] += 1
                if verdict == "refused" and error:
                    print(f"{recipe.path.relative_to(root)}: {error[:200]}")
    for root in roots:
        accepted, refused, stale = (counts[root, verdict] for verdict in ("accepted", "refused", "stale"))
        print(f"{root.name}: {accepted} of {accepted + refused}, and {stale} more with a key that the tool lacks too")


if __name__ == "__main__":
    main([Path(name).resolve() for name in sys.argv[1:]])
