"""Run `dscompat export` in this process, and load its output with transformers and PEFT."""

import contextlib
import hashlib
import io
import json
import logging
import sys
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file

from dscompat.cli.main import main

SAMPLES = Path(__file__).parents[1] / "samples"
# The second row is padded, as a classifier finds the last token by the padding's id.
TOKENS = torch.tensor([[3, 7, 12, 20, 9, 1, 4, 15], [3, 30, 8, 1, 4, 22, 0, 0]])
CUSTOM_MODEL_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class CustomConfig(LlamaConfig):
    model_type = "custom"

class CustomForCausalLM(LlamaForCausalLM):
    config_class = CustomConfig
"""


def run_command(*arguments):
    output = io.StringIO()
    log_handler = logging.StreamHandler(output)
    logging.getLogger("dscompat").addHandler(log_handler)
    original_argv, sys.argv = sys.argv, ["dscompat", "export", *map(str, arguments)]
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            return main(), output.getvalue()
    finally:
        sys.argv = original_argv
        logging.getLogger("dscompat").removeHandler(log_handler)


def run_export(*arguments):
    status, output = run_command(*arguments)
    assert status == 0, output
    return output


def get_export_error(source, output_directory, *flags):
    """Assert that the export fails with exactly one error and leaves no files, and return the error line."""
    paths_before = sorted(Path(output_directory).parent.rglob("*"))
    status, output = run_command(source, output_directory, *flags)
    assert status == 1, output
    assert output.count("dscompat: error:") == 1, output
    assert sorted(Path(output_directory).parent.rglob("*")) == paths_before
    return output.strip().splitlines()[-1]


def rewrite_manifest(checkpoint, mutate):
    """Apply `mutate` to the manifest of `checkpoint`, and update its checksum."""
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    del manifest["sha256"]
    mutate(manifest)
    manifest["sha256"] = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def add_custom_code(directory):
    """Convert a saved Llama into a model that loads only with `trust_remote_code`."""
    (directory / "custom.py").write_text(CUSTOM_MODEL_CODE)
    classes = {"AutoConfig": "custom.CustomConfig", "AutoModelForCausalLM": "custom.CustomForCausalLM"}
    edit_json(directory / "config.json", model_type="custom", auto_map=classes)
    return directory


def load_model(directory, classifier=False):
    auto_class = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM
    adapter_config_path = Path(directory, "adapter_config.json")
    if adapter_config_path.is_file():
        base = json.loads(adapter_config_path.read_text())["base_model_name_or_path"]
        model = auto_class.from_pretrained(base, dtype=torch.float32, **({"num_labels": 1} if classifier else {}))
        return peft.PeftModel.from_pretrained(model, str(directory)).eval()
    model, loading_info = auto_class.from_pretrained(directory, dtype=torch.float32, output_loading_info=True)
    assert not any(loading_info.values()), loading_info
    return model.eval()


def compute_logits(model):
    with torch.no_grad():
        return model(input_ids=TOKENS, attention_mask=TOKENS != 0).logits


def assert_same_logits(model, expected):
    torch.testing.assert_close(compute_logits(model), compute_logits(expected), atol=2e-5, rtol=1e-4)


def read_tensors(directory):
    return {name: tensor for path in Path(directory).glob("*.safetensors") for name, tensor in load_file(path).items()}


def assert_same_tensors(directory, expected):
    assert read_tensors(directory)
    torch.testing.assert_close(read_tensors(directory), read_tensors(expected), atol=0, rtol=0)


def save_random_adapter(base, directory, **settings):
    """Save an adapter with PEFT alone. Its weights are perturbed, so that it changes the output of `base`."""
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 8, "target_modules": "all-linear", **settings})
    model = peft.get_peft_model(load_model(base), config)
    with torch.no_grad():
        for param in model.parameters():
            if param.requires_grad:
                param.add_(torch.randn_like(param) * 0.1)
    model.save_pretrained(directory)
    return directory
