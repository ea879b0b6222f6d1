"""Test the optimizations by counting tokens, gathers and bytes. Timings are in benchmarks/."""

from unittest import mock

import pytest
import torch

from dscompat.rollout.generator import Request
from tests import ranks, tiny
from tests.counting import count_forward_tokens, count_gathers
from tests.trainers import runs
from tests.trainers.test_invariance import BASELINE_LAYOUT, NO_REUSE

pytestmark = pytest.mark.ranks

SHARED_TOKEN_COUNT = 4  # in two micro-batches of three, four rows share their first token with the previous row


def disable_length_rounding():
    """Disable the padding that rounds a packed row up to a multiple of 128, so that it is not counted."""
    return mock.patch("dscompat.models.attention.layout.LENGTH_MULTIPLE", 1)


def count_step_operations(method, model, directory, rows=None, **settings):
    trainer_kwargs = {"train_dataset": rows or tiny.make_rows(method, 6)}
    trainer = runs.build_trainer(
        method, model, directory, trainer_kwargs=trainer_kwargs, adapter={}, micro_batch_size=3, **settings
    )
    step_counts = []
    for _ in range(2):
        with count_gathers() as gathers, count_forward_tokens(trainer.model) as token_counts, disable_length_rounding():
            runs.run_step(trainer)
        token_count = sum(runs.gather_from_ranks(sum(token_counts)))
        step_counts.append({"tokens": token_count, "gathers": len(gathers), "bytes": sum(gathers)})
    engine = runs.get_engine(trainer)
    return step_counts, runs.get_train_dataset(trainer).stats.tokens, engine.num_parameters(trainable_only=True)


def test_dpo_packs_shares_prompt_and_caches_reference(models, tmp_path):
    (first, second), token_count, trainable_count = ranks.run(2, count_step_operations, "dpo", models(), tmp_path)
    rows = tiny.make_rows("dpo", 6)
    assert token_count == sum(len(turns[0]["content"]) + 1 for row in rows for turns in row.values()) + 2 * len(rows)
    assert (first["tokens"], second["tokens"]) == (
        2 * (token_count - SHARED_TOKEN_COUNT),
        token_count - SHARED_TOKEN_COUNT,
    )
    assert (first["gathers"], first["bytes"]) == (1, 4 * trainable_count)


def test_system_prompt_is_computed_once_per_micro_batch(models, tmp_path):
    rows = [
        {**row, "prompt": tiny.make_messages("system", "be brief") + row["prompt"]} for row in tiny.make_rows("dpo", 6)
    ]
    (_, second), token_count, _ = ranks.run(2, count_step_operations, "dpo", models(), tmp_path / "count", rows)
    assert second["tokens"] == token_count - SHARED_TOKEN_COUNT * (len("be brief") + 3)
    settings = {"trainer_kwargs": {"train_dataset": rows}}
    baseline = ranks.run(1, runs.train, "dpo", models(), tmp_path / "plain", **settings, **BASELINE_LAYOUT)
    runs.assert_same_result(
        baseline, ranks.run(2, runs.train, "dpo", models(), tmp_path / "packed", **settings, micro_batch_size=3)
    )


def test_reward_model_computes_each_prompt_once(models, tmp_path):
    (first, _), token_count, _ = ranks.run(2, count_step_operations, "rm", models(), tmp_path)
    assert first["tokens"] == token_count - SHARED_TOKEN_COUNT


def test_kto_caches_reference_of_mismatched_completions(models, tmp_path):
    (first, second), token_count, trainable_count = ranks.run(2, count_step_operations, "kto", models(), tmp_path)
    completion_token_count = sum(len(row["completion"][0]["content"]) + 1 for row in tiny.make_rows("kto", 6))
    assert (first["tokens"], second["tokens"]) == (
        3 * (token_count - SHARED_TOKEN_COUNT) + completion_token_count,
        2 * (token_count - SHARED_TOKEN_COUNT),
    )
    assert (first["gathers"], first["bytes"]) == (1, 4 * trainable_count)


def count_logit_rows_per_rank(model, directory, rows):
    trainer, row_counts = (
        runs.build_trainer(
            "sft", model, directory, trainer_kwargs={"train_dataset": rows}, micro_batch_size=3, shuffle_dataset=False
        ),
        [],
    )
    trainer.model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: row_counts.append(len(inputs[0])))
    runs.run_step(trainer)
    return runs.gather_from_ranks(sum(row_counts))


def test_logit_rows_are_balanced_across_ranks(models, tmp_path):
    completion_lengths = (18, 2, 18, 2, 10, 10)
    rows = [
        {
            "prompt": tiny.make_messages("user", letter * (20 - length)),
            "completion": tiny.make_messages("assistant", "z" * length),
        }
        for letter, length in zip("abcdef", completion_lengths, strict=True)
    ]
    half = sum(length + 1 for length in completion_lengths) // 2
    assert ranks.run(2, count_logit_rows_per_rank, models(), tmp_path, rows) == [half, half]


def count_grpo_tokens(model, directory):
    """Return the forward token count of a GRPO step with two groups of three, and the completion lengths."""
    lengths = []

    def record_and_score(completion_ids, **_):
        lengths.extend(map(len, completion_ids))
        return tiny.share_of_early_letters(completion_ids)

    rows = [{"prompt": tiny.make_messages("user", letter * 100)} for letter in "ab"]
    trainer_kwargs = {"train_dataset": rows, "reward_funcs": record_and_score}
    trainer = runs.build_trainer(
        "grpo", model, directory, trainer_kwargs=trainer_kwargs, adapter={}, micro_batch_size=3
    )
    with count_forward_tokens(trainer.model) as token_counts, disable_length_rounding():
        runs.run_step(trainer)
    return sum(runs.gather_from_ranks(sum(token_counts))), [
        length for rank_lengths in runs.gather_from_ranks(lengths) for length in rank_lengths
    ]


def test_grpo_group_computes_prompt_once_per_pass(models, tmp_path):
    token_count, lengths = ranks.run(2, count_grpo_tokens, models(), tmp_path)
    assert len(lengths) == 6
    # Three passes: generation, which skips each final token, then the reference and the policy.
    assert token_count == 3 * (2 * 103 + sum(lengths)) - len(lengths)


def record_decode_batch_sizes(model, directory):
    trainer = runs.build_trainer("ppo", model, directory, adapter={}, max_completion_length=60)
    with count_forward_tokens(trainer.model) as token_counts:
        completions = runs.get_generator(trainer).generate([Request([7, 8], (0, index), 60) for index in range(8)])
    return token_counts[1:], [len(completion.ids) for completion in completions]


def test_finished_sequences_leave_decode_batch(models, tmp_path):
    batch_sizes, lengths = ranks.run(1, record_decode_batch_sizes, models(), tmp_path)
    assert len(set(lengths)) > 2
    assert batch_sizes == [sum(length > position for length in lengths) for position in range(1, max(lengths))]


def test_each_block_is_one_gather_without_resident_weights(models, tmp_path):
    (_, second), _, _ = ranks.run(
        2, count_step_operations, "dpo", models(), tmp_path, deepspeed=runs.make_zero_config(3, **NO_REUSE)
    )
    # Two blocks and the norm, forward and backward. The frozen embedding and output layer, forward only.
    assert second["gathers"] == 2 * 3 + 2


def measure_activation_memory(model, directory, length, **settings):
    """Return the bytes that autograd saves, and the element count of the largest output of any operation."""
    from torch.utils._python_dispatch import TorchDispatchMode

    row = {"prompt": "a" * (length // 2), "chosen": "b" * (length // 2), "rejected": "c" * (length // 2)}
    trainer = runs.build_trainer(
        "dpo", model, directory, trainer_kwargs={"train_dataset": [row]}, max_length=None, **settings
    )
    saved_bytes, max_numel = {}, [0]

    class OutputSizeTracker(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            output = operation(*args, **(kwargs or {}))
            max_numel[0] = max(max_numel[0], output.numel() if isinstance(output, torch.Tensor) else 0)
            return output

    def record_saved_tensor(tensor):
        saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda tensor: tensor), OutputSizeTracker():
        outputs = runs.get_components(trainer).policy.forward([runs.get_train_dataset(trainer)[0]])
    runs.get_engine(trainer).backward(outputs.logps.sum())
    return sum(saved_bytes.values()), max_numel[0]


def test_activation_memory_is_linear_in_length_and_logits_are_chunked(models, tmp_path):
    model = models(vocab_size=1000)
    short_bytes, _ = ranks.run(2, measure_activation_memory, model, tmp_path, 300)
    long_bytes, max_numel = ranks.run(2, measure_activation_memory, model, tmp_path, 3000)
    sequence_parallel_bytes, _ = ranks.run(
        2, measure_activation_memory, model, tmp_path, 3000, sequence_parallel_size=2
    )
    assert long_bytes <= 10 * short_bytes
    assert max_numel == pytest.approx(1024 * 1000)
    assert sequence_parallel_bytes <= 0.6 * long_bytes
