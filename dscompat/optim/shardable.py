"""Optimizers from transformers' `optim` choices, in a form that ZeRO can shard and a checkpoint can store.

Each state tensor has one value per parameter element, and is created at the first step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.optim.optimizer import ParamsT


class _ElementwiseOptimizer(torch.optim.Optimizer):
    """The base class of optimizers with elementwise state."""

    def _iter_parameters(self, *state_names: str) -> Iterator[tuple[dict[str, Any], Tensor, Tensor, dict[str, Any]]]:
        """Yield (group, parameter, gradient, state) for each parameter with a gradient. Missing state starts at 0."""
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    state = self.state[param]
                    state |= {name: torch.zeros_like(param) for name in state_names if name not in state}
                    yield group, param, param.grad, state


class Adagrad(_ElementwiseOptimizer):
    """Adagrad (Duchi et al. 2011). At stages 1 and 2, DeepSpeed rebuilds torch's class without its parameter groups."""

    def __init__(self, params: ParamsT, lr: float, eps: float = 1e-10, weight_decay: float = 0) -> None:
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        for group, param, grad, state in self._iter_parameters("sum"):
            grad = grad.add(param, alpha=group["weight_decay"])
            state["sum"].addcmul_(grad, grad)
            param.addcdiv_(grad, state["sum"].sqrt().add_(group["eps"]), value=-group["lr"])


class Lion(_ElementwiseOptimizer):
    """Lion (Chen et al. 2023, arXiv:2302.06675)."""

    def __init__(self, params: ParamsT, lr: float, betas: tuple[float, float], weight_decay: float = 0) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        for group, param, grad, state in self._iter_parameters("exp_avg"):
            beta1, beta2 = group["betas"]
            param.mul_(1 - group["lr"] * group["weight_decay"])
            param.add_(grad.lerp(state["exp_avg"], beta1).sign_(), alpha=-group["lr"])
            state["exp_avg"].lerp_(grad, 1 - beta2)


class AdEMAMix(_ElementwiseOptimizer):
    """AdEMAMix (Pagliardini et al. 2024, arXiv:2409.03137): Adam with a second, slow average of the gradients."""

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        beta3: float = 0.9999,
        alpha: float = 5.0,
        weight_decay: float = 0,
    ) -> None:
        settings = {"betas": betas, "eps": eps, "beta3": beta3, "alpha": alpha, "weight_decay": weight_decay}
        super().__init__(params, {"lr": lr, **settings})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        for group, param, grad, state in self._iter_parameters("exp_avg", "exp_avg_slow", "exp_avg_sq"):
            beta1, beta2 = group["betas"]
            step = state["step"] = state.get("step", 0) + 1
            fast = state["exp_avg"].lerp_(grad, 1 - beta1) / (1 - beta1**step)
            slow = state["exp_avg_slow"].lerp_(grad, 1 - group["beta3"])
            squares = state["exp_avg_sq"].lerp_(grad.square(), 1 - beta2) / (1 - beta2**step)
            param.mul_(1 - group["lr"] * group["weight_decay"])
            param.addcdiv_(
                fast.add_(slow, alpha=group["alpha"]), squares.sqrt_().add_(group["eps"]), value=-group["lr"]
            )
