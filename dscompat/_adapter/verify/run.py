"""Execution of one case on all ranks: on unrepaired DeepSpeed, on repaired DeepSpeed, or through an Engine."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch

from dscompat._adapter.functions import full_state_dict
from dscompat._adapter.initialization import initialize
from dscompat._adapter.verify import oracle
from dscompat._adapter.verify.cases import Case
from dscompat._support import collectives
from dscompat._support.precision import DTYPES
from dscompat.shims import distributed, unwrapped_training
from dscompat.shims.patching import registry
from dscompat.shims.patching.options import CheckMode

if TYPE_CHECKING:
    from dscompat._adapter.engine import Engine
    from dscompat.shims.runtime.engines import DeepSpeedEngine

# Without these repairs DeepSpeed does not start, or is nondeterministic. A "bare" run has no other repair.
BASELINE_REPAIRS = ("cpu-needs-intel", "cpu-needs-numactl", "cpu-compiles-at-start", "gloo-gather-race")


@dataclass(frozen=True)
class Outcome:
    """The result of one case. The field names are keys of `doctor --json`.

    Attributes:
        right: Whether the relative error is within the case's tolerance.
        error: The relative error of the update, unless the run crashed.
        crash: The first line of the exception, if the run crashed.
    """

    right: bool
    error: float | None = None
    crash: str | None = None


def _train_engine(case: Case, engine: Engine | DeepSpeedEngine, through_engine: bool) -> None:
    device, dtype, last_index = distributed.get_device(), DTYPES[case.precision], oracle.count_passes(case) - 1
    native = engine.native if through_engine else engine

    def compute_loss(step: int, index: int) -> torch.Tensor:
        inputs, targets, *rest = oracle.build_batch(case, step, index, collectives.get_rank())
        return engine(inputs.to(device, dtype), targets.to(device), *rest)["loss"]

    for step in range(oracle.STEP_COUNT):
        if case.loop_style in ("two_backwards", "two_passes"):
            losses = (compute_loss(step, index) for index in range(last_index + 1))
            for loss in list(losses) if case.loop_style == "two_backwards" else losses:
                engine.backward(loss)
            engine.step()
            continue
        for index in range(last_index + 1):
            with (
                unwrapped_training.get_no_sync_context(native)
                if case.loop_style == "no_sync" and index < last_index
                else nullcontext()
            ):
                loss = compute_loss(step, index)
                if through_engine or case.loop_style in ("docs", "no_sync"):
                    engine.backward(loss)
                elif case.loop_style == "trainer":
                    unwrapped_training.run_trainer_backward(engine, loss / case.accumulation_steps, index == last_index)
                else:
                    unwrapped_training.run_plain_backward(engine, loss)
            if through_engine or case.loop_style != "trainer" or index == last_index:
                engine.step()


def _run_case(case: Case, through_engine: bool) -> Outcome:
    model = oracle.TinyModel(case.returns_logits).to(DTYPES[case.precision])
    optimizer = torch.optim.SGD(model.parameters(), lr=oracle.LEARNING_RATE)
    build = partial(initialize, check="strict") if through_engine else unwrapped_training.initialize_engine
    try:
        engine = build(model, case.build_deepspeed_config(), optimizer=optimizer)
        _train_engine(case, engine, through_engine)
        trained_state = full_state_dict(engine)
    except Exception as error:  # any exception from DeepSpeed is the case's result
        return Outcome(False, crash=f"{type(error).__name__}: {error}".splitlines()[0][:160])
    relative_error = collectives.all_gather_values(
        trained_state and oracle.compute_relative_error(case, trained_state, collectives.get_world_size())
    )[0]
    assert isinstance(relative_error, float)
    return Outcome(relative_error <= case.tolerance, relative_error)


def run_on_native_engine(case: Case, repaired_ids: Collection[str], check: CheckMode = "off") -> Outcome:
    """Run `case` on a DeepSpeed engine, with only the faults in `repaired_ids` repaired. Call it on all ranks."""
    with registry.restrict_repairs(repaired_ids, check):
        return _run_case(case, through_engine=False)


def run_on_engine(case: Case) -> Outcome:
    """Run `case` through an `Engine`, with a strict gradient check. Call it on all ranks."""
    return _run_case(case, through_engine=True)
