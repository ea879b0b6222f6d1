"""Train with a real vLLM, and compare its log-probs with those of transformers."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from importlib.util import find_spec
from pathlib import Path

import peft
import pytest
import torch

from tests import ranks, tiny
from tests.trainers import attempts, plain, runs

needs_vllm = pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed")
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}
CACHE_BYTES = 2**25
# vLLM's attention needs head_dim >= 32.
SIZES = {"hidden_size": 64, "head_dim": 32, "intermediate_size": 64, "max_position_embeddings": 256}
COLOCATED = {
    "use_vllm": True,
    "vllm_enforce_eager": True,
    "vllm_engine_kwargs": {"kv_cache_memory_bytes": CACHE_BYTES},
}
# Each step saves the model, and changes it enough that stale weights are detectable.
TRAINING_SETTINGS = {
    "max_steps": 4,
    "save_only_model": True,
    "lr_scheduler_type": "constant",
    "learning_rate": 0.1,
}


@contextlib.contextmanager
def run_server(model, log_path, *flags):
    """Start an unmodified `vllm serve`, and yield its URL and process."""
    port = ranks.find_free_port()
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--dtype", "float32", "--enforce-eager", "--kv-cache-memory-bytes", str(CACHE_BYTES), *flags]
    environment = {**os.environ, **ENVIRONMENT, "PYTHONPATH": str(Path(__file__).parents[2])}
    environment |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    url = f"http://127.0.0.1:{port}"
    with open(log_path, "w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + 400
        while not _is_reachable(f"{url}/health"):
            assert process.poll() is None and time.monotonic() < deadline, Path(log_path).read_text()[-3000:]
            time.sleep(1)
        yield url, process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _is_reachable(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False


def build_nccl_flags():
    extension = "tests.rollout.gloo_for_nccl.Extension"
    return ["--weight-transfer-config", json.dumps({"backend": "nccl"}), "--worker-extension-cls", extension]


def train_and_record(method, model, directory, prepare=None, **settings):
    """Train on this rank, and return the attempt and all ranks' (request, reply) pairs.

    `prepare` is called with the trainer before training.
    """
    from tests.rollout import gloo_for_nccl

    os.environ.update(ENVIRONMENT)
    if "vllm_server_base_url" in settings:
        gloo_for_nccl.install()
    exchanges = []

    def record_training(trainer):
        generator = runs.get_generator(trainer)
        generate = generator.generate

        def generate_and_record(requests):
            replies = generate(requests)
            exchanges.extend(zip(requests, replies, strict=True))
            return replies

        generator.generate = generate_and_record
        if prepare is not None:
            prepare(trainer)
        trainer.train()

    inputs = {"eval_dataset": None, **settings.pop("trainer_kwargs", {})}
    attempt = attempts.attempt_on_current_rank(
        method, model, directory, record_training, trainer_kwargs=inputs, **TRAINING_SETTINGS | settings
    )
    return attempt, [pair for rank_exchanges in runs.gather_from_ranks(exchanges) for pair in rank_exchanges]


def skip_later_syncs(trainer):
    generator = runs.get_generator(trainer)
    update_weights = generator.update_weights

    def update_to_version_zero(version):
        update_weights(0)

    generator.update_weights = update_to_version_zero


def train_on_ranks(*args, size=2, cell=None, **settings):
    return ranks.run(size, train_and_record, *args, cell=cell, **settings)


def _load_model(directory):
    """Load an adapter with PEFT, because transformers would drop DoRA's magnitude vectors."""
    if Path(directory, "adapter_config.json").exists():
        return peft.AutoPeftModelForCausalLM.from_pretrained(directory).eval()
    return plain.load_model(directory)


def compute_max_logp_difference(exchanges, models_by_version, temperature=1.0):
    """Return the largest difference between vLLM's log-probs and those of the model of the same policy version."""
    differences = [0.0]
    for version, directory in models_by_version.items():
        model = _load_model(directory)
        pairs = [(request, reply) for request, reply in exchanges if reply.policy_version == version]
        assert pairs
        for request, reply in pairs:
            assert max(reply.ids) < tiny.VOCABULARY_SIZE
            episode = plain.Episode(request.prompt, reply.ids, list(range(len(reply.ids))))
            with torch.no_grad():
                differences.append(
                    (plain.compute_logps(model, episode, temperature) - torch.tensor(reply.logps)).abs().max().item()
                )
    return max(differences)


def assert_in_sync(outcome, model, directory, temperature=1.0, updates_per_step=1):
    attempt, exchanges = outcome
    assert attempt.error is None
    checkpoints = {step * updates_per_step: Path(directory, f"checkpoint-{step}") for step in (1, 2, 3)}
    assert compute_max_logp_difference(exchanges, {0: model, **checkpoints}, temperature) < 2e-4
    assert compute_max_logp_difference(exchanges, {3 * updates_per_step: model}, temperature) > 2e-2, (
        "the weights changed too little to detect a missed sync"
    )
