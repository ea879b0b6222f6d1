"""Test the handling of vLLM's limits and of its changes to process state. These tests need no vLLM."""

import pytest
import torch
import transformers

from dscompat.config.methods import GRPOConfig
from dscompat.data.tokenization.stop_tokens import StopSequences
from dscompat.rollout.generator import Request
from dscompat.rollout.stopping import StopCriteria
from dscompat.rollout.vllm.isolation import EngineStream, preserve_torch_settings
from dscompat.rollout.vllm.sampling import VllmSampling
from tests import ranks
from tests.trainers import plain


@pytest.mark.parametrize(
    "stops", [StopSequences((), ("aa", "bb", "cc", "dd", "yz")), StopSequences((*range(-200, 0), 31))]
)
def test_stop_sequence_beyond_vllm_limit_truncates_completion(stops, models):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models())
    sampling = VllmSampling(GRPOConfig(), StopCriteria(stops, plain.load_model(models()), tokenizer), range(0))
    parameters = sampling.build_parameters(Request(prompt=[3], max_tokens=9, seed=(0,)), 100)
    assert len(parameters["stop"]) <= 4 and len(parameters["stop_token_ids"]) <= 128
    ids = tokenizer.encode("xyzw", add_special_tokens=False)
    generation = sampling.build_generation(ids, [-1.0] * 4, "length", 0)
    assert (tokenizer.decode(generation.ids), generation.finish_reason) == ("xyz", "stop")


def read_torch_settings():
    precision, has_cudnn = torch.get_float32_matmul_precision(), torch.backends.cuda.cudnn_sdp_enabled()
    return precision, has_cudnn, torch.get_num_threads(), torch.get_rng_state().tolist()


def test_preserve_torch_settings_restores_settings():
    torch.set_float32_matmul_precision("high")
    expected = read_torch_settings()
    with preserve_torch_settings(torch.device("cpu")):
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.enable_cudnn_sdp(False)
        torch.set_num_threads(torch.get_num_threads() + 1)
        torch.manual_seed(99)
    actual = read_torch_settings()
    torch.set_float32_matmul_precision("highest")
    assert actual == expected


def compute_across_stream_switch():
    trainer_stream, tensor = torch.cuda.current_stream(), torch.ones(5, device="cuda")
    with EngineStream(tensor.device).activate():
        tensor.mul_(2)
        new_stream = torch.cuda.Stream()  # as vLLM's `current_stream` does on its first call
        new_stream.wait_stream(torch.cuda.current_stream())
        torch.cuda.set_stream(new_stream)
        tensor.add_(1)
    return torch.cuda.current_stream() == trainer_stream, (tensor * 2).tolist()


@pytest.mark.gpu
def test_engine_stream_restores_and_synchronizes_trainer_stream():
    assert ranks.run(ranks.get_default_world_size(), compute_across_stream_switch) == (True, [6] * 5)
