"""The documented public surface. `python -m tests.surface` adds its new entries to public_surface.txt.

An entry is a topic, an owner and a line of text. In the file, a heading names a topic and all owners of its lines.
"""

import contextlib
import dataclasses
import functools
import inspect
import io
import json
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import dscompat
from dscompat import trainers
from dscompat.cli.main import main
from dscompat.recipes.core.job import Job
from dscompat.shims.faults import table
from scripts.api_reference import list_parameters, list_public_objects
from tests import ranks, tiny

SNAPSHOT = Path(__file__).with_name("public_surface.txt")
HEADER = "# Every line is kept in all later releases. tests/surface.py adds new ones, and never removes one."
_CLASS_PREFIXES = {"sft": "SFT", "rm": "Reward", "dpo": "DPO", "kto": "KTO", "ppo": "PPO", "grpo": "GRPO", "gkd": "GKD"}
# With these, each method logs all the metrics that it has.
_SETTINGS = {
    "dpo": {"loss_type": ["sigmoid", "robust", "hinge", "ipo", "orpo", "simpo", "sft"], "pref_ftx": 0.1},
    "kto": {"pref_ftx": 0.1},
    "ppo": {"max_completion_length": 3, "log_completions": True, "num_ppo_epochs": 1},
    "grpo": {"max_completion_length": 3, "log_completions": True, "num_generations": 2, "beta": 0.1},
    "gkd": {"max_completion_length": 3, "log_completions": True, "sft_alpha": 0.1},
}
# The state's other attributes are transformers' API.
_STATE_ATTRIBUTES = ("max_steps", "global_step", "epoch", "log_history", "best_metric", "best_model_checkpoint")
_DOCUMENTED_TOPICS = ("names", "members", "settings", "commands", "faults", "attributes")
_LOG = """[rank0]: Traceback (most recent call last):
[rank0]:   File "train.py", line 7, in main
[rank0]: RuntimeError: still have inflight params
"""


def _format_signature(name, parameters):
    return f"{name}{inspect.Signature(parameters)}"


def _list_constructor_parameters(trainer_class):
    """Return the constructor's parameters, with the keywords that it forwards to Trainer."""
    declared = list_parameters(trainer_class.__init__)
    base = next(base for base in trainer_class.__mro__ if base.__name__ == "Trainer")
    names = {parameter.name for parameter in declared}
    forwarded = [parameter for parameter in list_parameters(base.__init__)[:-1] if parameter.name not in names]
    return declared[:-1] + [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in forwarded]


def _list_members(owner):
    if dataclasses.is_dataclass(owner):
        yield from (field.name for field in dataclasses.fields(owner))
    for name in dir(owner):
        member = getattr(owner, name)
        is_inherited = hasattr(tuple, name) or hasattr(Exception, name)
        if name in ("__call__", "__enter__") and inspect.isfunction(member):
            yield name
        elif not name.startswith("_") and not is_inherited:
            yield (
                _format_signature(name, list_parameters(member))
                if inspect.isfunction(member) or inspect.ismethod(member)
                else name
            )


def _list_module_entries(module_name, objects):
    for name, value in objects.items():
        if inspect.isfunction(value):
            yield "names", module_name, _format_signature(name, list_parameters(value))
        elif name.endswith("Trainer"):
            yield "names", module_name, _format_signature(name, _list_constructor_parameters(value))
        else:
            yield "names", module_name, name
        if inspect.isclass(value) and not name.endswith("Config"):
            yield from (("members", name, member) for member in _list_members(value))


def list_names():
    for module_name, objects in list_public_objects().items():
        yield from _list_module_entries(module_name, objects)
    yield from (("members", "Patch", name) for name in _list_public_attributes(dscompat.Patch(())))


def list_settings():
    for config in (*(getattr(trainers, name) for name in trainers.__all__ if name.endswith("Config")), Job):
        owner = "dscompat train" if config is Job else config.__name__
        for field in dataclasses.fields(config):
            yield "settings", owner, f"{field.name} = {field.default!r}"


def capture_output(*arguments):
    output = io.StringIO()
    argv = ["dscompat", *map(str, arguments)]
    with mock.patch.object(sys, "argv", argv), contextlib.redirect_stdout(output), contextlib.suppress(SystemExit):
        main()
    return output.getvalue()


def list_flags(command):
    """Return the flags that begin a line of the command's help, with their aliases."""
    lines = re.findall(r"^  (--.*?)(?:  |$)", capture_output(command, "--help"), re.MULTILINE)
    return [flag for line in lines for flag in re.findall(r"(?:^|, )(--[\w-]+)", line)]


def list_commands():
    """Yield the commands and their flags. The flags of `train` are listed as settings."""
    for command in re.findall(r"^  ([a-z]+) ", capture_output("--help"), re.MULTILINE):
        yield "commands", "dscompat", command
        if command != "train":
            yield from (("commands", f"dscompat {command}", flag) for flag in list_flags(command))
    if capture_output("--version").startswith("dscompat "):
        yield "commands", "dscompat", "--version"


def list_fault_ids():
    for row in table.FAULTS:
        yield "faults", "ids", row.id


def _list_key_paths(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from _list_key_paths(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield prefix + key
            yield from _list_key_paths(item, f"{prefix}{key}.")


def list_doctor_keys(directory):
    """Yield the keys of `doctor --json`. The slow tests of `--verify` check its keys."""
    (directory / "ds.json").write_text('{"zero_optimization": {"stage": 3}, "gradient_cliping": 1}')
    (directory / "train.log").write_text(_LOG)
    output = capture_output("doctor", "--json", "--config", directory / "ds.json", "--log", directory / "train.log")
    for path in _list_key_paths(json.loads(output)):
        yield "doctor", "--json", path


def _list_public_attributes(instance):
    return [name for name in vars(instance) if not name.startswith("_")]


def _read_keys(path):
    return [key for line in path.read_text().splitlines() for key in json.loads(line)]


def collect_run_entries(method, model, directory):
    """Train `method` for one step on one rank, and return the names that it logs and stores."""
    prefix = _CLASS_PREFIXES[method]
    one_step = {"max_steps": 1, "per_device_train_batch_size": 6, "disable_tqdm": True}
    args = getattr(trainers, f"{prefix}Config")(output_dir=str(directory), **one_step, **_SETTINGS.get(method, {}))
    arguments = {"train_dataset": tiny.make_rows(method, 6), "eval_dataset": tiny.make_rows(method, 3)}
    if method in ("ppo", "grpo"):
        arguments["reward_funcs"] = tiny.share_of_early_letters
    if method == "gkd":
        arguments["teacher_model"] = model
    trainer = getattr(trainers, f"{prefix}Trainer")(model, args=args, **arguments)
    output = trainer.train()

    entries = [("attributes", "trainer", name) for name in _list_public_attributes(trainer)]
    entries += [
        ("attributes", "trainer.state", name)
        for name in _list_public_attributes(trainer.state)
        if name in _STATE_ATTRIBUTES
    ]
    entries += [("attributes", "trainer.train()", name) for name in output._fields]
    entries += [("metrics.jsonl", method, key) for key in _read_keys(directory / "metrics.jsonl")]
    if (directory / "completions.jsonl").exists():
        entries += [("completions.jsonl", method, key) for key in _read_keys(directory / "completions.jsonl")]

    manifest = json.loads((directory / "checkpoint-1" / "manifest.json").read_text())
    stored = [*manifest, *(f"state.{key}" for key in manifest["state"])]
    stored += [f"state.method.{key}" for key in manifest["state"]["method"]]
    stored += [f"tensors: {name.partition('.')[0]}." for name in manifest["tensors"] if "." in name]
    return entries + [("checkpoint", method, key) for key in stored]


def collect_all_run_entries(model, directory):
    return [entry for method in _CLASS_PREFIXES for entry in collect_run_entries(method, model, directory / method)]


def read_snapshot(*topics):
    entries = []
    for block in SNAPSHOT.read_text().strip().split("\n\n")[1:]:
        heading, *lines = block.splitlines()
        topic, owners = heading.strip("[]").split(": ")
        if not topics or topic in topics:
            entries += [(topic, owner, line) for line in lines for owner in owners.split(", ")]
    return entries


def _write_snapshot(entries):
    owners_by_line = defaultdict(dict)
    for topic, owner, line in entries:
        owners_by_line[topic, line][owner] = None
    blocks = defaultdict(lambda: defaultdict(list))
    for (topic, line), owners in owners_by_line.items():
        blocks[topic][", ".join(owners)].append(line)
    text = HEADER
    for topic, lines_by_owners in blocks.items():
        for owners, lines in lines_by_owners.items():
            text += "\n".join([f"\n\n[{topic}: {owners}]", *lines])
    SNAPSHOT.write_text(text + "\n")


def is_documented(entry):
    """Return whether the docs show the entry's name. Stored keys and metric names are public in any case."""
    topic, _, line = entry
    name = re.match(r"[\w-]*", line)[0]
    if topic not in _DOCUMENTED_TOPICS or name == "__enter__":  # the docs say "context manager"
        return True
    return re.search(rf"(?<!\w){name}(?!\w)", _read_docs()) is not None


@functools.cache
def _read_docs():
    root = Path(__file__).parents[1]
    return "".join(path.read_text() for path in (root / "README.md", *root.glob("docs/*.md")))


def _update_snapshot():
    from tests import surface  # the ranks look a function up by its module's name

    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        stack.callback(ranks.close_all)
        directory = Path(name)
        current = [*list_names(), *list_settings(), *list_commands(), *list_fault_ids(), *list_doctor_keys(directory)]
        current += ranks.run(1, surface.collect_all_run_entries, tiny.ModelFactory(directory)(), directory)
    _write_snapshot([*read_snapshot(), *filter(is_documented, current)])


if __name__ == "__main__":
    _update_snapshot()
