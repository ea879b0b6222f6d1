"""Status messages that ranks exchange through torch's Store, which works even when their collectives are blocked."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from dscompat.distributed.background import start_thread

T = TypeVar("T")
_RESPONSE_TIMEOUT_SECONDS = 1.0
_CONNECTION_TIMEOUT = timedelta(hours=1)


def get_rendezvous_store() -> dist.Store:
    """Return the default process group's store, without its key prefixes."""
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _connect_store() -> dist.Store:
    """Open a separate connection to the store, because the main thread holds the default one while it waits."""
    if not dist.is_initialized():
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    elif isinstance(store := get_rendezvous_store(), dist.TCPStore):
        host, port = store.host, store.port
    else:
        return store
    return dist.TCPStore(host, port, is_master=False, timeout=_CONNECTION_TIMEOUT)


class RankStatusStore:
    """A client of the ranks' key-value store, for one thread at a time.

    Every request has a short timeout, because rank 0 may host the store and be unresponsive.
    """

    def __init__(self) -> None:
        self.prefix = "dscompat/starting/"
        self._store: dist.Store | None = None
        self._request_thread: threading.Thread | None = None

    def write_value(self, key: str, text: str) -> None:
        """Set `key` to `text`. A failure or timeout is ignored."""
        self._send_request(lambda store: store.set(self.prefix + key, text))

    def read_values(self, keys: Sequence[str]) -> list[str] | None:
        """Return the value of each key, with "" for an unset key, or None if the store does not respond."""
        names = [self.prefix + key for key in keys]
        return self._send_request(
            lambda store: [store.get(name).decode() if store.check([name]) else "" for name in names]
        )

    def _send_request(self, request: Callable[[dist.Store], T]) -> T | None:
        responses = []

        def run_request() -> None:
            with suppress(RuntimeError, KeyError):
                if self._store is None:
                    self._store = _connect_store()
                responses.append(request(self._store))

        if self._request_thread is not None and self._request_thread.is_alive():
            return None
        self._request_thread = start_thread(run_request, inherit_cuda_device=False)
        self._request_thread.join(_RESPONSE_TIMEOUT_SECONDS)
        return responses[0] if responses else None
