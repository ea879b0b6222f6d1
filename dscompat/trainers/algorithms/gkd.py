"""Generalized knowledge distillation."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from dscompat.config.methods import GKDConfig
from dscompat.data.batching.collate import stack_field
from dscompat.data.batching.step import Step
from dscompat.data.formats.rows import Row
from dscompat.data.sample import Sample
from dscompat.data.tokenization.encoder import Encoder
from dscompat.models.runner.model_runner import LogitMetric, TokenOutputs
from dscompat.objectives.distillation import generalized_jsd
from dscompat.objectives.likelihood import negative_log_likelihood
from dscompat.objectives.total import Total
from dscompat.trainers.algorithms.base import Components
from dscompat.trainers.algorithms.importance_sampling import log_logp_difference
from dscompat.trainers.method_spec import MethodSpec


def encode_answer(row: Row, encoder: Encoder) -> list[Sample]:
    if tokenized := row.get_ids_and_mask():
        return [encoder.encode_pretokenized(*tokenized)]
    return [encoder.encode_sample(*row.get_prompt_and_answer(), row=row)]


def encode_optional_answer(row: Row, encoder: Encoder) -> list[Sample]:
    if row.has_answer or _has_tokenized_answer(row):
        return encode_answer(row, encoder)
    return [encoder.encode_prompt(row.get_prompt(), row)]


def encode_without_answer(row: Row, encoder: Encoder) -> list[Sample]:
    if _has_tokenized_answer(row):
        return [sample.replace_completions() for sample in encode_answer(row, encoder)]
    if not row.has_answer:
        return [encoder.encode_prompt(row.get_prompt(), row)]
    prompt, _ = row.get_prompt_and_answer()
    return [encoder.encode_prompt(prompt, row)]


def _has_tokenized_answer(row: Row) -> bool:
    """Return whether the row's mask divides its token ids. Token ids without such a mask are a prompt."""
    tokenized = row.get_ids_and_mask()
    return tokenized is not None and any(tokenized[1]) and not all(tokenized[1])


class GKD:
    """Matches the teacher's token distributions on answers from the student, the teacher or the dataset."""

    def __init__(self, args: GKDConfig, components: Components) -> None:
        assert components.teacher and components.rollouts and components.teacher_rollouts
        self.state: dict[str, Any] = {}
        self._args = args
        self._components = components
        self._context = components.context
        self._policy = components.policy
        self._teacher = components.teacher
        self._rollouts = components.rollouts
        self._teacher_rollouts = components.teacher_rollouts
        self._vocab_size = components.vocab_size

    @staticmethod
    def get_spec(args: GKDConfig) -> MethodSpec:
        if args.lmbda == 1 or args.seq_kd:  # only evaluation reads the data's answers
            return MethodSpec(
                encode_without_answer, args.max_length, generates=True, encode_eval=encode_optional_answer
            )
        return MethodSpec(encode_answer, args.max_length, generates=True)

    def build_prompts(self, samples: list[Sample], step: Step) -> list[Sample]:
        student_prompts, _, _ = self._partition_by_answer_source(samples, step)
        return student_prompts

    def prepare(self, samples: list[Sample], step: Step) -> list[list[Sample]]:
        student_prompts, teacher_prompts, dataset_samples = self._partition_by_answer_source(samples, step)
        student_samples = self._rollouts.collect(student_prompts, step)
        if self._rollouts.is_off_policy:
            log_logp_difference(student_samples, step, self._components)
        teacher_samples = self._teacher_rollouts.collect(teacher_prompts, step)
        step.completions += [(sample, {"by": "student"}) for sample in student_samples]
        step.completions += [(sample, {"by": "teacher"}) for sample in teacher_samples]
        return [student_samples + teacher_samples + dataset_samples]

    def _partition_by_answer_source(
        self, samples: list[Sample], step: Step
    ) -> tuple[list[Sample], list[Sample], list[Sample]]:
        args = self._args
        indices, total = self._context.compute_local_range("samples", len(samples))
        random_values = np.random.RandomState(step.seed).rand(total)

        student_prompts = []
        teacher_prompts = []
        dataset_samples = []
        for index, sample in zip(indices, samples, strict=True):
            # Evaluation uses the dataset's answers, so that its loss is comparable between steps.
            uses_student = random_values[index] < args.lmbda if step.training else not sample.completions
            if uses_student:
                student_prompts.append(sample.merge_fields(by_student=True))
            elif args.seq_kd and step.training:
                teacher_prompts.append(sample.merge_fields(by_student=False))
            else:
                dataset_samples.append(sample.merge_fields(by_student=False))
        return student_prompts, teacher_prompts, dataset_samples

    def compute_denominators(self, samples: list[Sample]) -> dict[str, int]:
        tokens = sum(sample.supervised_token_count for sample in samples)
        off_policy_tokens = sum(sample.supervised_token_count for sample in samples if not sample.fields["by_student"])
        return {"loss/jsd": tokens, "loss/sft": off_policy_tokens if self._args.sft_alpha else 0}

    def compute_loss(self, samples: list[Sample]) -> dict[str, Total]:
        outputs = self._compare_with_teacher(samples)
        totals = {"loss/jsd": Total.of(outputs.measured, outputs.mask)}
        if self._args.sft_alpha:
            by_student = stack_field(samples, "by_student", outputs.mask.device)
            likelihood = negative_log_likelihood(outputs.logps, outputs.mask & ~by_student[:, None])
            totals["loss/sft"] = likelihood.times(self._args.sft_alpha)
        return totals

    def run_preflight(self, samples: list[Sample]) -> Tensor:
        if self._args.lmbda > 0 or self._args.seq_kd:
            samples = [self._build_longest_sample(sample) for sample in samples]
        return self._compare_with_teacher(samples).measured

    def _build_longest_sample(self, sample: Sample) -> Sample:
        generated = self._rollouts.build_longest_sample(sample)
        return generated if generated.length > sample.length else sample

    def _compare_with_teacher(self, samples: list[Sample]) -> TokenOutputs:
        teacher_logits = self._teacher.build_logits_getter(samples)
        measure = LogitMetric(
            lambda logits, rows: self._compute_divergence(logits, teacher_logits(rows)), self._args.sft_alpha > 0
        )
        return self._policy.forward(samples, measure=measure)

    def _compute_divergence(self, student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
        # The two output layers may be padded to different sizes.
        student_logits = student_logits[:, : self._vocab_size]
        teacher_logits = teacher_logits[:, : self._vocab_size]
        return generalized_jsd(student_logits, teacher_logits, self._args.beta, self._args.loss_temperature)
