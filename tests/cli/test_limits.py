"""Test that oversized files and flags are rejected. Each is read in a child process with memory and CPU limits."""

import json
import multiprocessing
import resource
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from dscompat import CompatError
from dscompat._support import deepspeed_config
from dscompat.config.methods import DPOConfig
from dscompat.data.io import limits, readers
from tests.cli.resolution import NATIVE, resolve_command

pytestmark = pytest.mark.ranks

MAX_EXTRA_BYTES = 300 * 2**20
MAX_CPU_SECONDS = 10
DEEP_NESTING = "[" * 10_000 + "]" * 10_000
LONG_NUMBER = "1" * 5_000
MANY_KEYS = [f"k{index}" for index in range(20_000)]


def build_alias_bomb(leaf, template):
    """Return a YAML mapping of nine levels, each with nine aliases of the previous level."""
    levels = [f"a0: &a0 {leaf}"]
    for level in range(1, 10):
        references = ", ".join([f"*a{level - 1}"] * 9)
        levels.append(f"a{level}: &a{level} {template.format(references)}")
    return "{" + ", ".join(levels) + "}"


ALIAS_BOMB = build_alias_bomb("[x]", "[{}]")
MERGE_BOMB = build_alias_bomb("{x: 1}", "{{<<: [{}]}}")


def _run_with_limits(function, pipe):
    max_bytes = psutil.Process().memory_info().vms + MAX_EXTRA_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))
    try:
        function()
    except CompatError as error:
        pipe.send(str(error)[:1000])


def capture_error_message(function):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_run_with_limits, args=(function, sender))
    child.start()
    child.join(60)
    child.kill()
    assert receiver.poll(), f"no CompatError was raised; the exit code is {child.exitcode}"
    message = receiver.recv()
    assert len(message) < 500
    return message


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


YAML_FILES = {
    **{f"aliases in {key}": (f"{key}: {ALIAS_BOMB}", "too large") for key in ("run_name", "deepspeed", "tf32", "x")},
    "merges": (f"columns: {MERGE_BOMB}", "too large"),
    "aliases of long text": (f"run_name: [&a {'x' * 200_000}, {'*a, ' * 5_000}]", "too large"),
    "an alias of itself": ("run_name: &a [*a]", "refers to the value that contains it"),
    "nesting": (f"run_name: {DEEP_NESTING}", "nested more than 32"),
    "nesting in blocks": ("run_name:\n" + "- " * 10_000, "nested more than 32"),
    "nesting by aliases": (
        "a0: &a0 []\n" + "".join(f"a{level + 1}: &a{level + 1} [*a{level}]\n" for level in range(99)),
        "nested",
    ),
    "a long number": (f"seed: {LONG_NUMBER}", "line 1: the file has a number of more than 100 digits"),
    "a number in base 60": ("seed: 1" + ":1" * 200_000, "more than 100 digits"),
    "many keys": ("".join(f"{key}: 1\n" for key in [*MANY_KEYS, MANY_KEYS[-1]]), "'k19999' is a duplicate key"),
    "a long file": ("#" * 2**21, "too large"),
    "a long file of flags": ("--run_name " + "x" * 1_000_000, "too large"),
}


@pytest.mark.parametrize("name", YAML_FILES)
def test_recipe_file_over_a_limit_is_rejected(name):
    text, expected = YAML_FILES[name]
    Path("run.yaml").write_text(text)
    assert expected in capture_error_message(lambda: resolve_command(f"run.yaml {NATIVE}"))


FLAGS = {
    "nesting": (f"--model_init_kwargs '{{\"a\": {DEEP_NESTING}}}'", "'model_init_kwargs' is nested more than 32"),
    "some nesting": (f"--columns '{{\"a\": {DEEP_NESTING[9_900:-9_900]}}}'", "'columns' is nested more than 32"),
    "a long whole number": (f"--max_steps {LONG_NUMBER}", "'max_steps' must be an integer"),
    "a long float": (f"--beta {LONG_NUMBER}", "'beta' must be a number"),
    "a long number in JSON": (f"--columns '{{\"a\": {LONG_NUMBER}}}'", "more than 100 digits"),
    "a long key": (f"--{'x' * 20_000} 1", "is not a setting"),
}


@pytest.mark.parametrize("name", FLAGS)
def test_flag_over_a_limit_is_rejected(name):
    flags, expected = FLAGS[name]
    assert expected in capture_error_message(lambda: resolve_command(f"{NATIVE} {flags}"))


@pytest.mark.parametrize("name", ["run_name", "deepspeed", "model_init_kwargs"])
def test_config_rejects_already_parsed_alias_bomb(name):
    assert f"'{name}' is too large" in capture_error_message(lambda: DPOConfig(**{name: yaml.safe_load(ALIAS_BOMB)}))


JSON_VALUES = {
    "nesting": (DEEP_NESTING, "nested more than 32"),
    "some nesting": (DEEP_NESTING[9_700:-9_700], "nested more than 32"),
    "a long number": (LONG_NUMBER, "more than 100 digits"),
    "many values": (json.dumps([0] * 100_000), "too large"),
}


@pytest.mark.parametrize("name", JSON_VALUES)
def test_deepspeed_config_and_dataset_info_enforce_json_limits(name):
    value, expected = JSON_VALUES[name]
    Path("dataset_info.json").write_text(f'{{"demo": {value}}}')
    assert expected in capture_error_message(lambda: deepspeed_config.read_config("dataset_info.json"))
    assert expected in capture_error_message(
        lambda: resolve_command("--model m --dataset demo --stage sft --dataset_dir .")
    )


def test_deepspeed_config_rejects_late_duplicate_key_and_unbounded_input():
    keys = [f'"{index}":1' for index in range(90_000)]
    Path("ds.json").write_text("{" + ",".join([*keys, keys[-1]]) + "}")
    assert "'89999' is a duplicate key" in capture_error_message(lambda: deepspeed_config.read_config("ds.json"))
    assert "too large" in capture_error_message(lambda: deepspeed_config.read_config("/dev/zero"))
    assert "too large" in capture_error_message(lambda: deepspeed_config.read_config(yaml.safe_load(ALIAS_BOMB)))


DATA_FILES = {
    "number.jsonl": (f'{{"a": 1}}\n{{"a": {LONG_NUMBER}}}', "line 2: a number has more than"),
    "number.json": (f'[{{"a": {LONG_NUMBER}}}]', "a number has more than"),
    "number.csv": (f'messages\n"[{{""role"": {LONG_NUMBER}}}]"', "line 2: 'messages' is nested too deeply, or has"),
    "deep.jsonl": (f'{{"a": {DEEP_NESTING}}}', "line 1: the row is nested"),
    "deep.json": (DEEP_NESTING, "the row is nested"),
    "deep.csv": (
        f"prompt,history\na,{DEEP_NESTING}",
        "line 2: the row is nested" if sys.version_info >= (3, 14) else "line 2: 'history' is nested",
    ),
    "wide.csv": (",".join(["prompt", "chosen", *map(str, range(20_000)), "19999"]), "has '19999' twice"),
}


@pytest.mark.parametrize("name", DATA_FILES)
def test_data_file_over_a_limit_is_rejected(name):
    text, expected = DATA_FILES[name]
    Path(name).write_text(text)
    assert expected in capture_error_message(
        lambda: [limits.check_record_size(record, location) for location, record in readers.read_records(Path(name))]
    )
