"""A verifiable reward function for examples/grpo_vllm.yaml."""

import re


def is_correct(completions: list[list[dict[str, str]]], answer: list[int]) -> list[float]:
    """Return 1.0 for each completion whose last number equals `answer`, and 0.0 for the others."""
    replies = [completion[0]["content"] for completion in completions]
    last_numbers = [re.findall(r"\d+", reply)[-1:] for reply in replies]
    return [float(actual == [str(expected)]) for actual, expected in zip(last_numbers, answer, strict=True)]
