"""Test that a vLLM engine colocated with each rank samples from the latest weights."""

import gc
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from dscompat.shims.release import TESTED_VERSIONS
from tests import forked, ranks, tiny
from tests.rollout import with_vllm
from tests.rollout.with_vllm import COLOCATED, SIZES, assert_in_sync
from tests.tiers import mark_slow
from tests.trainers import attempts, plain, runs

pytestmark = with_vllm.needs_vllm
LOGP_DIFFERENCE = "sampling/sampling_logp_difference/mean"
NEWEST_OF_EACH_MINOR = list({version.minor: str(version) for version in sorted(TESTED_VERSIONS)}.values())


def train_colocated(method, model, directory, **settings):
    return with_vllm.train_on_ranks(method, model, directory, **COLOCATED | settings)


@pytest.fixture
def model(models):
    return models(**SIZES)


@pytest.fixture
def fresh_ranks():
    """Restart the ranks, because vLLM keeps its first engine's process groups for the lifetime of a process."""
    ranks.close_all()
    # On a CPU, killed ranks leave files that would block the next tensor-parallel engine.
    shared_memory = Path("/dev/shm")
    existing_files = set(shared_memory.glob("-tp:*-cpushm_*"))
    yield
    ranks.close_all()
    for file in set(shared_memory.glob("-tp:*-cpushm_*")) - existing_files:
        file.unlink()


@pytest.mark.ranks
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("method", ["grpo", "ppo", "gkd"])
def test_weights_sync_for_method_and_zero_stage(method, stage, model, models, tmp_path):
    settings = {"deepspeed": runs.make_zero_config(stage), "temperature": 0.8}
    if method == "gkd":
        settings |= {"trainer_kwargs": {"teacher_model": models(seed=1, **SIZES)}, "lmbda": 0.9}
    outcome = train_colocated(method, model, tmp_path, **settings)
    assert_in_sync(outcome, model, tmp_path, 0.8, updates_per_step=2 if method == "ppo" else 1)
    differences = outcome[0].result.get_column(LOGP_DIFFERENCE)
    assert len(differences) == 4 and max(differences) < 1e-3


@pytest.mark.ranks
@pytest.mark.parametrize("release", [*NEWEST_OF_EACH_MINOR[:1], *mark_slow(NEWEST_OF_EACH_MINOR[1:])])
def test_weights_sync_on_deepspeed_minor_release(release, model, tmp_path):
    for stage in range(4):
        directory = tmp_path / str(stage)
        settings = {"deepspeed": runs.make_zero_config(stage), "offload_model": True, "offload_optimizer": True}
        assert_in_sync(train_colocated("grpo", model, directory, cell=release, **settings), model, directory)
    ranks.close(2, release)


@pytest.mark.ranks
def test_weights_sync_with_offloaded_bf16_student_and_teacher(model, models, tmp_path):
    settings = {"deepspeed": "zero3_offload", "teacher_deepspeed": "zero3_offload", "offload_teacher_model": True}
    settings |= {
        "bf16": True,
        "lmbda": 1,
        "sleep_level": 0,
        "trainer_kwargs": {"teacher_model": models(seed=1, **SIZES)},
    }
    attempt, exchanges = train_colocated("gkd", model, tmp_path, **attempts.ADAM | settings)
    assert max(attempt.result.get_column(LOGP_DIFFERENCE)) < 0.03
    assert with_vllm.compute_max_logp_difference(exchanges, {3: model}) > 0.5, (
        "the weights changed too little to detect a missed sync"
    )


@pytest.mark.ranks
def test_reward_increases_and_weights_stay_in_sync(model, tmp_path):
    settings = attempts.ADAM | {"learning_rate": 0.003, "max_steps": 40, "save_strategy": "no", "beta": 0}
    attempt, _ = train_colocated("grpo", model, tmp_path, **settings)
    rewards = attempt.result.get_column("reward")
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.3
    assert max(attempt.result.get_column(LOGP_DIFFERENCE)) < 1e-3


@pytest.mark.ranks
def test_skipped_weight_sync_stops_training(model, tmp_path):
    attempt, _ = train_colocated("grpo", model, tmp_path, prepare=with_vllm.skip_later_syncs)
    assert "does not hold the policy's weights" in attempt.error
    assert "saved step 1" in attempt.error


ADAPTERS = {
    "as an adapter": ({"use_rslora": True, "rank_pattern": {"v_proj": 4}}, {"vllm_enable_lora": True}),
    "merged": ({"target_modules": ["q_proj", "v_proj"]}, {"vllm_enable_lora": False, "learning_rate": 0.5}),
    "dora": ({"use_dora": True}, {}),
    "embedding and head": ({"target_modules": ["embed_tokens", "up_proj"], "modules_to_save": ["lm_head"]}, {}),
    "dropped in sleep": ({}, {"sleep_level": 2, "move_model_batches": 3}),
}


@pytest.mark.ranks
@pytest.mark.parametrize("case", ADAPTERS)
def test_adapters_stay_in_sync(case, model, tmp_path):
    adapter, settings = ADAPTERS[case]
    outcome = train_colocated("grpo", model, tmp_path, adapter=adapter, deepspeed=runs.make_zero_config(3), **settings)
    assert_in_sync(outcome, model, tmp_path)


def repack_experts_on_cpu(trainer):
    """Repack the experts after each update, because vLLM does not restore the layout of its CPU kernel."""
    generator = runs.get_generator(trainer)
    update_weights = generator.update_weights

    def repack(model):
        for layer in model.modules():
            if hasattr(layer, "w13_weight") and layer.w13_weight.is_cpu:
                layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)

    def update_and_repack(version):
        update_weights(version)
        runs.get_vllm_engine(trainer).apply_model(repack)

    generator.update_weights = update_and_repack


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("qwen2", SIZES | {"hidden_size": 128, "tie_word_embeddings": True}),
        ("qwen3_moe", SIZES | {"moe_intermediate_size": 32}),
        ("gpt2", {"n_embd": 128}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_architectures_stay_in_sync(model_type, sizes, models, tmp_path, fresh_ranks):
    model = models(model_type, **sizes)
    for directory, adapter in ((tmp_path / "full", None), (tmp_path / "lora", {})):
        outcome = train_colocated(
            "grpo", model, directory, adapter=adapter, deepspeed=runs.make_zero_config(3), prepare=repack_experts_on_cpu
        )
        assert_in_sync(outcome, model, directory)


@pytest.mark.ranks
def test_tensor_parallelism_stays_in_sync(model, tmp_path, fresh_ranks):
    outcome = train_colocated(
        "grpo",
        model,
        tmp_path,
        vllm_tensor_parallel_size=2,
        deepspeed=runs.make_zero_config(3),
        prepare=assert_weights_are_sharded,
    )
    assert_in_sync(outcome, model, tmp_path)


def assert_weights_are_sharded(trainer):
    (shape,) = runs.get_vllm_engine(trainer).apply_model(lambda model: model.model.layers[0].mlp.down_proj.weight.shape)
    assert shape == (64, 32)


@pytest.mark.ranks
def test_sampling_applies_top_k_and_stop_words_and_excludes_padding_ids(models, tmp_path):
    model = models(**SIZES, vocab_size=60)
    settings = {"top_k": 5, "temperature": 0.7, "stop_words": ["b", "<user>"], "max_completion_length": 20}
    outcome = train_colocated("grpo", model, tmp_path, **settings)
    assert_in_sync(outcome, model, tmp_path)
    assert max(outcome[0].result.get_column(LOGP_DIFFERENCE)) < 1e-3

    stops = {1, *plain.load_encoder(model)("b<user>")}
    initial_model = plain.load_model(model)
    assert {reply.finish_reason for _, reply in outcome[1]} == {"stop", "length"}
    for request, reply in outcome[1]:
        assert stops.isdisjoint(reply.ids[:-1])
        assert (reply.finish_reason == "stop") == (reply.ids[-1] in stops)
        if reply.policy_version == 0:
            logits = plain.compute_logits(
                initial_model, plain.Episode(request.prompt, reply.ids, list(range(len(reply.ids))))
            )
            top_ids = logits[:, : tiny.VOCABULARY_SIZE].topk(5).indices
            assert (top_ids == torch.tensor(reply.ids)[:, None]).any(1).all()


def start_two_engines(model, directory):
    """Return the model path of each engine, which is part of the key of vLLM's compile cache."""
    paths = []
    for name in ("first", "second"):
        os.environ.update(with_vllm.ENVIRONMENT)
        trainer = runs.build_trainer("grpo", model, directory / name, **COLOCATED)
        paths.append(runs.get_vllm_engine(trainer).llm_engine.model_config.model)
    return paths


@pytest.mark.ranks
def test_engine_model_path_is_stable_across_runs(model, tmp_path):
    first, second = ranks.run(2, start_two_engines, model, tmp_path)
    assert first == second


@pytest.mark.ranks
def test_single_process_trains_without_launcher(model, tmp_path):
    ranks.close_all()
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows("grpo"))
    settings = {"model": model, "dataset": rows, "reward": f"{tiny.__file__}:share_of_early_letters", "max_steps": 2}
    settings |= {"output_dir": tmp_path / "run", "max_completion_length": 6, "logging_steps": 1, **COLOCATED}
    command = [sys.executable, "-m", "dscompat", "train", "grpo", *forked.build_flags(**settings)]
    result = subprocess.run(
        command, env=os.environ | with_vllm.ENVIRONMENT, capture_output=True, text=True, timeout=400
    )
    assert result.returncode == 0, result.stderr
    assert [entry[LOGP_DIFFERENCE] < 1e-3 for entry in forked.read_metrics(tmp_path / "run") if "loss" in entry] == [
        True
    ] * 2


def use_direct_reload(updates, trainer):
    """Raise for an omitted weight, as vLLM does by default from 0.35. Append each update's names to `updates`."""
    llm = runs.get_vllm_engine(trainer)
    collective_rpc = llm.collective_rpc

    def check_update(method, kwargs):
        weights = dict(kwargs["weights_iterator"])
        updates.append(weights.keys())
        assert weights.keys() == updates[0]
        return collective_rpc(method, kwargs={"weights_iterator": iter(weights.items())})

    llm.collective_rpc = check_update


def run_with_reload_mode(*args, **settings):
    updates = []
    with mock.patch("vllm.envs.VLLM_RELOAD_MODE", "auto", create=True):
        outcome = with_vllm.train_and_record(*args, prepare=partial(use_direct_reload, updates), **COLOCATED | settings)
    assert len(updates) > 1
    return outcome


@pytest.mark.ranks
def test_update_contains_all_weights_in_direct_reload_mode(model, tmp_path):
    adapter, settings = ADAPTERS["merged"]
    outcome = ranks.run(2, run_with_reload_mode, "grpo", model, tmp_path, adapter=adapter, **settings)
    assert_in_sync(outcome, model, tmp_path)


def install_memory_checks(trainer):
    """Assert that vLLM is awake, and that parameters and optimizer state are offloaded, while it generates."""
    generator = runs.get_generator(trainer)
    generate = generator.generate
    engine = runs.get_engine(trainer)

    def check_and_generate(requests):
        assert not runs.get_vllm_engine(trainer).llm_engine.is_sleeping()
        assert not any(param.untyped_storage().nbytes() for param in engine.module.parameters())
        moments = [state["exp_avg"] for state in engine.native.basic_optimizer.state.values()]
        assert moments or engine.global_step == 0
        assert not any(moment.untyped_storage().nbytes() for moment in moments)
        return generate(requests)

    generator.generate = check_and_generate
    assert runs.get_vllm_engine(trainer).llm_engine.is_sleeping()


@pytest.mark.ranks
@pytest.mark.parametrize("stage", [2, 3])
def test_sleep_and_offloading_free_memory_without_changing_results(stage, model, tmp_path):
    common = attempts.ADAM | {"deepspeed": runs.make_zero_config(stage)}
    baseline, _ = train_colocated("grpo", model, tmp_path / "baseline", **common)
    offloading = {"offload_model": True, "offload_optimizer": True, "vllm_enable_sleep_mode": True}
    offloaded, exchanges = train_colocated(
        "grpo", model, tmp_path / "offloaded", prepare=install_memory_checks, **common | offloading
    )
    assert exchanges  # the requests pass through the memory checks
    runs.assert_same_result(baseline.result, offloaded.result)


@pytest.mark.ranks
def test_resumed_run_matches_uninterrupted_run(model, tmp_path):
    common = {"save_only_model": False, "deepspeed": runs.make_zero_config(3)}
    uninterrupted, _ = train_colocated("grpo", model, tmp_path / "uninterrupted", **common)
    resumed, _ = train_colocated(
        "grpo",
        model,
        tmp_path / "resumed",
        resume_from_checkpoint=str(tmp_path / "uninterrupted/checkpoint-2"),
        **common,
    )
    torch.testing.assert_close(resumed.result.weights, uninterrupted.result.weights, atol=1e-5, rtol=0)


def train_after_engine_collection(model, directory):
    for name in ("first", "second"):
        attempt, _ = with_vllm.train_and_record("grpo", model, directory / name, max_steps=1, **COLOCATED)
        gc.collect()
    return attempt


@pytest.mark.ranks
def test_engine_garbage_collection_keeps_process_group(model, tmp_path):
    assert ranks.run(2, train_after_engine_collection, model, tmp_path).result.get_column("grad_norm")[0] > 0


@pytest.mark.ranks
def test_prompts_may_exceed_engine_batch_capacity(model, tmp_path):
    inputs = {"train_dataset": [{"prompt": letter * 230} for letter in tiny.LETTERS[:26]]}
    settings = {"gradient_accumulation_steps": 7, "max_steps": 1, "vllm_enable_prefix_caching": False}
    attempt, _ = train_colocated("grpo", model, tmp_path, trainer_kwargs=inputs, **settings)
    assert attempt.error is None
    assert attempt.result.get_column(LOGP_DIFFERENCE)[0] < 1e-3


def check_engine_settings(trainer):
    config = runs.get_vllm_engine(trainer).llm_engine.vllm_config
    assert config.cache_config.gpu_memory_utilization == 0.2
    assert not config.cache_config.enable_prefix_caching
    assert config.scheduler_config.max_num_seqs == 2
    assert config.model_config.model_impl == "vllm"
    assert config.model_config.enforce_eager


@pytest.mark.ranks
def test_settings_are_passed_to_engine(model, tmp_path):
    settings = {"vllm_mode": "colocate", "vllm_gpu_memory_utilization": 0.2, "vllm_max_num_seqs": 2}
    settings |= {"vllm_enforce_eager": True}
    settings |= {"vllm_enable_prefix_caching": False, "vllm_model_impl": "vllm", "vllm_max_model_length": 17}
    attempt, exchanges = train_colocated("grpo", model, tmp_path, prepare=check_engine_settings, **settings)
    assert "vllm_max_model_length is 17" in attempt.log_text
    assert max(len(request.prompt) + len(reply.ids) for request, reply in exchanges) == 17


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vllm_tensor_parallel_size": 3}, "must divide the 2 ranks"),
        ({"vllm_max_model_length": 8}, "Raise vllm_max_model_length"),
        ({"vllm_engine_kwargs": {"dtype": "half"}}, "which dscompat sets itself"),
        ({"vllm_engine_kwargs": {"no_such": 1}}, "vLLM could not start"),
        ({"vllm_enable_lora": True}, "trains no adapter"),
    ],
)
def test_invalid_settings_are_rejected(settings, message, model, tmp_path):
    attempt, _ = train_colocated("grpo", model, tmp_path, **settings)
    assert message in attempt.error
