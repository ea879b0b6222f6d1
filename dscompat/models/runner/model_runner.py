"""The computation of per-token outputs from a micro-batch, independent of its layout."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from dscompat import Engine, gather_params
from dscompat._support.errors import ModelError
from dscompat.data.batching.collate import move_to_device
from dscompat.data.batching.micro_batches import QueuedSamples
from dscompat.data.sample import Sample
from dscompat.distributed.background import run_in_background
from dscompat.models.attention import layout, ulysses
from dscompat.models.attention.layout import Layout
from dscompat.models.attention.packed import PackedRow
from dscompat.models.attention.sdpa import Backend
from dscompat.models.loading.size import ModelSize
from dscompat.models.runner import chunked_logits, forward, neftune, router
from dscompat.models.runner.probe import ProbeResult
from dscompat.models.runner.router import RouterLoss
from dscompat.models.wrapper import ModelWrapper
from dscompat.objectives.likelihood import log_probs, log_probs_and_entropy
from dscompat.objectives.total import Total
from dscompat.parameters import get_exact_value

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from transformers.utils import ModelOutput


class TokenOutputs(NamedTuple):
    """A model's per-token outputs. Each is [completions, tokens], and 0 outside `mask` or if not requested."""

    mask: Tensor
    logps: Tensor
    values: Tensor  # the value head's output before each token
    measured: Tensor  # the result of a `LogitMetric`
    entropy: Tensor  # of each token's distribution; detached

    @property
    def sequence_logps(self) -> Tensor:
        """The log-probability of each completion, with shape [completions]."""
        return self.logps.sum(1)


@dataclass(frozen=True)
class LogitMetric:
    """A per-token value that requires all logits of the token, such as the divergence from another model."""

    compute: Callable[[Tensor, slice], Tensor]  # takes logits and their slice of the supervised tokens
    with_logps: bool


class ModelRunner:
    """Runs the model of one engine: on packed rows if it has a `backend`, and sequence-parallel with `sp_group`."""

    def __init__(
        self,
        engine: Engine,
        probe_result: ProbeResult,
        backend: Backend | None,
        *,
        sp_group: ProcessGroup | None = None,
        router_loss: RouterLoss | None = None,
    ) -> None:
        assert isinstance(engine.module, ModelWrapper)
        self.engine = engine
        self.wrapper = engine.module
        self.router_loss = router_loss
        self.flops = 0.0  # the total of this rank's passes
        self._size = ModelSize.from_model(self.wrapper)
        self._router_losses: list[Tensor] | None = None
        self._logit_map = probe_result.logit_map
        self._attention_layer_count = len(probe_result.attention_layers)
        self._backend = backend
        self._sp_group = sp_group

    @property
    def uses_packing(self) -> bool:
        """Whether the model runs on packed rows."""
        return self._backend is not None

    @property
    def _has_backward(self) -> bool:
        return torch.is_grad_enabled() and self.wrapper.training

    def forward(
        self,
        samples: list[Sample],
        *,
        temperature: float = 1.0,
        measure: LogitMetric | None = None,
        with_entropy: bool = False,
        noise_alpha: float | None = None,
    ) -> TokenOutputs:
        """Return the outputs for the supervised tokens of `samples`.

        `temperature` applies to the log-probabilities and the entropy. `noise_alpha` is NEFTune's, and applies only in
        training.
        """
        device = self.engine.device
        batch, indices, targets = self._get_collated(samples)
        indices, is_local = self._get_local_indices(indices, batch)
        targets = move_to_device(targets[is_local], device)
        self.flops += self._size.compute_head_flops(len(indices), with_backward=self._has_backward)
        value_head = self.wrapper.v_head
        logit_map = self._logit_map

        column_names = []
        if with_entropy:
            column_names += ["logps", "entropy"]
        elif measure is None or measure.with_logps:
            column_names.append("logps")
        if measure is not None:
            column_names.append("measured")

        def reduce_logits(logits: Tensor, rows: slice) -> Tensor:
            logits = logit_map(logits) if logit_map else logits
            columns: list[Tensor] = []
            if with_entropy:
                columns += log_probs_and_entropy(logits, targets[rows], temperature)
            elif "logps" in column_names:
                columns.append(log_probs(logits, targets[rows], temperature))
            if measure is not None:
                columns.append(measure.compute(logits, rows))
            return torch.stack(columns, 1)

        def run_in_chunks() -> Tensor:
            assert logit_map is not None
            hidden = self._compute_hidden_states(batch, samples).index_select(0, indices)
            one_output = measure is None or column_names == ["measured"]
            table = chunked_logits.apply_head(
                self.wrapper.head, reduce_logits, hidden, single_gradient_column=one_output
            )
            return append_values(table, hidden)

        def run_full_model() -> Tensor:
            output = self._call_model(batch, samples, output_hidden_states=value_head is not None)
            logits = output.logits.flatten(0, 1).index_select(0, indices)
            table = chunked_logits.reduce_in_chunks(nn.Identity(), reduce_logits, logits)
            if value_head is None:
                return table
            return append_values(table, output.hidden_states[-1].flatten(0, 1).index_select(0, indices))

        def append_values(table: Tensor, hidden: Tensor) -> Tensor:
            if value_head is None:
                return table
            return torch.cat([table, value_head(hidden).float()], 1)

        # One row for each supervised token, and one column for each of `column_names` and the values.
        with neftune.add_noise(
            self.wrapper, batch, self._get_local_span(batch), noise_alpha if self._has_backward else None
        ):
            table = self._gather_rows(self.engine(run_in_chunks if logit_map else run_full_model), is_local)
        mask = move_to_device(batch.mask, device)
        # Scatter by index, because the backward pass of a masked scatter synchronizes with the host.
        positions = move_to_device(batch.mask.flatten().nonzero().view(-1), device)
        zeros = table.new_zeros(mask.shape)
        outputs = {"logps": zeros, "values": zeros, "measured": zeros, "entropy": zeros}
        for name, column in zip([*column_names, "values"], table.unbind(1), strict=False):
            outputs[name] = zeros.flatten().index_copy(0, positions, column).view_as(mask)
        outputs["entropy"] = outputs["entropy"].detach()
        return TokenOutputs(mask, **outputs)

    def build_logits_getter(self, samples: list[Sample]) -> Callable[[slice], Tensor]:
        """Run a frozen model, and return a function that computes the logits for a slice of the supervised tokens.

        The tokens are in the same order as in `forward`.
        """
        batch, indices, _ = self._get_collated(samples)
        indices, _ = self._get_local_indices(indices, batch)
        self.flops += self._size.compute_head_flops(len(indices), with_backward=False)
        logit_map = self._logit_map
        if logit_map is None or type(self.wrapper.head) is not nn.Linear:  # an adapter may have wrapped it
            logits = self.engine(lambda: self._call_model(batch, samples).logits.flatten(0, 1)[indices])
            return lambda rows: logits[rows]

        hidden = self.engine(lambda: self._compute_hidden_states(batch, samples)[indices])
        # The student's backward pass needs these weights after this engine has released them.
        params = list(self.wrapper.head.parameters())
        with gather_params(params):
            weights = [get_exact_value(param) for param in params]
        return lambda rows: logit_map(nn.functional.linear(hidden[rows], *weights))

    def classify(self, samples: list[Sample]) -> Tensor:
        """Return a classifier's [completions, classes] logits, or the value head's last value as a single class."""
        batch, _, _ = self._get_collated(samples)
        value_head = self.wrapper.v_head
        pad_token_id = self.wrapper.pad_token_id if value_head is None else None
        indices, is_local = self._get_local_indices(batch.find_last_indices(pad_token_id), batch)

        def run_head_separately() -> Tensor:
            classifier = value_head or self.wrapper.core.score
            return classifier(self._compute_hidden_states(batch, samples).index_select(0, indices))

        def run_full_model() -> Tensor:
            output = self._call_model(batch, samples, output_hidden_states=value_head is not None)
            if value_head is None:
                return output.logits[: len(batch.sequences)]
            return value_head(output.hidden_states[-1].flatten(0, 1).index_select(0, indices))

        logits = self.engine(run_head_separately if self.uses_packing or self._logit_map else run_full_model)
        return self._gather_rows(logits.float(), is_local)

    def compute_full_logits(self, samples: list[Sample]) -> Tensor:
        """Return the [completions, tokens, vocabulary] logits of right-padded rows, for `compute_metrics`."""
        batch, _, _ = self._collate(samples, is_padded=True)
        logits: Tensor = self.engine(lambda: forward.run_padded(self.wrapper, batch, self.engine.device).logits)
        return logits[: len(batch.sequences)]

    def add_router_loss(self, loss: Callable[[], dict[str, Total]]) -> dict[str, Total]:
        """Call `loss`, and add the router loss of its forward passes that have gradients enabled."""
        if self.router_loss is None:
            return loss()
        losses: list[Tensor] = []
        self._router_losses = losses
        try:
            return loss() | {router.METRIC_NAME: Total.of(torch.cat(losses))}
        finally:
            self._router_losses = None

    def iter_trainable_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each trainable parameter, which stays gathered until the next one is requested.

        Iterate on all ranks.
        """
        for name, param in self.wrapper.named_parameters():
            if param.requires_grad:
                with gather_params(param):
                    yield name, param.detach()

    def estimate_logits_cost(self) -> float:
        """Return the cost of a token's logits relative to its cost in the blocks, or 0 if all tokens cost the same."""
        if not self.uses_packing or self._logit_map is None:
            return 0.0
        embedding_size = self._logit_map.width * self.wrapper.head.in_features
        embedding_count = 1 if getattr(self.wrapper.config, "tie_word_embeddings", False) else 2
        block_parameter_count = self.engine.num_parameters() - embedding_count * embedding_size
        return embedding_size / max(block_parameter_count, 1)

    def _get_collated(self, samples: list[Sample]) -> tuple[Layout, Tensor, Tensor]:
        """Return the layout and its prediction targets, and start collating the next micro-batch in a thread."""
        if not isinstance(samples, QueuedSamples):
            return self._collate(samples)
        prefetched = samples.collated.pop(self, None)
        collated = prefetched.result() if prefetched else self._collate(samples)
        next_samples = samples.next_samples
        if next_samples is not None and self not in next_samples.collated:
            next_samples.collated[self] = run_in_background(partial(self._collate, next_samples))
        return collated

    def _collate(self, samples: list[Sample], *, is_padded: bool = False) -> tuple[Layout, Tensor, Tensor]:
        batch = self._build_layout(samples, is_padded=is_padded)
        if any(batch.images):
            batch = replace(batch, image_inputs=self.wrapper.build_image_inputs(batch.ids, batch.images))
        return batch, *batch.get_prediction_targets(samples)

    def _build_layout(self, samples: list[Sample], *, is_padded: bool) -> Layout:
        images = self.wrapper.images
        if is_padded or not self.uses_packing or any(sample.images for sample in samples):
            return layout.build_padded_layout(
                samples, self.wrapper.pad_token_id or 0, images.dummy_sample if images else None
            )
        group_size = 1 if self._sp_group is None else self._sp_group.size()
        return layout.build_packed_layout(samples, math.lcm(group_size, layout.LENGTH_MULTIPLE))

    def _get_local_span(self, batch: Layout) -> slice:
        """Return the range of tokens that this rank computes."""
        if self._sp_group is None:
            return slice(0, batch.ids.numel())
        length = batch.ids.numel() // self._sp_group.size()
        start = self._sp_group.rank() * length
        return slice(start, start + length)

    def _get_local_indices(self, indices: Tensor, batch: Layout) -> tuple[Tensor, Tensor]:
        """Return the `indices` that this rank computes, relative to its span, and the mask that selects them.

        The returned indices are on the device. The mask is on the CPU, as `indices` is.
        """
        span = self._get_local_span(batch)
        is_local = (indices >= span.start) & (indices < span.stop)
        return move_to_device(indices[is_local] - span.start, self.engine.device), is_local

    def _gather_rows(self, rows: Tensor, is_local: Tensor) -> Tensor:
        if self._sp_group is None:
            return rows
        return ulysses.gather_rows(rows, is_local, self._sp_group)

    def _compute_hidden_states(self, batch: Layout, samples: list[Sample]) -> Tensor:
        """Return the [local tokens, hidden size] input of the output layer or of a packed classifier's head."""
        if self._logit_map is None:
            return self._call_model(batch, samples)[0].flatten(0, 1)
        stub_output = torch.zeros(self._logit_map.width, device=self.engine.device)
        with forward.bypass_output_layer(self.wrapper, stub_output) as inputs:
            self._call_model(batch, samples)
        return inputs.pop().flatten(0, 1)

    def _call_model(self, batch: Layout, samples: list[Sample], **options: Any) -> ModelOutput:
        device = self.engine.device
        positions = batch.get_nonpadding_positions(self._get_local_span(batch))
        attended_pair_count = int(positions.sum()) + len(positions)
        self.flops += self._size.compute_layer_flops(
            len(positions), attended_pair_count, with_backward=self._has_backward
        )
        losses = self._router_losses if torch.is_grad_enabled() else None
        if losses is not None or getattr(self.wrapper.text_config, "output_router_logits", False):
            options["output_router_logits"] = losses is not None

        if self._backend is None or any(batch.images):
            output = forward.run_padded(self.wrapper, batch, device, **options)
        else:
            row = PackedRow(batch, device, self._backend, self.wrapper.text_configs, self._sp_group)
            output = forward.run_packed(self.wrapper, batch, device, row, self._get_local_span(batch), **options)
            if len(row.layers) != self._attention_layer_count:
                raise ModelError(
                    "This model's attention was replaced, so packed sequences would attend to each "
                    "other. Set padding_free: false."
                )

        if losses is not None and self.router_loss:
            losses.append(self.router_loss(self._gather_router_logits(output, batch), batch, samples))
        return output

    def _gather_router_logits(self, output: ModelOutput, batch: Layout) -> list[Tensor]:
        _, is_local = self._get_local_indices(torch.arange(batch.ids.numel()), batch)
        layers = [layer.flatten(0, -2) for layer in getattr(output, "router_logits", None) or () if layer is not None]
        if not layers:
            raise ModelError(
                f"{type(self.wrapper.core).__name__} returns no router logits. Set 'router_aux_loss_coef' to 0."
            )
        return list(self._gather_rows(torch.stack(layers, 1), is_local).unbind(1))
