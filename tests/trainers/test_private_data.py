"""Test that no private data reaches the output, the logs, a model's context or the Hub."""

from types import SimpleNamespace

import pytest

from dscompat import RolloutError
from dscompat.rollout.vllm.server_info import ServerInfo
from dscompat.trainers.reporting.metrics import _format_summary
from tests import ranks, tiny
from tests.cli.test_dry_run import dry_run  # noqa: F401
from tests.data import chat
from tests.rollout.test_tool_episodes import ScriptedEpisodeRunner, get_tool_results
from tests.rollout.tool_model import format_tool_call
from tests.trainers import hub_server
from tests.trainers.test_best_model import OVERFITTING
from tests.trainers.test_trl_api import train_with_hub_endpoint

PUSH_SETTINGS = {"push_to_hub": True, "hub_model_id": "model", "hub_token": hub_server.TOKEN}


def test_env_values_are_not_printed(dry_run, monkeypatch, caplog):  # noqa: F811
    variables = {"AWS_SECRET_ACCESS_KEY": "first-value", "ANYTHING": "second-value"}
    for name in variables:
        monkeypatch.setenv(name, "")
    output = dry_run(env=variables) + caplog.text
    assert "ANYTHING" in output and "-value" not in output


@pytest.mark.skipif(not chat.TEMPLATE_PATHS, reason="needs TRL's templates")
@pytest.mark.parametrize(
    "message",
    [
        "https://user:PRIVATE@host/?key=PRIVATE failed",
        "Max retries exceeded with url: /v1?q=a&key=PRIVATE failed",
        "host=db password=PRIVATE failed",
        "{'Authorization': 'Bearer PRIVATE0123456789'} failed",
        "the key PRIVATE-of-the-environment failed",
    ],
)
def test_tool_error_is_redacted(message, models, monkeypatch, caplog):
    monkeypatch.setenv("SEARCH_KEY", "PRIVATE-of-the-environment")

    def search() -> str:
        """Searches."""
        raise ConnectionError(message)

    (sample,) = ScriptedEpisodeRunner(models(), [search]).run_episodes([format_tool_call("search"), "Done."])
    (result,) = get_tool_results(sample)
    assert "failed" in result and "PRIVATE" not in result + caplog.text


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("hub_state", "message"),
    [({"is_private": False}, "exists and is public"), ({"is_read_only": True}, "cannot write")],
)
def test_public_or_read_only_repository_is_rejected_before_training(hub_state, message, models, tmp_path):
    with hub_server.serve_hub() as hub:
        vars(hub).update(hub_state)
        outcome = ranks.run(
            1, train_with_hub_endpoint, hub.url, "sft", models(), tmp_path, hub_private_repo=True, **PUSH_SETTINGS
        )
    assert message in outcome.error and outcome.state.global_step == 0 and not hub.files


def score_first_step_only(completions, trainer_state):
    return [float(trainer_state.global_step == 0)] * len(completions)


@pytest.mark.ranks
def test_model_card_reports_uploaded_model_metrics_and_keeps_edits(models, tmp_path, monkeypatch):
    def train_and_push(method, name, **settings):
        outcome = ranks.run(
            1, train_with_hub_endpoint, hub.url, method, models(), tmp_path / name, **PUSH_SETTINGS | settings
        )
        assert outcome.error is None
        assert not any(str(tmp_path.parents[1]).encode() in content for content in hub.files.values())
        return outcome, hub.files["README.md"].decode()

    with hub_server.serve_hub() as hub:
        outcome, card = train_and_push("sft", "best", load_best_model_at_end=True, **OVERFITTING)
        assert f"| steps | {outcome.state.best_global_step} |" in card and f"{outcome.state.best_metric:.4g}" in card
        hub.files["README.md"] += b"\nMy own notes.\n"
        dataset = tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows("grpo"))
        trainer_kwargs = {"reward_funcs": score_first_step_only, "train_dataset": dataset}
        _, card = train_and_push("grpo", "rewarded", adapter={}, trainer_kwargs=trainer_kwargs)
    assert "| last reward | 0 |" in card and "My own notes." in card and "rows.jsonl" not in card
    assert "config.json" not in hub.files


def test_metric_name_is_escaped_for_terminal():
    assert _format_summary({"eval_\x1b[2J_loss": 1.0}) == r"eval_\x1b[2J_loss 1"


def test_server_with_unidentifiable_model_is_rejected():
    policy = SimpleNamespace(name_or_path="org/model")
    client = SimpleNamespace(display_name="The server")
    served = ("/absent/model", "float32", 8, "raw", None, None, 0, 0)
    with pytest.raises(RolloutError, match="--served-model-name org/model"):
        ServerInfo("/absent/model", *served).check_same_model(client, policy)
    ServerInfo("org/model", *served).check_same_model(client, policy)
