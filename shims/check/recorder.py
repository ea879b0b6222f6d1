"""The sums of the sampled gradients that autograd computes in one optimizer step, at the user's intended scale."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node

from dscompat.shims.check.autograd_graph import find_reachable_nodes
from dscompat.shims.check.sample import Sample, SampleReader, Span


class GradientRecorder:
    """Accumulates the sampled gradients of the parameters in `rows` through autograd hooks."""

    def __init__(self, sample: Sample, rows: Collection[int], device: torch.device) -> None:
        self._sample, self._rows = sample, rows
        self._reader = SampleReader(sample, {row: Span(0, int(sample.sizes[row])) for row in rows})
        self._reader.get_indexes(device)  # a backward may run on another stream
        self._computed: dict[int, Tensor] = {}
        self._unscaled = sample.create_matrix(device)
        self.total, self.squares = sample.create_matrix(device), sample.create_matrix(device)
        self.has_unscaled = False
        self.addition_count = 0
        self.max_factor = torch.zeros((), dtype=torch.float32, device=device)
        self.unreadable_rows: set[int] = set()
        self._hooks = ExitStack()
        for row in rows:
            param = sample.parameters[row]
            requires_grad = param.requires_grad
            param.requires_grad_()  # it may be unfrozen later in the step
            # `torch.autograd.grad` runs the first hook too, but not the second.
            self._hooks.enter_context(param.register_hook(partial(self._read_gradient, row)))
            self._hooks.enter_context(param.register_post_accumulate_grad_hook(partial(self._add_gradient, row)))
            param.requires_grad_(requires_grad)

    def _read_gradient(self, row: int, gradient: Tensor | None) -> None:
        if gradient is None:
            self._computed.pop(row, None)
        elif gradient.is_sparse or gradient.numel() != self._sample.sizes[row]:
            self.unreadable_rows.add(row)
        else:
            self._computed[row] = self._reader.read(row, gradient)

    def _add_gradient(self, row: int, param: Tensor) -> None:
        if (values := self._computed.pop(row, None)) is not None:
            self._unscaled[row] += values.to(self._unscaled.device)
            self.has_unscaled = True

    def add_scaled(self, factor: Tensor | float) -> None:
        """Add the gradients computed since the last call, multiplied by `factor`, to `total`."""
        if self.has_unscaled:
            scale = torch.as_tensor(factor, dtype=torch.float32, device=self.total.device)
            scaled = self._unscaled * scale
            self.total += scaled
            self.squares += scaled.square()
            self.max_factor = self.max_factor.maximum(scale)
            self.addition_count += 1
            self._unscaled.zero_()
            self.has_unscaled = False

    def discard(self) -> None:
        for matrix in (self._unscaled, self.total, self.squares):
            matrix.zero_()
        self.has_unscaled, self.addition_count = False, 0

    def read_accumulated(self) -> dict[int, Tensor]:
        """Return the sample of `param.grad` by row, for the gradients that user code can access and edit."""
        gradients = {row: self._sample.parameters[row].grad for row in self._rows if row not in self.unreadable_rows}
        return {
            row: self._reader.read(row, gradient)
            for row, gradient in gradients.items()
            if gradient is not None and gradient.numel() == self._sample.sizes[row]
        }

    def close(self) -> None:
        self._hooks.close()


class OutputScale:
    """Measures the factor by which DeepSpeed's hooks on a model's outputs multiply the gradient of its parameters."""

    def __init__(self) -> None:
        self.factor: Tensor | float | None = None  # None until a backward reaches an output
        self._hook_factor: Tensor | float = 1.0

    def record_hook(self, before: Tensor | None, after: Tensor | None) -> None:
        """Record the factor of one output hook, which received the gradient `before` and returned `after`."""
        self._hook_factor = 1.0
        if before is not None and after is not None and before is not after:
            input_norm, output_norm = (
                torch.linalg.vector_norm(gradient, torch.inf).float() for gradient in (before, after)
            )
            self._hook_factor = (output_norm / input_norm).nan_to_num(nan=1.0)

    def register_hooks(self, outputs: Sequence[Tensor]) -> None:
        """Register hooks on `outputs` that measure the factor.

        Factors multiply where one output is computed from another, as a loss is from logits.
        """
        nodes = [output.grad_fn for output in outputs]
        upstream = [_find_upstream_indexes(node, nodes) for node in nodes]
        factors: dict[int, Tensor | float] = {}

        def measure_factor(index: int, gradient: Tensor | None) -> None:
            inherited = [factor for other_index, factor in factors.items() if index in upstream[other_index]]
            factors[index] = self._hook_factor * min(inherited, default=1.0)
            self._hook_factor = 1.0
            self.factor = factors[index] if self.factor is None else min(self.factor, factors[index])

        for index, output in enumerate(outputs):
            output.register_hook(partial(measure_factor, index))


def _find_upstream_indexes(root: Node | None, nodes: Sequence[Node | None]) -> set[int]:
    """Return the indexes of the autograd `nodes` that the backward of `root` reaches."""
    if root is None or len(nodes) <= 1:
        return set()
    # The search stops at each of `nodes`, whose factor already includes the factors downstream of it.
    reachable = find_reachable_nodes(root, stop_nodes=nodes)
    return {index for index, node in enumerate(nodes) if node in reachable}
