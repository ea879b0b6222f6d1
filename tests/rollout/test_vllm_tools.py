"""Test training with tools through a real vLLM against plain PyTorch on the sampled tokens."""

import contextlib
import os

import pytest

from tests import ranks
from tests.rollout import test_tool_training, tool_model, with_vllm
from tests.trainers import runs

pytestmark = with_vllm.needs_vllm


def train(*args, **settings):
    os.environ.update(with_vllm.ENVIRONMENT)
    return test_tool_training.train(*args, **settings)


@pytest.mark.ranks
@pytest.mark.parametrize("mode", ["colocate", "server"])
def test_training_with_tools_matches_plain_pytorch(mode, tmp_path):
    model, reference = (tool_model.save_model(tmp_path / str(seed), seed, head_dim=32) for seed in (0, 1))
    settings = test_tool_training.SETTINGS["grpo"] | {"max_tool_calling_iterations": 2, "max_steps": 1}
    settings |= {"deepspeed": runs.make_zero_config(3), "micro_batch_size": 3, "gradient_accumulation_steps": 3}
    with contextlib.ExitStack() as stack:
        if mode == "server":
            url, _ = stack.enter_context(with_vllm.run_server(model, tmp_path / "log"))
            settings |= {"use_vllm": True, "vllm_server_base_url": url}
        else:
            settings |= with_vllm.COLOCATED
        result, exchanges = ranks.run(2, train, "grpo", model, tmp_path / "out", reference, **settings)

    runs.assert_equals_oracle(test_tool_training.compute_oracle("grpo", model, reference, exchanges), result)
    assert result.get_column("sampling/sampling_logp_difference/max")[0] < 1e-3
