"""A file of test outcomes. Each test appends one line, so that an interrupted run can resume."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple


class Outcome(NamedTuple):
    test: str
    status: str
    text: str


def append_outcome(path: Path, outcome: Outcome) -> None:
    with path.open("a") as file:
        print(json.dumps(outcome), file=file)


def read_outcomes(path: Path) -> dict[str, Outcome]:
    lines = path.read_text().splitlines() if path.exists() else []
    outcomes = [Outcome(*json.loads(line)) for line in lines]
    return {outcome.test: outcome for outcome in outcomes}
