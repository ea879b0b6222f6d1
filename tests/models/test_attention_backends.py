"""The index arithmetic of each attention backend, and the startup check that selects one."""

import inspect
import logging
import random
from functools import partial, wraps

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn

from dscompat.models.attention import backend_selection, gpu_kernels, layout, sdpa
from dscompat.models.attention.backend_selection import LayerShape
from dscompat.models.attention.sdpa import AttentionOptions
from tests.models.test_sdpa_attention import CPU, compute_dense_attention, compute_output_and_gradients, make_sample

SAMPLES = [
    make_sample([1] * 90, 100, 3),
    make_sample([1] * 70 + [2] * 5, 130),
    make_sample([1] * 70, 1, 9),
    make_sample([3], 20),
]
SHAPE = LayerShape(4, 2, 8, 8, torch.float32, has_dropout=False, has_window=True, has_softcap=False, has_sinks=False)


def emulate_varlen(query, key, value, query_ends, key_ends, longest_query, longest_key, scale, window, softcap=0.0):
    """Emulate varlen attention as both kernels document it: a sequence's last query aligns with its last key."""
    assert query_ends.dtype == key_ends.dtype == torch.int32
    assert (query_ends[-1], key_ends[-1]) == (len(query), len(key))
    assert (query_ends.diff().max(), key_ends.diff().max()) == (longest_query, longest_key)
    assert key.shape == value.shape
    outputs = []
    for index in range(len(query_ends) - 1):
        q = query[query_ends[index] : query_ends[index + 1]]
        k, v = (tensor[key_ends[index] : key_ends[index + 1]] for tensor in (key, value))
        k, v = (tensor.repeat_interleave(q.shape[1] // tensor.shape[1], 1) for tensor in (k, v))
        scores = torch.einsum("qhw,khw->hqk", q, k) * scale
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        left, right = (size if size >= 0 else len(k) for size in window)
        is_masked = (distance > left) | (-distance > right)
        outputs.append(torch.einsum("hqk,khw->qhw", scores.masked_fill(is_masked, -torch.inf).softmax(-1), v))
    return torch.cat(outputs)


def emulate_flash_attn(q, k, v, *, softmax_scale, causal, window_size=(-1, -1), softcap=0.0, **bounds):
    """Emulate FlashAttention 3, which has no dropout and has other parameters between the bounds and the options."""
    bounds = [bounds.pop(name) for name in ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")]
    return emulate_varlen(q, k, v, *bounds, softmax_scale, (window_size[0], 0 if causal else window_size[1]), softcap)


def emulate_torch_2_11_varlen(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size):
    return emulate_varlen(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, scale, window_size)


@wraps(varlen_attn)
def emulate_torch_varlen(query, key, value, **options):
    inspect.signature(varlen_attn).bind(query, key, value, **options)
    assert options.pop("enable_gqa", False) or query.shape[1] == key.shape[1]
    return emulate_torch_2_11_varlen(query, key, value, **options)


FLASH = partial(gpu_kernels.FlashAttention, function=emulate_flash_attn)
VARLEN = partial(gpu_kernels.TorchVarlenAttention, function=emulate_torch_varlen)
BACKEND_FEATURES = {
    "flash-attn": (FLASH, ("plain", "window", "softcap")),
    "flash-attn 4": (
        partial(FLASH, function=lambda *args, **kwargs: (emulate_flash_attn(*args, **kwargs), None)),
        ("plain",),
    ),
    "varlen": (VARLEN, ("plain", "window")),
    "varlen of torch 2.11": (partial(VARLEN, function=emulate_torch_2_11_varlen), ("plain",)),
    "flex": (gpu_kernels.FlexAttention, ("plain", "window", "softcap", "sinks")),
    "portable": (sdpa.build_portable_kernel, ("plain", "window", "softcap", "sinks")),
}
OPTIONS = {
    "plain": {},
    "window": {"window": 37},
    "softcap": {"softcap": 1.5, "window": 80},
    "sinks": {"sinks": torch.arange(6.0).requires_grad_(), "window": 1},
}


@pytest.mark.filterwarnings("ignore:.*(flex_attention|return_lse)")
@pytest.mark.parametrize(
    ("name", "feature"), [(name, feature) for name, (_, features) in BACKEND_FEATURES.items() for feature in features]
)
def test_backend_matches_dense_attention(name, feature):
    torch.manual_seed(0)
    packed_layout = layout.build_packed_layout(SAMPLES, 128)
    token_indices = torch.cat(packed_layout.sequences).unique()
    heads = [torch.randn(packed_layout.ids.numel(), *shape) for shape in ((6, 8), (2, 8), (2, 4))]
    options = AttentionOptions(0.3, **OPTIONS[feature])
    kernel = BACKEND_FEATURES[name][0](packed_layout, CPU)
    if name == "flex":  # FlexAttention has no backward pass on a CPU
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            torch.testing.assert_close(
                kernel(*heads, options)[token_indices],
                compute_dense_attention(packed_layout, *heads, options)[token_indices],
            )
        return
    inputs = [tensor.requires_grad_() for tensor in heads] + [options.sinks] * (feature == "sinks")
    actual, expected = (
        compute_output_and_gradients(attend(*heads, options)[token_indices], inputs)
        for attend in (kernel, partial(compute_dense_attention, packed_layout))
    )
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("backend", [FLASH, VARLEN], ids=["flash-attn", "varlen"])
def test_shared_prompt_queries_and_key_heads_are_not_duplicated(backend):
    calls = []
    kernel = partial(backend, function=lambda query, key, *_, **__: calls.append((query, key)) or query)
    query, key = torch.zeros(256, 6, 8), torch.zeros(256, 2, 8)
    kernel(layout.build_packed_layout([make_sample([1] * 90, 100, 3)], 128), CPU)(
        query, key, key, AttentionOptions(1.0)
    )
    kernel(layout.build_packed_layout([make_sample([1] * 90, 100), make_sample([2], 3)], 128), CPU)(
        query, key, key, AttentionOptions(1.0)
    )
    assert [(len(query), *key.shape) for query, key in calls] == [(193, 283, 2, 8), (194, 194, 2, 8)]
    assert calls[1][1].data_ptr() == key.data_ptr()


def test_packed_layout_has_few_distinct_shapes():
    rng = random.Random(0)
    multiple = layout.LENGTH_MULTIPLE
    batches = [
        [make_sample([token_id] * rng.randint(9, 200), *rng.choices(range(9, 300), k=2)) for token_id in (1, 2)]
        for _ in range(300)
    ]
    assert len({layout.build_packed_layout(batch, multiple).ids.shape for batch in batches}) <= 12


def build_kernel_ignoring_window(packed_layout, device):
    kernel = VARLEN(packed_layout, device)
    return lambda *heads: kernel(*heads[:3], heads[3]._replace(window=None))


def build_kernel_halving_gradient(packed_layout, device):
    kernel = VARLEN(packed_layout, device)
    return lambda query, key, *rest: kernel(query, (key + key.detach()) / 2, *rest)


@pytest.mark.parametrize(
    ("first_backend", "shape", "reason"),
    [
        (build_kernel_ignoring_window, SHAPE, "it differs from eager attention by"),
        (build_kernel_halving_gradient, SHAPE, "it differs from eager attention by 50.0%"),
        (VARLEN, SHAPE._replace(has_softcap=True), "soft capping and dropout are not supported"),
        (backend_selection.list_candidates(None, torch.device("cuda"))["torch's varlen attention"], SHAPE, ""),
    ],
    ids=["wrong", "wrong backward", "unable", "the real one on a CPU"],
)
def test_selection_skips_failing_backend_with_warning(first_backend, shape, reason, caplog):
    with caplog.at_level(logging.WARNING, "dscompat"):
        assert backend_selection.select_backend({"first": first_backend, "second": FLASH}, [shape], CPU) is FLASH
    assert f"attention runs on second, because the startup check rejected first ({reason}" in caplog.text


def test_selection_accepts_correct_backend_silently_and_falls_back_to_sdpa(caplog):
    assert (
        backend_selection.select_backend({"first": VARLEN}, [SHAPE, SHAPE._replace(dtype=torch.bfloat16)], CPU)
        is VARLEN
    )
    assert not caplog.text
    assert (
        backend_selection.select_backend({"first": VARLEN}, [SHAPE, SHAPE._replace(has_sinks=True)], CPU)
        is sdpa.build_portable_kernel
    )


@pytest.mark.parametrize("implementation", ["flash_attention_3", "flash_attention_4", "kernels-community/flash-attn3"])
def test_requested_flash_attention_is_selected(implementation, monkeypatch):
    functions = {implementation: ((None, emulate_flash_attn, None, None, None), None)}
    monkeypatch.setattr(backend_selection, "lazy_import_flash_attention", functions.__getitem__)
    candidates = backend_selection.list_candidates(implementation, torch.device("cuda"))
    assert backend_selection.select_backend(candidates, [SHAPE], CPU) is candidates[implementation]


def test_transformers_sdpa_is_not_replaced():
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    from dscompat.models.attention import packed  # noqa: F401

    assert ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward
    assert "dscompat" in ALL_ATTENTION_FUNCTIONS
