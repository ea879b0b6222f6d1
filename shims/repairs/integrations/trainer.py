"""Repairs to how transformers' Trainer, loading and saving use DeepSpeed. Each applies when its module is imported."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any

from dscompat._support.errors import ConfigError, ModelError
from dscompat.shims.parameters import gather
from dscompat.shims.patching.edits import Original, PatchSet
from dscompat.shims.patching.import_hook import ImportHook
from dscompat.shims.runtime import master_weights, training_state
from dscompat.shims.runtime.engines import is_sharded

if TYPE_CHECKING:
    from peft import PeftModel
    from torch import Tensor, nn
    from transformers import PreTrainedModel, Trainer, TrainingArguments
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig


def _run_after_import(edits: PatchSet, module_name: str) -> Callable[[Callable[[ModuleType], None]], None]:
    """Return a decorator that calls its function with the module `module_name` as soon as that is imported."""

    def register(repair: Callable[[ModuleType], None]) -> None:
        @contextmanager
        def repair_after_import() -> Iterator[None]:
            yield
            repair(sys.modules[module_name])

        module = sys.modules.get(module_name)
        if module is None:
            hook = ImportHook(repair_after_import, module_name)
            hook.install()
            edits.on_undo(hook.remove)
        elif getattr(module.__spec__, "_initializing", False):  # the module's import is importing DeepSpeed
            _repair_at_first_use(edits, lambda: repair(module))
        else:
            repair(module)

    return register


def _repair_at_first_use(edits: PatchSet, repair: Callable[[], None]) -> None:
    from deepspeed.runtime.config import DeepSpeedConfig

    pending_repairs = [repair]

    def run_pending(original: Original, *args: Any, **kwargs: Any) -> object:
        while pending_repairs:
            pending_repairs.pop()()
        return original(*args, **kwargs)

    edits.wrap(DeepSpeedConfig, "__init__")(run_pending)
    edits.wrap(sys.modules["deepspeed"].comm, "init_distributed")(run_pending)


def apply_max_grad_norm(edits: PatchSet) -> None:
    """Default `gradient_clipping` to the Trainer's `max_grad_norm`.

    With all releases, a config without that key makes the Trainer ignore `max_grad_norm`, and DeepSpeed's default
    applies. An explicit `gradient_clipping` is kept.
    """

    @_run_after_import(edits, "transformers.integrations.deepspeed")
    def repair(module: ModuleType) -> None:
        @edits.wrap(module.HfTrainerDeepSpeedConfig, "trainer_config_finalize")
        def finalize(
            original: Original, self: HfTrainerDeepSpeedConfig, args: TrainingArguments, *other_args: Any, **kwargs: Any
        ) -> object:
            self.config.setdefault("gradient_clipping", float(args.max_grad_norm or 0))
            return original(self, args, *other_args, **kwargs)


def reject_evaluation_before_training(edits: PatchSet) -> None:
    """Raise an error with the remedy if the Trainer evaluates before it trains.

    With all releases, an initial `evaluate()` creates an engine without an optimizer, and deletes the optimizer from
    the config.
    """

    @_run_after_import(edits, "transformers.trainer")
    def repair(module: ModuleType) -> None:
        @edits.wrap(module, "deepspeed_init")
        def initialize(
            original: Original, trainer: Trainer, num_training_steps: int, inference: bool = False
        ) -> object:
            config = trainer.accelerator.state.deepspeed_plugin.hf_ds_config
            is_frozen = trainer.deepspeed is not None and master_weights.get_torch_optimizer(trainer.deepspeed) is None
            if not config.is_zero3() if inference else is_frozen:
                raise ConfigError(
                    "With DeepSpeed, Trainer cannot evaluate before it trains. Set `eval_on_start=True` and call "
                    "train(), or evaluate with a Trainer that has no DeepSpeed config."
                )
            return original(trainer, num_training_steps, inference)


def _check_gathered(params: Iterable[Tensor], method_name: str) -> None:
    if any(is_sharded(param) and gather.get_status(param) != "AVAILABLE" for param in params):
        raise ModelError(
            f"{method_name} was called while ZeRO-3 has the weights sharded, so it would see empty tensors. "
            "Call it inside `dscompat.gather_params(model)`, which all ranks enter, or call a trainer's save_model()."
        )


def reject_saving_shards(edits: PatchSet) -> None:
    """Reject `save_pretrained` and `merge_and_unload` on sharded weights.

    With all releases they read empty tensors. Gathering the weights here would hang programs that save on one rank.
    """

    def guard_save(
        owner: type[PreTrainedModel | PeftModel], select_params: Callable[[nn.Module], Iterable[Tensor]]
    ) -> None:
        signature = inspect.signature(owner.save_pretrained)

        @edits.wrap(owner, "save_pretrained")
        def save(original: Original, self: nn.Module, *args: Any, **kwargs: Any) -> object:
            arguments = signature.bind(self, *args, **kwargs).arguments
            arguments = {**arguments.get("kwargs", {}), **arguments}
            if arguments.get("state_dict") is None and arguments.get("is_main_process", True):
                _check_gathered(select_params(self), "save_pretrained")
            return original(self, *args, **kwargs)

    @_run_after_import(edits, "transformers.modeling_utils")
    def repair_transformers(module: ModuleType) -> None:
        guard_save(module.PreTrainedModel, lambda model: model.parameters())

    @_run_after_import(edits, "peft")
    def repair_peft(module: ModuleType) -> None:
        guard_save(module.PeftModel, lambda model: (param for param in model.parameters() if param.requires_grad))

        @edits.wrap(module.LoraModel, "merge_and_unload")
        def merge(original: Original, self: nn.Module, *args: Any, **kwargs: Any) -> object:
            _check_gathered(self.parameters(), "merge_and_unload")
            return original(self, *args, **kwargs)


def skip_mismatched_weights(edits: PatchSet) -> None:
    """Apply `ignore_mismatched_sizes` at stage 3 by removing mismatched tensors from the state dict.

    transformers 5 has a separate stage-3 loader that ignores this argument.
    """

    @_run_after_import(edits, "transformers.modeling_utils")
    def repair(module: ModuleType) -> None:
        if not (hasattr(module, "LoadStateDictConfig") and hasattr(module, "_load_state_dict_into_zero3_model")):
            return

        @edits.wrap(module, "_load_state_dict_into_zero3_model")
        def load(
            original: Original, model: PreTrainedModel, state_dict: dict[str, Tensor], *args: Any, **kwargs: Any
        ) -> object:
            if any(getattr(config, "ignore_mismatched_sizes", False) for config in (*args, *kwargs.values())):
                shapes = {name: training_state.get_full_shape(param) for name, param in model.named_parameters()}
                prefix = f"{model.base_model_prefix}."
                shapes |= {name.removeprefix(prefix): shape for name, shape in shapes.items()}
                state_dict = {
                    key: tensor for key, tensor in state_dict.items() if shapes.get(key, tensor.shape) == tensor.shape
                }
            return original(model, state_dict, *args, **kwargs)
