"""The HTTP client for reward services and vLLM servers."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import urllib3
from urllib3.exceptions import HTTPError, InvalidHeader, MaxRetryError, ReadTimeoutError

from dscompat._support.errors import ConfigError, RolloutError
from dscompat._support.log import logger

MAX_RETRY_AFTER_SECONDS = 900  # a longer Retry-After is an error, so that the run saves and stops
_RETRIED_STATUSES = (429, 500, 502, 503, 504)


class HTTPTransportError(RolloutError):
    """No complete response arrived. The message is only the cause; the caller adds the server and the remedy."""


class HTTPTimeoutError(HTTPTransportError):
    """The response did not arrive within the timeout."""

    def __init__(self, message: str = "it timed out") -> None:
        super().__init__(message)


class HTTPStatusError(RolloutError):
    """The server responded with a status other than 200."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class HTTPResponse(NamedTuple):
    """A response whose body has been read."""

    status: int
    headers: Mapping[str, str]
    content: bytes


class HTTPClient:
    """A thread-safe, authenticated connection pool for one server. It never follows redirects.

    Args:
        url: The server's URL. Credentials in it are used for basic authentication if there is no token.
        server_type: The server's name in messages, such as "vLLM server".
        token_variable: The environment variable that holds the bearer token.
        max_connections: The number of connections that the pool keeps open.

    Raises:
        ConfigError: If the URL or the token is malformed.
    """

    def __init__(self, url: str, server_type: str, token_variable: str, *, max_connections: int = 1) -> None:
        try:
            self.url_parts = urllib3.util.parse_url(url)
        except ValueError:
            raise ConfigError(f"The {server_type}'s URL is not valid.") from None  # the URL may contain a secret
        self.public_url = self.url_parts._replace(auth=None, query=None, fragment=None).url
        self.display_name = f"The {server_type} {self.public_url}"
        self._server_type = server_type
        self._token_variable = token_variable
        self._headers = _build_auth_headers(token_variable, self.url_parts.auth)
        self._pool = urllib3.PoolManager(maxsize=max_connections)

    def send_request(
        self,
        method: str,
        url: str,
        body: object,
        *,
        timeout: float | urllib3.Timeout,
        retries: urllib3.Retry | bool = False,
        keep_alive: bool = True,
        max_bytes: int | None = None,
    ) -> HTTPResponse:
        """Send `body` as JSON, and return the response, whatever its status.

        At most `max_bytes` of the response body are read. `retries` is applied inside urllib3.

        Raises:
            HTTPTransportError: If the connection fails. A read timeout raises the subclass HTTPTimeoutError.
        """
        try:
            response = self._pool.request(
                method,
                url,
                json=body,
                headers=self._headers | ({} if keep_alive else {"Connection": "close"}),
                timeout=timeout,
                retries=retries,
                redirect=False,
                preload_content=max_bytes is None,
            )
            content = response.data if max_bytes is None else response.read(max_bytes)
        except HTTPError as error:
            reason = (error.reason or error) if isinstance(error, MaxRetryError) else error
            if isinstance(reason, ReadTimeoutError):
                raise HTTPTimeoutError from None
            raise HTTPTransportError(str(reason.__cause__ or type(reason).__name__)) from None
        return HTTPResponse(response.status, response.headers, content)

    def send_with_retries(self, send: Callable[[], HTTPResponse], max_retries: int) -> HTTPResponse:
        """Call `send`, and retry after a transport error or a transient status, with backoff or by Retry-After.

        Raises:
            RolloutError: If the last attempt gets no response, or Retry-After exceeds MAX_RETRY_AFTER_SECONDS.
        """
        retry = urllib3.Retry(max_retries, allowed_methods=None, backoff_factor=0.5, backoff_max=8)
        while True:
            retry_after = None
            try:
                response = send()
            except HTTPTransportError as error:
                if not retry.total:
                    attempt_count = max_retries + 1
                    raise RolloutError(
                        f"{self.display_name} did not respond in {attempt_count} attempts: {error}."
                    ) from None
            else:
                if response.status not in _RETRIED_STATUSES or not retry.total:
                    return response
                retry_after = self._get_retry_after(retry, response)
            retry = retry.increment()
            time.sleep(retry_after or retry.get_backoff_time())

    def build_status_error(self, status: int, detail: str = "") -> HTTPStatusError:
        """Build the error for `status`. `detail` follows the status code in the message."""
        hint = f" Set {self._token_variable} to its API key." if status in (401, 403) else ""
        return HTTPStatusError(f"{self.display_name} returned status {status}{detail}.{hint}", status)

    def _get_retry_after(self, retry: urllib3.Retry, response: HTTPResponse) -> float | None:
        try:
            seconds = retry.parse_retry_after(response.headers.get("Retry-After", "0"))
        except InvalidHeader:
            return None
        if seconds > MAX_RETRY_AFTER_SECONDS:
            detail = f" with Retry-After {seconds:.0f} s, above the limit of {MAX_RETRY_AFTER_SECONDS} s"
            raise self.build_status_error(response.status, detail)
        if seconds:
            logger.warning(f"the {self._server_type} {self.public_url} asks to wait {seconds:.0f} s (Retry-After).")
        return seconds


def _build_auth_headers(token_variable: str, credentials: str | None) -> dict[str, str]:
    token = os.environ.get(token_variable, "").strip()
    if not token:
        return urllib3.make_headers(basic_auth=credentials)
    if not (token.isascii() and token.isprintable()):
        raise ConfigError(f"{token_variable} contains a character that is not valid in an HTTP header.")
    return {"Authorization": f"Bearer {token}"}
