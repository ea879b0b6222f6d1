"""Helpers that start new ranks for each measurement, and measure their memory."""

from __future__ import annotations

import ctypes
import gc
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from dscompat.data.formats.rows import Row
from tests import ranks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ranks.TIMEOUT = 3600


def run_on_new_ranks(function: Callable[..., Any], *args: Any, cell: str | None = None, **kwargs: Any) -> Any:
    try:
        return ranks.run(ranks.get_default_world_size(), function, *args, cell=cell, **kwargs)
    finally:
        ranks.close_all()


@contextmanager
def release_freed_memory(enabled: bool) -> Iterator[None]:
    """Make ranks started in this context release freed blocks, which glibc would keep as resident memory.

    It slows allocation, which torch's huge pages partly offset.
    """
    with mock.patch.dict(
        os.environ, {"MALLOC_MMAP_THRESHOLD_": str(2**16), "THP_MEM_ALLOC_ENABLE": "1"} if enabled else {}
    ):
        yield


def get_memory_mib(field: str = "VmHWM") -> float:
    """Return this process's GPU memory, or else its resident memory, in MiB: the peak, or for `VmRSS` the current."""
    import torch

    if torch.cuda.is_initialized():
        return (torch.cuda.max_memory_allocated() if field == "VmHWM" else torch.cuda.memory_allocated()) / 2**20
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def reset_peak_memory() -> float:
    """Reset the peak memory counter, and return the current usage in MiB."""
    import torch

    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return get_memory_mib("VmRSS")


def reduce_over_ranks(combine: Callable[[list[Any]], Any], value: Any) -> Any:
    from dscompat._support import collectives

    return combine(collectives.all_gather_values(value))


def load_rows(path: Path, min_length: int, max_length: int, count: int) -> list[dict[str, Any]]:
    """Return in TRL's format the first `count` rows whose longest sequence has `min_length` to `max_length` tokens."""
    from transformers import AutoTokenizer

    from dscompat.data.tokenization.encoder import Encoder

    encoder, rows = Encoder(AutoTokenizer.from_pretrained(MODEL)), []
    for row in map(Row, json.loads(path.read_bytes())):
        parts = row.get_pair() if row.is_pair else row.get_prompt_and_answer()
        if min_length <= encoder.encode_sample(*parts).length <= max_length:
            names = ("prompt", "chosen", "rejected") if row.is_pair else ("prompt", "completion", "label")
            rows.append(dict(zip(names, parts if row.is_pair else (*parts, row.get_label()), strict=True)))
    if len(rows) < count:
        raise SystemExit(
            f"{path} has only {len(rows)} rows of {min_length} to {max_length} tokens, and {count} are needed."
        )
    return rows[:count]


def add_step_hooks(trainer: Any, *, before: Callable[[], Any] = lambda: None, after: Callable[[], Any]) -> None:
    step = trainer._train_step
    trainer._train_step = lambda: (before(), step(), after())
