"""No entry of public_surface.txt is removed or changed, and the docs show each."""

import ast

import pytest

from tests import ranks, surface


def parse_parameters(call):
    """Return the positional parameters in order, and each parameter's default."""
    arguments = ast.parse(f"def {call}: pass").body[0].args
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    names = [argument.arg for argument in (*arguments.args, *arguments.kwonlyargs)]
    default_by_name = {name: default and ast.unparse(default) for name, default in zip(names, defaults, strict=True)}
    return names[: len(arguments.args)], default_by_name


def is_compatible(new, old):
    """Return whether every call of the old signature is one of the new, and means the same."""
    if new[:2] != old[:2] or "(" not in old[2] or new[2].partition("(")[0] != old[2].partition("(")[0]:
        return False
    (new_positional, new_defaults), (old_positional, old_defaults) = parse_parameters(new[2]), parse_parameters(old[2])
    added = new_defaults.keys() - old_defaults.keys()
    is_kept = new_positional[: len(old_positional)] == old_positional and old_defaults.items() <= new_defaults.items()
    return is_kept and all(new_defaults[name] is not None for name in added)


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        ("f(a, *, c=(1, 2), b=1)", True),
        ("f(a, b=1)", True),
        ("f(a, *, b=2)", False),
        ("f(a, *, b=1, c)", False),
        ("f(c, a, *, b=1)", False),
        ("f(*, a, b=1)", False),
        ("f(a)", False),
    ],
)
def test_only_optional_parameters_may_be_added(new, is_kept):
    assert is_compatible(("names", "m", new), ("names", "m", "f(a, *, b=1)")) == is_kept


def assert_kept(current, *topics):
    pinned = surface.read_snapshot(*topics)
    assert {topic for topic, _, _ in pinned} == set(topics)
    current = set(current)
    assert (
        sorted(entry for entry in set(pinned) - current if not any(is_compatible(new, entry) for new in current)) == []
    )


@pytest.mark.parametrize(
    ("collect", "topics"),
    [
        (surface.list_names, ["names", "members"]),
        (surface.list_settings, ["settings"]),
        (surface.list_commands, ["commands"]),
        (surface.list_fault_ids, ["faults"]),
    ],
    ids=["names", "settings", "commands", "faults"],
)
def test_declared_entries_are_kept(collect, topics):
    assert_kept(collect(), *topics)


def test_snapshot_holds_only_documented_names():
    assert [entry for entry in surface.read_snapshot() if not surface.is_documented(entry)] == []


def test_every_setting_is_a_flag():
    expected = {f"--{line.partition(' = ')[0]}" for _, _, line in surface.read_snapshot("settings")}
    assert sorted(expected - set(surface.list_flags("train"))) == []


@pytest.mark.ranks
def test_doctor_json_keys_are_kept(tmp_path):
    assert_kept(surface.list_doctor_keys(tmp_path), "doctor")


@pytest.mark.ranks
def test_logged_and_stored_keys_are_kept(models, tmp_path):
    current = ranks.run(1, surface.collect_all_run_entries, models(), tmp_path)
    assert_kept(current, "attributes", "metrics.jsonl", "completions.jsonl", "checkpoint")
