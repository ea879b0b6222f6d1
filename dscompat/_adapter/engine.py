"""The training engine, which has DeepSpeed's calling convention and behaves the same on every release."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from dscompat._adapter.optimizer import Scheduler, build_scheduler
from dscompat._support import collectives
from dscompat._support.errors import CheckpointError, ConfigError
from dscompat.shims import driver
from dscompat.shims.parameters import fp32_weights
from dscompat.shims.runtime import engines, gradient_buffers, master_weights, training_state
from dscompat.shims.zero3 import forward_cleanup

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch.optim import Optimizer

    from dscompat._adapter.checkpoint.snapshot import Snapshot
    from dscompat.shims.runtime.engines import DeepSpeedEngine


class Engine:
    """A wrapper of a DeepSpeed engine that behaves the same on every release. Create one with `initialize`.

    For each micro-batch, call the engine, then `backward(loss)`, then `step()`. The last micro-batch of an
    accumulation makes an update, which is one optimizer step.

    Attributes:
        lr_scheduler: The learning rate scheduler, or None. The engine steps it after each update that is not skipped.
        initial_learning_rates: The learning rate of each parameter group before the engine built the scheduler.
            It is empty for a frozen engine.
        scheduler_steps_per_update: How often `lr_scheduler` is stepped after each update. It starts at 1, and can be
            set at any time.
    """

    def __init__(
        self,
        native: DeepSpeedEngine,
        accumulation_steps: int,
        scheduler: Scheduler | None,
        initial_learning_rates: Sequence[float] = (),
    ) -> None:
        self._native = native
        self._accumulation_steps = accumulation_steps
        self.lr_scheduler: Scheduler | None = scheduler
        self.initial_learning_rates = list(initial_learning_rates)
        self.scheduler_steps_per_update = 1
        self._offload = engines.get_parameter_offload(native)
        self._is_trainable = master_weights.get_torch_optimizer(native) is not None
        self._micro_step = 0
        self._has_gradients = False
        self._global_step = 0
        self._grad_norm: float | None = None
        self._set_accumulation_boundary()

    @property
    def native(self) -> DeepSpeedEngine:
        """The wrapped DeepSpeed engine. Its accumulation step count is 1, because `backward` divides the loss."""
        return self._native

    @property
    def module(self) -> nn.Module:
        """The model that was passed to `initialize`."""
        return engines.unwrap_module(self._native)

    @property
    def device(self) -> torch.device:
        """The device that this rank computes on."""
        device = torch.device(self._native.device)
        return torch.device("cpu") if device.type == "cpu" else device

    @property
    def rank(self) -> int:
        """The global rank of this process."""
        return collectives.get_rank()

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return collectives.get_world_size()

    @property
    def zero_stage(self) -> int:
        """The ZeRO stage, from 0 to 3."""
        return int(self._native.zero_optimization_stage())

    @property
    def global_step(self) -> int:
        """The number of updates so far, including skipped ones."""
        return self._global_step

    @property
    def grad_norm(self) -> float | None:
        """The last update's gradient norm before clipping: None before the first update, inf after a skipped one."""
        return self._grad_norm

    @property
    def learning_rate(self) -> float:
        """The first parameter group's learning rate for the next update. A frozen engine raises ConfigError."""
        return float(self._get_optimizer("learning_rate").param_groups[0]["lr"])

    @property
    def torch_optimizer(self) -> Optimizer | None:
        """The torch optimizer that DeepSpeed steps, or None for a frozen engine.

        Its parameter groups may hold flattened shards instead of the model's parameters. Read or change their
        hyperparameters, but do not step the optimizer directly.
        """
        return master_weights.get_torch_optimizer(self._native)

    def num_parameters(self, *, trainable_only: bool = False) -> int:
        """Count the parameter elements of the full model, however it is sharded.

        Args:
            trainable_only: Count only the parameters that require a gradient.

        Returns:
            The number of elements, with tied parameters counted once.
        """
        params = (param for param in self.module.parameters() if param.requires_grad or not trainable_only)
        return sum(training_state.get_full_shape(param).numel() for param in params)

    def train(self, mode: bool = True) -> Engine:
        """Set the model's training mode.

        Args:
            mode: True for training mode, False for evaluation mode.

        Returns:
            This engine.
        """
        self._native.train(mode)
        return self

    def eval(self) -> Engine:
        """Put the model in evaluation mode.

        Returns:
            This engine.
        """
        return self.train(False)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model's forward pass. A frozen engine runs it under `torch.no_grad()`.

        Args:
            *args: The model's positional arguments.
            **kwargs: The model's keyword arguments.

        Returns:
            The model's output.
        """
        cleanup = forward_cleanup.clean_up_on_error(self._offload) if self._offload else nullcontext()
        with cleanup, nullcontext() if self._is_trainable else torch.no_grad():
            return self._native(*args, **kwargs)

    def backward(self, loss: Tensor) -> None:
        """Accumulate the gradient of `loss` divided by the config's `gradient_accumulation_steps`.

        Args:
            loss: A tensor of one element, computed from this engine's output with gradients enabled.

        Raises:
            ConfigError: The engine is frozen, or `loss` is not such a tensor.
        """
        self._check_trainable("backward")
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            actual = (
                f"shape {list(loss.shape)}, requires_grad={loss.requires_grad}"
                if isinstance(loss, Tensor)
                else type(loss).__name__
            )
            raise ConfigError(
                f"'loss' must be a scalar tensor with requires_grad=True; got {actual}. "
                "Compute it from this engine's output, with gradients enabled."
            )
        with fp32_weights.use_exact_values(self.module):
            self._native.backward(loss.float().reshape(()) / self._accumulation_steps)
        self._has_gradients = True

    def zero_grad(self) -> None:
        """Discard all gradients of the current update.

        The position in the accumulation does not change, and the current micro-batch needs another `backward`.

        Raises:
            ConfigError: The engine is frozen.
        """
        self._check_trainable("zero_grad")
        gradient_buffers.discard_gradients(self._native)
        self._has_gradients = False

    def discard_update(self) -> None:
        """Discard the update in progress, so that the engine can save a checkpoint or restart the accumulation.

        Call it on all ranks. Between updates it does nothing.

        Raises:
            ConfigError: The engine is frozen.
        """
        self._check_trainable("discard_update")
        if self._micro_step or self._has_gradients:
            self.zero_grad()
            self._micro_step = 0
            self._set_accumulation_boundary()

    def step(self) -> bool:
        """End the current micro-batch, and update the weights if it is the last of the accumulation.

        Returns:
            Whether the weights were updated. An update with non-finite gradients is skipped, and returns False.

        Raises:
            ConfigError: The engine is frozen, or `backward` was not called since the last `step`.
            TrainingError: The gradient check failed, with `check="strict"`.
        """
        self._check_trainable("step")
        if not self._has_gradients:
            raise ConfigError("step was called without a backward since the last step.")
        self._has_gradients = False
        gradient_buffers.record_call(self._native.optimizer, "micro-step")
        self._micro_step = (self._micro_step + 1) % self._accumulation_steps
        is_updated = self._micro_step == 0 and self._apply_update()
        self._set_accumulation_boundary()
        return is_updated

    def save_checkpoint(self, path: str | os.PathLike[str], *, state: dict[str, Any] | None = None) -> None:
        """Save a checkpoint that loads on any release, ZeRO stage and world size. Call it on all ranks.

        Args:
            path: The checkpoint directory, which all ranks must see. An existing checkpoint there is replaced.
            state: Additional JSON-serializable values and tensors. Only rank 0's `state` is stored.

        Raises:
            CheckpointError: An update is in progress, `state` or the optimizer's state cannot be serialized,
                `path` holds something other than a checkpoint, or writing failed.
        """
        from dscompat._adapter.checkpoint.replication import NodeReplicas
        from dscompat._adapter.checkpoint.save import write_snapshot

        write_snapshot(self.take_snapshot(state or {}), Path(path), NodeReplicas())

    def take_snapshot(self, state: dict[str, Any]) -> Snapshot:
        """Collect this rank's part of a checkpoint without writing it. Call it on all ranks.

        The snapshot refers to the engine's tensors. To continue training while it is written, call its
        `copy_to_host` first.

        Args:
            state: Additional JSON-serializable values and tensors. Only rank 0's `state` is stored.

        Returns:
            The snapshot, for `dscompat.checkpoints.write_snapshot`.

        Raises:
            CheckpointError: An update is in progress, or `state` or the optimizer's state cannot be serialized.
        """
        from dscompat._adapter.checkpoint.snapshot import take_snapshot

        self._check_between_updates("save_checkpoint")
        return take_snapshot(self._native, self.lr_scheduler, self._global_step, state)

    def load_checkpoint(self, path: str | os.PathLike[str], *, keep_hyperparameters: bool = False) -> dict[str, Any]:
        """Load a checkpoint of any release, ZeRO stage and world size. Call it on all ranks.

        A new engine also loads checkpoints in DeepSpeed's format. The checkpoint is validated before the engine is
        modified.

        Args:
            path: The checkpoint directory.
            keep_hyperparameters: Keep this engine's learning rate, betas, epsilon, weight decay, momentum and
                scheduler, and advance that scheduler to the saved step. It requires `global_step` to be 0.

        Returns:
            The `state` that was saved with the checkpoint.

        Raises:
            CheckpointError: An update is in progress, a new engine is required, or the checkpoint is missing, damaged
                or does not match the model, optimizer or scheduler.
        """
        from dscompat._adapter.checkpoint import deepspeed_format
        from dscompat._adapter.checkpoint.load import load_checkpoint

        self._check_between_updates("load_checkpoint")
        if keep_hyperparameters and self._global_step:
            raise CheckpointError(
                f"keep_hyperparameters=True needs a new engine, but global_step is {self._global_step}."
            )
        if deepspeed_format.is_deepspeed_checkpoint(Path(path)):
            return self.load_deepspeed_checkpoint(Path(path), keep_hyperparameters=keep_hyperparameters)
        self._global_step, state = load_checkpoint(Path(path), self._native, self.lr_scheduler, keep_hyperparameters)
        fp32_weights.refresh_exact_values(self._native)
        return state

    def load_deepspeed_checkpoint(
        self,
        path: str | os.PathLike[str],
        *,
        keep_hyperparameters: bool = False,
        scheduler_step_count: int | None = None,
    ) -> dict[str, Any]:
        """Load a checkpoint in DeepSpeed's format into an engine whose `global_step` is 0. Call it on all ranks.

        Args:
            path: The directory that DeepSpeed's `save_checkpoint` wrote, or one of its tag directories.
            keep_hyperparameters: Keep this engine's hyperparameters and scheduler instead of loading the saved ones.
            scheduler_step_count: How often to step the scheduler if its saved state is not loaded, because of
                `keep_hyperparameters` or because it is of another type. The default is the number of updates that
                the saved run applied.

        Returns:
            The checkpoint's `client_state`.

        Raises:
            CheckpointError: The engine is frozen or has made an update, or the checkpoint cannot be read or does not
                match the model or optimizer.
        """
        from dscompat._adapter.checkpoint import deepspeed_format

        if self._global_step:
            raise CheckpointError(
                f"{path} is in DeepSpeed's checkpoint format, which loads only into a new engine, "
                f"but global_step is {self._global_step}."
            )
        self._global_step, state = deepspeed_format.load_checkpoint(
            Path(path),
            self._native,
            self.lr_scheduler,
            keep_hyperparameters=keep_hyperparameters,
            scheduler_step_count=scheduler_step_count,
        )
        fp32_weights.refresh_exact_values(self._native)
        return state

    def declare_uniform_backwards(self) -> None:
        """Declare that every backward pass reaches the same parameters on all ranks.

        The ranks then skip the collective that compares those parameters. Call it on all ranks of a trainable
        engine. If the declaration is false, the ranks can deadlock or reduce mismatched gradients.
        """
        vars(self._native.optimizer)[engines.HAS_UNIFORM_BACKWARDS] = True

    def rebuild_scheduler(
        self, section: dict[str, Any] | None, factory: Callable[[Optimizer], Scheduler] | None
    ) -> None:
        """Restore `initial_learning_rates`, and replace `lr_scheduler` with a new scheduler at its first step.

        Args:
            section: The `scheduler` section of a DeepSpeed config, or None to use `factory`.
            factory: A function that takes the optimizer and returns a scheduler. If both arguments are None, the
                engine has no scheduler afterwards.

        Raises:
            ConfigError: The engine is frozen, or `section` is invalid.
        """
        optimizer = self._get_optimizer("rebuild_scheduler")
        for group, learning_rate in zip(optimizer.param_groups, self.initial_learning_rates, strict=True):
            group["lr"] = learning_rate
        self.lr_scheduler = build_scheduler(optimizer, section, factory)

    def _apply_update(self) -> bool:
        norm = driver.apply_gradients(self._native)
        self._global_step += 1
        self._grad_norm = math.inf if norm is None else norm
        if norm is not None and self.lr_scheduler is not None:
            for _ in range(self.scheduler_steps_per_update):
                self.lr_scheduler.step()
        return norm is not None

    def _set_accumulation_boundary(self) -> None:
        if self._is_trainable:
            driver.set_accumulation_boundary(self._native, self._micro_step == self._accumulation_steps - 1)

    def _check_trainable(self, action: str) -> None:
        if not self._is_trainable:
            raise ConfigError(f"{action} needs a trainable engine, but this one was created with trainable=False.")

    def _get_optimizer(self, action: str) -> Optimizer:
        self._check_trainable(action)
        optimizer = self.torch_optimizer
        assert optimizer is not None
        return optimizer

    def _check_between_updates(self, action: str) -> None:
        if self._micro_step or self._has_gradients:
            raise CheckpointError(
                f"{action} was called in the middle of an update. "
                "Call it after the update's last step, or after discard_update."
            )
