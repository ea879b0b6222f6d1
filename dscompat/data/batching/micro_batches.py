"""Redistribution of a step's shards into balanced micro-batches, with the same count on every rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from dscompat.config.common import Settings
from dscompat.data.batching.collate import copy_to_host
from dscompat.data.batching.load_balancing import SampleSize, balance_micro_batches
from dscompat.data.batching.step import Step
from dscompat.data.sample import Sample
from dscompat.distributed.context import DistributedContext
from dscompat.distributed.redistribution import Redistribution

T = TypeVar("T")


class QueuedSamples(list[Sample]):
    """The samples of a micro-batch, linked to the next one so that a model can collate it in the background."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        super().__init__(samples)
        self.next_samples: QueuedSamples | None = None
        self.collated: dict[object, Future[Any]] = {}  # keyed by model


@dataclass(frozen=True)
class AssignedMicroBatch:
    """The samples of one forward pass. A filler keeps an idle rank synchronized; its result must be discarded."""

    samples: QueuedSamples
    indices: list[int]  # within the global step
    is_filler: bool


class MicroBatcher:
    """Balances the load by sending samples between ranks. Call its methods on all ranks, with the local shard."""

    def __init__(self, args: Settings, context: DistributedContext, logits_cost: float) -> None:
        self._args = args
        self._context = context
        self._logits_cost = logits_cost

    def iter_update_batches(self, samples: list[Sample]) -> Iterator[AssignedMicroBatch]:
        """Yield `gradient_accumulation_steps` micro-batches."""
        sizes = self._gather_sizes(samples)
        args = self._args
        capacity = sum(map(len, sizes)) if args.packing else args.per_device_train_batch_size
        _, batches = self._distribute(samples, sizes, capacity, args.gradient_accumulation_steps)
        for batch_index, batch in enumerate(self._context.iter_micro_batches("an update", batches), 1):
            self._context.watchdog.phase = f"micro-batch {batch_index}"
            yield batch

    def run_no_grad(
        self, phase: str, samples: list[Sample], step: Step, compute: Callable[[list[Sample]], T]
    ) -> list[T]:
        """Return the result of `compute`, without gradients, for each micro-batch that is assigned to this rank."""
        _, results = self._compute_without_gradients(phase, samples, step, compute)
        return [result for _, result in results]

    def map_no_grad(
        self, phase: str, samples: list[Sample], step: Step, compute: Callable[[list[Sample]], Tensor]
    ) -> list[Tensor]:
        """Return one CPU tensor for each of `samples`. `compute` returns one row for each sample of a micro-batch."""
        plan, results = self._compute_without_gradients(phase, samples, step, compute)
        if plan is None:
            return []
        rows: dict[int, object] = {}
        for (batch, _), output in zip(results, copy_to_host([output for _, output in results]), strict=True):
            # Send arrays, because pickling a tensor view would include its entire storage.
            rows.update(zip(batch.indices, output.numpy(), strict=True))
        return [torch.tensor(row) for row in plan.send_back("results", rows)]

    def _compute_without_gradients(
        self, phase: str, samples: list[Sample], step: Step, compute: Callable[[list[Sample]], T]
    ) -> tuple[Redistribution | None, list[tuple[AssignedMicroBatch, T]]]:
        sizes = self._gather_sizes(samples)
        sample_count = sum(map(len, sizes))
        if sample_count == 0:
            return None, []
        # Without gradients, twice as many rows fit, which halves the parameter gathers of a non-resident model.
        args = self._args
        capacity = 2 * args.per_device_train_batch_size if step.training else args.per_device_eval_batch_size
        rounds = math.ceil(sample_count / (capacity * self._context.dp_size))
        if args.packing and step.training:
            capacity, rounds = sample_count, math.ceil(args.gradient_accumulation_steps / 2)

        self._context.watchdog.phase = phase
        plan, batches = self._distribute(samples, sizes, capacity, rounds)
        with torch.no_grad():
            results = [(batch, compute(batch.samples)) for batch in self._context.iter_micro_batches(phase, batches)]
        return plan, [(batch, result) for batch, result in results if not batch.is_filler]

    def _gather_sizes(self, samples: list[Sample]) -> list[list[SampleSize]]:
        return self._context.gather_dp("the samples' sizes", [SampleSize.from_sample(sample) for sample in samples])

    def _distribute(
        self, samples: list[Sample], sizes_by_rank: list[list[SampleSize]], capacity: int, rounds: int
    ) -> tuple[Redistribution, list[AssignedMicroBatch]]:
        context = self._context
        sizes = [size for shard in sizes_by_rank for size in shard]
        if self._args.packing:  # only tokens limit a micro-batch, so rows with one prompt must be separable
            sizes = [size._replace(prompt_hash=index) for index, size in enumerate(sizes)]
        balanced = balance_micro_batches(sizes, rounds * context.dp_size, capacity, self._logits_cost)
        filler = [min(range(len(sizes)), key=lambda index: sizes[index].tokens)]

        assignments = []
        for rank in range(context.world_size):
            rank_batches = balanced[rank // context.sp_size :: context.dp_size]
            assignments.append([index for indices in rank_batches for index in indices or filler])
        plan = Redistribution(context, [len(shard) for shard in sizes_by_rank], assignments)
        received = plan.send("samples", samples)

        batches = []
        for indices in balanced[context.dp_rank :: context.dp_size]:
            local_samples = QueuedSamples(received[index] for index in indices or filler)
            batches.append(AssignedMicroBatch(local_samples, indices, is_filler=not indices))
        for batch, next_batch in pairwise(batches):
            batch.samples.next_samples = next_batch.samples
        return plan, batches
