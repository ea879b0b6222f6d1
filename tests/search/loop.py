"""The training loop of a case, and its comparison with the same loop in plain PyTorch."""

import dataclasses
import itertools
from contextlib import nullcontext

import torch

from dscompat._support.precision import DTYPES
from dscompat.shims.release import get_installed_version, is_in_range
from tests.search import muon
from tests.search.learners import EngineLearner, PatchedLearner, ReferenceLearner

ZERO_GRAD_OWNERS = {"drop": "engine", "drop_not_finite": "engine"}
ZERO_GRAD_OWNERS |= {f"drop_by_{owner}": owner for owner in ("optimizer", "own_optimizer", "module")}


class TrainingLoop:
    """The training loop of a case, which records the evaluation losses and the gathered weights."""

    def __init__(self, case, learner_class, directory):
        self.case, self.learner_class, self.directory = case, learner_class, directory
        self.batch_indices, self.losses, self.weights = itertools.count(), [], []
        self.learner, self.second_learner, self.has_written = learner_class(case, 0), None, False
        if case.second_engine != "none":
            self.second_learner = learner_class(case, 50, trainable=case.second_engine == "trained")

    def evaluate(self, learner, adapters=(True, True), training=False, bypass_engine=False):
        learner.module.train(training)
        with torch.no_grad():
            batch_index = next(self.batch_indices)
            loss = learner.compute_loss(batch_index, adapters, same_batch=True, bypass_engine=bypass_engine)
            self.losses.append(float(loss))
        learner.module.train()

    def record_weights(self, learner):
        with learner.gather_params():
            self.weights.append(
                torch.cat([param.detach().float().flatten().cpu() for param in learner.module.parameters()])
            )

    def run_observation_events(self, events, suffix=""):
        if f"evaluate{suffix}" in events:
            self.evaluate(self.learner)
        if f"reference{suffix}" in events:
            self.evaluate(self.learner, (False, False), training=True)
        if f"gather{suffix}" in events:
            self.record_weights(self.learner)

    def write_weights(self):
        block = self.learner.module.blocks[1]
        self.learner.write_parameter(block.up.bias, 99)
        self.learner.write_parameter(block.base.weight, 98)
        self.has_written = True

    def run_events_between_updates(self, update, events):
        directory = self.directory / str(update)
        if "write" in events:
            self.write_weights()
        if "load_state" in events:
            self.learner.load_layer_state(97 - update)
        if "freeze" in events:
            self.learner.module.blocks[0].up.bias.requires_grad_(False)
        if "roll_back" in events:
            self.learner.save_checkpoint(directory / "rollback")
            for micro_index in range(self.case.accumulation):
                self.run_micro_batch(micro_index, ())
            self.evaluate(self.learner)
            self.learner.load_checkpoint(directory / "rollback", self.learner)
        if "resume" in events:
            source, self.learner = self.learner, self.learner_class(self.case, 0)
            source.save_checkpoint(directory / "resume")
            if self.has_written:  # a checkpoint need not hold frozen weights
                self.write_weights()
            self.learner.load_checkpoint(directory / "resume", source)

    def backward(self, events):
        learner = self.learner

        def run_forward():
            return learner.compute_loss(next(self.batch_indices), (True, "idle" not in events))

        for name, owner in ZERO_GRAD_OWNERS.items():
            if name in events:
                learner.backward(learner.make_nonfinite(run_forward()) if name == "drop_not_finite" else run_forward())
                learner.zero_grad(owner)
        if "abandon_forward" in events:
            run_forward()
        if "two_passes" in events:
            learner.backward(run_forward() / 2)
        loss = run_forward() - run_forward() / 2 if "two_forwards" in events else run_forward()
        extra_losses = [run_forward() / 2] if "two_backwards" in events else []
        if self.case.second_engine == "frozen":
            self.evaluate(self.second_learner)
        self.run_observation_events(events, "_before_backward")
        if "retain_graph" in events:
            learner.backward(loss / 2, retain_graph=True)
        for backward_loss in (learner.make_nonfinite(loss) if "not_finite" in events else loss, *extra_losses):
            learner.backward(backward_loss)
        if "drop_and_step" in events:
            learner.zero_grad("engine")

    def run_micro_batch(self, micro_index, events):
        is_boundary = micro_index == self.case.accumulation - 1
        self.run_observation_events(events)
        for name in sorted({"fail_in_forward", "empty_cache"} & set(events)):
            getattr(self.learner, name)()
        if "save" in events:
            self.learner.save_checkpoint(self.directory / f"unused{next(self.batch_indices)}")
        if "evaluate_module" in events:
            self.evaluate(self.learner, bypass_engine=True)
        if "evaluate_gathered" in events:
            with self.learner.gather_params():
                self.evaluate(self.learner)
        if "generate" in events:
            with self.learner.unwrap_for_generation():
                self.evaluate(self.learner)
        trains_second = self.case.second_engine == "trained"
        second_loss = self.second_learner.compute_loss(next(self.batch_indices)) if trains_second else None
        with self.learner.get_micro_batch_context(is_boundary):
            self.backward(events)
        if trains_second:
            with self.second_learner.get_micro_batch_context(is_boundary):
                self.second_learner.backward(second_loss)
            self.second_learner.step(is_boundary)
        self.run_observation_events(events, "_before_step")
        self.learner.step(is_boundary)

    def run(self):
        self.record_weights(self.learner)
        for update in range(self.case.updates):
            for micro_index in range(self.case.accumulation):
                events = {event[2] for event in self.case.events if event[:2] == (update, micro_index)}
                self.run_events_between_updates(update, events)
                self.run_micro_batch(micro_index, events)
        self.evaluate(self.learner)
        self.record_weights(self.learner)
        return self


def _assert_weights_close(case, actual, expected, initial):
    relative_tolerance = {"fp32": 1e-4, "fp16": 0.01, "bf16": 0.05}["bf16" if case.autocast else case.precision]
    rounding = torch.finfo(DTYPES[case.precision]).eps * expected[expected != initial].norm() + 1e-7
    error_norm, update_norm = (actual - expected).norm(), (expected - initial).norm()
    assert error_norm <= relative_tolerance * update_norm + rounding, (
        f"wrong weights: the error is {error_norm / update_norm:.2%} of the update"
    )


def compare_with_pytorch(case, directory):
    """Assert that `case` trains as plain PyTorch does. Call it on all ranks."""
    if case.optimizer == "muon" and not is_in_range(muon.RELEASES, get_installed_version()):
        case = dataclasses.replace(case, optimizer="momentum")
    with muon.orthogonalize_in_fp32() if case.optimizer == "muon" else nullcontext():
        actual = TrainingLoop(case, PatchedLearner if case.api == "patch" else EngineLearner, directory).run()
    expected = TrainingLoop(dataclasses.replace(case, checkpointing="none"), ReferenceLearner, directory).run()
    comparisons = [(*weights, expected.weights[0]) for weights in zip(actual.weights, expected.weights, strict=True)]
    if case.second_engine == "trained":
        for loop, learner in (
            (actual, actual.second_learner),
            (expected, expected.second_learner),
            (expected, ReferenceLearner(case, 50)),
        ):
            loop.record_weights(learner)
        comparisons.append((actual.weights[-1], *expected.weights[-2:]))
    for comparison in comparisons:
        _assert_weights_close(case, *comparison)
    loss_tolerance = {"fp32": 1e-4, "fp16": 0.005, "bf16": 0.03}["bf16" if case.autocast else case.precision]
    for actual_loss, expected_loss in zip(actual.losses, expected.losses, strict=True):
        assert abs(actual_loss - expected_loss) <= loss_tolerance, (
            f"wrong weights: evaluation loss is {actual_loss:.4f}, expected {expected_loss:.4f}"
        )
