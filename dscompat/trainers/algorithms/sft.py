"""Supervised fine-tuning."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

from torch import Tensor

from dscompat.config.fields import was_given
from dscompat.config.methods import SFTConfig
from dscompat.data.batching.collate import build_loss_weights
from dscompat.data.batching.step import Step
from dscompat.data.formats.rows import Row
from dscompat.data.formats.value_parsing import InvalidFieldError
from dscompat.data.sample import Sample
from dscompat.data.tokenization.encoder import Encoder, RowNote
from dscompat.models.runner.model_runner import LogitMetric, TokenOutputs
from dscompat.objectives.distillation import generalized_jsd
from dscompat.objectives.likelihood import entropy_weights, negative_log_likelihood
from dscompat.objectives.total import Total
from dscompat.trainers.algorithms.base import Components
from dscompat.trainers.method_spec import MethodSpec


def encode_conversation(row: Row, encoder: Encoder, train_on: str | None = "answers") -> Iterable[Sample]:
    """Encode a row for SFT. `train_on` is None if it is unset in a script, because TRL's default is different."""
    if tokenized := row.get_ids_and_mask():
        return [encoder.encode_pretokenized(*tokenized)]
    prompt, answer = row.get_prompt_and_answer(every_turn=train_on != "last_answer")
    if train_on is None and row.has_answer_in_messages:
        raise InvalidFieldError(
            "for a row of messages, SFTConfig needs 'train_on': \"answers\" trains on the assistant's turns, and "
            '"whole_messages" on every token, as TRL does by default'
        )
    if train_on == "all" or (train_on == "whole_messages" and row.has_answer_in_messages):
        return [encoder.encode_all_tokens(prompt, answer, row)]
    return encoder.encode_turns(prompt, answer, row)


def encode_with_weighted_calls(row: Row, encoder: Encoder, train_on: str | None, weight: float) -> Iterable[Sample]:
    """Encode like `encode_conversation`, and multiply the loss weights within <tool_call> tags by `weight`."""
    for sample in encode_conversation(row, encoder, train_on):
        (answer,) = sample.completions
        pieces = encoder.tokenizer.batch_decode([[token] for token in answer.ids])
        ends = list(accumulate(map(len, pieces)))
        weights = list(answer.weights or map(float, answer.mask))
        for call in re.finditer("<tool_call>.+?</tool_call>", "".join(pieces), re.DOTALL):
            encoder.notes.add(RowNote.WEIGHTED_CALLS)
            tokens = slice(bisect_right(ends, call.start()), bisect_left(ends, call.end()) + 1)
            weights[tokens] = [weight * token_weight for token_weight in weights[tokens]]
        yield sample.replace_completions(replace(answer, weights=weights))


class SFT:
    """Maximizes the likelihood of the supervised tokens."""

    def __init__(self, args: SFTConfig, components: Components) -> None:
        self.state: dict[str, Any] = {}
        self._args = args
        self._policy = components.policy
        self._reference = components.reference

    @staticmethod
    def get_spec(args: SFTConfig) -> MethodSpec:
        is_unset = args._dialect is None and args.train_on == "answers" and not was_given(args, "train_on")
        train_on = None if is_unset else args.train_on
        encode = partial(encode_conversation, train_on=train_on)
        if args.tool_call_weight != 1:
            encode = partial(encode_with_weighted_calls, train_on=train_on, weight=args.tool_call_weight)
        return MethodSpec(encode, args.max_length, needs_reference=args.loss_type == "asft")

    def prepare(self, samples: list[Sample], step: Step) -> list[list[Sample]]:
        return [samples]

    def compute_denominators(self, samples: list[Sample]) -> dict[str, int]:
        tokens = sum(sample.supervised_token_count for sample in samples)
        return {"loss/sft": tokens, "loss/kl": tokens if self._args.loss_type == "asft" else 0}

    def compute_loss(self, samples: list[Sample]) -> dict[str, Total]:
        loss_type = self._args.loss_type
        outputs = self._forward(samples)
        weights = build_loss_weights(samples, outputs.logps.device)
        logps = outputs.logps if weights is None else outputs.logps * weights
        if loss_type in ("dft", "asft"):  # Wu et al. 2025, arXiv:2508.05629
            logps = logps * outputs.logps.detach().exp()
        elif loss_type == "eaft":
            logps = logps * outputs.measured.detach()
        totals = {"loss/sft": negative_log_likelihood(logps, outputs.mask)}
        if loss_type == "asft":  # Zhu et al. 2025, arXiv:2509.23753
            totals["loss/kl"] = Total.of(outputs.measured, outputs.mask).times(self._args.asft_alpha)
        return totals

    def _forward(self, samples: list[Sample]) -> TokenOutputs:
        args = self._args
        measure = None
        if args.loss_type == "eaft":
            measure = LogitMetric(lambda logits, rows: entropy_weights(logits, args.eaft_alpha), with_logps=True)
        elif self._reference is not None:
            reference_logits = self._reference.build_logits_getter(samples)
            measure = LogitMetric(
                lambda logits, rows: generalized_jsd(logits, reference_logits(rows), beta=0), with_logps=True
            )
        return self._policy.forward(samples, measure=measure, noise_alpha=args.neftune_noise_alpha)

    def run_preflight(self, samples: list[Sample]) -> Tensor:
        return self._forward(samples).logps
