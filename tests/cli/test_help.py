import re
from dataclasses import fields

import pytest

from dscompat import ConfigError
from dscompat.cli.train import command, help
from dscompat.config.methods import CONFIGS
from dscompat.recipes.core.job import Job


def read_help_entries(arguments, capsys):
    """Return the name and help text of each flag, in order."""
    assert command.main(arguments) == 0
    entries = re.findall(r"^  --(\w+) +(.*(?:\n {34}.*)*)", capsys.readouterr().out, re.MULTILINE)
    return [(name, " ".join(text.split())) for name, text in entries]


@pytest.mark.parametrize("method", CONFIGS)
@pytest.mark.parametrize("line", ["{} --help", "--method {} --help", "-h --method={}", "--help {}"])
def test_method_help_lists_each_setting_once_with_its_default(method, line, capsys):
    job_names = {field.name for field in fields(Job)}
    entries = read_help_entries(line.format(method).split(), capsys)
    settings = [(name, text) for name, text in entries if name not in job_names]
    defaults = vars(CONFIGS[method]())
    assert sorted(name for name, _ in settings) == sorted(defaults)
    learning_rate = re.fullmatch(r".* \[(.*)\]", dict(settings)["learning_rate"])[1]
    assert float(learning_rate) == defaults["learning_rate"]
    assert ("teacher_model" in dict(entries)) == (method == "gkd")


def test_general_help_lists_every_setting(capsys):
    expected = {field.name for config in (Job, *CONFIGS.values()) for field in fields(config)}
    assert set(dict(read_help_entries(["--help"], capsys))) == expected


def test_help_rejects_unknown_method():
    with pytest.raises(ConfigError, match="'method' must be one of"):
        command.main(["--method", "xpo", "--help"])


def test_every_description_is_a_sentence():
    descriptions = [entry.description for group in help.list_setting_groups() for entry in group.entries]
    assert descriptions
    assert [text for text in descriptions if not re.fullmatch(r"[A-Z]\w+ .+\.", text)] == []
