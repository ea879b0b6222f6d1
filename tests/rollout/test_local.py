"""Test the local generator's sampling against transformers."""

import pytest
import torch

from tests import ranks
from tests.trainers import runs


def assert_greedy_rollouts_match_transformers(path, directory, **settings):
    import transformers

    from dscompat.rollout import local
    from dscompat.rollout.generator import Request

    trainer = runs.build_trainer("grpo", path, directory, top_k=1, max_completion_length=12, **settings)
    prompts = [[3, *range(6, 6 + length), 4] for length in (1, 9, 9, 20, 4, 2, 15)]
    model, original_prefill_tokens = transformers.AutoModelForCausalLM.from_pretrained(path), local._PREFILL_TOKENS
    local._PREFILL_TOKENS = 8
    try:
        completions = runs.get_generator(trainer).generate(
            [Request(prompt, (0, index), 12) for index, prompt in enumerate(prompts)]
        )
    finally:
        local._PREFILL_TOKENS = original_prefill_tokens
    for prompt, completion in zip(prompts, completions, strict=True):
        ids = torch.tensor([prompt])
        expected = model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=12, **settings
        )
        assert completion.ids == expected[0, len(prompt) :].tolist()
        logps = (
            model(expected).logits[0, len(prompt) - 1 : -1].log_softmax(1).gather(1, expected[0, len(prompt) :, None])
        )
        assert completion.logps == pytest.approx(logps.view(-1).tolist(), abs=1e-5)


@pytest.mark.ranks
@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.5}], ids=["plain", "penalised"])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_greedy_rollouts_match_transformers_generate(model_type, settings, models, tmp_path):
    ranks.run(2, assert_greedy_rollouts_match_transformers, models(model_type), tmp_path, **settings)


def test_sampling_matches_transformers_warpers():
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    from dscompat.rollout.sampling import sample_next_tokens
    from dscompat.trainers import GRPOConfig

    logits = expected = torch.randn(1, 12, generator=torch.Generator().manual_seed(0))
    for warper in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(8), TopPLogitsWarper(0.8)):
        expected = warper(None, expected)
    args = GRPOConfig(temperature=0.7, top_k=8, top_p=0.8)
    sampled_ids = sample_next_tokens(logits.expand(4000, -1), torch.arange(4000) / 4000, None, args)
    torch.testing.assert_close(sampled_ids.bincount(minlength=12) / 4000, expected[0].softmax(-1), atol=1e-3, rtol=0)
