"""Direct preference optimization, and other losses over a chosen and a rejected answer."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dscompat.config.methods import DPOConfig
from dscompat.data.batching.collate import stack_field
from dscompat.data.batching.step import Step
from dscompat.data.formats.converters import split_at_first_answer
from dscompat.data.formats.rows import Row
from dscompat.data.sample import Completion, Sample
from dscompat.data.tokenization.encoder import Encoder
from dscompat.objectives.likelihood import negative_log_likelihood
from dscompat.objectives.preference import LOSS_TYPES_WITH_REFERENCE, dpo_loss
from dscompat.objectives.total import Total
from dscompat.trainers.algorithms.base import Components
from dscompat.trainers.algorithms.reference_cache import compute_reference_logps
from dscompat.trainers.method_spec import MethodSpec


def encode_pair(row: Row, encoder: Encoder) -> list[Sample]:
    """Encode a row as one sample with the chosen and the rejected completion."""
    return [encoder.encode_sample(*row.get_pair(), row=row)]


def encode_pair_with_history(row: Row, encoder: Encoder) -> list[Sample]:
    """Encode a pair in which the assistant turns of the prompt are supervised too."""
    prompt, *answers = row.get_pair()
    if isinstance(prompt, str):
        return encode_pair(row, encoder)
    parts = [split_at_first_answer(prompt, answer) for answer in answers]
    return [encoder.encode_sample(parts[0][0], *(answer for _, answer in parts), row=row)]


class DPO:
    """Increases the log-probability of the chosen answer relative to the rejected one."""

    def __init__(self, args: DPOConfig, components: Components) -> None:
        self.state: dict[str, Any] = {}
        self._args = args
        self._components = components
        self._policy = components.policy

    @staticmethod
    def get_spec(args: DPOConfig) -> MethodSpec:
        needs_reference = any(loss_type in LOSS_TYPES_WITH_REFERENCE for loss_type in args.loss_type)
        encode = encode_pair_with_history if args.train_on_history else encode_pair
        return MethodSpec(encode, args.max_length, needs_reference=needs_reference)

    def prepare(self, samples: list[Sample], step: Step) -> list[list[Sample]]:
        if self._components.reference is None:
            reference = torch.zeros(len(samples), 2)
        else:
            reference = compute_reference_logps(samples, step, self._components, self.state)
        if self._args.bco_reward_shift and "bco_pair" in self._args.loss_type and step.training:
            self._update_mean_reward(samples, reference, step)
        return [[sample.merge_fields(reference=pair) for sample, pair in zip(samples, reference.tolist(), strict=True)]]

    def _update_mean_reward(self, samples: list[Sample], reference: Tensor, step: Step) -> None:
        """Update BCO's running mean reward in a separate pass, so that it does not depend on the micro-batches."""
        logps = self._components.batcher.map_no_grad(
            "the mean reward", samples, step, lambda batch: self._policy.forward(batch).sequence_logps.view(-1, 2)
        )
        local_log_ratios = [
            float((pair.cpu() - reference_pair).mean()) for pair, reference_pair in zip(logps, reference, strict=True)
        ]
        log_ratios = self._components.context.gather_local_batches("the rewards", local_log_ratios)
        mean, step_count = self.state.get("mean_reward", (0.0, 0))
        if math.isfinite(reward := self._args.beta * sum(log_ratios) / len(log_ratios)):
            self.state["mean_reward"] = [mean + (reward - mean) / (step_count + 1), step_count + 1]

    def compute_denominators(self, samples: list[Sample]) -> dict[str, int]:
        chosen_tokens = sum(sum(sample.completions[0].mask) for sample in samples)
        return {
            f"loss/{loss_type}": chosen_tokens if loss_type == "sft" else len(samples)
            for loss_type in self._args._loss_term_weights
        }

    def compute_loss(self, samples: list[Sample]) -> dict[str, Total]:
        args = self._args
        outputs = self._policy.forward(samples)
        answer_mask = self._compute_answer_mask(samples, outputs.mask)
        logps = (outputs.logps * answer_mask).sum(1).view(-1, 2)
        lengths = answer_mask.sum(1).view(-1, 2)
        reference = stack_field(samples, "reference", logps.device)

        totals = {}
        for loss_type, weight in args._loss_term_weights.items():
            if loss_type == "sft":
                term = negative_log_likelihood(outputs.logps[::2], outputs.mask[::2])
            elif loss_type == "ftx":
                term = Total.of(-logps[:, 0] / lengths[:, 0])
            else:
                options = {"smoothing": args.label_smoothing, "gamma": args.simpo_gamma, "tau": args.discopop_tau}
                shift = self.state.get("mean_reward", [0.0])[0] if args.bco_reward_shift else 0.0
                term = dpo_loss(loss_type, logps, reference, lengths, beta=args.beta, shift=shift, **options)
            totals[f"loss/{loss_type}"] = term.times(weight)

        is_per_token = self._components.reference is None and "cpo" not in args.loss_type
        implicit_rewards = logps / lengths if is_per_token else logps - reference
        chosen, rejected = (args.beta * implicit_rewards).unbind(1)
        return totals | {
            "rewards/chosen": Total.of(chosen),
            "rewards/rejected": Total.of(rejected),
            "rewards/margins": Total.of(chosen - rejected),
            "rewards/accuracies": Total.of(chosen > rejected),
            "logps/chosen": Total.of(logps[:, 0]),
            "logps/rejected": Total.of(logps[:, 1]),
        }

    def _compute_answer_mask(self, samples: list[Sample], mask: Tensor) -> Tensor:
        return mask

    def run_preflight(self, samples: list[Sample]) -> Tensor:
        return self._policy.forward(samples).logps


class ORPO(DPO):
    """ORPO. As in TRL, the SFT loss includes the prompt, so the prompt tokens are prepended to each completion."""

    def prepare(self, samples: list[Sample], step: Step) -> list[list[Sample]]:
        return super().prepare(list(map(_move_prompt_into_completions, samples)), step)

    def _compute_answer_mask(self, samples: list[Sample], mask: Tensor) -> Tensor:
        starts = stack_field(samples, "answer_start", mask.device).repeat_interleave(2)
        return mask & (torch.arange(mask.shape[1], device=mask.device) >= starts[:, None])

    def run_preflight(self, samples: list[Sample]) -> Tensor:
        return super().run_preflight(list(map(_move_prompt_into_completions, samples)))


def _move_prompt_into_completions(sample: Sample) -> Sample:
    first_token, *prompt_suffix = sample.prompt
    completions = tuple(
        Completion(prompt_suffix + answer.ids, [is_chosen] * len(prompt_suffix) + answer.mask)
        for is_chosen, answer in zip((True, False), sample.completions, strict=True)
    )
    return replace(sample, prompt=[first_token], completions=completions).merge_fields(answer_start=len(prompt_suffix))
