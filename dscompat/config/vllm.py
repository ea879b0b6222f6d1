"""The settings of generation with vLLM, and of asynchronous rollouts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dscompat.config.fields import BaseConfig, setting, was_given

_COLOCATE_SETTINGS = (
    "vllm_gpu_memory_utilization",
    "vllm_tensor_parallel_size",
    "vllm_max_model_length",
    "vllm_max_num_seqs",
    "vllm_enforce_eager",
    "vllm_enable_prefix_caching",
    "vllm_model_impl",
    "vllm_engine_kwargs",
    "vllm_enable_sleep_mode",
    "sleep_level",
    "offload_model",
    "offload_optimizer",
)
_ADDRESS_SETTINGS = ("vllm_server_base_url", "vllm_server_host", "vllm_server_port")
_SERVER_SETTINGS = (*_ADDRESS_SETTINGS, "vllm_server_timeout", "vllm_group_port")
_COMMON_SETTINGS = ("vllm_mode", "vllm_enable_lora", "move_model_batches")


@dataclass(kw_only=True)
class VllmSettings(BaseConfig):
    """The settings of vLLM and of asynchronous rollouts."""

    max_staleness: int = setting(
        0, "Generate and score rollouts this many steps ahead of training. 0 waits for the latest weights.", ge=0
    )
    use_vllm: bool = setting(False, "Generate with vLLM.")
    vllm_mode: str | None = setting(
        None,
        "Run vLLM in each rank's process (colocate), or use a server. "
        "The default is server if a server address is set.",
        "colocate",
        "server",
    )
    vllm_enable_lora: bool | None = setting(
        None, "Send vLLM the LoRA adapter instead of merged weights. The default is true if vLLM can load the adapter."
    )
    move_model_batches: int | None = setting(
        None, "Send the weights to vLLM in approximately this many chunks. The default chunk size is 512 MiB.", ge=1
    )

    vllm_gpu_memory_utilization: float = setting(
        0.3, "Reserve this fraction of each GPU's memory for vLLM.", gt=0, le=1
    )
    vllm_tensor_parallel_size: int = setting(1, "Shard vLLM's model across this many ranks.", ge=1)
    vllm_max_model_length: int | None = setting(
        None,
        "Limit a prompt and its completion in vLLM to this many tokens. "
        "The default is derived from the run's length limits.",
        ge=2,
    )
    vllm_max_num_seqs: int | None = setting(None, "Limit vLLM to this many concurrent sequences.", ge=1)
    vllm_enforce_eager: bool = setting(False, "Run vLLM without compilation and CUDA graphs.")
    vllm_enable_prefix_caching: bool | None = setting(
        None, "Enable vLLM's prefix cache, which computes a shared prompt once. The default is vLLM's default."
    )
    vllm_model_impl: str = setting(
        "auto", "Choose the model implementation that vLLM runs.", "auto", "vllm", "transformers"
    )
    vllm_engine_kwargs: dict[str, Any] | None = setting(None, "Pass this JSON object of arguments to vLLM's LLM.")
    vllm_enable_sleep_mode: bool = setting(False, "Free vLLM's memory on the GPU between rollouts.")
    sleep_level: int | None = setting(
        None,
        "Between rollouts, keep vLLM's weights on the GPU (0), offload them to the CPU (1) or discard them (2).",
        ge=0,
        le=2,
    )
    offload_model: bool = setting(False, "Offload the policy and the reference model to the CPU while vLLM generates.")
    offload_optimizer: bool = setting(False, "Offload the optimizer state to the CPU while vLLM generates.")

    vllm_server_base_url: str | None = setting(None, "Use the vLLM server at this URL.")
    vllm_server_host: str = setting("127.0.0.1", "Use the vLLM server on this host.")
    vllm_server_port: int = setting(8000, "Use the vLLM server at this port.", ge=1, lt=2**16)
    vllm_server_timeout: float = setting(
        240, "Set the timeout in seconds for the vLLM server to start, or to make progress.", gt=0
    )
    vllm_group_port: int | None = setting(
        None,
        "Use this port of rank 0 for weight transfers to the vLLM server. The default is any free port.",
        ge=1,
        lt=2**16,
    )

    def _iter_warnings(self) -> Iterator[str]:
        yield from super()._iter_warnings()
        if not self.use_vllm:
            yield from self._describe_unused(
                *_COMMON_SETTINGS, *_COLOCATE_SETTINGS, *_SERVER_SETTINGS, because="'use_vllm' is false"
            )
            return
        if uses_server(self):
            yield from self._describe_unused(*_COLOCATE_SETTINGS, because="'vllm_mode' is server")
            if self.vllm_server_base_url is not None:
                yield from self._describe_unused(*_ADDRESS_SETTINGS[1:], because="'vllm_server_base_url' is set")
        else:
            yield from self._describe_unused(*_SERVER_SETTINGS, because="'vllm_mode' is colocate")
            if self.sleep_level is not None and self.vllm_enable_sleep_mode != (self.sleep_level > 0):
                yield from self._describe_unused("vllm_enable_sleep_mode", because="'sleep_level' is set")
        yield from self._describe_unused("ds3_gather_for_generation", because="vLLM generates")


def uses_server(args: VllmSettings) -> bool:
    """Return whether vLLM runs as a server: by `vllm_mode`, or else because the user set a server address."""
    if args.vllm_mode is not None:
        return args.vllm_mode == "server"
    return any(was_given(args, name) and getattr(args, name) is not None for name in _ADDRESS_SETTINGS)


def get_server_url(args: VllmSettings) -> str:
    """Return the base URL of the vLLM server, with a scheme and without a trailing /v1."""
    host = args.vllm_server_host
    if ":" in host and not host.startswith("["):  # IPv6
        host = f"[{host}]"
    url = args.vllm_server_base_url or f"{host}:{args.vllm_server_port}"
    url = url if "://" in url else f"http://{url}"
    return url.rstrip("/").removesuffix("/v1")  # OpenAI clients include /v1 in the base URL
