"""Kahneman-Tversky optimization (KTO), on answers labeled desirable or undesirable."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dscompat.config.methods import KTOConfig
from dscompat.data.batching.collate import stack_field
from dscompat.data.batching.step import MAX_LOOKBACK, Step
from dscompat.data.formats.rows import Row
from dscompat.data.sample import Completion, Sample
from dscompat.data.tokenization.encoder import Encoder
from dscompat.objectives.kto import kl_estimate, kto_loss
from dscompat.objectives.total import Total
from dscompat.trainers.algorithms.base import Components
from dscompat.trainers.algorithms.reference_cache import compute_reference_logps
from dscompat.trainers.method_spec import MethodSpec


def encode_labeled_answer(row: Row, encoder: Encoder) -> list[Sample]:
    """Encode a labeled answer, or a pair as one desirable and one undesirable sample."""
    if tokenized := row.get_ids_and_mask():
        return [encoder.encode_pretokenized(*tokenized).merge_fields(label=row.get_label())]
    if not row.is_pair:
        return [encoder.encode_sample(*row.get_prompt_and_answer(), row=row).merge_fields(label=row.get_label())]
    prompt, chosen, rejected = row.get_pair()
    return [
        encoder.encode_sample(prompt, chosen, row=row).merge_fields(label=True),
        encoder.encode_sample(prompt, rejected, row=row).merge_fields(label=False),
    ]


class KTO:
    """Compares each answer's log-ratio with a KL estimate from the same prompts paired with other rows' answers."""

    def __init__(self, args: KTOConfig, components: Components) -> None:
        self.state: dict[str, Any] = {}
        self._args = args
        self._components = components
        self._policy = components.policy

    @staticmethod
    def get_spec(args: KTOConfig) -> MethodSpec:
        return MethodSpec(encode_labeled_answer, args.max_length, needs_reference=True, mixes_rows=True)

    def prepare(self, samples: list[Sample], step: Step) -> list[list[Sample]]:
        paired_samples = []
        mismatched = []
        for sample in samples:
            mismatched_answer = self._select_mismatched_answer(sample, step)
            paired_samples.append(sample.replace_completions(*sample.completions, mismatched_answer))
            mismatched.append(sample.replace_completions(mismatched_answer))
        matched_reference, mismatched_reference = compute_reference_logps(
            paired_samples, step, self._components, self.state
        ).unbind(1)
        mismatched_policy = self._components.batcher.map_no_grad(
            "the KL", mismatched, step, self._compute_sequence_logps
        )

        context = self._components.context
        all_policy = context.gather_local_batches("the policy's log-probs", list(map(float, mismatched_policy)))
        all_reference = context.gather_local_batches("the reference's log-probs", mismatched_reference.tolist())
        kl = float(kl_estimate(torch.tensor(all_policy), torch.tensor(all_reference)))
        step.metrics.add("kl", kl)

        prepared = []
        for sample, reference in zip(samples, matched_reference.tolist(), strict=True):
            prepared.append(sample.merge_fields(reference=reference, kl=kl))
        return [prepared]

    def _select_mismatched_answer(self, sample: Sample, step: Step) -> Completion:
        """Return the answer of a preceding row in dataset order, so that its reference log-prob can be cached."""
        predecessors = (step.get_previous_sample(sample, distance) for distance in range(1, MAX_LOOKBACK + 1))
        other = next((row for row in predecessors if (row.prompt, row.images) != (sample.prompt, sample.images)), None)
        answer = (other or step.get_previous_sample(sample, 1)).completions[0]
        max_length = self._components.max_length
        return answer if max_length is None else answer.truncate(max_length - len(sample.prompt))

    def _compute_sequence_logps(self, samples: list[Sample]) -> Tensor:
        return self._policy.forward(samples).sequence_logps

    def compute_denominators(self, samples: list[Sample]) -> dict[str, int]:
        desirable_count = sum(sample.fields["label"] for sample in samples)
        return {"loss/kto": len(samples), "loss/ftx": desirable_count if self._args.pref_ftx else 0}

    def compute_loss(self, samples: list[Sample]) -> dict[str, Total]:
        args = self._args
        outputs = self._policy.forward(samples)
        logps = outputs.sequence_logps
        is_desirable = stack_field(samples, "label", logps.device)
        reference = stack_field(samples, "reference", logps.device)
        kl = samples[0].fields["kl"]

        weights = (args.desirable_weight, args.undesirable_weight)
        totals = {"loss/kto": kto_loss(logps, reference, is_desirable, kl, beta=args.beta, weights=weights)}
        if args.pref_ftx:
            totals["loss/ftx"] = Total.of(-logps / outputs.mask.sum(1), is_desirable).times(args.pref_ftx)
        rewards = args.beta * (logps - reference)
        return totals | {
            "rewards/chosen": Total.of(rewards, is_desirable),
            "rewards/rejected": Total.of(rewards, ~is_desirable),
            "logps/chosen": Total.of(logps, is_desirable),
            "logps/rejected": Total.of(logps, ~is_desirable),
        }

    def run_preflight(self, samples: list[Sample]) -> Tensor:
        return self._policy.forward(samples).logps
