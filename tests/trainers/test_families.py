"""Test a sample of the model family sweep, and the requirements of specific architectures."""

import json
import shutil
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests import families, ranks, tiny
from tests.export import exporting
from tests.family_sweep import RESULTS
from tests.tiers import mark_slow
from tests.trainers import attempts, family_check, plain, runs

SLOWEST_FAMILIES = ("glm5_next", "deepseek_v4", "mistral_large4", "qwen4_moe")  # 8 to 19 s each
SAMPLED_FAMILIES = [
    *(case for case in families.NEWEST if case[0] not in SLOWEST_FAMILIES),
    *mark_slow([*(case for case in families.NEWEST if case[0] in SLOWEST_FAMILIES), *families.UNUSUAL]),
]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")

    def get_directory(name, modality="text"):
        return str(root / name) if (root / name).exists() else families.save_model(root / name, name, modality)

    return get_directory


@pytest.mark.ranks
@pytest.mark.parametrize(("name", "modality", "is_packed"), SAMPLED_FAMILIES)
def test_family_matches_plain_pytorch(name, modality, is_packed, family, tmp_path):
    verdict, padding_reason, _ = family_check.check_family(family(name, modality), tmp_path)
    assert (verdict, padding_reason is None) == ("right", is_packed), padding_reason


def read_sweep(device):
    return json.loads(RESULTS[device].read_text())["families"]


def test_published_sweeps_pack_same_families():
    on_cpu, on_gpu = (
        {name for name, result in read_sweep(device).items() if result["verdict"] == "right" and not result["why"]}
        for device in ("cpu", "gpu")
    )
    assert on_cpu == on_gpu


@pytest.mark.parametrize("device", RESULTS)
def test_published_sweep_has_no_wrong_family_and_90_percent_right(device):
    verdicts = [result["verdict"] for result in read_sweep(device).values()]
    assert "wrong" not in verdicts
    assert verdicts.count("right") >= 0.9 * (len(verdicts) - verdicts.count("not built"))


@pytest.mark.ranks
def test_model_that_is_noncausal_without_padding_is_rejected(family, tmp_path):
    assert "attend to later tokens" in ranks.run(
        2, runs.get_training_error, "sft", family("paligemma", "image-text"), tmp_path
    )


@pytest.mark.ranks
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"], ids=["window and soft caps", "sinks and router loss"])
def test_sequence_parallelism_with_flash_attention_matches_padded_run(name, family, tmp_path):
    common = {"max_steps": 1, "trainer_kwargs": {"eval_dataset": None}, "micro_batch_size": 3}
    padded = attempts.complete_training("dpo", family(name), tmp_path / "a", padding_free=False, **common)
    common |= {"sequence_parallel_size": 2, "model_init_kwargs": {"attn_implementation": "flash_attention_2"}}
    sequence_parallel = attempts.complete_training("dpo", family(name), tmp_path / "b", **common)
    assert "padded" not in sequence_parallel.log_text
    runs.assert_same_result(padded.result, sequence_parallel.result)


@pytest.mark.ranks
def test_hybrid_model_rejects_sequence_parallelism(family, tmp_path):
    message = ranks.run(2, runs.get_training_error, "sft", family("falcon_h1"), tmp_path, sequence_parallel_size=2)
    assert "'sequence_parallel_size' must be 1 for the policy: it also mixes tokens outside" in message


def measure_max_logit_rows(model, directory):
    rows = [row | {"completion": tiny.make_messages("assistant", "ab" * 200)} for row in tiny.make_rows("sft", 6)]
    trainer_kwargs = {"train_dataset": rows, "eval_dataset": None}
    trainer = runs.build_trainer(
        "sft", model, directory, max_steps=1, micro_batch_size=3, trainer_kwargs=trainer_kwargs
    )
    head = trainer.model.get_output_embeddings()
    row_counts = []
    head.forward = lambda hidden: row_counts.append(hidden.shape[:-1].numel()) or torch.nn.Linear.forward(head, hidden)
    trainer.train()
    return max(row_counts)


@pytest.mark.ranks
def test_padded_model_computes_logits_in_chunks(family, tmp_path):
    assert ranks.run(2, measure_max_logit_rows, family("falcon_h1"), tmp_path) == 1024


@pytest.mark.ranks
def test_router_loss_scales_with_coefficient(family, tmp_path):
    common = {"max_steps": 1, "trainer_kwargs": {"eval_dataset": None}}
    default_coefficient = transformers.AutoConfig.from_pretrained(family("granitemoe")).router_aux_loss_coef
    results = [
        ranks.run(
            2,
            runs.train,
            "sft",
            family("granitemoe"),
            tmp_path / str(coefficient),
            router_aux_loss_coef=coefficient,
            **common,
        )
        for coefficient in (None, 0.5, 0)
    ]
    default_loss, high_loss, base_loss = (result.get_column("loss")[0] for result in results)
    assert high_loss - base_loss > 0.5
    assert default_loss - base_loss == pytest.approx((high_loss - base_loss) * default_coefficient / 0.5, abs=1e-5)


@pytest.mark.ranks
@pytest.mark.parametrize(("stage", "cell"), [(3, None), *mark_slow([(2, None), (2, "0.14.5"), (3, "0.14.5")])])
def test_deepseek_router_stays_fp32_in_bf16_run(stage, cell, family, tmp_path):
    model = family("deepseek_v3")
    settings = {
        "bf16": True,
        "deepspeed": runs.make_zero_config(stage),
        "learning_rate": 1e-3,
        "max_steps": 1,
        "cell": cell,
    }
    attempts.complete_training("sft", model, tmp_path / "run", trainer_kwargs={"eval_dataset": None}, **settings)
    exporting.run_export(tmp_path / "run/checkpoint-1", tmp_path / "exported")
    initial, saved, exported = (
        load_file(Path(directory, "model.safetensors"))
        for directory in (model, tmp_path / "run", tmp_path / "exported")
    )
    torch.testing.assert_close(saved, exported, atol=0, rtol=0)
    router, bias = (f"model.layers.1.mlp.gate.{name}" for name in ("weight", "e_score_correction_bias"))
    assert {name for name, tensor in saved.items() if tensor.dtype == torch.float32} == {router, bias}
    rounding = (initial[router].bfloat16() - initial[router]).norm()
    assert 0 < (saved[router] - initial[router]).norm() < rounding / 10


@pytest.mark.ranks
@pytest.mark.parametrize("loader", ["AutoModelForCausalLM", "AutoModelForImageTextToText"])
def test_adapter_of_either_model_class_trains_and_reloads(loader, family, tmp_path):
    model = family("qwen3_5", "image-text")
    load = getattr(transformers, loader).from_pretrained
    peft_model = peft.get_peft_model(
        load(model), runs.make_lora_config(target_modules=["up_proj"], init_lora_weights=False)
    )
    peft_model.save_pretrained(tmp_path / "peft")
    outcome = attempts.complete_training(
        "sft",
        (model, str(tmp_path / "peft")),
        tmp_path / "run",
        max_steps=1,
        trainer_kwargs={"train_dataset": tiny.make_rows("sft", 6)},
    )
    episodes = plain.encode_episodes(model, tiny.make_rows("sft", 6))
    assert outcome.result.get_column("loss") == pytest.approx(
        [plain.compute_sft_loss(peft_model, episodes).item()], abs=1e-5
    )

    reloaded = peft.PeftModel.from_pretrained(load(model), tmp_path / "run")
    assert f"transformers.{loader}" in exporting.run_export(tmp_path / "run", tmp_path / "merged", "--merge")
    assert outcome.result.get_column("loss")[0] > plain.compute_sft_loss(reloaded, episodes).item()
    torch.testing.assert_close(
        load(tmp_path / "merged")(exporting.TOKENS).logits, reloaded(exporting.TOKENS).logits, atol=1e-4, rtol=0
    )


@pytest.mark.ranks
def test_run_that_loaded_only_language_model_resumes(family, tmp_path):
    """Check compatibility with earlier releases, which loaded every model as its causal class."""
    model = family("qwen3_5", "image-text")
    common = {"max_steps": 2, "trainer_kwargs": {"eval_dataset": None}}
    uninterrupted = attempts.complete_training(
        "dpo", model, tmp_path, model_init_kwargs={"architectures": ["Qwen3_5ForCausalLM"]}, **common
    )
    shutil.rmtree(tmp_path / "checkpoint-2")
    resumed = attempts.complete_training("dpo", model, tmp_path, resume_from_checkpoint=True, **common)
    assert "without its vision tower" in resumed.log_text
    torch.testing.assert_close(resumed.result.weights, uninterrupted.result.weights)


@pytest.mark.ranks
def test_run_that_trained_vision_tower_on_text_resumes(family, tmp_path):
    """Check compatibility with earlier releases, which froze no part of a model."""
    model = family("llava", "image-text")
    common = {"max_steps": 2, "trainer_kwargs": {"eval_dataset": None}, "adapter": {}}
    uninterrupted = ranks.run(2, train_without_freezing, "sft", model, tmp_path, **common)
    assert any("vision_tower" in name for name in uninterrupted.result.weights)
    shutil.rmtree(tmp_path / "checkpoint-2")
    resumed = attempts.complete_training("sft", model, tmp_path, resume_from_checkpoint=True, **common)
    torch.testing.assert_close(resumed.result.weights, uninterrupted.result.weights)


def train_without_freezing(*args, **settings):
    with mock.patch("dscompat.models.tuning.multimodal_components.list_frozen_names", return_value=[]):
        return attempts.attempt_on_current_rank(*args, **settings)


CUSTOM_MODEL_CODE = """
import torch
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

class PlainConfig(PretrainedConfig):
    model_type = "plain"
    vocab_size, hidden_size = 64, 8

class PlainForCausalLM(PreTrainedModel):
    config_class = PlainConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = torch.nn.Embedding(64, 8)
        self.layers = torch.nn.ModuleList(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()) for _ in "ab")
        self.lm_head = torch.nn.Linear(8, 64)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, labels=None):
        hidden = self.embed_tokens(input_ids)
        for layer in self.layers:
            hidden = hidden + layer(hidden).cumsum(1)
        return CausalLMOutput(logits=self.lm_head(hidden))
"""


@pytest.mark.ranks
def test_custom_code_model_supports_gradient_checkpointing(tmp_path):
    directory = tmp_path / "model"
    tiny.save_tokenizer(directory)
    (directory / "plain.py").write_text(CUSTOM_MODEL_CODE)
    classes = {"AutoConfig": "plain.PlainConfig", "AutoModelForCausalLM": "plain.PlainForCausalLM"}
    (directory / "config.json").write_text(json.dumps({"model_type": "plain", "auto_map": classes}))
    config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=True)
    transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True).save_pretrained(directory)
    common = {"model_init_kwargs": {"trust_remote_code": True}, "max_steps": 1}
    baseline = ranks.run(2, runs.train, "sft", str(directory), tmp_path / "a", deepspeed="zero0", **common)
    runs.assert_same_result(
        baseline, ranks.run(2, runs.train, "sft", str(directory), tmp_path / "b", gradient_checkpointing=True, **common)
    )
