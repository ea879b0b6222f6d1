"""Compare packed SDPA attention with dense attention, at sizes that the tiny models do not reach."""

import pytest
import torch

from dscompat.data.sample import Completion, Sample
from dscompat.models.attention import layout, sdpa
from dscompat.models.attention.sdpa import AttentionOptions

CPU = torch.device("cpu")
KERNELS = {"strips": sdpa.ChunkedAttention, "whole": sdpa.BatchedAttention}


def make_sample(prompt, *lengths):
    return Sample(prompt, tuple(Completion([7] * length, [True] * length) for length in lengths))


def compute_output_and_gradients(output, inputs):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return output, torch.autograd.grad((output * weights).sum(), inputs)


def compute_dense_attention(packed_layout, query, key, value, options):
    is_visible = torch.eye(packed_layout.ids.numel(), dtype=torch.bool)
    for indices in packed_layout.sequences:
        causal_mask = torch.ones(len(indices), len(indices), dtype=torch.bool).tril()
        is_visible[indices[:, None], indices] = causal_mask.triu(1 - (options.window or len(indices)))
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = torch.einsum("qhw,khw->hqk", query, key) * options.scale
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    sinks = torch.full((len(scores),), -torch.inf) if options.sinks is None else options.sinks
    scores = torch.cat(
        [scores.masked_fill(~is_visible, -torch.inf), sinks.view(-1, 1, 1).expand(-1, len(is_visible), 1)], 2
    )
    return torch.einsum("hqk,khw->qhw", scores.softmax(-1)[..., :-1], value)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("key_head_count", [1, 2, 6])
@pytest.mark.parametrize(
    "samples",
    [
        [make_sample([1], 1)],
        [make_sample([1] * 64, 448, 449), make_sample([2] * 127, 1)],
        [
            make_sample([1] * 90, 100, 3),
            make_sample([1] * 70 + [2] * 5, 130),
            make_sample([1] * 70, 0, 9),
            make_sample([3], 20),
        ],
    ],
    ids=["two tokens", "at a strip's edge", "shared starts"],
)
def test_attention_matches_dense_attention(kernel, key_head_count, samples):
    torch.manual_seed(0)
    packed_layout = layout.build_packed_layout(samples, 8)
    token_indices = torch.cat(packed_layout.sequences).unique()
    heads = [
        torch.randn(packed_layout.ids.numel(), count, 4, requires_grad=True)
        for count in (6, key_head_count, key_head_count)
    ]
    actual = KERNELS[kernel](packed_layout, CPU)(*heads, AttentionOptions(0.3))
    assert actual.shape == heads[0].shape
    expected = compute_dense_attention(packed_layout, *heads, AttentionOptions(0.3))
    torch.testing.assert_close(
        compute_output_and_gradients(actual[token_indices], heads),
        compute_output_and_gradients(expected[token_indices], heads),
        atol=1e-5,
        rtol=0,
    )


def measure_saved_bytes(kernel, length, key_head_count=2, **options):
    storages = {}

    def record_storage(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    heads = [torch.randn(length, count, 64, requires_grad=True) for count in (4, key_head_count, key_head_count)]
    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        output = KERNELS[kernel](layout.build_packed_layout([make_sample([1], length - 1)], 1), CPU)(
            *heads, AttentionOptions(0.1, **options)
        )
    assert output.requires_grad
    return sum(storages.values())


@pytest.mark.parametrize("kernel", KERNELS)
def test_saved_memory_is_linear_in_length(kernel):
    assert 0 < measure_saved_bytes(kernel, 2560) <= 10 * measure_saved_bytes(kernel, 256)


def test_saved_memory_is_linear_in_length_with_softcap():
    assert 0 < measure_saved_bytes("strips", 2000, softcap=5.0) <= 11 * measure_saved_bytes("strips", 200, softcap=5.0)


@pytest.mark.parametrize("kernel", KERNELS)
def test_nan_does_not_propagate_between_sequences(kernel):
    """Check the isolation between sequences that the packing probe relies on."""
    batch = layout.build_packed_layout(
        [make_sample([1] * 5, 2), make_sample([2] * 6, 2, 12, 3)], layout.LENGTH_MULTIPLE
    )
    heads = torch.randn(batch.ids.numel(), 2, 4)
    heads[torch.cat([batch.sequences[0], batch.sequences[2][6:]])] = torch.nan
    output = KERNELS[kernel](batch, CPU)(heads, heads, heads, AttentionOptions(0.3))
    assert output[torch.cat([batch.sequences[1], batch.sequences[3]])].isfinite().all()
