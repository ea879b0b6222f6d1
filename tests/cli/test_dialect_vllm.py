"""Test the command-line keys for vLLM."""

import pytest

from dscompat.config import deepspeed
from dscompat.config.vllm import get_server_url, uses_server
from tests.cli.resolution import FACTORY, SWIFT, TRL, resolve_command

COLOCATE_FLAGS = (
    "--use_vllm true --vllm_mode colocate --vllm_gpu_memory_utilization 0.2 --vllm_tensor_parallel_size 8 "
    "--vllm_max_model_len 32768 --offload_model false --sleep_level 0"
)
GRPO = f"{TRL} grpo --reward r"


@pytest.mark.parametrize("method", ["gkd --teacher_model t", "grpo --reward r", "ppo --reward r"])
def test_swift_vllm_flags_resolve_without_warning(method, caplog):
    settings = vars(
        deepspeed.reconcile_deepspeed_config(resolve_command(f"{SWIFT} {method} {COLOCATE_FLAGS}")[1], 8)[0]
    )
    expected = {"use_vllm": True, "vllm_mode": "colocate", "vllm_gpu_memory_utilization": 0.2, "sleep_level": 0}
    expected |= {"vllm_tensor_parallel_size": 8, "vllm_max_model_length": 32768, "offload_model": False}
    assert {name: settings[name] for name in expected} == expected
    assert "vllm" not in caplog.text.lower()


@pytest.mark.parametrize(
    ("line", "url"),
    [
        (f"{GRPO} --use_vllm --vllm_mode server", "http://127.0.0.1:8000"),
        (f"{GRPO} --use_vllm --vllm_server_base_url http://127.0.0.1:9000/v1/", "http://127.0.0.1:9000"),
        (f"{GRPO} --use_vllm --vllm_server_host ::1 --vllm_server_port 9000", "http://[::1]:9000"),
        (f"{SWIFT} grpo --reward r --use_vllm true --vllm_server_host localhost", "http://localhost:8000"),
    ],
)
def test_server_flags_resolve_to_url(line, url):
    _, args = resolve_command(line)
    assert uses_server(args)
    assert get_server_url(args) == url


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        (f"{GRPO} --vllm_tensor_parallel_size 2", "'use_vllm' is false"),
        (f"{GRPO} --use_vllm --vllm_mode server --vllm_enable_sleep_mode", "'vllm_mode' is server"),
        (f"{GRPO} --use_vllm --vllm_mode colocate --vllm_server_port 9000", "'vllm_mode' is colocate"),
        (f"{SWIFT} dpo {COLOCATE_FLAGS}", "use_vllm"),
        (f"{TRL} sft --use_vllm --vllm_server_timeout 5", "use_vllm"),
        (f"{FACTORY} dpo --use_vllm true", "use_vllm"),
    ],
)
def test_ineffective_vllm_key_logs_warning(line, warning, caplog):
    deepspeed.reconcile_deepspeed_config(resolve_command(line)[1], 1)
    assert warning in caplog.text
