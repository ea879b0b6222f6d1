"""Test the fallback to the local generator when vLLM is not installed."""

from importlib.util import find_spec

import pytest

from tests.trainers import runs
from tests.trainers.attempts import complete_training


@pytest.mark.ranks
@pytest.mark.skipif(find_spec("vllm") is not None, reason="vLLM is installed")
def test_missing_package_falls_back_to_local_generator_with_warning(models, tmp_path):
    common = {"max_steps": 1, "save_strategy": "no", "trainer_kwargs": {"eval_dataset": None}}
    fallback = complete_training(
        "grpo", models(), tmp_path / "fallback", use_vllm=True, vllm_tensor_parallel_size=8, **common
    )
    assert fallback.log_text.count("vLLM is not installed") == 1
    runs.assert_same_result(
        complete_training("grpo", models(), tmp_path / "baseline", **common).result, fallback.result, tolerance=0
    )
