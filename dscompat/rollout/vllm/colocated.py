"""Generation with an in-process vLLM engine, on the training GPUs."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from dscompat import Engine
from dscompat._support.errors import CompatError, ConfigError, RolloutError
from dscompat._support.safe_text import get_first_line
from dscompat.config.common import RewardSettings
from dscompat.distributed.context import DistributedContext
from dscompat.models.loading.source import ModelSource
from dscompat.models.runner.model_runner import ModelRunner
from dscompat.models.weight_sync import PolicyWeightReader
from dscompat.parameters import offload_optimizer, offload_weights
from dscompat.rollout.generator import Generation, Request
from dscompat.rollout.vllm import adapter, engine
from dscompat.rollout.vllm.isolation import EngineStream, preserve_torch_settings
from dscompat.rollout.vllm.sampling import VllmSampling, changes_distribution, check_max_length

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase
    from vllm.lora.request import LoRARequest

    from dscompat.rollout.generator import RolloutConfig

_SIGNAL_CHECK_INTERVAL = 16  # in engine steps
_PROMPT_MARGIN_TOKENS = 4096  # for tool schemas, an environment's text, and later evaluation sets


class ColocatedGenerator:
    """A Generator in which each group of `vllm_tensor_parallel_size` consecutive ranks forms one vLLM engine.

    `offloadable_engines` are the engines whose weights `offload_model` moves to the CPU.
    """

    is_remote = False

    def __init__(
        self,
        runner: ModelRunner,
        source: ModelSource,
        tokenizer: PreTrainedTokenizerBase,
        context: DistributedContext,
        args: RolloutConfig,
        sampling: VllmSampling,
        *,
        longest_prompt_length: int,
        offloadable_engines: list[Engine],
    ) -> None:
        self.logps_temperature: float = 1.0 if changes_distribution(args) else args.temperature
        self._engine = runner.engine
        self._offloadable_engines = offloadable_engines
        self._context = context
        self._args = args
        self._sampling = sampling
        self._weights = PolicyWeightReader(runner, args.move_model_batches)
        self._temporary_directory = TemporaryDirectory(prefix="dscompat-vllm-")
        self._awake_stack = ExitStack()
        self._version: int | None = None  # None if vLLM's weights are unknown
        self._adapter_request: LoRARequest | None = None

        self._group_size = args.vllm_tensor_parallel_size
        if context.world_size % self._group_size:
            raise ConfigError(
                f"'vllm_tensor_parallel_size' is {self._group_size}, but it must divide the {context.world_size} ranks."
            )
        engine.prepare_import()
        self._stream = EngineStream(context.device)
        with preserve_torch_settings(context.device):
            import_module("vllm.utils.torch_utils")  # after this import, vLLM tracks the current stream
            reload_mode = getattr(import_module("vllm.envs"), "VLLM_RELOAD_MODE", None)
            unsupported_reason = self._weights.get_adapter_unsupported_reason()
            unsupported_reason = unsupported_reason or engine.get_adapter_unsupported_reason(
                runner, source, self._weights.adapter_rank, args
            )
        self._accepts_partial_updates = engine.accepts_partial_updates(reload_mode)
        self._sends_adapter = adapter.should_send_adapter(args.vllm_enable_lora, unsupported_reason)
        self._sleep_level = args.sleep_level or 0
        if args.sleep_level is None and args.vllm_enable_sleep_mode:
            self._sleep_level = 1 if self._weights.has_adapter else 2  # level 1 keeps the base model's weights

        context.watchdog.begin_activity("start", "starting vLLM")
        rank = self._weights.adapter_rank if self._sends_adapter else None
        options = engine.prepare_model_options(runner, source, tokenizer, Path(self._temporary_directory.name), rank)
        prompt_limit = (args.max_prompt_length if isinstance(args, RewardSettings) else None) or args.max_length
        # The cache must hold one sequence of this length, and the model's full context may not fit.
        required_length = (prompt_limit or longest_prompt_length + _PROMPT_MARGIN_TOKENS) + args.max_completion_length
        with self._offload_optimizer(), self._offload_weights():
            _free_memory()
            with (
                context.raise_on_all_ranks("Starting vLLM"),
                preserve_torch_settings(context.device),
                self._stream.activate(),
            ):
                self._llm = engine.start_engine(
                    options, args, runner, required_length, enable_sleep=self._sleep_level > 0
                )
            self._is_asleep = False
            self.sleep()
        model_config = self._llm.llm_engine.model_config
        self.is_fp32: bool = model_config.dtype == torch.float32 and model_config.quantization is None
        self._max_length = model_config.max_model_len
        self._is_length_estimated = (
            not (prompt_limit or args.vllm_max_model_length) and self._max_length == required_length
        )
        check_max_length(self._max_length, "vllm_max_model_length", longest_prompt_length, args)

    def update_weights(self, version: int) -> None:
        self._awake_stack.enter_context(self._offload_optimizer())
        with self._stream.activate():
            if self._is_asleep:
                _free_memory()
                self._llm.wake_up(["weights"])
            if version != self._version:
                send = self._send_adapter if self._sends_adapter else self._send_weights
                send()
                self._version = version

        self._awake_stack.enter_context(self._offload_weights())
        with self._stream.activate():
            if self._is_asleep:
                _free_memory()
                self._llm.wake_up()
                self._is_asleep = False
            self._llm.reset_prefix_cache()

    def sleep(self) -> None:
        with self._awake_stack, self._stream.activate():
            if self._sleep_level and not self._is_asleep:
                self._llm.sleep(self._sleep_level)
                self._is_asleep = True
                if self._sleep_level == 2:
                    self._version = None

    def close(self) -> None:
        self._version = None

    def generate(self, requests: list[Request]) -> list[Generation]:
        context = self._context
        group = context.rank // self._group_size
        outgoing = [requests if rank // self._group_size == group else [] for rank in range(context.world_size)]
        requests_by_rank = context.all_to_all("requests", outgoing)
        with self._propagate_errors("generate"), self._stream.activate():
            results = self._run_requests([request for rank_requests in requests_by_rank for request in rank_requests])
        context.check_stop_request("the end of generation")
        start = sum(map(len, requests_by_rank[: context.rank]))
        return results[start : start + len(requests)]

    def _run_requests(self, requests: list[Request]) -> list[Generation]:
        """Generate for `requests`, which are identical on all ranks of a group. Return early if a stop is overdue."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        assert self._version is not None
        llm = self._llm.llm_engine
        results = [Generation([], [], "length", self._version) for _ in requests]
        for index, request in enumerate(requests):
            if self._is_length_estimated and len(request.prompt) + request.max_tokens > self._max_length:
                raise ConfigError(
                    f"A prompt has {len(request.prompt):,} tokens, and with its completion exceeds vLLM's maximum "
                    f"length of {self._max_length:,}. Set 'vllm_max_model_length' to fit the longest prompt and its "
                    "completion."
                )
            if parameters := self._sampling.build_parameters(request, self._max_length):
                options = {"output_kind": RequestOutputKind.FINAL_ONLY, "detokenize": bool(parameters["stop"])}
                prompt = {"type": "token", "prompt_token_ids": request.prompt}
                llm.add_request(
                    str(index), prompt, SamplingParams(**parameters, **options), lora_request=self._adapter_request
                )

        step_count = 0
        while llm.has_unfinished_requests():
            for output in llm.step():
                (completion,) = output.outputs
                ids = list(completion.token_ids)
                logps = [entry[token].logprob for token, entry in zip(ids, completion.logprobs, strict=True)]
                generation = self._sampling.build_generation(ids, logps, completion.finish_reason, self._version)
                results[int(output.request_id)] = generation
            self._context.watchdog.record_progress()
            step_count += 1
            if step_count % _SIGNAL_CHECK_INTERVAL == 0 and self._is_stop_overdue():
                llm.abort_request([str(index) for index in range(len(requests))])
                break
        return results

    def _is_stop_overdue(self) -> bool:
        from vllm.distributed import get_tp_group

        is_overdue = torch.tensor(int(self._context.signals.is_grace_period_expired))
        if self._group_size > 1:
            dist.all_reduce(is_overdue, group=get_tp_group().cpu_group)
        return bool(is_overdue)

    def _send_weights(self) -> None:
        buckets = self._weights.iter_buckets(only_trained=self._version is not None and self._accepts_partial_updates)
        self._version = None
        pairs = (pair for bucket in buckets for pair in bucket.items())
        with self._propagate_errors("load the weights"):
            try:
                self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": pairs})
            finally:
                for _ in buckets:  # the other ranks still need this one in their gathers
                    pass

    def _send_adapter(self) -> None:
        from vllm.lora.request import LoRARequest

        tensors = self._weights.gather_adapter_tensors()
        directory = Path(self._temporary_directory.name, "adapter")
        with self._propagate_errors("load the adapter"):
            adapter.save_adapter(tensors, self._weights.adapter_rank, directory)
            adapter_id = 1
            if self._adapter_request is not None:
                adapter_id += self._adapter_request.lora_int_id
                self._llm.llm_engine.remove_lora(self._adapter_request.lora_int_id)
            self._adapter_request = LoRARequest(f"policy-{adapter_id}", adapter_id, str(directory))

    @contextmanager
    def _propagate_errors(self, action: str) -> Iterator[None]:
        with self._context.raise_on_all_ranks("vLLM"):
            try:
                yield
            except CompatError:
                raise
            except Exception as error:  # vLLM has no common exception class
                raise RolloutError(f"vLLM failed to {action}: {get_first_line(error)}") from error

    def _offload_weights(self) -> AbstractContextManager[None]:
        return offload_weights(self._offloadable_engines if self._args.offload_model else [])

    def _offload_optimizer(self) -> AbstractContextManager[None]:
        return offload_optimizer([self._engine] if self._args.offload_optimizer else [])


def _free_memory() -> None:
    """Release torch's cached device memory, because vLLM allocates outside that cache."""
    gc.collect()
    torch.cuda.empty_cache()
