"""Short forward passes that determine, before the engine is created, which optimizations preserve a model's outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dscompat import gather_params
from dscompat._support.errors import CompatError, ModelError
from dscompat._support.precision import is_tf32_enabled
from dscompat._support.random_state import preserve_random_state
from dscompat._support.safe_text import get_first_line
from dscompat.data.sample import Completion, Sample
from dscompat.models.attention import layout, sdpa
from dscompat.models.attention.backend_selection import LayerShape
from dscompat.models.attention.layout import Layout
from dscompat.models.attention.packed import PackedRow
from dscompat.models.runner import forward
from dscompat.models.runner.forward import LogitMap
from dscompat.models.wrapper import ModelWrapper

_PROMPT_LENGTH = 6
_NAN_COMPLETION_LENGTH = 12
_COMPARED_COMPLETION_COUNT = 6  # of two tokens each, so that every token is near a sequence boundary
_SMALL_OUTPUT, _LARGE_OUTPUT = 2.0**-20, 2.0**40  # in any soft cap's linear range, and far into its saturation
_TEST_OUTPUTS = (_SMALL_OUTPUT, _LARGE_OUTPUT, -90.0, -7.0, 0.0, 0.5, 3.0, 40.0)


@dataclass(frozen=True)
class ProbeResult:
    """The optimizations that a model supports."""

    logit_map: LogitMap | None  # None if the model must compute the logits itself, for all tokens at once
    padding_reason: str | None  # why the model cannot run packed rows; None if it can
    attention_layers: tuple[LayerShape, ...] = ()


@contextmanager
def _gather_weights_per_layer(wrapper: ModelWrapper) -> Iterator[None]:
    """Gather the weights of one layer at a time. Unlike an engine's hooks, this is safe if a forward pass raises."""

    def run_gathered(layer: nn.Module, original_forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with gather_params(list(layer.parameters())):
            return original_forward(*args, **kwargs)

    with ExitStack() as stack:
        layer_params = {param for layer in wrapper.layers for param in layer.parameters()}
        stack.enter_context(gather_params([param for param in wrapper.parameters() if param not in layer_params]))
        for layer in wrapper.layers:
            if "forward" in vars(layer):
                stack.callback(vars(layer).update, forward=layer.forward)
            else:
                stack.callback(vars(layer).pop, "forward")
            vars(layer)["forward"] = partial(run_gathered, layer, layer.forward)
        yield


def _build_samples(wrapper: ModelWrapper) -> list[Sample]:
    """Return two samples without special tokens.

    `_probe_packed` sets the embeddings of the first sample, and of the second sample's second completion, to NaN.
    """
    special_ids = {
        value
        for config in (wrapper.config, wrapper.text_config)
        for name, value in vars(config).items()
        if name.endswith(("token_id", "token_index")) and isinstance(value, int)
    }
    usable_ids = [token for token in range(min(wrapper.text_config.vocab_size, 1000)) if token not in special_ids]
    generator = torch.Generator().manual_seed(0)

    def draw_tokens(count: int) -> list[int]:
        return [usable_ids[index] for index in torch.randint(len(usable_ids), (count,), generator=generator)]

    completions = tuple(
        Completion.create_supervised(draw_tokens(length))
        for length in (2, _NAN_COMPLETION_LENGTH, *[2] * _COMPARED_COMPLETION_COUNT)
    )
    return [
        Sample([usable_ids[0], *draw_tokens(_PROMPT_LENGTH - 1)], (Completion.create_supervised(draw_tokens(2)),)),
        Sample([usable_ids[-1], *draw_tokens(_PROMPT_LENGTH - 1)], completions),
    ]


def _get_compared_indices(batch: Layout) -> Tensor:
    return torch.cat([indices[-2:] for indices in batch.sequences[-_COMPARED_COMPLETION_COUNT:]])


def _are_close(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Return whether most tokens match. Rounding may route a few tokens to a different expert."""
    errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=1e-12)
    is_exact = dtype == torch.float32 and not is_tf32_enabled()
    return bool(errors.quantile(0.6) < (1e-4 if is_exact else 6e-2))


def _fit_logit_map(outputs: Tensor, logits: Tensor) -> LogitMap | None:
    """Infer the map from `outputs`, which start with `_TEST_OUTPUTS`, to `logits`. Return None if no map fits."""
    scale = logits[0].item() / _SMALL_OUTPUT
    max_logit = logits[1].item()
    if not (scale > 0 and math.isfinite(max_logit)):
        return None
    fitted = LogitMap(
        width=len(outputs),
        logit_count=len(logits) if len(logits) < len(outputs) else None,
        scale=scale,
        softcap=max_logit if max_logit < scale * _LARGE_OUTPUT / 2 else None,
    )
    is_close = len(logits) <= len(outputs) and torch.allclose(fitted(outputs), logits, rtol=1e-5, atol=1e-6)
    return fitted if is_close else None


def _can_bypass_head(wrapper: ModelWrapper) -> bool:
    """Return whether the output layer can be bypassed. Direct parameters of an ancestor module may act after it."""
    if not isinstance(getattr(wrapper.head, "out_features", None), int):
        return False
    path = wrapper.head_name.split(".")
    ancestors = [wrapper.core.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
    return not any(module._parameters for module in ancestors)


def _probe_head(wrapper: ModelWrapper, batch: Layout, device: torch.device) -> tuple[LogitMap | None, Tensor]:
    """Return the logit map and the output layer's input per token, or else None and the logits per token."""
    if _can_bypass_head(wrapper):
        width = wrapper.head.out_features
        outputs = torch.tensor(_TEST_OUTPUTS).repeat(width // len(_TEST_OUTPUTS) + 1)[:width]
        has_values = wrapper.v_head is not None
        try:
            with forward.bypass_output_layer(wrapper, outputs) as inputs:
                result = forward.run_padded(wrapper, batch, device, output_hidden_states=has_values)
            (hidden,) = inputs
            logit_map = _fit_logit_map(outputs, result.logits[0, 0].float().cpu())
            has_expected_shape = hidden.shape[:-1] == batch.ids.shape
            if logit_map and has_expected_shape and (not has_values or torch.equal(hidden, result.hidden_states[-1])):
                return logit_map, hidden.flatten(0, 1)
        except (RuntimeError, ValueError, IndexError, TypeError, AttributeError):
            pass  # if the model cannot run at all, the next call raises
    logits = forward.run_padded(wrapper, batch, device).logits
    if logits.shape[:-1] != batch.ids.shape:
        raise ValueError(
            f"logits have shape {tuple(logits.shape)}; expected {tuple(batch.ids.shape)} plus a vocabulary dimension"
        )
    return None, logits.flatten(0, 1)


def _check_causal(first: Tensor, second: Tensor, dtype: torch.dtype) -> None:
    """Raise unless `first` and `second`, the outputs for one prefix with two different continuations, match."""
    if not _are_close(first, second, dtype):
        raise ValueError("its tokens attend to later tokens, so it is not a causal language model")


def _probe_packed(
    wrapper: ModelWrapper, samples: list[Sample], device: torch.device, logit_map: LogitMap | None
) -> tuple[Tensor, PackedRow]:
    """Run a packed row, and return the outputs of the compared tokens and the row.

    The embeddings of the other sequences are NaN, which reveals any leak between sequences in any precision.
    """
    batch = layout.build_packed_layout(samples, layout.LENGTH_MULTIPLE)
    row = PackedRow(batch, device, sdpa.build_portable_kernel, wrapper.text_configs, None)
    nan_indices = torch.cat([batch.sequences[0], batch.sequences[2][_PROMPT_LENGTH:]]).to(device)
    with ExitStack() as stack:
        embeddings = wrapper.core.get_input_embeddings()
        stack.enter_context(
            embeddings.register_forward_hook(lambda *call: call[2].index_fill(1, nan_indices, math.nan))
        )
        if logit_map is None:
            states = wrapper.core.score(forward.run_packed(wrapper, batch, device, row, slice(None))[0])
        else:
            inputs = stack.enter_context(forward.bypass_output_layer(wrapper, torch.zeros(logit_map.width)))
            forward.run_packed(wrapper, batch, device, row, slice(None))
            (states,) = inputs
    return states[0, _get_compared_indices(batch)], row


def _probe_text(wrapper: ModelWrapper, device: torch.device, padding_reason: str | None) -> ProbeResult:
    samples = _build_samples(wrapper)
    batch = layout.build_padded_layout(samples, wrapper.pad_token_id or 0)
    dtype = min(
        (param.dtype for param in wrapper.parameters() if param.is_floating_point()),
        key=lambda candidate: candidate.itemsize,
    )
    logit_map = None
    if wrapper.is_classifier:
        if padding_reason or not hasattr(wrapper.core, "score"):
            return ProbeResult(None, padding_reason or "its classification head is not a 'score' layer")
        expected = forward.run_padded(wrapper, batch, device).logits[-_COMPARED_COMPLETION_COUNT:].view(1, -1)
    else:
        logit_map, states = _probe_head(wrapper, batch, device)
        # This row has no padding, for which some models omit the attention mask.
        single_row = layout.build_padded_layout([samples[1].replace_completions(samples[1].completions[1])], 0)
        _check_causal(
            states[batch.sequences[1][:_PROMPT_LENGTH]],
            _probe_head(wrapper, single_row, device)[1][:_PROMPT_LENGTH],
            dtype,
        )
        if padding_reason or logit_map is None:
            return ProbeResult(logit_map, padding_reason or "it computes its logits with custom code")
        expected = states[_get_compared_indices(batch)]

    try:
        actual, row = _probe_packed(wrapper, samples, device, logit_map)
    except CompatError as error:
        return ProbeResult(logit_map, str(error))
    except Exception:  # a model that treats the mask object as a tensor may fail in any way
        return ProbeResult(logit_map, "its layers do not accept a packed row")
    if not row.layers or not actual.isfinite().all():
        return ProbeResult(logit_map, "it also mixes tokens outside transformers' attention")
    # A real window is longer than the probe's rows, so the outputs would not reveal a missing one.
    has_window = "sliding_attention" in (getattr(wrapper.text_config, "layer_types", None) or ())
    if has_window and not any(layer.has_window for layer in row.layers):
        return ProbeResult(logit_map, "it implements its sliding window with custom code")
    if not _are_close(actual[1::2].reshape(1, -1) if wrapper.is_classifier else actual, expected, dtype):
        return ProbeResult(logit_map, "a packed row gives different outputs")
    return ProbeResult(logit_map, None, tuple(row.layers))


def _probe_images(wrapper: ModelWrapper, image_sample: Sample, device: torch.device) -> None:
    """Check causality with an image, because some families then use bidirectional attention for all tokens."""
    sample = image_sample.replace_completions(*_build_samples(wrapper)[1].completions[:2])
    batch = layout.build_padded_layout([sample], wrapper.pad_token_id or 0)
    _, states = _probe_head(wrapper, batch, device)
    first, second = (states[indices[: len(sample.prompt)]][-2:] for indices in batch.sequences)
    _check_causal(first, second, wrapper.core.dtype)


@contextmanager
def use_eval_mode(wrapper: ModelWrapper, device: torch.device) -> Iterator[None]:
    """Switch to eval mode, and restore the mode and the random state on exit."""
    with ExitStack() as stack, preserve_random_state(device):
        for module in wrapper.modules():
            stack.callback(setattr, module, "training", module.training)
        wrapper.eval()
        yield


@torch.no_grad()
def probe_model(wrapper: ModelWrapper, name: str, device: torch.device, padding_reason: str | None) -> ProbeResult:
    """Return the optimizations that the model supports, or raise if it cannot be trained. Call on all ranks.

    Packing is not tested if `padding_reason` is already set.
    """
    modality = "text"
    try:
        with use_eval_mode(wrapper, device), _gather_weights_per_layer(wrapper):
            probe_result = _probe_text(wrapper, device, padding_reason)
            if wrapper.images is not None and not wrapper.is_classifier:
                modality = "images"
                _probe_images(wrapper, wrapper.images.dummy_sample, device)
            return probe_result
    except (CompatError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        model = f"{name} ({type(wrapper.core).__name__})"
        is_dtype_error = any(word in str(error) for word in ("BFloat16", "Half"))
        hint = " Its code may not run in 16 bits: set bf16: false." if is_dtype_error else ""
        raise ModelError(
            f"{model} cannot be trained on {modality}: {get_first_line(error).rstrip('.')}.{hint}"
        ) from None


@torch.no_grad()
def capture_first_layer_call(
    wrapper: ModelWrapper, device: torch.device
) -> tuple[nn.Module, tuple[Any, ...], dict[str, Any]]:
    """Return the first layer that a text input reaches, and its arguments. Call on all ranks."""
    calls = []
    with use_eval_mode(wrapper, device), _gather_weights_per_layer(wrapper), ExitStack() as stack:
        for layer in wrapper.layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda *call: calls.append(call), with_kwargs=True))
        sample = _build_samples(wrapper)[1]
        forward.run_padded(
            wrapper, layout.build_padded_layout([sample.replace_completions(*sample.completions[:2])], 0), device
        )
    return calls[0]
