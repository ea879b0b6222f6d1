"""Measure a rank's memory for a model and adapter in 16, 8 and 4 bits: `python -m benchmarks.quantized_memory`."""

import gc
import tempfile
from typing import Any

from tests import ranks, tiny

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUANTIZATION_CONFIGS = {
    "bf16": None,
    "8 bits": {"load_in_8bit": True},
    "4 bits": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
}


def measure_tensor_mib(output_directory: str, stage: int, quantization: dict[str, Any] | None) -> float:
    """Return the size of all live tensors after the trainer is built, counting each storage once."""
    import torch

    from tests.trainers import runs

    def count_tensor_bytes() -> int:
        gc.collect()
        tensors = [
            tensor for tensor in gc.get_objects() if issubclass(type(tensor), torch.Tensor) and not tensor.is_meta
        ]
        return sum(
            {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values()
        )

    settings = {
        "bf16": True,
        "deepspeed": runs.make_zero_config(stage),
        "keep_weights_resident": False,
        "adapter": {"r": 8},
    }
    settings |= {"model_init_kwargs": {"quantization_config": quantization}}
    trainer = runs.build_trainer(
        "sft", MODEL, output_directory, trainer_kwargs={"train_dataset": tiny.make_rows("sft")}, **settings
    )
    tensor_size = count_tensor_bytes()
    del trainer
    return tensor_size / 2**20


if __name__ == "__main__":
    from benchmarks import quantized_memory

    ranks.TIMEOUT = 900
    for name, quantization in QUANTIZATION_CONFIGS.items():
        for stage in (2, 3):
            with tempfile.TemporaryDirectory() as output:
                tensor_size = ranks.run(
                    ranks.get_default_world_size(), quantized_memory.measure_tensor_mib, output, stage, quantization
                )
            print(f"{name}, stage {stage}: {tensor_size:.0f} MiB per rank", flush=True)
    ranks.close_all()
