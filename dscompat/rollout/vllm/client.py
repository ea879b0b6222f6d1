"""The HTTP client for an unmodified `vllm serve`."""

from __future__ import annotations

import json
import time
from typing import Any

import urllib3

from dscompat._support.errors import CompatError, ConfigError, RolloutError
from dscompat._support.http_client import (
    HTTPClient,
    HTTPResponse,
    HTTPStatusError,
    HTTPTimeoutError,
    HTTPTransportError,
)
from dscompat._support.log import logger

MAX_CONNECTIONS = 256  # per rank
_TOKEN_VARIABLE = "VLLM_API_KEY"
_PROGRESS_COUNTERS = ("vllm:generation_tokens_total", "vllm:prompt_tokens_total")


class VllmClient:
    """A thread-safe client. A failed request raises a RolloutError that names the server."""

    def __init__(self, url: str, timeout: float) -> None:
        self._http = HTTPClient(url, "vLLM server", _TOKEN_VARIABLE, max_connections=MAX_CONNECTIONS)
        parts = self._http.url_parts
        if parts.scheme not in ("http", "https") or not parts.host:
            raise ConfigError("The vLLM server's URL needs http:// or https://, and a host.")
        self.url = self._http.public_url
        self.display_name = self._http.display_name
        self.host = parts.host.strip("[]")
        self.timeout = timeout

    def wait_until_ready(self) -> None:
        """Poll /health until it succeeds, for at most `timeout` seconds."""
        deadline = time.monotonic() + self.timeout
        has_logged = False
        while True:
            try:
                self._send_request("GET", "/health", None, max(0.1, deadline - time.monotonic()))
                return
            except CompatError as error:
                if isinstance(error, HTTPStatusError) and error.status < 500:
                    raise RolloutError(
                        f"{self.url} is not a vLLM server: /health returned status {error.status}."
                    ) from None
                if time.monotonic() + 1 > deadline:
                    raise RolloutError(
                        f"{self.display_name} was not ready within {self.timeout:g} s. "
                        "Start it with `vllm serve`, or raise vllm_server_timeout."
                    ) from None
            if not has_logged:
                logger.info(f"waiting up to {self.timeout:g} s for the vLLM server {self.url}.")
            has_logged = True
            time.sleep(1)

    def get(self, path: str) -> Any:
        """Send a GET request, and return the response's JSON."""
        response = self._send_request("GET", path, None, self.timeout)
        try:
            return _parse_json(response)
        except ValueError:
            raise RolloutError(f"{self.url} is not a vLLM server: {path} did not return JSON.") from None

    def post(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Send a POST request, and return the response's JSON, or None if it has none."""
        response = self._send_request("POST", path, body or {}, self.timeout)
        has_json = response.content and "json" in response.headers.get("Content-Type", "")
        return _parse_json(response) if has_json else None

    def request_completion(self, body: dict[str, Any]) -> dict[str, Any]:
        """Return the first choice from /v1/completions.

        There is no read timeout, because the request may be queued. The caller polls `get_progress` instead.
        """
        response = self._send_request("POST", "/v1/completions", body, None, max_retries=2)
        choice: dict[str, Any] = _parse_json(response)["choices"][0]
        return choice

    def get_progress(self) -> list[str]:
        """Return the token counters of /metrics, which change whenever the server computes a token for any client."""
        try:
            lines = self._send_request("GET", "/metrics", None, self.timeout).content.decode().splitlines()
        except HTTPStatusError:
            return []
        return [line for line in lines if line.startswith(_PROGRESS_COUNTERS)]

    def _send_request(
        self, method: str, path: str, body: object, read_timeout: float | None, max_retries: int = 0
    ) -> HTTPResponse:
        # The server closes idle connections, so only requests that can be retried use keep-alive.
        retries = urllib3.Retry(max_retries, allowed_methods=None, redirect=False, backoff_factor=0.2)
        timeout = urllib3.Timeout(connect=min(self.timeout, read_timeout or self.timeout), read=read_timeout)
        endpoint = path.partition("?")[0]
        try:
            response = self._http.send_request(
                method, self.url + path, body, timeout=timeout, retries=retries, keep_alive=max_retries > 0
            )
        except HTTPTimeoutError:
            raise RolloutError(
                f"{self.display_name} did not respond to {endpoint} within {self.timeout:g} s, "
                "which is vllm_server_timeout."
            ) from None
        except HTTPTransportError:
            raise RolloutError(
                f"{self.display_name} is unreachable: the connection failed at {endpoint}. Check the server's log."
            ) from None
        if response.status != 200:
            raise self._http.build_status_error(response.status, f" for {endpoint}: {_get_error_message(response)}")
        return response


def _parse_json(response: HTTPResponse) -> Any:
    return json.loads(response.content.decode())


def _get_error_message(response: HTTPResponse) -> str:
    try:
        text = str(_parse_json(response)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        text = response.content[:1000].decode(errors="replace")
    return " ".join(text.split())[:300].rstrip(".")
