"""Generation on an unmodified `vllm serve`. Rank 0 sends the weights, and each rank sends its requests."""

from __future__ import annotations

import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from dscompat._support.errors import CompatError, ConfigError, RolloutError, get_error_category
from dscompat._support.log import logger
from dscompat.config.vllm import get_server_url
from dscompat.distributed.background import run_in_background
from dscompat.distributed.context import DistributedContext
from dscompat.models.runner.model_runner import ModelRunner
from dscompat.models.weight_sync import PolicyWeightReader
from dscompat.rollout.generator import Generation, Request
from dscompat.rollout.vllm import adapter, engine
from dscompat.rollout.vllm.client import MAX_CONNECTIONS, VllmClient
from dscompat.rollout.vllm.sampling import VllmSampling, changes_distribution, check_max_length
from dscompat.rollout.vllm.server_info import ServerInfo
from dscompat.rollout.vllm.transfer import NCCL_FLAG, FileTransfer, NcclTransfer, WeightTransfer

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from dscompat.rollout.generator import RolloutConfig


class ServerGenerator:
    """A Generator that uses a vLLM server. `directory` holds the files passed to it, and is deleted by `close`."""

    is_remote = True

    def __init__(
        self,
        runner: ModelRunner,
        context: DistributedContext,
        args: RolloutConfig,
        sampling: VllmSampling,
        *,
        longest_prompt_length: int,
        directory: Path,
    ) -> None:
        self._context = context
        self._args = args
        self._sampling = sampling
        self._weights = PolicyWeightReader(runner, args.move_model_batches)
        self._directory = directory.resolve()
        self._client = VllmClient(get_server_url(args), args.vllm_server_timeout)
        self._version: int | None = None  # None if the server's weights are unknown
        self._closed = threading.Event()
        engine.prepare_import()

        context.watchdog.begin_activity("start", "waiting for the vLLM server")
        info = None
        with self._guard_requests():
            if context.is_main:
                self._client.wait_until_ready()
                info = ServerInfo.fetch(self._client)
                info.check_same_model(self._client, runner.wrapper.config)
        info = context.broadcast("the server's configuration", info)
        assert info is not None
        self._check_compatibility(info, runner.wrapper.core, longest_prompt_length)
        self._max_length = info.max_length
        self._max_seeded_tokens = info.max_seeded_tokens / context.world_size / (1 + args.max_staleness)
        self.logps_temperature: float = 1.0 if info.logprobs_mode == "raw_logprobs" else args.temperature
        self.is_fp32: bool = info.dtype == "float32" and runner.wrapper.core.dtype.itemsize == 4

        unsupported_reason = self._weights.get_adapter_unsupported_reason()
        if unsupported_reason is None and info.max_lora_rank < self._weights.adapter_rank:
            unsupported_reason = (
                "the server was not started with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora "
                f"and a --max-lora-rank of {self._weights.adapter_rank} or more"
            )
        self._sends_adapter = adapter.should_send_adapter(args.vllm_enable_lora, unsupported_reason)
        self._model_name = info.model_name
        if self._sends_adapter:
            self._model_name = context.broadcast("the adapter's name", f"dscompat-{uuid.uuid4().hex[:8]}")

        self._transfer: WeightTransfer
        self._accepts_partial_updates = engine.accepts_partial_updates(info.reload_mode)
        has_vllm = context.broadcast("whether rank 0 has vLLM", find_spec("vllm") is not None)
        if info.transfer_backend == "nccl" and has_vllm:
            self._transfer = NcclTransfer(self._client, context.device, args.vllm_group_port)
        else:
            self._transfer = FileTransfer(self._client, self._directory / "weights")
            if not self._sends_adapter:
                remedies = [f"start it with {NCCL_FLAG}"] * (info.transfer_backend != "nccl")
                remedies += ["install vLLM in the trainer's environment"] * (not has_vllm)
                logger.warning(
                    "the vLLM server gets its weights through files, which is slow. "
                    f"For NCCL, {' and '.join(remedies)}."
                )

    def _check_compatibility(self, info: ServerInfo, model: PreTrainedModel, longest_prompt_length: int) -> None:
        server_name = self._client.display_name
        check_max_length(info.max_length, "the server's --max-model-len", longest_prompt_length, self._args)
        is_comparable = info.logprobs_mode == "processed_logprobs" and not changes_distribution(self._args)
        if info.logprobs_mode != "raw_logprobs" and not is_comparable:
            raise ConfigError(
                f"{server_name} returns {info.logprobs_mode}, which with this top_k, top_p and repetition_penalty "
                "cannot be compared with the trainer's. Start it without --logprobs-mode."
            )
        dtype = str(model.dtype).removeprefix("torch.")
        if info.dtype != dtype:
            logger.warning(
                f"the vLLM server computes in {info.dtype} and the trainer in {dtype}. Start it with --dtype {dtype}."
            )

    def update_weights(self, version: int) -> None:
        if version == self._version:
            return
        self._closed.clear()
        is_first_update = self._version is None
        with self._guard_requests():
            if self._context.is_main:
                self._client.post("/pause?mode=keep")  # requests in flight continue with the new weights
        if is_first_update or not self._sends_adapter:
            self._send_weights(only_trained=not is_first_update and self._accepts_partial_updates)
        if self._sends_adapter:
            self._send_adapter()
        with self._guard_requests():
            if self._context.is_main:
                if self._client.post("/reset_prefix_cache?reset_running_requests=true") == {"success": False}:
                    raise RolloutError(
                        f"{self._client.display_name} kept the prefix cache of the old weights. Restart it."
                    )
                self._client.post("/resume")
        self._version = version

    def _send_weights(self, *, only_trained: bool) -> None:
        is_main = self._context.is_main
        with self._guard_update():
            if is_main:
                self._transfer.start()
        for bucket in self._weights.iter_buckets(only_trained=only_trained, merged=not self._sends_adapter):
            with self._guard_update():
                if is_main:
                    self._transfer.send(bucket)
        with self._guard_update():
            if is_main:
                self._transfer.finish()

    def _send_adapter(self) -> None:
        tensors = self._weights.gather_adapter_tensors()
        directory = self._directory / "adapter"
        with self._guard_update(f"It must be able to read {directory}, unless vllm_enable_lora is false."):
            if self._context.is_main:
                adapter.save_adapter(tensors, self._weights.adapter_rank, directory)
                body = {"lora_name": self._model_name, "lora_path": str(directory), "load_inplace": True}
                self._client.post("/v1/load_lora_adapter", body)

    @contextmanager
    def _guard_requests(self) -> Iterator[None]:
        """Suspend the collective timeout, because rank 0's requests have a separate one, and propagate errors."""
        with self._context.disable_timeout(), self._context.raise_on_all_ranks("The vLLM server"):
            yield

    @contextmanager
    def _guard_update(
        self, hint: str = "The server stays paused, because the update may be incomplete."
    ) -> Iterator[None]:
        with self._guard_requests():
            try:
                yield
            except CompatError as error:
                self._transfer.close()
                raise get_error_category(error)(f"Updating vLLM's weights failed. {error} {hint}") from None

    def sleep(self) -> None:
        pass

    def close(self) -> None:
        self._closed.set()
        if self._context.is_main:
            if self._sends_adapter and self._version is not None:
                with suppress(CompatError):
                    self._client.post("/v1/unload_lora_adapter", {"lora_name": self._model_name})
            self._transfer.close()
            shutil.rmtree(self._directory, ignore_errors=True)
        self._version = None

    def generate(self, requests: list[Request]) -> list[Generation]:
        version = self._version or 0
        is_seeded = sum(len(request.prompt) for request in requests) <= self._max_seeded_tokens
        pending_indices: SimpleQueue[int] = SimpleQueue()
        for index in range(len(requests)):
            pending_indices.put(index)
        results: dict[int, Generation] = {}

        def process_requests() -> None:
            with suppress(Empty):
                while not self._closed.is_set():
                    index = pending_indices.get_nowait()
                    results[index] = self._generate_completion(requests[index], version, is_seeded)

        connection_count = min(len(requests), self._args.rollout_batch_size or MAX_CONNECTIONS, MAX_CONNECTIONS)
        workers = [run_in_background(process_requests) for _ in range(connection_count)]
        progress: tuple[int, list[str]] | None = None
        last_progress = time.monotonic()
        while True:
            done, running = wait(workers, min(5.0, self._client.timeout / 4), FIRST_EXCEPTION)
            for worker in done:
                worker.result()
            if self._closed.is_set():
                raise RolloutError("The rollout was cancelled.")
            if not running:
                return [results[index] for index in range(len(requests))]

            previous, progress = progress, (len(results), self._client.get_progress())
            if progress != previous:
                last_progress = time.monotonic()
                self._context.watchdog.record_progress()
            elif time.monotonic() - last_progress > self._client.timeout:
                raise RolloutError(
                    f"{self._client.display_name} has computed no token in {self._client.timeout:g} s, "
                    "which is vllm_server_timeout."
                )

    def _generate_completion(self, request: Request, version: int, is_seeded: bool) -> Generation:
        parameters = self._sampling.build_parameters(request, self._max_length)
        if parameters is None:
            return Generation([], [], "length", version)
        body = {"model": self._model_name, "prompt": request.prompt, "return_token_ids": True, **parameters}
        if not is_seeded:
            del body["seed"]
        choice = self._client.request_completion(body)
        logps = (choice["logprobs"] or {}).get("token_logprobs", [])
        return self._sampling.build_generation(choice["token_ids"], logps, choice["finish_reason"], version)
