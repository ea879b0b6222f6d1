"""Test the trainers on two GPU ranks. On the simulated GPU, a race between streams also fails a test."""

import warnings
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

import dscompat
from dscompat.models.attention import backend_selection, sdpa
from tests import devices, ranks, tiny, vision
from tests.export import exporting
from tests.rollout import with_vllm
from tests.tiers import mark_slow
from tests.trainers import attempts, runs
from tests.trainers.test_invariance import NO_REUSE

pytestmark = pytest.mark.gpu
needs_real_gpu = pytest.mark.gpu(real=True)
PACKAGE_DIRECTORY = Path(dscompat.__file__).parent
WORLD_SIZE = ranks.get_default_world_size()
KERNEL_SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64}  # as the fused kernels need
PLAIN = {"deepspeed": runs.make_zero_config(0), "padding_free": False}
SHARDED = {"deepspeed": runs.make_zero_config(3, **NO_REUSE), "micro_batch_size": 3, "gradient_checkpointing": True}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
ONE_LARGE_STEP = {"max_steps": 1, "learning_rate": 5.0}  # the update must exceed the rounding of bf16 weights
VARLEN, FLEX = "torch's varlen attention", "flex attention"


def require_package(package):
    return pytest.mark.skipif(find_spec(package) is None, reason=f"{package} is not installed")


def train_on_gpu(*args, kernel=None, is_packed=True, **settings):
    """Train with the attention `kernel` and no fallback. The default is sdpa, which needs no compilation."""
    candidates = backend_selection.list_candidates(
        kernel if kernel and "flash" in kernel else None, torch.device("cuda")
    )
    with mock.patch.object(
        backend_selection, "list_candidates", lambda *_: {kernel: candidates[kernel]} if kernel else {}
    ):
        trainer = runs.build_trainer(*args, **settings)
    assert runs.get_engine(trainer).device.type == "cuda"
    expected = (
        candidates.get(kernel, sdpa.build_portable_kernel) if is_packed and settings.get("padding_free", True) else None
    )
    assert runs.get_backend(trainer) is expected
    initial_weights = runs.gather_weights(trainer)
    trainer.train()
    trainer.save_model()
    return runs.collect_result(trainer, initial_weights)


@pytest.fixture
def train(models, tmp_path):
    def run(method, directory, model=None, extra_inputs=None, **settings):
        inputs = runs.get_auxiliary_models(method, models) | (extra_inputs or {})
        return ranks.run(
            WORLD_SIZE, train_on_gpu, method, model or models(), tmp_path / directory, trainer_kwargs=inputs, **settings
        )

    return run


@pytest.mark.parametrize("method", runs.METHODS)
def test_sharded_packed_training_matches_plain_training(train, method):
    adapter = {} if method in ("dpo", "ppo", "gkd") else None
    runs.assert_same_result(
        train(method, "plain", adapter=adapter, **PLAIN), train(method, "fast", adapter=adapter, **SHARDED)
    )


def describe_default_run(method, model, directory, **settings):
    trainer = runs.build_trainer(method, model, directory, bf16=None, **settings)
    trainer.train()
    dtypes = {param.dtype for param in trainer.model.parameters()}
    is_varlen = runs.get_backend(trainer) is backend_selection.list_candidates(None, torch.device("cuda"))[VARLEN]
    return dtypes, is_varlen, runs.collect_result(trainer)


@pytest.mark.parametrize("method", ["dpo", "grpo", *mark_slow(["sft", "rm", "kto", "ppo", "gkd"])])
def test_default_is_bf16_with_fused_kernel(method, models, tmp_path):
    inputs = {"eval_dataset": None} | ({"teacher_model": models(seed=1, **KERNEL_SIZES)} if method == "gkd" else {})
    settings = {"trainer_kwargs": inputs, "max_steps": 1, "micro_batch_size": 3}
    dtypes, is_varlen, result = ranks.run(
        WORLD_SIZE, describe_default_run, method, models(**KERNEL_SIZES), tmp_path, **settings
    )
    assert (dtypes, is_varlen) == ({torch.bfloat16}, True)
    assert 0 < result.get_column("grad_norm")[0] < torch.inf


def test_fp32_run_resumes_in_fp32_when_precision_is_unset(train, models, tmp_path):
    """Cover checkpoints of earlier releases, which defaulted to fp32 on a GPU too."""
    settings = {"save_strategy": "steps", "save_steps": 2}
    uninterrupted = train("sft", "uninterrupted", **settings)
    settings |= {"resume_from_checkpoint": str(tmp_path / "uninterrupted/checkpoint-2"), "bf16": None}
    torch.testing.assert_close(train("sft", "resumed", **settings).weights, uninterrupted.weights)


def train_without_network(model, directory, is_preloaded):
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        policy = transformers.AutoModelForCausalLM.from_pretrained(model) if is_preloaded else model
        trainer = runs.build_trainer("dpo", policy, directory, adapter={}, max_steps=1, bf16=True)
        trainer.train()
    return runs.collect_result(trainer)


@pytest.mark.parametrize("is_preloaded", [False, True])
def test_zero3_trains_offline(is_preloaded, models, tmp_path):
    assert (
        ranks.run(WORLD_SIZE, train_without_network, models(**KERNEL_SIZES), tmp_path, is_preloaded).get_column(
            "grad_norm"
        )[0]
        > 0
    )


@pytest.mark.parametrize(
    "kernel",
    [
        VARLEN,
        pytest.param("flash_attention_2", marks=require_package("flash_attn")),
        pytest.param(FLEX, marks=needs_real_gpu),
    ],
)
def test_fused_kernel_update_matches_eager_attention(train, kernel, models):
    common = {"model": models("mistral", sliding_window=8, **KERNEL_SIZES), **ONE_LARGE_STEP}
    plain = train("dpo", "plain", **common, **PLAIN, model_init_kwargs={"attn_implementation": "eager"})
    runs.assert_same_update(plain, train("dpo", "fused", **common, **SHARDED, bf16=True, kernel=kernel), 0.1)


def list_synchronizations(method, model, directory, **settings):
    """Return the source locations outside DeepSpeed at which the host waits for the device in one step."""
    trainer = runs.build_trainer(method, model, directory, bf16=True, **settings)
    runs.run_step(trainer)
    if simulator := devices.get_simulator():
        devices.assert_no_stream_errors()
        runs.run_step(trainer)
        locations = [location for event_type, _, location in simulator.events.elements() if event_type == "sync"]
        return sorted(
            location for location in locations if next(PACKAGE_DIRECTORY.glob(f"**/{location.split(':')[0]}"), None)
        )
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            runs.run_step(trainer)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    waits = [warning for warning in caught if "synchronizing" in str(warning.message)]
    return sorted(f"{wait.filename}:{wait.lineno}" for wait in waits if "/deepspeed/" not in wait.filename)


@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_more_micro_batches_add_no_synchronization(method, models, tmp_path):
    large_batch_syncs, small_batch_syncs = (
        ranks.run(WORLD_SIZE, list_synchronizations, method, models(**KERNEL_SIZES), tmp_path, micro_batch_size=size)
        for size in (3, 1)
    )
    assert large_batch_syncs
    assert small_batch_syncs == large_batch_syncs


@pytest.mark.parametrize(("method", "precision"), [("dpo", "bf16"), ("ppo", "fp16")])
def test_half_precision_trains_and_resumes(train, method, precision, tmp_path):
    zero = runs.make_zero_config(3) | {"fp16": {"enabled": "auto", "initial_scale_power": 6}}
    settings = {"adapter": {}, precision: True, "deepspeed": zero, "save_strategy": "steps", "save_steps": 1}
    uninterrupted = train(method, "uninterrupted", **settings)
    resumed = train(method, "resumed", **settings, resume_from_checkpoint=tmp_path / "uninterrupted/checkpoint-1")
    assert not any(uninterrupted.get_column("skipped_updates"))
    uninterrupted.history = uninterrupted.history[1:]
    runs.assert_same_result(uninterrupted, resumed, tolerance=0.05)
    runs.assert_same_update(uninterrupted, resumed, tolerance=0.05)


LAYOUTS = {
    "zero1": {"deepspeed": runs.make_zero_config(1)},
    "zero2": {"deepspeed": runs.make_zero_config(2)},
    "zero2-overlap": {"deepspeed": runs.make_zero_config(2, overlap_comm=True)},
    "zero2-offload": {"deepspeed": runs.make_zero_config(2, offload_optimizer={"device": "cpu"})},
    "zero3": {"deepspeed": runs.make_zero_config(3)},
    "zero3-offload": {"deepspeed": runs.make_zero_config(3, **OFFLOAD)},
    "sequence-parallel": {"sequence_parallel_size": WORLD_SIZE},
}


@pytest.fixture(scope="module")
def plain_dpo(models, tmp_path_factory):
    return ranks.run(WORLD_SIZE, train_on_gpu, "dpo", models(), tmp_path_factory.mktemp("plain"), **PLAIN)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_parallel_layout_matches_plain_training(layout, train, plain_dpo):
    runs.assert_same_result(plain_dpo, train("dpo", layout, **LAYOUTS[layout]))


def test_gpu_training_matches_cpu_training(plain_dpo, models, tmp_path, monkeypatch):
    monkeypatch.setenv("DSCOMPAT_TEST_DEVICE", "cpu")
    runs.assert_same_result(ranks.run(WORLD_SIZE, runs.train, "dpo", models(), tmp_path, **PLAIN), plain_dpo)


def test_sequence_parallelism_supports_fused_kernel_with_odd_head_count(train, models):
    common = {"model": models(**KERNEL_SIZES, num_attention_heads=1, num_key_value_heads=1), **ONE_LARGE_STEP}
    split = train("kto", "split", **common, sequence_parallel_size=WORLD_SIZE, bf16=True, kernel=VARLEN)
    runs.assert_same_update(train("kto", "plain", **common, **PLAIN), split, 0.1)


def test_packing_equals_separate_rows(train):
    """One pack holds all rows, so each step trains on the same tokens."""
    common = {"extra_inputs": {"train_dataset": tiny.make_rows("sft", 6), "eval_dataset": None}, "max_length": 256}
    runs.assert_same_result(train("sft", "plain", **common, **PLAIN), train("sft", "packed", **common, packing=True))


@pytest.mark.parametrize("adapter", [None, {}], ids=["full", "lora"])
def test_exported_checkpoint_matches_saved_model(adapter, train, tmp_path):
    train("sft", "run", adapter=adapter, **SHARDED, bf16=True, save_strategy="steps", save_steps=3)
    exporting.run_export(tmp_path / "run/checkpoint-3", tmp_path / "exported")
    name = "model.safetensors" if adapter is None else "adapter_model.safetensors"
    exported, saved = (load_file(tmp_path / directory / name) for directory in ("exported", "run"))
    torch.testing.assert_close(exported, saved, atol=0, rtol=0)


@needs_real_gpu
@require_package("bitsandbytes")
@pytest.mark.parametrize(
    "quantization",
    [{"load_in_4bit": True}, {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"}, {"load_in_8bit": True}],
    ids=["4 bits", "4 bits stored as bf16", "8 bits"],
)
def test_qlora_under_zero3_matches_unsharded_training(train, quantization, models):
    quantized = {"quantization_config": quantization}
    common = {"model": models(**KERNEL_SIZES), "adapter": {}, "model_init_kwargs": quantized, "max_steps": 2}
    plain = train("sft", "plain", **common, **PLAIN)
    runs.assert_same_update(plain, train("sft", "sharded", **common, **SHARDED), 0.02)
    unquantized = train("sft", "unquantized", **common | {"model_init_kwargs": None}, **PLAIN)
    assert plain.get_column("loss") == pytest.approx(unquantized.get_column("loss"), rel=0.1)


@pytest.mark.parametrize("method", ["dpo", "grpo"])
def test_image_training_under_zero3_matches_unsharded_training(train, method, tmp_path):
    inputs = {"train_dataset": vision.make_rows(method), "eval_dataset": None}
    common = {
        "model": vision.save_model(tmp_path / "llava", "llava"),
        "extra_inputs": inputs,
        "max_steps": 1,
        "is_packed": False,
    }
    runs.assert_same_update(train(method, "plain", **common, **PLAIN), train(method, "fast", **common, **SHARDED), 0.02)


@needs_real_gpu
@require_package("liger_kernel")
def test_liger_update_matches_default_kernels(train, models, tmp_path):
    plain = train("sft", "plain", models(**KERNEL_SIZES), **SHARDED)
    settings = SHARDED | {"use_liger_kernel": True, "save_strategy": "no", "size": WORLD_SIZE}
    try:
        attempt = attempts.complete_training("sft", models(**KERNEL_SIZES), tmp_path / "liger", **settings)
    finally:
        ranks.close_all()  # Liger changes transformers' modules for the rest of a process
    assert "Liger" not in attempt.log_text
    runs.assert_same_update(plain, attempt.result, 0.02)


@needs_real_gpu
@pytest.mark.parametrize("case", ["dpo", "dpo-lora"])
def test_dry_run_memory_estimate_is_within_tolerance(case, tmp_path):
    from benchmarks import estimates

    estimated, measured = estimates.compare_estimates(case, tmp_path).memory
    assert estimated == pytest.approx(measured, rel=estimates.TOLERANCE)


@needs_real_gpu
@require_package("vllm")
def test_colocated_vllm_with_sleep_mode_samples_from_latest_weights(train, models):
    settings = {"use_vllm": True, "vllm_enable_sleep_mode": True, "vllm_gpu_memory_utilization": 0.1}
    result = train("grpo", "vllm", models(**with_vllm.SIZES), **with_vllm.COLOCATED | settings, learning_rate=0.1)
    assert min(result.get_column("grad_norm")) > 0
    assert max(result.get_column("sampling/sampling_logp_difference/mean")) < 0.02
