"""The configuration of a vLLM server, and its compatibility with the run."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dscompat._support.errors import CompatError, RolloutError
from dscompat._support.http_client import HTTPStatusError
from dscompat.models.loading.source import ModelSource
from dscompat.rollout.vllm.client import VllmClient

if TYPE_CHECKING:
    from transformers import PretrainedConfig

# Config keys that must be equal for the same weights to define the same model.
_COMPARED_CONFIG_KEYS = (
    "model_type",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "tie_word_embeddings",
)


@dataclass(frozen=True)
class ServerInfo:
    """The parts of a server's configuration that matter to a run."""

    model_name: str  # the `model` field of requests
    model_source: str  # a directory or a Hub repository
    dtype: str
    max_length: int
    logprobs_mode: str
    transfer_backend: str | None
    reload_mode: str | None  # VLLM_RELOAD_MODE, from 0.35
    max_lora_rank: int  # 0 if it cannot load adapters at runtime
    max_seeded_tokens: float  # across prompts in flight; on a CPU, chunked prefill of a seeded prompt crashes vLLM

    @classmethod
    def fetch(cls, client: VllmClient) -> ServerInfo:
        """Query the server's configuration."""
        try:
            served_model = client.get("/v1/models")["data"][0]
            info = client.get("/server_info?config_format=json")
            config = info["vllm_config"]
            model = config["model_config"]
            loads_adapters = config["lora_config"] and info["vllm_env"].get("VLLM_ALLOW_RUNTIME_LORA_UPDATING")
            scheduler = config["scheduler_config"]
            has_cpu_chunked_prefill = (
                config["device_config"].get("device") == "cpu" and scheduler["enable_chunked_prefill"]
            )
            return cls(
                model_name=served_model["id"],
                model_source=model["model"],
                dtype=model["dtype"].removeprefix("torch."),
                max_length=model["max_model_len"],
                logprobs_mode=model["logprobs_mode"],
                transfer_backend=(config["weight_transfer_config"] or {}).get("backend"),
                reload_mode=info["vllm_env"].get("VLLM_RELOAD_MODE"),
                max_lora_rank=config["lora_config"]["max_lora_rank"] if loads_adapters else 0,
                max_seeded_tokens=scheduler["max_num_batched_tokens"] if has_cpu_chunked_prefill else math.inf,
            )
        except HTTPStatusError as error:
            if error.status != 404:
                raise
            raise RolloutError(
                f"{client.display_name} does not accept weight updates. "
                "Start it with `VLLM_SERVER_DEV_MODE=1 vllm serve`."
            ) from None
        except (KeyError, IndexError, TypeError):
            raise RolloutError(f"{client.url} is not a server of vLLM 0.23 or newer.") from None

    def check_same_model(self, client: VllmClient, config: PretrainedConfig) -> None:
        """Check that the server's model matches `config`, before its weights are overwritten.

        The server reports only the location of its model, so the config is read from there.
        """
        try:
            server_config = ModelSource(self.model_source).config.get_text_config().to_dict()
        except CompatError:
            if self.model_name == config.name_or_path:
                return
            raise RolloutError(
                f"{client.display_name} serves {self.model_source}, whose config.json cannot be read from here, so its "
                "weights are not overwritten. If it is the model that is trained, start the server with "
                f"--served-model-name {config.name_or_path}."
            ) from None
        policy_config = config.get_text_config().to_dict()
        for key in _COMPARED_CONFIG_KEYS:
            if key in policy_config and server_config.get(key, policy_config[key]) != policy_config[key]:
                raise RolloutError(
                    f"{client.display_name} serves another model, {self.model_name}: "
                    f"its {key} is {server_config[key]}, "
                    f"and the policy's is {policy_config[key]}. Start it with the model that is trained."
                )
