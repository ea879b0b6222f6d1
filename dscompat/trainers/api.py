"""The public trainer classes. Each selects a config class and an algorithm."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

from dscompat._support.errors import (
    ConfigError,
)
from dscompat.config.methods import (
    CPOConfig,
    DPOConfig,
    GKDConfig,
    GRPOConfig,
    KTOConfig,
    ORPOConfig,
    PPOConfig,
    RewardConfig,
    RLOOConfig,
    SFTConfig,
)
from dscompat.export.resolution import ModelArgument
from dscompat.trainers.algorithms import generation_batch, overlong
from dscompat.trainers.algorithms.custom_loss import build_custom_loss_algorithm
from dscompat.trainers.algorithms.dpo import DPO, ORPO
from dscompat.trainers.algorithms.gkd import (
    GKD,
)
from dscompat.trainers.algorithms.grpo import GRPO, CustomLossGRPO
from dscompat.trainers.algorithms.kto import KTO
from dscompat.trainers.algorithms.ppo import PPO
from dscompat.trainers.algorithms.reward import RewardModeling
from dscompat.trainers.algorithms.sft import SFT
from dscompat.trainers.evaluation import ComputeMetrics, PreprocessLogits
from dscompat.trainers.setup.dataset_sources import DatasetArgument, EvalDatasetArgument, FormattingFunction
from dscompat.trainers.setup.inputs import AuxiliaryInputs
from dscompat.trainers.trainer import Trainer

if TYPE_CHECKING:
    from peft import PeftConfig
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler
    from transformers import (
        BitsAndBytesConfig,
        PreTrainedTokenizerBase,
        ProcessorMixin,
        TrainerCallback,
        TrainingArguments,
    )
    from typing_extensions import Unpack


Reward: TypeAlias = Callable[..., object] | ModelArgument
EnvironmentFactory: TypeAlias = Callable[[], object] | str


class TrainerArguments(TypedDict, total=False):
    """The keyword arguments that all trainers take. `Trainer` documents them."""

    train_dataset: DatasetArgument | None
    eval_dataset: EvalDatasetArgument | None
    processing_class: PreTrainedTokenizerBase | ProcessorMixin | None
    peft_config: PeftConfig | None
    quantization_config: BitsAndBytesConfig | None
    callbacks: Sequence[TrainerCallback | type[TrainerCallback]] | None
    compute_metrics: ComputeMetrics | None
    preprocess_logits_for_metrics: PreprocessLogits | None
    optimizers: tuple[Optimizer | None, LRScheduler | None]
    optimizer_cls_and_kwargs: tuple[type[Optimizer], dict[str, Any]] | None


def _concatenate_arguments(*arguments: object) -> list[Any]:
    """Concatenate `arguments`, each of which is None, a single value or a list."""
    lists = [argument if isinstance(argument, list) else [argument] for argument in arguments if argument is not None]
    return [value for values in lists for value in values]


class SFTTrainer(Trainer[SFTConfig]):
    """Supervised fine-tuning on the assistant's turns, a completion, or all of a plain text.

    Args:
        model: As for `Trainer`, which also documents the remaining arguments.
        formatting_func: A function from a row to the plain text to train on.
    """

    _config_class = SFTConfig
    _algorithm_class = SFT
    _custom_loss_class = build_custom_loss_algorithm(SFT)

    def __init__(
        self,
        model: ModelArgument,
        args: SFTConfig | TrainingArguments | None = None,
        *,
        formatting_func: FormattingFunction | None = None,
        **common: Unpack[TrainerArguments],
    ) -> None:
        self._formatting_func = formatting_func
        super().__init__(model, args, **common)


class RewardTrainer(Trainer[RewardConfig]):
    """Trains a sequence classifier with one output, from pairs."""

    _config_class = RewardConfig
    _algorithm_class = RewardModeling


class DPOTrainer(Trainer[DPOConfig]):
    """Direct preference optimization, on pairs of a chosen and a rejected answer.

    Args:
        model: As for `Trainer`, which also documents the remaining arguments.
        ref_model: The reference model. The default is the initial policy.
    """

    _config_class = DPOConfig
    _algorithm_class = DPO
    _custom_loss_class = build_custom_loss_algorithm(DPO, completion_shape=(2,))

    def __init__(
        self,
        model: ModelArgument,
        ref_model: ModelArgument | None = None,
        args: DPOConfig | TrainingArguments | None = None,
        **common: Unpack[TrainerArguments],
    ) -> None:
        self._auxiliary_inputs = AuxiliaryInputs(reference=ref_model)
        super().__init__(model, args, **common)


class ORPOTrainer(Trainer[ORPOConfig]):
    """Trains on pairs by their odds ratio, with no reference."""

    _config_class = ORPOConfig
    _algorithm_class = ORPO
    _custom_loss_class = DPOTrainer._custom_loss_class


class CPOTrainer(Trainer[CPOConfig]):
    """Trains on pairs with CPO or SimPO, and no reference."""

    _config_class = CPOConfig
    _algorithm_class = DPO
    _custom_loss_class = DPOTrainer._custom_loss_class


class KTOTrainer(Trainer[KTOConfig]):
    """KTO, on answers that are labelled desirable or undesirable. A pair gives one of each.

    Args:
        model: As for `Trainer`, which also documents the remaining arguments.
        ref_model: The reference model. The default is the initial policy.
    """

    _config_class = KTOConfig
    _algorithm_class = KTO
    _custom_loss_class = build_custom_loss_algorithm(KTO, extra_inputs=("label",))

    def __init__(
        self,
        model: ModelArgument,
        ref_model: ModelArgument | None = None,
        args: KTOConfig | TrainingArguments | None = None,
        **common: Unpack[TrainerArguments],
    ) -> None:
        self._auxiliary_inputs = AuxiliaryInputs(reference=ref_model)
        super().__init__(model, args, **common)


class PPOTrainer(Trainer[PPOConfig]):
    """Proximal policy optimization, with a value head on the policy.

    Args:
        model: As for `Trainer`, which also documents the remaining arguments.
        reward_funcs: A reward or a list of rewards. Each is a function, `file.py:function`, a URL, a model, a model's
            name, or the name of a built-in reward.
        reward_model: As `reward_funcs`. The rewards of both arguments are added.
        ref_model: The reference model. The default is the initial policy.
        tools: The functions that the model may call. Each may be given as `file.py:function`.
        environment_factory: A class that creates one environment for each episode, or a dict of such classes by name.
        reward_processing_classes: The tokenizer of each reward model.
    """

    _config_class = PPOConfig
    _algorithm_class = PPO

    def __init__(
        self,
        model: ModelArgument,
        reward_funcs: Reward | list[Reward] | None = None,
        *,
        args: PPOConfig | TrainingArguments | None = None,
        reward_model: Reward | list[Reward] | None = None,
        ref_model: ModelArgument | None = None,
        tools: Sequence[Callable[..., object] | str] | str | None = None,
        environment_factory: EnvironmentFactory | Mapping[str, EnvironmentFactory] | None = None,
        reward_processing_classes: PreTrainedTokenizerBase | list[PreTrainedTokenizerBase] | None = None,
        **common: Unpack[TrainerArguments],
    ) -> None:
        rewards = _concatenate_arguments(reward_funcs, reward_model)
        self._auxiliary_inputs = AuxiliaryInputs(
            ref_model, None, rewards, tools, environment_factory, _concatenate_arguments(reward_processing_classes)
        )
        super().__init__(model, args, **common)


class GRPOTrainer(Trainer[GRPOConfig]):
    """Group-relative policy optimization, which compares the completions of each prompt.

    Args:
        model: As for `Trainer`, which also documents the remaining arguments.
        reward_funcs: A reward or a list of rewards. Each is a function, `file.py:function`, a URL, a model, a model's
            name, or the name of a built-in reward.
        reward_model: As `reward_funcs`. The rewards of both arguments are added.
        ref_model: The reference model. The default is the initial policy.
        tools: The functions that the model may call. Each may be given as `file.py:function`.
        environment_factory: A class that creates one environment for each episode, or a dict of such classes by name.
        reward_processing_classes: The tokenizer of each reward model.
    """

    _config_class = GRPOConfig
    _algorithm_class = GRPO
    _custom_loss_class = CustomLossGRPO

    def __init__(
        self,
        model: ModelArgument,
        reward_funcs: Reward | list[Reward] | None = None,
        args: GRPOConfig | TrainingArguments | None = None,
        *,
        reward_model: Reward | list[Reward] | None = None,
        ref_model: ModelArgument | None = None,
        tools: Sequence[Callable[..., object] | str] | str | None = None,
        environment_factory: EnvironmentFactory | Mapping[str, EnvironmentFactory] | None = None,
        reward_processing_classes: PreTrainedTokenizerBase | list[PreTrainedTokenizerBase] | None = None,
        **common: Unpack[TrainerArguments],
    ) -> None:
        args = self._convert_config(args)
        rewards = overlong.resolve_overlong_reward(_concatenate_arguments(reward_funcs, reward_model), args)
        self._auxiliary_inputs = AuxiliaryInputs(
            ref_model, None, rewards, tools, environment_factory, _concatenate_arguments(reward_processing_classes)
        )
        generation_batch.check_rollout_size(args)
        super().__init__(model, args, **common)
        if GRPO.get_spec(self.args) != GRPO.get_spec(args):  # the run was sized before the DeepSpeed config was read
            raise ConfigError(
                "The size of a rollout depends on batch sizes that only the DeepSpeed config has. "
                "Give per_device_train_batch_size and gradient_accumulation_steps as settings too."
            )
        generation_batch.check_rollout_size(self.args)
        generation_batch.log_batch_warnings(self.args)


class RLOOTrainer(GRPOTrainer):
    """REINFORCE with the mean reward of a prompt's other completions as the baseline."""

    _config_class = RLOOConfig


class GKDTrainer(Trainer[GKDConfig]):
    """Generalized knowledge distillation.

    Args:
        model: The student. `Trainer` documents it and the remaining arguments.
        teacher_model: The teacher, which must have the student's tokenizer.
    """

    _config_class = GKDConfig
    _algorithm_class = GKD

    def __init__(
        self,
        model: ModelArgument,
        teacher_model: ModelArgument | None = None,
        args: GKDConfig | TrainingArguments | None = None,
        **common: Unpack[TrainerArguments],
    ) -> None:
        if teacher_model is None:
            teacher_model = getattr(args, "teacher_model_name_or_path", None)
        if teacher_model is None:
            raise ConfigError("GKD needs 'teacher_model'.")
        self._auxiliary_inputs = AuxiliaryInputs(teacher=teacher_model)
        super().__init__(model, args, **common)
