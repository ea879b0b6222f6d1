"""Test the attention kernels on a GPU against reference attention with a dense mask."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch

from dscompat.models.attention import backend_selection, layout, sdpa
from dscompat.models.attention.sdpa import AttentionOptions
from tests import ranks
from tests.models.test_attention_backends import SAMPLES
from tests.models.test_sdpa_attention import compute_dense_attention, compute_output_and_gradients

pytestmark = pytest.mark.gpu
needs_real_gpu = pytest.mark.gpu(real=True)
OPTIONS = {
    "plain": {},
    "window": {"window": 37},
    "softcap": {"softcap": 1.5, "window": 80},
    "sinks": {"sinks": torch.arange(6.0)},
}


def compute_relative_errors(name, options):
    """Return the errors of the output and of each input's gradient, in bf16."""
    if "flash" in name and find_spec("flash_attn") is None:
        pytest.skip("flash-attn is not installed")
    device = torch.device("cuda")
    backend = (
        sdpa.build_portable_kernel
        if name == "sdpa"
        else backend_selection.list_candidates("flash_attention_2", device)[name]
    )
    batch = layout.build_packed_layout(SAMPLES, layout.LENGTH_MULTIPLE)
    token_positions = torch.cat(batch.sequences).unique()
    torch.manual_seed(0)
    inputs = [torch.randn(batch.ids.numel(), heads, 64).bfloat16().float().requires_grad_() for heads in (6, 2, 2)]
    options = AttentionOptions(0.2, **options)

    def attend_on_gpu(*tensors):
        sinks = None if options.sinks is None else options.sinks.to(device)
        gpu_tensors = (tensor.to(device, torch.bfloat16) for tensor in tensors)
        return backend(batch, device)(*gpu_tensors, options._replace(sinks=sinks)).float().cpu()

    results = []
    for attend in (attend_on_gpu, partial(compute_dense_attention, batch, options=options)):
        output, gradients = compute_output_and_gradients(attend(*inputs)[token_positions], inputs)
        results.append([output, *gradients])
    return [((actual - expected).norm() / expected.norm()).item() for actual, expected in zip(*results, strict=True)]


@pytest.mark.parametrize(
    ("name", "case"),
    [
        *(("sdpa", case) for case in OPTIONS),
        *(("torch's varlen attention", case) for case in ("plain", "window")),
        *(("flash_attention_2", case) for case in ("plain", "window", "softcap")),
        *(pytest.param("flex attention", case, marks=needs_real_gpu) for case in ("softcap", "sinks")),
    ],
)
def test_kernel_matches_dense_attention(name, case):
    assert max(ranks.run(ranks.get_default_world_size(), compute_relative_errors, name, OPTIONS[case])) < 0.02
