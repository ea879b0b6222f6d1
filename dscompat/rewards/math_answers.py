"""Comparison of answers with solutions by math-verify. As a script, it reads tasks and writes scores as JSON."""

from __future__ import annotations

import json
import subprocess
import sys
import threading
from typing import NamedTuple


class VerificationTask(NamedTuple):
    """An answer and its solution. With `needs_anchor`, only a boxed or announced answer counts, not any formula."""

    solution: str
    answer: str
    needs_anchor: bool
    gold_mode: str = "any_match"


def _verify_answer(task: VerificationTask) -> float | None:
    import math_verify
    from latex2sympy2_extended import NormalizationConfig

    gold = math_verify.parse(task.solution, extraction_mode=task.gold_mode)
    if not gold:
        return None
    options = {}
    if task.needs_anchor:
        anchored_config = math_verify.LatexExtractionConfig(
            normalization_config=NormalizationConfig(units=True),
            boxed_match_priority=0,
            try_extract_without_anchor=False,
        )
        options["extraction_config"] = [anchored_config]
    return float(math_verify.verify(gold, math_verify.parse(task.answer, extraction_mode="first_match", **options)))


def verify_answers(tasks: list[VerificationTask]) -> list[float | None]:
    """Return 1 or 0 for each task, or None if its solution contains no parsable formula."""
    if threading.current_thread() is threading.main_thread():
        return list(map(_verify_answer, tasks))
    # math-verify implements its timeout with a signal handler, which only the main thread can install.
    command = [sys.executable, __file__]
    process = subprocess.run(command, input=json.dumps(tasks), capture_output=True, text=True, check=True)
    scores: list[float | None] = json.loads(process.stdout.splitlines()[-1])
    return scores


if __name__ == "__main__":
    print(json.dumps(verify_answers([VerificationTask(*task) for task in json.load(sys.stdin)])))
