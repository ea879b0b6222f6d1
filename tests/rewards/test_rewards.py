"""Test reward services, functions and models in training runs."""

import json
import os
import time
from unittest import mock

import pytest
import torch
import transformers

from tests import ranks
from tests.rewards.service import run_reward_server
from tests.trainers import runs

pytestmark = pytest.mark.ranks


@pytest.fixture
def service():
    with run_reward_server() as server:
        yield server


def train_with_rewards(model, directory, rewards, run=runs.train, token="", **settings):
    inputs = {"reward_funcs": rewards, "eval_dataset": None}
    with mock.patch.dict(os.environ, DSCOMPAT_REWARD_TOKEN=token):
        return run("ppo", model, directory, trainer_kwargs=inputs, max_steps=1, log_completions=True, **settings)


def read_completions(directory):
    entries = [json.loads(line) for line in (directory / "completions.jsonl").read_text().splitlines()]
    assert entries
    return entries


@pytest.mark.parametrize(
    ("path", "request_key", "response_key"),
    [("/v1/score/evaluation", "messages", "scores"), ("/get_reward", "query", "rewards")],
)
def test_service_request_is_retried_and_token_is_not_saved(path, request_key, response_key, service, models, tmp_path):
    service.reply = lambda body: (
        (503, {}) if len(service.requests) == 1 else (200, {response_key: list(map(len, body[request_key]))})
    )
    ranks.run(2, train_with_rewards, models(), tmp_path, service.url + path, token="s3cret")
    for sample in read_completions(tmp_path):
        assert sample["reward"] == len(sample["prompt"] + sample["completion"])
    assert [header for _, header in service.requests] == ["Bearer s3cret"] * 3
    assert not any(b"s3cret" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (lambda body: (200, {"scores": [1]}), "returned 1 scores for 3 completions"),
        (lambda body: (200, {"scores": [float("nan")] * 3}), "not a finite number, for the dataset, row"),
        (lambda body: (200, {"scores": [None] * 3}), "returned null"),
        (lambda body: (200, {"score": 1}), "'scores'"),
        (lambda body: (401, {}), "DSCOMPAT_REWARD_TOKEN"),
        (lambda body: (500, {}), "status 500"),
        (lambda body: time.sleep(1) or (200, {}), "did not respond in 2 attempts: it timed out"),
    ],
)
def test_invalid_service_response_stops_all_ranks(reply, expected, service, models, tmp_path):
    service.reply = reply
    message = ranks.run(
        2,
        train_with_rewards,
        models(),
        tmp_path,
        service.url,
        runs.get_training_error,
        "s3cret",
        reward_retries=1,
        reward_timeout=0.5,
    )
    assert expected in message
    assert "s3cret" not in message
    assert len(service.requests) <= 4


def test_service_retry_respects_retry_after(service, models, tmp_path):
    request_times = []

    def rate_limit_for_two_seconds(body):
        request_times.append(time.monotonic())
        return (
            (429, {})
            if request_times[-1] - request_times[0] < 2
            else (200, {"scores": list(map(len, body["messages"]))})
        )

    service.reply, service.headers = rate_limit_for_two_seconds, {"Retry-After": "2"}
    assert ranks.run(1, train_with_rewards, models(), tmp_path, service.url, reward_retries=1).get_column("reward")
    assert len(request_times) == 2


def test_slow_response_body_times_out(service, models, tmp_path):
    service.reply, service.seconds_per_byte = lambda body: (200, {"scores": [1.5] * 6}), 0.05
    message = ranks.run(
        1,
        train_with_rewards,
        models(),
        tmp_path,
        service.url,
        runs.get_training_error,
        reward_retries=0,
        reward_timeout=0.5,
    )
    assert "timed out" in message


def test_unreachable_service_reports_connection_error(service, models, tmp_path):
    service.shutdown()
    service.server_close()
    message = ranks.run(
        2, train_with_rewards, models(), tmp_path, service.url, runs.get_training_error, reward_retries=1
    )
    assert f"{service.url} did not respond in 2 attempts" in message
    assert "refused" in message


def score_by_target(prompts, completions, target, trainer_state, **_):
    assert (prompts[0][0]["role"], completions[0][0]["role"], trainer_state.max_steps) == ("user", "assistant", 1)
    return [float(ord(letter)) for letter in target]


def test_reward_functions_receive_columns_and_are_weighted(models, tmp_path):
    (tmp_path / "custom.py").write_text("async def return_none(completions):\n    return [None] * len(completions)\n")
    rewards = [score_by_target, f"{tmp_path}/custom.py:return_none", score_by_target]
    result = ranks.run(2, train_with_rewards, models(), tmp_path / "out", rewards, reward_weights=[1, 5, 0.5])
    assert result.get_column("reward") == [1.5 * ord("a")]


def fail_on_rank_1(completions):
    return [1 / (1 - int(os.environ["RANK"]))] * len(completions)


def test_reward_exception_on_one_rank_stops_all_ranks(models, tmp_path):
    message = ranks.run(2, train_with_rewards, models(), tmp_path, fail_on_rank_1, runs.get_training_error)
    assert "fail_on_rank_1 raised ZeroDivisionError" in message


def return_constant(completions):
    return [1.0] * len(completions)


def test_grpo_logs_fraction_of_groups_with_zero_std(models, tmp_path):
    result = ranks.run(
        2, runs.train, "grpo", models(), tmp_path, trainer_kwargs={"reward_funcs": return_constant}, beta=0.0
    )
    assert result.get_column("frac_reward_zero_std") == [1.0] * 3
    assert result.get_column("grad_norm") == [0.0] * 3


@pytest.mark.parametrize(("model_type", "class_count"), [("llama", 1), ("gpt_neox", 2)])
def test_classifier_reward_matches_transformers(model_type, class_count, models, tmp_path):
    path = models(model_type, classifier=class_count)
    ranks.run(2, train_with_rewards, models(), tmp_path, path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    for sample in read_completions(tmp_path):
        answer = tokenizer.decode(tokenizer.encode(sample["completion"]), skip_special_tokens=True)
        logits = model(torch.tensor([tokenizer.encode(f"{sample['prompt']}{answer}<end>")])).logits[0].detach()
        assert sample["reward"] == pytest.approx(float(logits[-1] - (class_count - 1) * logits[0]), abs=1e-5)


def test_llamafactory_value_head_computes_reward(models, tmp_path):
    import peft
    from safetensors.torch import save_file

    torch.manual_seed(0)
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(models()), runs.make_lora_config(init_lora_weights=False)
    )
    head = {"v_head.summary.weight": torch.linspace(-1, 1, 16)[None], "v_head.summary.bias": torch.tensor([0.5])}
    model.save_pretrained(tmp_path / "rm")
    save_file(head, tmp_path / "rm/value_head.safetensors")
    ranks.run(2, train_with_rewards, models(), tmp_path / "out", tmp_path / "rm")
    tokenizer = transformers.AutoTokenizer.from_pretrained(models())
    for sample in read_completions(tmp_path / "out"):
        ids = torch.tensor([tokenizer.encode(sample["prompt"] + sample["completion"])])
        hidden = model(ids, output_hidden_states=True).hidden_states[-1][0, -1].detach()
        assert sample["reward"] == pytest.approx(float(torch.nn.functional.linear(hidden, *head.values())), abs=1e-5)
