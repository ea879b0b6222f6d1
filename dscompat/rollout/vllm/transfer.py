"""Weight transfer from rank 0 to a vLLM server, over NCCL or through files."""

from __future__ import annotations

import os
import shutil
import socket
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from dscompat._support.errors import RolloutError
from dscompat._support.http_client import HTTPStatusError
from dscompat._support.safe_text import get_first_line
from dscompat.distributed.background import run_in_background
from dscompat.export.shards import save_tensors
from dscompat.rollout.vllm.client import VllmClient

T = TypeVar("T")

NCCL_FLAG = """--weight-transfer-config '{"backend": "nccl"}'"""


class WeightTransfer(Protocol):
    """A transport for weights. An update is `start`, then `send` for each bucket, then `finish`."""

    def start(self) -> None: ...

    def send(self, bucket: dict[str, Tensor]) -> None: ...

    def finish(self) -> None: ...

    def close(self) -> None: ...


class NcclTransfer:
    """A transfer through vLLM's weight-update API. Rank 0 and the server's workers form a separate NCCL group."""

    def __init__(self, client: VllmClient, device: torch.device, port: int | None) -> None:
        self._client = client
        self._device = device
        self._port = port
        self._group: Any = None
        # A broadcast that never ends must not block the stream on which the checkpoint is then saved.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start(self) -> None:
        if self._group is None:
            _end_open_update(self._client)
            self._connect()
        self._client.post("/start_weight_update")

    def send(self, bucket: dict[str, Tensor]) -> None:
        tensors = [tensor.contiguous() for tensor in bucket.values()]
        info = {
            "names": list(bucket),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors],
            "shapes": [list(tensor.shape) for tensor in tensors],
        }
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))

        def broadcast() -> None:
            for tensor in tensors:
                self._group.broadcast(tensor, src=0, stream=self._stream)
            if self._stream is not None:
                self._stream.synchronize()

        self._run_with_request("/update_weights", {"update_info": info}, broadcast)

    def finish(self) -> None:
        self._client.post("/finish_weight_update")

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.destroy()
            group.group.store = None  # this frees the port

    def _connect(self) -> None:
        address, free_port = _find_local_endpoint(self._client.host)
        info = {
            "master_address": address,
            "master_port": self._port or free_port,
            "rank_offset": 1,
            "world_size": 1 + self._client.get("/get_world_size")["world_size"],
        }
        self._group = self._run_with_request(
            "/init_weight_transfer_engine", {"init_info": info}, lambda: _join_group(info)
        )
        if self._group.disabled:  # its broadcasts would do nothing
            raise RolloutError(f"NCCL is not available here. Start the vLLM server without {NCCL_FLAG}.")

    def _run_with_request(self, path: str, body: dict[str, Any], local_operation: Callable[[], T]) -> T:
        """Run `local_operation` concurrently with a POST to `path`, and return its result.

        Each blocks until the other runs, and NCCL has no timeout, so both run in background threads.
        """
        local_future = run_in_background(local_operation)
        request_future = run_in_background(lambda: self._client.post(path, body))
        wait([local_future, request_future], self._client.timeout + 1, FIRST_EXCEPTION)
        wait([request_future], 2)  # if both have failed, the server's error has the cause
        if request_future.done():
            request_future.result()
        if local_future.done() and request_future.done() and local_future.exception() is None:
            return local_future.result()
        error = local_future.exception() if local_future.done() else None
        cause = "it timed out" if error is None else get_first_line(error)
        raise RolloutError(
            f"{self._client.display_name} could not be reached over NCCL at {path}: {cause}. "
            "It needs dedicated GPUs, and must be able to connect to rank 0."
        )


class FileTransfer:
    """A transfer through files in a directory that the server can read, for a server without NCCL to the trainer."""

    def __init__(self, client: VllmClient, directory: Path) -> None:
        self._client = client
        self._directory = directory
        self._file_count = 0

    def start(self) -> None:
        self.close()
        self._directory.mkdir(parents=True)

    def send(self, bucket: dict[str, Tensor]) -> None:
        self._file_count += 1
        cpu_tensors = {name: tensor.cpu() for name, tensor in bucket.items()}
        save_tensors(cpu_tensors, self._directory / f"part-{self._file_count:05d}.safetensors")

    def finish(self) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(self._directory)}}
        try:
            self._client.post("/collective_rpc", body)
        except HTTPStatusError as error:
            raise RolloutError(
                f"{error} It must be able to read {self._directory}, or be started with {NCCL_FLAG}."
            ) from None
        self.close()

    def close(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)
        self._file_count = 0


def _is_update_open(client: VllmClient) -> bool:
    """Return whether an update is in progress. vLLM has no endpoint for this, so read the workers' attribute."""
    try:
        reply = client.post("/collective_rpc", {"method": "__getattr__", "args": ["_weight_update_active"]})
    except HTTPStatusError as error:
        if "_weight_update_active" in str(error):  # a release without the attribute
            return False
        raise RolloutError(f"{error} Its workers still report an earlier failure. Restart it.") from None
    return "True" in reply["results"]


def _end_open_update(client: VllmClient) -> None:
    """End the update that a killed run has left open, if there is one.

    Avoidable request failures must not occur. Up to 0.35, a tensor-parallel server reads only the first worker's error,
    and then attributes each reply of the other workers to the following call.
    """
    if _is_update_open(client):
        with suppress(HTTPStatusError):  # from 0.35 an incomplete update ends with an error
            client.post("/finish_weight_update")
        _is_update_open(client)  # it raises if that error is still queued


def _find_local_endpoint(server_host: str) -> tuple[str, int]:
    """Return this host's address on the route to the server, and a free port. Connecting a UDP socket sends nothing."""
    family, _, _, _, server = socket.getaddrinfo(server_host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(server)
        address = os.environ.get("VLLM_HOST_IP") or route.getsockname()[0]
    with socket.create_server((address, 0), family=family) as listener:
        return address, listener.getsockname()[1]


def _join_group(info: dict[str, Any]) -> Any:
    try:
        from vllm.distributed.weight_transfer.nccl_common import trainer_init
    except ImportError:  # older releases have it on the engine's class
        from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine

        trainer_init = NCCLWeightTransferEngine.trainer_init
    return trainer_init(info)
