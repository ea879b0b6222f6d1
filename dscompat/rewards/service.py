"""Rewards from an HTTP service, in LLaMA-Factory's protocol or, if the path ends in /get_reward, OpenRLHF's."""

from __future__ import annotations

import json
from concurrent.futures import TimeoutError as FutureTimeoutError
from functools import partial

from dscompat._support.errors import RolloutError
from dscompat._support.http_client import HTTPClient, HTTPResponse, HTTPTimeoutError
from dscompat.config.common import RewardSettings
from dscompat.data.formats import column_names
from dscompat.data.formats.value_parsing import is_null
from dscompat.distributed.background import run_in_background
from dscompat.rewards.inputs import RewardInput, to_json_value

TOKEN_VARIABLE = "DSCOMPAT_REWARD_TOKEN"
MAX_RESPONSE_BYTES = 256 * 2**20
_LABEL_COLUMNS = ("label", "answer", "solution", "ground_truth", "labels", "reference", *column_names.ANSWERS)


def _get_label(item: RewardInput) -> object:
    columns = {column_names.normalize_name(name): value for name, value in item.columns.items() if not is_null(value)}
    return to_json_value(next((columns[name] for name in _LABEL_COLUMNS if name in columns), ""))


class ServiceReward:
    """A reward that a server computes. `reward_timeout` limits the total duration of each attempt."""

    name = "service"

    def __init__(self, url: str, args: RewardSettings) -> None:
        self._client = HTTPClient(url, "reward service", TOKEN_VARIABLE)
        self.public_url = self._client.public_url
        self._url = url
        self._is_openrlhf = (self._client.url_parts.path or "").rstrip("/").endswith("/get_reward")
        self._timeout = args.reward_timeout
        self._max_retries = args.reward_retries

    def __call__(self, inputs: list[RewardInput]) -> list[object]:
        client = self._client
        response = client.send_with_retries(partial(self._post_body, self._build_body(inputs)), self._max_retries)
        if response.status != 200:
            raise client.build_status_error(response.status)
        if len(response.content) > MAX_RESPONSE_BYTES:
            raise RolloutError(f"{client.display_name} returned more than {MAX_RESPONSE_BYTES // 2**20} MiB.")

        key = "rewards" if self._is_openrlhf else "scores"
        try:
            rewards = json.loads(response.content)[key]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise RolloutError(f"{client.display_name} did not return a JSON object with the key '{key}'.") from None
        if not isinstance(rewards, list):
            return [rewards]
        for reward, item in zip(rewards, inputs, strict=False):
            if reward is None:
                raise RolloutError(f"{client.display_name} returned null for {item.sample.source}.")
        return rewards

    def _build_body(self, inputs: list[RewardInput]) -> dict[str, object]:
        texts = [item.raw_text for item in inputs]
        if not self._is_openrlhf:
            return {"model": "model", "messages": texts}
        prompts = [item.raw_prompt for item in inputs]
        return {"query": texts, "prompts": prompts, "labels": [_get_label(item) for item in inputs]}

    def _post_body(self, body: dict[str, object]) -> HTTPResponse:
        """Post in a thread to enforce the total timeout, because a socket's timeout restarts with each byte."""
        send = partial(
            self._client.send_request, "POST", self._url, body, timeout=self._timeout, max_bytes=MAX_RESPONSE_BYTES + 1
        )
        try:
            return run_in_background(send).result(self._timeout)
        except FutureTimeoutError:
            raise HTTPTimeoutError from None
