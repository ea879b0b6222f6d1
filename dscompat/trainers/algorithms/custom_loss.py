"""Training with `loss_func`, a user-defined loss over per-token log-probabilities."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dscompat._support.errors import ConfigError, TrainingError
from dscompat._support.log import logger
from dscompat.config.methods import DPOConfig, GRPOConfig, KTOConfig, SFTConfig
from dscompat.data.batching.collate import pad_per_token, stack_field
from dscompat.data.batching.step import Step
from dscompat.data.datasets.preprocessing import Encode
from dscompat.data.formats.rows import Row
from dscompat.data.formats.value_parsing import InvalidFieldError
from dscompat.data.sample import Sample
from dscompat.data.tokenization.encoder import Encoder
from dscompat.objectives.total import Total
from dscompat.rewards import user_code
from dscompat.trainers.algorithms.base import Algorithm, Components
from dscompat.trainers.method_spec import MethodSpec

CustomLossConfig = SFTConfig | DPOConfig | KTOConfig | GRPOConfig

_LOSS_TERM = "loss/own"
_PER_TOKEN_INPUTS = {"ref_logps": "reference", "old_logps": "old"}
_COMMON_INPUTS = ("logps", "mask", "ref_logps", "args")
_FIELD_INPUTS = {"label": "label", "advantages": "advantage"}


def _load_loss_function(loss_func: object) -> Callable[..., Tensor | Mapping[str, Tensor]]:
    function = user_code.load_object(loss_func, "loss")[0] if isinstance(loss_func, str) else loss_func
    if not callable(function):
        raise ConfigError(
            f"'loss_func' must be a function, or name one as file.py:function; {loss_func} is not callable."
        )
    return function


def _encode_with_columns(encode: Encode, columns: tuple[str, ...], row: Row, encoder: Encoder) -> Iterator[Sample]:
    column_fields = {f"column {name}": row.get_number(name) for name in columns}
    for sample in encode(row, encoder):
        if any(completion.weights for completion in sample.completions):
            raise InvalidFieldError(
                "a turn has a weight, which is not passed to loss_func. Put the row's weight in a column"
            )
        yield sample.merge_fields(**column_fields)


class LossFunction:
    """Calls `loss_func` with the inputs that its parameters name."""

    def __init__(
        self, args: CustomLossConfig, extra_inputs: tuple[str, ...] = (), completion_shape: tuple[int, ...] = ()
    ) -> None:
        """Load and validate `args.loss_func`.

        `extra_inputs` names the inputs that only this method provides. `completion_shape` is (2,) for pairs.
        """
        self._function = _load_loss_function(args.loss_func)
        self._args = args
        self._completion_shape = completion_shape
        self._name = getattr(self._function, "__name__", "loss_func")
        builtin_inputs = (*_COMMON_INPUTS, *extra_inputs)
        self._parameter_names = [
            name
            for name, parameter in inspect.signature(self._function).parameters.items()
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            and (name in builtin_inputs or parameter.default is parameter.empty)
        ]
        self._columns = tuple(name for name in self._parameter_names if name not in builtin_inputs)
        self.needs_reference = "ref_logps" in self._parameter_names
        self._is_per_token = self._validate_function()

    def wrap_encode(self, base_encode: Encode) -> Encode:
        """Extend `base_encode` to store the dataset columns that the loss function takes."""
        return partial(_encode_with_columns, base_encode, self._columns)

    def _call(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        try:
            result = self._function(**{name: inputs.get(name, self._args) for name in self._parameter_names})
        except Exception as error:  # raised by user code
            if "out of memory" in str(error):
                raise
            raise TrainingError(f"The loss {self._name} raised {user_code.describe_error(error)}") from error
        values = dict(result) if isinstance(result, Mapping) else {"loss": result}
        shape = inputs["logps"].shape
        for key, value in {"loss": None, **values}.items():
            if not isinstance(value, Tensor) or value.shape not in (shape, shape[:1]):
                actual = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
                raise ConfigError(
                    f"The loss {self._name} must return '{key}' for each row, {list(shape[:1])}, or for each token, "
                    f"{list(shape)}, not {actual}. Do not average over rows: the trainer averages over the update."
                )
        return values

    def _validate_function(self) -> bool:
        """Check the function on synthetic rows and on one unpadded row. Return whether its loss is per token."""
        draw_uniform = partial(torch.rand, generator=torch.Generator().manual_seed(0))
        shape = (3, *self._completion_shape, 7)
        mask = torch.ones(shape, dtype=torch.bool)
        mask[0, ..., 5:] = False
        inputs = {name: -draw_uniform(shape) * mask for name in ("logps", *_PER_TOKEN_INPUTS)} | {"mask": mask}
        inputs["logps"].requires_grad_()
        unpadded_inputs = {name: value[:1, ..., :5] for name, value in inputs.items()}
        row_inputs = {name: draw_uniform(3) + 0.5 for name in ("advantages", *self._columns)} | {
            "label": draw_uniform(3) > 0.6
        }
        with torch.enable_grad(), torch.random.fork_rng([]):
            loss = self._call(inputs | row_inputs)["loss"]
            first_row_loss = self._call(unpadded_inputs | {name: value[:1] for name, value in row_inputs.items()})[
                "loss"
            ]
        if not loss.requires_grad:
            raise ConfigError(f"The loss {self._name} does not depend on 'logps', so nothing would train.")
        if not torch.allclose(
            loss[:1, ..., :5] if loss.dim() > 1 else loss[:1], first_row_loss, atol=1e-5, equal_nan=True
        ):
            raise ConfigError(
                f"The loss {self._name} of a row depends on the other rows or on the padding, so the result would "
                "depend on the micro-batches. Sum over a row's tokens, and count them with 'mask'."
            )
        return loss.dim() > 1

    def compute_denominators(self, samples: list[Sample]) -> dict[str, int]:
        return {
            _LOSS_TERM: sum(sample.supervised_token_count for sample in samples) if self._is_per_token else len(samples)
        }

    def compute_totals(self, samples: list[Sample], logps: Tensor, mask: Tensor) -> dict[str, Total]:
        inputs = {"logps": logps, "mask": mask}
        for name, field_name in _PER_TOKEN_INPUTS.items():
            if name in self._parameter_names:
                is_stored = (
                    field_name in samples[0].completions[0].per_token and "is_only_update" not in samples[0].fields
                )
                is_stored |= name == "ref_logps"
                inputs[name] = pad_per_token(samples, field_name, mask.device) if is_stored else logps.detach()
        inputs = {name: value.view(len(samples), *self._completion_shape, -1) for name, value in inputs.items()}
        for name in set(self._parameter_names) - inputs.keys() - {"args"}:
            inputs[name] = stack_field(
                samples, f"column {name}" if name in self._columns else _FIELD_INPUTS[name], mask.device
            )

        totals = {}
        for key, value in self._call(inputs).items():
            total = Total.of(value, inputs["mask"] if value.dim() > 1 else None)
            totals[_LOSS_TERM if key == "loss" else key.replace("loss/", "loss_")] = total
        return totals


def report_replaced_settings(args: CustomLossConfig) -> None:
    """Warn about the loss settings that have no effect with `loss_func`."""
    names = ("loss_type", "loss_weights", "rpo_alpha", "pref_ftx", "asft_alpha", "eaft_alpha")
    for notice in args._describe_unused(
        *filter(partial(hasattr, args), names), because="'loss_func' replaces the built-in loss"
    ):
        logger.warning(notice)


def build_custom_loss_algorithm(
    base_algorithm: type[Algorithm], extra_inputs: tuple[str, ...] = (), completion_shape: tuple[int, ...] = ()
) -> type[Algorithm[CustomLossConfig]]:
    """Build an algorithm class that encodes rows like `base_algorithm` and trains on them with `loss_func`."""

    class CustomLossAlgorithm:
        def __init__(self, args: CustomLossConfig, components: Components) -> None:
            report_replaced_settings(args)
            self.state: dict[str, Any] = {}
            self._components = components
            self._noise_alpha = args.neftune_noise_alpha if isinstance(args, SFTConfig) else None
            self._function = LossFunction(args, extra_inputs, completion_shape)

        @staticmethod
        def get_spec(args: CustomLossConfig) -> MethodSpec:
            function = LossFunction(args, extra_inputs, completion_shape)
            encode = function.wrap_encode(base_algorithm.get_spec(args).encode)
            return MethodSpec(encode, args.max_length, needs_reference=function.needs_reference)

        def prepare(self, samples: list[Sample], step: Step) -> list[list[Sample]]:
            return [
                _add_reference_logps(samples, step, self._components) if self._function.needs_reference else samples
            ]

        def compute_denominators(self, samples: list[Sample]) -> dict[str, int]:
            return self._function.compute_denominators(samples)

        def compute_loss(self, samples: list[Sample]) -> dict[str, Total]:
            outputs = self._components.policy.forward(samples, noise_alpha=self._noise_alpha)
            return self._function.compute_totals(samples, outputs.logps, outputs.mask)

        def run_preflight(self, samples: list[Sample]) -> Tensor:
            return self._components.policy.forward(samples).logps

    return CustomLossAlgorithm


def _add_reference_logps(samples: list[Sample], step: Step, components: Components) -> list[Sample]:
    def compute(batch: list[Sample]) -> Tensor:
        assert components.reference is not None
        return components.reference.forward(batch).logps.unflatten(0, (len(batch), -1))

    prepared = []
    for sample, rows in zip(
        samples, components.batcher.map_no_grad("the reference", samples, step, compute), strict=True
    ):
        pairs = zip(sample.completions, rows, strict=True)
        completions = [
            replace(completion, per_token={"reference": row[: len(completion.ids)]}) for completion, row in pairs
        ]
        prepared.append(sample.replace_completions(*completions))
    return prepared
