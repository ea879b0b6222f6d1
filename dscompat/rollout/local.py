"""Generation with the engine's model."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor

from dscompat import unwrap_for_generation
from dscompat.config.common import SamplingSettings
from dscompat.data.batching.collate import move_inputs_to_device
from dscompat.data.formats.row_images import Image
from dscompat.distributed.context import DistributedContext
from dscompat.distributed.redistribution import Redistribution
from dscompat.models.runner.model_runner import ModelRunner
from dscompat.objectives.likelihood import log_probs
from dscompat.rollout.generator import Generation, Request
from dscompat.rollout.sampling import sample_next_tokens
from dscompat.rollout.stopping import StopCriteria

if TYPE_CHECKING:
    from transformers import Cache

_PREFILL_TOKENS = 1024  # per forward; the attention mask has this many rows, and a column for each prompt token
_MAX_UNIFORM = 1 - 2**-24  # the largest fp32 value below 1


class LocalGenerator:
    """A Generator that decodes with the engine's model, so it has no weights to copy and no memory to free."""

    is_remote = False

    def __init__(
        self,
        runner: ModelRunner,
        context: DistributedContext,
        args: SamplingSettings,
        stops: StopCriteria,
        vocab_size: int,
    ) -> None:
        self.logps_temperature = args.temperature
        self.is_fp32: bool = runner.wrapper.core.dtype == torch.float32
        self._engine = runner.engine
        self._wrapper = runner.wrapper
        self._context = context
        self._args = args
        self._stops = stops
        self._vocab_size = vocab_size
        self._version = 0
        self._stays_sharded = self._engine.zero_stage == 3 and not args.ds3_gather_for_generation
        self._cache_name = "cache" if "cache" in self._wrapper.forward_arguments else "past_key_values"

    def update_weights(self, version: int) -> None:
        self._version = version

    def sleep(self) -> None:
        pass

    def close(self) -> None:
        pass

    def generate(self, requests: list[Request]) -> list[Generation]:
        context = self._context
        plan = self._plan_redistribution(requests)
        assigned = plan.send("requests", requests)

        results: dict[int, Generation] = {}
        forwards = self._decode_all(assigned, results)
        with torch.no_grad(), unwrap_for_generation(self._engine, gather=not self._stays_sharded):
            if self._stays_sharded:
                self._run_in_lockstep(forwards)
            else:
                with context.allow_independent_forwards(), context.signals.allow_abort():
                    for _ in forwards:
                        context.watchdog.record_progress()
        context.check_stop_request("the end of generation")
        return plan.send_back("completions", results)

    def _plan_redistribution(self, requests: list[Request]) -> Redistribution:
        """Assign requests to ranks by prompt length, which reduces padding and keeps equal prompts together."""
        local_keys = [
            (len(request.prompt), hash(tuple(request.prompt)), list(map(_compute_checksum, request.images)))
            for request in requests
        ]
        keys_by_rank = self._context.all_gather("the prompts' lengths", local_keys)
        keys = [key for rank_keys in keys_by_rank for key in rank_keys]
        order = sorted(range(len(keys)), key=keys.__getitem__)
        assignments = [part.tolist() for part in np.array_split(order, self._context.world_size)]
        return Redistribution(self._context, [len(rank_keys) for rank_keys in keys_by_rank], assignments)

    def _run_in_lockstep(self, forwards: Iterator[bool]) -> None:
        """Run the forwards in lockstep. Sharded weights need all ranks, so a finished rank forwards a dummy token."""
        dummy_ids = torch.zeros(1, 1, dtype=torch.long, device=self._engine.device)
        while True:
            has_work = next(forwards, False)
            self._context.check_stop_request("the next token")
            if not any(self._context.all_gather("the generation status", has_work)):
                return
            if not has_work:
                self._forward(dummy_ids, torch.ones_like(dummy_ids), None)

    def _decode_all(self, requests: dict[int, Request], results: dict[int, Generation]) -> Iterator[bool]:
        indices = list(requests)
        batch_size = self._args.rollout_batch_size or max(1, len(indices))
        for start in range(0, len(indices), batch_size):
            batch = {index: requests[index] for index in indices[start : start + batch_size]}
            yield from self._decode_batch(batch, results)

    def _decode_batch(self, requests: dict[int, Request], results: dict[int, Generation]) -> Iterator[bool]:
        """Decode into `results`. Yield before each forward, so that the caller can synchronize the ranks."""
        args = self._args
        device = self._engine.device

        # Each distinct prompt is prefilled once.
        keys = [(tuple(request.prompt), request.images) for request in requests.values()]
        prompts = list(dict.fromkeys(keys))
        ids, mask = _pad_left([prompt for prompt, _ in prompts], device)
        images = [prompt_images for _, prompt_images in prompts]
        position_offsets = torch.zeros_like(ids[:, :1])
        cache: Cache | None = None
        if any(images):  # image tokens cannot be prefilled in chunks
            yield True
            logits, cache, position_offsets = self._prefill_with_images(ids, mask, images)
        else:
            for start in range(0, ids.shape[1], _PREFILL_TOKENS):
                stop = start + _PREFILL_TOKENS
                yield True
                logits, cache = self._forward(ids[:, start:stop], mask[:, :stop], cache)
        rows = torch.tensor([prompts.index(key) for key in keys], device=device)
        assert cache is not None
        cache.reorder_cache(rows)
        logits = logits[rows]
        mask = mask[rows]
        position_offsets = position_offsets[rows]

        max_tokens = max(request.max_tokens for request in requests.values())
        random_values = np.stack(
            [np.random.RandomState(request.seed).rand(max_tokens) for request in requests.values()]
        )
        uniforms = torch.tensor(random_values, dtype=torch.float32, device=device).clamp(max=_MAX_UNIFORM)
        seen = None
        if args.repetition_penalty != 1:
            seen = torch.zeros_like(logits, dtype=torch.bool).scatter(1, ids[rows], True)

        active_indices = list(requests)
        results.update({index: Generation([], [], "length", self._version) for index in active_indices})
        for position in range(max_tokens):
            tokens = sample_next_tokens(self._mask_image_tokens(logits), uniforms[:, position], seen, args)
            logps = log_probs(logits, tokens, args.temperature)
            continuing_rows = []
            for row, (index, token, logp) in enumerate(
                zip(active_indices, tokens.tolist(), logps.tolist(), strict=True)
            ):
                results[index].ids.append(token)
                results[index].logps.append(logp)
                if self._stops.is_met(results[index].ids, position + 1):
                    results[index] = results[index]._replace(finish_reason="stop")
                elif position + 1 < requests[index].max_tokens:
                    continuing_rows.append(row)
            if not continuing_rows:
                return

            tokens = tokens[:, None]
            if seen is not None:
                seen = seen.scatter(1, tokens, True)
            if len(continuing_rows) < len(active_indices):  # finished sequences leave the batch
                active_indices = [active_indices[row] for row in continuing_rows]
                rows = torch.tensor(continuing_rows, device=device)
                cache.reorder_cache(rows)
                tokens = tokens[rows]
                mask = mask[rows]
                position_offsets = position_offsets[rows]
                uniforms = uniforms[rows]
                seen = None if seen is None else seen[rows]
            mask = torch.cat([mask, torch.ones_like(tokens)], 1)
            yield True
            logits, cache = self._forward(tokens, mask, cache, position_offsets)

    def _mask_image_tokens(self, logits: Tensor) -> Tensor:
        """Mask the image tokens: in training, a sampled one would make the model expect another image."""
        if self._wrapper.images is None:
            return logits
        reserved = [token for token in self._wrapper.images.reserved_ids if token < logits.shape[1]]
        return logits.index_fill(1, torch.tensor(reserved, dtype=torch.long, device=logits.device), -torch.inf)

    def _prefill_with_images(
        self, ids: Tensor, mask: Tensor, images: list[tuple[Image, ...]]
    ) -> tuple[Tensor, Cache, Tensor]:
        """Prefill prompts with images, and return the logits, the cache and each row's position offset.

        The offset applies to later tokens: in Qwen-VL, an image occupies fewer positions than tokens.
        """
        ids = ids.masked_fill(mask == 0, self._wrapper.pad_token_id or 0)  # the first token may be an image's
        inputs = move_inputs_to_device(self._wrapper.build_image_inputs(ids.cpu(), images), ids.device)
        rope_module = next((module for module in self._wrapper.modules() if "rope_deltas" in vars(module)), None)
        if rope_module is None:
            return *self._forward(ids, mask, None, **inputs), torch.zeros_like(ids[:, :1])
        logits, cache = self._forward(ids, mask, None, None, **inputs)
        return logits, cache, vars(rope_module)["rope_deltas"].view(-1, 1).to(ids)

    def _forward(
        self,
        ids: Tensor,
        mask: Tensor,
        cache: Cache | None,
        position_offsets: Tensor | int | None = 0,
        **extra_inputs: Any,
    ) -> tuple[Tensor, Cache]:
        """Return each row's next-token logits, and the cache.

        If `position_offsets` is None, the model computes the position ids.
        """
        inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": True, self._cache_name: cache, **extra_inputs}
        if "position_ids" in self._wrapper.forward_arguments and position_offsets is not None:
            positions = (mask.cumsum(1) - 1).clamp(min=0) + position_offsets
            inputs["position_ids"] = positions[:, -ids.shape[1] :]
        if "logits_to_keep" in self._wrapper.forward_arguments:
            inputs["logits_to_keep"] = 1

        def run_model() -> Tensor:
            nonlocal cache  # not part of the return value, which DeepSpeed's hooks unpack
            output = self._wrapper.model(**inputs)
            cache = getattr(output, self._cache_name)
            return output.logits[:, -1, : self._vocab_size]

        logits = self._engine(run_model) if self._stays_sharded else run_model()
        return logits, cast("Cache", cache)


def _compute_checksum(image: Image) -> int:
    return zlib.crc32(image if isinstance(image, bytes) else os.fsencode(image))


def _pad_left(prompts: list[tuple[int, ...]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return ids and attention mask. Padding repeats a prompt's first token, to preserve the repetition penalty."""
    width = max(map(len, prompts))
    ids = []
    mask = []
    for prompt in prompts:
        padding = width - len(prompt)
        ids.append([prompt[0]] * padding + list(prompt))
        mask.append([0] * padding + [1] * len(prompt))
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)
