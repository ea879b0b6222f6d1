"""Count what determines GPU utilization: prefetched weights, and host synchronizations per micro-batch."""

import threading
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from dscompat.distributed import context
from dscompat.models.attention import layout
from tests import forked, ranks, tiny
from tests.counting import HostSyncCounter, count_prefetches
from tests.tiers import mark_slow
from tests.trainers import runs
from tests.trainers.attempts import attempt_training

pytestmark = pytest.mark.ranks

# Llama's widths divided by 32 and 64, with the resulting divisor of the parameter count and of ZeRO-3's limits.
_WIDTHS = {"hidden_size": 128, "intermediate_size": 448}
SCALED_LLAMAS = {
    "8B": ({**_WIDTHS, "num_hidden_layers": 32, "vocab_size": 4008, "num_key_value_heads": 1, "head_dim": 32}, 32**2),
    "70B": (
        {**_WIDTHS, "num_hidden_layers": 80, "vocab_size": 2004, "num_key_value_heads": 1, "head_dim": 16},
        64**2,
    ),
}
TRANSFORMERS_BUCKET_SIZE = int(0.9 * 128**2)  # transformers' value for "auto"; an explicit size is not overridden


def measure_prefetch_fraction(method, model, output_directory, **settings):
    trainer = runs.build_trainer(
        method, model, output_directory, micro_batch_size=3, gradient_checkpointing=True, **settings
    )
    for _ in range(2):  # ZeRO-3 records its traces in these steps
        runs.run_step(trainer)
    with count_prefetches() as counts:
        runs.run_step(trainer)
    assert counts["gathered"] > runs.get_engine(trainer).num_parameters()
    return 1 - counts["on_demand"] / counts["gathered"]


@pytest.mark.parametrize(
    ("size", "method", "adapter", "bucket"),
    [
        ("8B, cut", "dpo", None, "auto"),
        ("70B, cut", "kto", {"r": 1}, "auto"),
        ("8B, cut", "sft", None, TRANSFORMERS_BUCKET_SIZE),
        *mark_slow(
            [
                (size, *case)
                for size in ("8B", "70B")
                for case in (
                    ("dpo", None, "auto"),
                    ("kto", {"r": 1}, "auto"),
                    ("sft", None, "auto"),
                    ("sft", None, TRANSFORMERS_BUCKET_SIZE),
                )
            ]
        ),
    ],
)
def test_zero3_prefetches_weights_of_scaled_llama(size, method, adapter, bucket, models, tmp_path):
    sizes, scale = SCALED_LLAMAS[size.removesuffix(", cut")]
    sizes = sizes | ({"num_hidden_layers": 8} if size.endswith("cut") else {})
    model = models(**sizes, num_attention_heads=128 // sizes["head_dim"])
    limits = dict.fromkeys(("stage3_max_live_parameters", "stage3_max_reuse_distance"), 10**9 // scale)
    auto_settings = dict.fromkeys(("reduce_bucket_size", "stage3_param_persistence_threshold"), "auto")
    settings = {
        "adapter": adapter,
        "deepspeed": runs.make_zero_config(3, stage3_prefetch_bucket_size=bucket, **limits, **auto_settings),
    }
    trainer_kwargs = {"train_dataset": tiny.make_rows(method, 24)}
    prefetch_fraction = ranks.run(
        2, measure_prefetch_fraction, method, model, tmp_path, trainer_kwargs=trainer_kwargs, **settings
    )
    print(f"{prefetch_fraction:.1%} prefetched")
    assert prefetch_fraction >= 0.95 if bucket == "auto" else prefetch_fraction < 0.6


def count_host_waits_in_step(method, model, output_directory, **settings):
    trainer = runs.build_trainer(method, model, output_directory, **settings)
    runs.run_step(trainer)
    buffers = [buffer for runner in runs.get_runners(trainer) for buffer in runner.wrapper.buffers()]
    with HostSyncCounter(buffers).count_syncs() as counts:
        runs.run_step(trainer)
    # Sequence parallelism exchanges activations on the device, for which the host does not wait.
    ignored_prefixes = ("deepspeed.", "dscompat.models.attention.ulysses.forward: all")
    return Counter(
        {call_site: count for call_site, count in counts.items() if not call_site.startswith(ignored_prefixes)}
    )


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        *((method, {}) for method in runs.METHODS),
        ("dpo", {"adapter": {}, "sequence_parallel_size": 2}),
        ("sft", {"deepspeed": runs.make_zero_config(2)}),
    ],
)
def test_host_wait_count_is_independent_of_micro_batch_count(method, settings, models, tmp_path):
    trainer_kwargs = runs.get_auxiliary_models(method, models) | {"train_dataset": tiny.make_rows(method, 12)}
    if method == "ppo":
        trainer_kwargs["reward_funcs"] = models(classifier=True)
    settings = settings | ({"max_completion_length": 1} if method not in runs.OFFLINE_METHODS else {})
    large_batch_waits, small_batch_waits = (
        ranks.run(
            2,
            count_host_waits_in_step,
            method,
            models(),
            tmp_path,
            trainer_kwargs=trainer_kwargs,
            micro_batch_size=batch_size,
            **settings,
        )
        for batch_size in (3, 1)
    )
    assert any(call_site.endswith("add_totals: tolist") for call_site in large_batch_waits), (
        "HostWaits missed the read of the metrics"
    )
    assert any(call_site.endswith("checked_barrier: allgather_") for call_site in large_batch_waits)
    assert small_batch_waits == large_batch_waits


def record_collation_threads(model, output_directory):
    trainer = runs.build_trainer("sft", model, output_directory)
    is_main_thread = []
    build_packed_layout = layout.build_packed_layout

    def record_thread(*args):
        is_main_thread.append(threading.current_thread() is threading.main_thread())
        return build_packed_layout(*args)

    with mock.patch.object(layout, "build_packed_layout", record_thread):
        runs.run_step(trainer)
    return is_main_thread


def test_micro_batches_after_first_are_collated_in_background(models, tmp_path):
    assert ranks.run(2, record_collation_threads, models(), tmp_path) == [True, False, False]


def train_with_extra_forward(deviating_ranks, trainer):
    def run_extra_forward(_):
        if trainer.state.global_step == 1 and dist.get_rank() in deviating_ranks:
            with torch.no_grad():
                runs.get_components(trainer).policy.forward([runs.get_train_dataset(trainer)[0]])

    runs.add_micro_batch_hook(trainer, run_extra_forward)
    trainer.train()


def test_extra_forward_on_all_ranks_does_not_change_result(models, tmp_path):
    settings = {"deepspeed": runs.make_zero_config(3), "micro_batch_size": 1, "save_strategy": "no"}
    expected = attempt_training("sft", models(), tmp_path / "usual", **settings).result
    outcome = attempt_training(
        "sft", models(), tmp_path / "other", partial(train_with_extra_forward, (0, 1)), **settings
    )
    runs.assert_same_result(expected, outcome.result)


def patch_extra_loss_on_rank_1():
    """Make rank 1 compute the fourth DPO loss twice. Pass this as `prepare` to a forked command."""
    from dscompat.trainers.algorithms.dpo import DPO

    context.DIVERGENCE_TIMEOUT_SECONDS = 2
    compute_loss = DPO.compute_loss
    calls = []

    def compute_loss_twice_on_rank_1(self, samples):
        calls.append(None)
        if len(calls) == 4 and dist.get_rank() == 1:
            compute_loss(self, samples)
        return compute_loss(self, samples)

    DPO.compute_loss = compute_loss_twice_on_rank_1


def test_divergence_within_micro_batch_reports_rank_and_location(models, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows("dpo"))
    settings = {"method": "dpo", "model": models(), "dataset": rows, "output_dir": tmp_path / "out", "nproc": 2}
    settings |= {"deepspeed": "zero3", "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    message = forked.train_expecting_error(**settings, prepare=patch_extra_loss_on_rank_1)
    assert "diverged: rank 1 is at a forward of the policy (step 2, micro-batch 2)" in message


@pytest.mark.parametrize("adapter", [None, {"r": 4}], ids=["full", "lora"])
def test_logged_tflops_match_torch_flop_counter(adapter, models, tmp_path):
    import peft
    import transformers
    from torch.utils.flop_counter import FlopCounterMode

    model_directory = models(hidden_size=128, intermediate_size=256, head_dim=32, vocab_size=500)
    ids = [[7 + (row + position) % 20 for position in range(40)] for row in range(runs.ROWS_PER_UPDATE)]
    rows = [{"input_ids": row_ids, "labels": [-100, *row_ids[1:]]} for row_ids in ids]
    trainer_kwargs = {"train_dataset": rows, "eval_dataset": None}
    (entry,) = ranks.run(
        2, runs.train, "sft", model_directory, tmp_path, trainer_kwargs=trainer_kwargs, adapter=adapter, max_steps=1
    ).history

    model = transformers.AutoModelForCausalLM.from_pretrained(model_directory, attn_implementation="eager")
    model = model if adapter is None else peft.get_peft_model(model, runs.make_lora_config(**adapter))
    with FlopCounterMode(display=False) as counter:
        model(torch.tensor(ids), labels=torch.tensor(ids)).loss.backward()
    # Eager attention also computes the masked half, and with LoRA the first layer's input needs no gradient.
    assert 2 * entry["tflops"] * 1e12 * entry["step_time"] == pytest.approx(counter.get_total_flops(), rel=0.06)
    assert 0 < entry["mfu"] < 1
    assert 0.1 < entry["peak_memory_gib"] < 20
    assert entry["tokens_per_second"] == pytest.approx(6 * 40 / entry["step_time"])
