"""Hardware utilization metrics of a step: TFLOP/s, MFU and peak memory."""

from __future__ import annotations

import re
import timeit
from functools import cache, partial

import torch

from dscompat._support.precision import DTYPES
from dscompat.distributed.context import DistributedContext
from dscompat.distributed.memory import get_peak_memory_bytes
from dscompat.distributed.metrics import MetricAccumulator
from dscompat.models.runner.model_runner import ModelRunner

# The vendor's dense 16-bit matmul TFLOP/s, by a pattern in the GPU's name. The first match applies.
_PEAK_TFLOPS_BY_GPU = {
    "H100 NVL": 835,
    "H[18]00 PCIe": 756,
    "H100|H800|H200(?! NVL)": 989,
    "B200": 2250,
    "A100|A800": 312,
    "L40S": 362,
    "MI300X": 1307,
}
_MIN_MATMUL_SECONDS = 5e-4  # below this, kernel launch overhead dominates, so a larger matrix is used


def _run_matmul(matrix: torch.Tensor) -> float:
    """Multiply `matrix` by its transpose, and read one element to synchronize with the device."""
    return float((matrix @ matrix.T)[0, 0])


@cache
def _get_peak_flops(device: torch.device, precision: str) -> float:
    """Return the rated FLOP/s of `device`, or else the best measurement of several large matrix multiplications."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" and precision != "fp32" else ""
    if rated_tflops := next(
        (peak for pattern, peak in _PEAK_TFLOPS_BY_GPU.items() if re.search(rf"\bG?({pattern})\b", name)), None
    ):
        return rated_tflops * 1e12
    for size in (256, 1024, 4096):
        matrix = torch.ones(size, size, dtype=DTYPES[precision], device=device)
        seconds = min(timeit.repeat(partial(_run_matmul, matrix), number=1, repeat=5))
        if seconds > _MIN_MATMUL_SECONDS:
            break
    return 2 * size**3 / seconds


class ThroughputMeter:
    """Measures the hardware utilization of all models of a run. Call its methods on all ranks."""

    def __init__(self, runners: list[ModelRunner], context: DistributedContext, precision: str) -> None:
        self._runners = runners
        self._context = context
        self._peak_flops = _get_peak_flops(context.device, precision)

    def begin_step(self) -> None:
        """Reset the FLOP count of each model."""
        for runner in self._runners:
            runner.flops = 0.0

    def record_metrics(self, metrics: MetricAccumulator, seconds: float) -> None:
        """Add tflops, mfu and peak_memory_gib to `metrics`, for a step that took `seconds`."""
        context = self._context
        local_usage = (
            sum(runner.flops for runner in self._runners),
            self._peak_flops,
            get_peak_memory_bytes(context.device),
        )
        flops, peak_flops, memory_bytes = zip(*context.all_gather("the hardware utilization", local_usage), strict=True)
        metrics.add("tflops", sum(flops) / context.world_size / 1e12, seconds)
        metrics.add("mfu", sum(flops) / sum(peak_flops), seconds)
        metrics.add("peak_memory_gib", max(memory_bytes) / 2**30)
