"""Isolation of the trainer from the process-wide state that an in-process vLLM engine changes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from dscompat._support.precision import is_tf32_enabled
from dscompat._support.random_state import preserve_random_state


@contextmanager
def preserve_torch_settings(device: torch.device) -> Iterator[None]:
    """Restore what vLLM's import and startup change: RNG states, TF32, the thread count and cuDNN attention."""
    with preserve_random_state(device), ExitStack() as stack:
        stack.callback(torch.set_float32_matmul_precision, "high" if is_tf32_enabled() else "highest")
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        yield


class EngineStream:
    """The device stream for all calls to vLLM, which would otherwise replace the current stream permanently.

    DeepSpeed's reductions wait for the stream on which its engine was created, so the trainer must stay on that one.
    """

    def __init__(self, device: torch.device) -> None:
        self._device_module: Any = torch.get_device_module(device)
        self._stream = self._device_module.Stream()

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Run work on this stream, ordered between the trainer's earlier and later work. The host does not block."""
        trainer_stream = self._device_module.current_stream()
        self._stream.wait_stream(trainer_stream)
        with self._device_module.stream(self._stream):
            try:
                yield
            finally:
                self._stream = self._device_module.current_stream()  # vLLM may have switched
                trainer_stream.wait_stream(self._stream)
