"""Test the loggers that use transformers' callbacks, with local storage. `tox -e loggers` installs them."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests import forked, tiny

pytestmark = pytest.mark.ranks


def train_with_logger(logger_name, models, directory, env):
    if not find_spec(logger_name):
        pytest.skip("needs tox -e loggers")
    rows = tiny.write_rows(directory / "rows.jsonl", tiny.make_rows("sft"))
    settings = {"max_steps": 2, "logging_steps": 1, "output_dir": directory / "out", "run_name": "run1", "env": env}
    flags = forked.build_flags(model=models(), dataset=rows, report_to=logger_name, project="tests", **settings)
    process = subprocess.run([sys.executable, "-m", "dscompat", "train", "sft", *flags], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    losses = [entry["loss"] for entry in forked.read_metrics(directory / "out")]
    assert len(losses) == 2
    return losses


def test_mlflow_stores_logged_losses(models, tmp_path):
    env = {"MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    losses = train_with_logger("mlflow", models, tmp_path, env | {"MLFLOW_DISABLE_TELEMETRY": "true"})
    (file,) = tmp_path.glob("store/*/*/metrics/loss")
    assert [float(line.split()[1]) for line in file.read_text().splitlines()] == losses


def test_trackio_stores_logged_losses(models, tmp_path):
    import sqlite3

    losses = train_with_logger(
        "trackio", models, tmp_path, {"TRACKIO_DIR": str(tmp_path / "store"), "HF_HUB_OFFLINE": "1"}
    )
    rows = sqlite3.connect(tmp_path / "store/tests.db").execute("select metrics from metrics where run_name = 'run1'")
    assert [json.loads(text)["train/loss"] for (text,) in rows] == losses


def test_swanlab_stores_loss_metric_and_project(models, tmp_path):
    env = {"SWANLAB_MODE": "offline", "SWANLAB_LOG_DIR": str(tmp_path / "store"), "SWANLAB_PROJECT": "testproject"}
    train_with_logger("swanlab", models, tmp_path, env | {"SWANLAB_SAVE_DIR": str(tmp_path / "home")})
    stored = b"".join(path.read_bytes() for path in (tmp_path / "store").rglob("*") if path.is_file())
    assert b"train/loss" in stored and b"testproject" in stored
