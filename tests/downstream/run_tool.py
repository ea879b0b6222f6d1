"""Run recipes with LLaMA-Factory or ms-swift in one process, and write the input ids of each recipe's model."""

import json
import sys
import types
from importlib.machinery import ModuleSpec
from pathlib import Path

import torch


def stub_torchaudio():
    """Stub torchaudio: LLaMA-Factory imports it for every model, and no build is compatible with CPU-only torch."""
    sys.modules.setdefault("torchaudio", types.ModuleType("torchaudio")).__spec__ = ModuleSpec("torchaudio", None)


def run_llamafactory(recipe):
    stub_torchaudio()
    from llamafactory.train.tuner import run_exp

    run_exp(recipe)


def run_swift(recipe):
    from swift.pipelines import rlhf_main, sft_main

    arguments = []
    for key, value in recipe.items():
        arguments += [f"--{key}", *map(str, value if isinstance(value, list) else [value])]
    (rlhf_main if "rlhf_type" in recipe else sft_main)(arguments)


if __name__ == "__main__":
    run_recipe = {"llamafactory": run_llamafactory, "swift": run_swift}[sys.argv[1]]
    input_ids = []

    def record_input_ids(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            input_ids.extend(inputs[0].tolist())

    torch.nn.modules.module.register_module_forward_pre_hook(record_input_ids)
    for path in map(Path, sys.argv[2:]):
        input_ids.clear()
        run_recipe(json.loads(path.read_text()))
        path.with_suffix(".tokens").write_text(json.dumps(input_ids))
