"""The observation of one optimizer step of a DeepSpeed engine, from its first micro-batch to the updated weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim import Optimizer

from dscompat.shims.check.comparison import Observation, find_mismatches
from dscompat.shims.check.recorder import GradientRecorder, OutputScale
from dscompat.shims.check.sample import Sample, SampleReader, Span
from dscompat.shims.runtime import master_weights, training_state
from dscompat.shims.runtime.engines import is_sharded

if TYPE_CHECKING:
    from deepspeed.runtime.engine import DeepSpeedEngine

_READABLE_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def _get_storage(param: Tensor) -> Tensor:
    return param.ds_tensor if is_sharded(param) else param.data


def _get_span(param: Tensor) -> Span:
    return Span(*master_weights.get_shard_range(param)) if is_sharded(param) else Span(0, param.numel())


def is_readable(param: Tensor) -> bool:
    """Return whether the check can sample `param`. It cannot sample quantized or empty parameters."""
    storage = _get_storage(param)
    is_plain = type(storage) is Tensor and storage.dtype in _READABLE_DTYPES
    return is_plain and training_state.get_full_shape(param).numel() > 0


def _get_epsilon(tensor: Tensor) -> float:
    return float(torch.finfo(tensor.dtype).eps)


class CheckedStep:
    """Records the gradients of one optimizer step and compares them with the update."""

    def __init__(
        self, engine: DeepSpeedEngine, fragments: Sequence[master_weights.Fragment], trained_ids: set[int], seed: int
    ) -> None:
        parameters = {name: param for name, param in engine.module.named_parameters() if is_readable(param)}
        self._sample = Sample(parameters, seed)
        rows = {id(param): row for row, param in enumerate(self._sample.parameters)}
        self._trained_rows = {row for param_id, row in rows.items() if param_id in trained_ids}
        self._fragments = {
            rows[id(fragment.param)]: fragment
            for fragment in fragments
            if id(fragment.param) in rows and fragment.length
        }
        self._device = torch.device(engine.device)
        self._recorder = GradientRecorder(self._sample, self._trained_rows, self._device)
        self._accumulated: dict[int, Tensor] = {}
        self.output_scale = OutputScale()
        self.loss_gradient: Tensor | None = None  # the scale that DeepSpeed applied to the loss
        self.has_edited_gradients = False

    @property
    def has_gradients(self) -> bool:
        return self._recorder.has_unscaled or self._recorder.addition_count > 0

    def close(self) -> None:
        self._recorder.close()

    def end_backward(self, loss_weight: float) -> None:
        """Add the gradients computed since the last call, rescaled to those of the user's loss times `loss_weight`."""
        factors = [factor for factor in (self.loss_gradient, self.output_scale.factor) if factor is not None]
        # Without any factor, the backward did not pass through this engine.
        applied_factor = factors[0] * factors[-1] if len(factors) > 1 else factors[0] if factors else loss_weight
        if self._recorder.has_unscaled:
            self._recorder.add_scaled(loss_weight / applied_factor)
            self.loss_gradient = self.output_scale.factor = None
            self._accumulated = self._recorder.read_accumulated()

    def detect_edits(self) -> None:
        """Record whether the program has changed `param.grad` since the last backward, for example by clipping it."""
        if self._accumulated and not self._recorder.has_unscaled:
            current = self._recorder.read_accumulated()
            self.has_edited_gradients |= current.keys() != self._accumulated.keys() or not torch.equal(
                *(
                    torch.cat([row.float() for row in gradients.values()]).nan_to_num()
                    for gradients in (current, self._accumulated)
                )
            )

    def discard_gradients(self) -> None:
        self._recorder.discard()
        self._accumulated = {}
        self.loss_gradient = self.output_scale.factor = None

    def _read_weights(self, reader: SampleReader) -> Tensor:
        weights = self._sample.create_matrix()
        for row, param in enumerate(self._sample.parameters):
            weights[row] = reader.read(row, _get_storage(param))
        return weights

    def _read_masters(self, reader: SampleReader) -> Tensor:
        values = self._sample.create_matrix()
        for row, fragment in self._fragments.items():
            values[row] = reader.read(row, fragment.flat)
        return values

    def _create_vector(self, values: Sequence[float | bool]) -> Tensor:
        return torch.tensor(values, dtype=torch.bool if isinstance(values[0], bool) else torch.float64, device="cpu")

    def _begin_observation(
        self,
        engine: DeepSpeedEngine,
        weight_reader: SampleReader,
        master_reader: SampleReader,
        should_compare_start: bool,
    ) -> Observation:
        recorder, parameters = self._recorder, self._sample.parameters
        dtypes = {engine.communication_data_type, *engine.get_data_types()}
        dtypes |= {parameters[row].dtype for row in self._trained_rows}
        if getattr(engine, "torch_autocast_enabled", bool)():
            dtypes.add(engine.torch_autocast_dtype() or torch.bfloat16)
        limits = [torch.finfo(dtype) for dtype in dtypes]
        # DeepSpeed's Muon replaces a gradient by the update before the optimizer receives it.
        uses_muon = master_weights.has_muon_group(engine.basic_optimizer)
        compared_rows = {
            row for row in self._trained_rows if not (uses_muon and getattr(parameters[row], "use_muon", False))
        }
        compared_rows = set() if self.has_edited_gradients else compared_rows - recorder.unreadable_rows
        # A frozen weight outside the optimizer has no gradient that could contribute to the norm.
        is_compared = [
            row in compared_rows or not (param.requires_grad or row in self._trained_rows)
            for row, param in enumerate(parameters)
        ]
        master_tensors = [
            self._fragments[row].flat if row in self._fragments else param for row, param in enumerate(parameters)
        ]
        trained_size = sum(int(self._sample.sizes[row]) for row in self._trained_rows)
        master_values, weight_values = self._read_masters(master_reader), self._read_weights(weight_reader)
        return Observation(
            computed_gradient=recorder.total.cpu(),
            computed_squares=recorder.squares.cpu(),
            addition_count=recorder.addition_count,
            roundoff=max(limit.eps for limit in limits) / 2,
            underflow=max(limit.tiny * limit.eps for limit in limits) * float(recorder.max_factor),
            should_compare_gradient=self._create_vector(is_compared),
            is_frozen=self._create_vector([not param.requires_grad for param in parameters]),
            optimizer_mask=master_reader.mask,
            received_gradient=self._sample.create_matrix(),
            received_squared_norm=0.0,
            is_norm_clipped=not uses_muon,
            optimizer_fraction=sum(fragment.length for fragment in self._fragments.values()) / trained_size,
            learning_rates=self._create_vector([0.0] * len(parameters)),
            master_before=master_values,
            master_after=master_values,
            master_epsilon=self._create_vector([_get_epsilon(flat) for flat in master_tensors]),
            weight_mask=weight_reader.mask,
            weights_before=weight_values,
            weights_after=weight_values,
            weight_epsilon=self._create_vector([_get_epsilon(_get_storage(param)) for param in parameters]),
            should_compare_start=should_compare_start,
        )

    def _read_received(
        self, observation: Observation, reader: SampleReader, optimizer: Optimizer, pending_rows: set[int]
    ) -> None:
        """Record the gradients of `pending_rows` that `optimizer` receives in this call, and remove those rows.

        ZeRO calls the optimizer once per flat buffer, and the other buffers have no gradient at that time.
        """
        learning_rates = {
            id(flat): float(group.get("lr") or 0) for group in optimizer.param_groups for flat in group["params"]
        }
        # A GradScaler leaves the unscaling to a fused optimizer.
        scale = 1.0 if (grad_scale := getattr(optimizer, "grad_scale", None)) is None else float(grad_scale)
        for row in list(pending_rows):
            fragment = self._fragments[row]
            gradient = fragment.flat.grad
            if id(fragment.flat) in learning_rates and gradient is not None and not gradient.is_sparse:
                pending_rows.remove(row)
                observation.received_gradient[row] = reader.read(row, gradient) / scale
                observation.master_before[row] = reader.read(row, fragment.flat)
                observation.learning_rates[row] = learning_rates[id(fragment.flat)]
                gradient_slice = gradient.reshape(-1).narrow(0, fragment.offset, fragment.length)
                observation.received_squared_norm += (
                    float(torch.linalg.vector_norm(gradient_slice.float())) / scale
                ) ** 2

    @contextmanager
    def observe_update(
        self, engine: DeepSpeedEngine, mismatches: list[str], *, should_compare_start: bool
    ) -> Iterator[None]:
        """Observe the optimizer step inside the block and append its errors to `mismatches`. Enter it on all ranks."""
        weight_reader = SampleReader(self._sample, dict(enumerate(map(_get_span, self._sample.parameters))))
        spans = {
            row: Span(fragment.start, fragment.length, fragment.offset) for row, fragment in self._fragments.items()
        }
        master_reader, pending_rows = SampleReader(self._sample, spans), set(self._fragments)
        observation = self._begin_observation(engine, weight_reader, master_reader, should_compare_start)
        was_stepped = False

        def record_received(optimizer: Optimizer, args: object, kwargs: object) -> None:
            nonlocal was_stepped
            was_stepped = True
            self._read_received(observation, master_reader, optimizer, pending_rows)

        with engine.basic_optimizer.register_step_pre_hook(record_received):
            yield
        observation.master_after, observation.weights_after = (
            self._read_masters(master_reader),
            self._read_weights(weight_reader),
        )
        # A GradScaler skips a step without notifying the engine.
        is_applied = engine.was_step_applied() and (was_stepped or not _has_grad_scaler(engine))
        options = {"max_norm": engine.gradient_clipping(), "is_applied": is_applied, "device": self._device}
        mismatches += find_mismatches(self._sample, observation, **options)


def _has_grad_scaler(engine: DeepSpeedEngine) -> bool:
    scalers = (
        vars(engine).get("torch_autocast_z0_gradscaler"),
        vars(engine.optimizer).get("torch_autocast_gradscaler"),
    )
    return any(scaler is not None for scaler in scalers)
