"""Test that dscompat loads each tool's adapter of an image-text model, and that the tool loads dscompat's.

`tox -e llamafactory-today,swift-today` installs the tools.
"""

from importlib.util import find_spec

import pytest
import torch

from tests import families, ranks, tiny
from tests.downstream.run_tool import stub_torchaudio
from tests.trainers import plain, runs


def load_with_llamafactory(model, adapter=None):
    stub_torchaudio()
    from llamafactory.hparams import FinetuningArguments, ModelArguments
    from llamafactory.model import load_model
    from transformers import AutoTokenizer

    arguments = ModelArguments(model_name_or_path=model, adapter_name_or_path=adapter)
    arguments.compute_dtype = torch.float32
    return load_model(AutoTokenizer.from_pretrained(model), arguments, FinetuningArguments(), is_trainable=True)


def load_with_swift(model, adapter=None):
    from swift.model import get_model_info_meta
    from swift.tuners import LoraConfig, Swift
    from swift.utils import get_multimodal_target_regex
    from transformers import AutoModelForImageTextToText

    # ms-swift's loader would build Qwen's video processor, which needs torchvision.
    loaded = AutoModelForImageTextToText.from_pretrained(model)
    loaded.model_info, loaded.model_meta = get_model_info_meta(model, model_type="qwen3_5", use_hf=True)
    loaded.model_dir = model
    if adapter:
        return Swift.from_pretrained(loaded, adapter)
    return Swift.prepare_model(
        loaded, LoraConfig(task_type="CAUSAL_LM", target_modules=get_multimodal_target_regex(loaded))
    )


@pytest.mark.ranks
@pytest.mark.parametrize(("package", "load"), [("llamafactory", load_with_llamafactory), ("swift", load_with_swift)])
def test_adapter_round_trip_preserves_loss(package, load, tmp_path):
    if not find_spec(package):
        pytest.skip(f"needs tox -e {package}-today")
    model = families.save_model(tmp_path / "model", "qwen3_5", "image-text")
    rows = tiny.make_rows("sft", 6)
    episodes = plain.encode_episodes(model, rows)
    tool_model = load(model).eval()
    untrained_loss = plain.compute_sft_loss(tool_model, episodes).item()
    for name, param in tool_model.named_parameters():
        if "lora_B" in name:
            param.data.normal_(std=0.1)
    tool_model.save_pretrained(tmp_path / "tool_adapter")

    inputs = {"train_dataset": rows, "eval_dataset": rows}
    result = ranks.run(
        2,
        runs.train,
        "sft",
        (model, str(tmp_path / "tool_adapter")),
        tmp_path / "continued",
        trainer_kwargs=inputs,
        max_steps=1,
    )
    assert result.get_column("loss") == pytest.approx([plain.compute_sft_loss(tool_model, episodes).item()], abs=1e-5)
    assert result.get_column("loss") != pytest.approx([untrained_loss], abs=1e-3)

    result = ranks.run(
        2,
        runs.train,
        "sft",
        model,
        tmp_path / "dscompat_adapter",
        trainer_kwargs=inputs,
        adapter={},
        save=True,
        learning_rate=1,
    )
    reloaded_loss = plain.compute_sft_loss(load(model, str(tmp_path / "dscompat_adapter")).eval(), episodes).item()
    assert result.get_column("eval_loss") == pytest.approx([reloaded_loss], abs=1e-5)
    assert reloaded_loss != pytest.approx(untrained_loss, abs=1e-3)
