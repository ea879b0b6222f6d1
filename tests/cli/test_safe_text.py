"""Test that errors, warnings, reprs and the doctor's output contain no secrets or terminal escape codes."""

import json
import pickle
import subprocess
import sys
import traceback
from dataclasses import dataclass

import pytest

from dscompat import CompatError
from dscompat._support.log import logger
from dscompat._support.safe_text import remove_secrets
from dscompat.config.methods import DPOConfig
from dscompat.data.io import readers
from tests.cli.resolution import NATIVE, SWIFT, resolve_command

SECRET = "s3cr3t"
URL = f"https://me:{SECRET}@rewards.invalid/score?key={SECRET}"
CONTROL_CHARACTERS = "\x1b[2J\x9b\r\u202e"
ESCAPED_TEXT = r"\x1b[2J\x9b\r\u202e"


def capture_traceback(function):
    """Return the full formatted traceback of the CompatError that `function` raises."""
    with pytest.raises(CompatError) as caught:
        function()
    return "".join(traceback.format_exception(caught.value))


def test_errors_and_warnings_are_sanitized(caplog):
    text = f"'{URL}': {CONTROL_CHARACTERS} failed for hf_{'a' * 34}."
    expected = f"'https://***@rewards.invalid/score?***': {ESCAPED_TEXT} failed for ***."
    error = CompatError(text)
    logger.warning(text)
    assert error.args == pickle.loads(pickle.dumps(error)).args == (expected,)
    assert caplog.messages == [f"dscompat: {expected}"]


def test_remove_secrets_masks_only_secrets():
    non_secrets = {"eos_token": "</s>", "max_tokens": 5, "token": True, "url": "https://rewards.invalid/a"}
    assert remove_secrets(non_secrets) == non_secrets
    secrets = dict.fromkeys(("token", "hub_token", "use_auth_token", "X-Api-Key", "Authorization", "password"), 12345)
    assert remove_secrets([secrets]) == [dict.fromkeys(secrets, "***")]


def test_repr_masks_secrets_without_changing_values():
    @dataclass
    class Extended(DPOConfig):
        hub_token: str = ""

    options = {"token": SECRET, "proxies": {"https": URL}}
    job, args = resolve_command(
        f"{SWIFT} grpo --reward {URL} --dataset {URL} --model_init_kwargs '{json.dumps(options)}'"
    )
    for config in (job, args, Extended(hub_token=SECRET)):
        assert SECRET not in repr(config)
        assert "***" in str(config)
    assert (job.reward, args.model_init_kwargs["token"]) == (URL, SECRET)


@pytest.mark.parametrize(
    "flags",
    [
        f'--model_init_kwargs \'{{"token": "{SECRET}"\'',
        f"--model_init_kwargs {{token: {SECRET}}}",
        f"--hub_tokn {SECRET}",
        f"--hub_token {SECRET} {SECRET}",
        f"--seed {URL}",
        f"--seed https://me:{SECRET * 20}@rewards.invalid",
        f"--run_name a {URL}",
        f"--packing {URL}",
    ],
)
def test_rejected_flag_leaks_no_secret(flags):
    assert SECRET not in capture_traceback(lambda: resolve_command(f"{NATIVE} {flags}"))


@pytest.mark.parametrize("key", ["run_name", "dataset", "packing", "dtype", "seed"])
def test_misplaced_token_is_not_leaked(key, tmp_path):
    (tmp_path / "run.yaml").write_text(f"method: dpo\nmodel: m\n{key}: {{token: {SECRET}}}")
    traceback_text = capture_traceback(lambda: resolve_command(str(tmp_path / "run.yaml")))
    assert f"'{key}'" in traceback_text
    assert SECRET not in traceback_text


def test_control_characters_in_keys_paths_and_columns_are_escaped(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,chosen,\x1bc,\x1bc\n")
    for function in (
        lambda: resolve_command(f"{NATIVE} '--{CONTROL_CHARACTERS}' 1"),
        lambda: resolve_command(f"'{CONTROL_CHARACTERS}.yaml'"),
        lambda: list(readers.read_records(tmp_path / "a.csv")),
    ):
        traceback_text = capture_traceback(function)
        assert r"\x1b" in traceback_text
        assert not set(traceback_text) & set("\x1b\x9b\r\u202e")


@pytest.mark.ranks
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_doctor_sanitizes_quoted_log_lines(flags, tmp_path):
    log = tmp_path / "a\x1bc.log"
    log.write_text(
        f'Traceback (most recent call last):\n  File "a\x9b.py", line 1, in f\nOSError: {URL} \x1bc failed\n'
    )
    command = [sys.executable, "-m", "dscompat", "doctor", "--log", log, *flags]
    output = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    assert "rewards.invalid/score?***" in output
    assert SECRET not in output
    assert not set(output) & set("\x1b\x9b")
