"""The config class of each training method."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from dscompat._support import deepspeed_config
from dscompat._support.errors import ConfigError
from dscompat.config.common import (
    CustomLossSettings,
    ReferenceModelSettings,
    RewardSettings,
    SamplingSettings,
    Settings,
)
from dscompat.config.fields import setting
from dscompat.config.importance_sampling import ImportanceSamplingSettings
from dscompat.config.tools import ToolSettings
from dscompat.config.vllm import VllmSettings

_DPO_LOSSES = """sigmoid robust hinge ipo orpo simpo sft cpo odds_ratio sigmoid_norm apo_zero apo_down bco_pair nca_pair
    sppo_hard exo_pair discopop""".split()
_SMOOTHED_LOSSES = {"sigmoid", "robust", "simpo", "cpo", "exo_pair"}
_GRPO_LOSSES = ("dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "fipo", "rloo")
_FIPO_SETTINGS = ("fipo_decay_rate", "fipo_clip_range", "fipo_clip_high_only", "fipo_safety_threshold")


@dataclass(kw_only=True)
class SFTConfig(Settings, CustomLossSettings):
    """The config of `SFTTrainer`, for supervised fine-tuning.

    `train_on` selects the tokens in the loss, and `loss_type` their weights.
    Settings are keyword arguments, and are validated on construction and on assignment.
    """

    _method: ClassVar[str] = "sft"

    learning_rate: float = setting(2e-5, "Set the peak learning rate.", ge=0)
    disable_dropout: bool = setting(False, "Disable all dropout, including LoRA's.")
    train_on: str = setting(
        "answers",
        "Choose the tokens to train on. "
        "whole_messages means all for a row of messages, and answers for a row with a prompt.",
        "answers",
        "last_answer",
        "all",
        "whole_messages",
    )
    loss_type: str = setting(
        "nll",
        "Choose the loss. dft weights each token by its probability, asft adds a KL term to dft, and eaft weights "
        "each token by its entropy.",
        "nll",
        "dft",
        "asft",
        "eaft",
        synonyms={"chunked_nll": "nll"},
    )
    tool_call_weight: float = setting(1.0, "Set the loss weight of the tokens from <tool_call> to </tool_call>.", gt=0)
    asft_alpha: float = setting(0.1, "Set the weight of ASFT's KL divergence from the initial model.", ge=0)
    eaft_alpha: float = setting(1.0, "Raise EAFT's weights to this power.", ge=0)
    neftune_noise_alpha: float | None = setting(None, "Add noise of this scale to the embeddings (NEFTune).", ge=0)

    def _iter_warnings(self) -> Iterator[str]:
        yield from super()._iter_warnings()
        for loss_type in ("asft", "eaft"):
            if self.loss_type != loss_type:
                yield from self._describe_unused(f"{loss_type}_alpha", because=f"'loss_type' is not {loss_type}")


@dataclass(kw_only=True)
class RewardConfig(Settings):
    """The config of `RewardTrainer`, for reward model training on preference pairs.

    The model learns to score the chosen answer of each pair above the rejected one.
    Settings are keyword arguments, and are validated on construction and on assignment.
    """

    _method: ClassVar[str] = "rm"

    learning_rate: float = setting(1e-4, "Set the peak learning rate.", ge=0)
    center_rewards_coefficient: float | None = setting(
        None, "Set the weight of an auxiliary loss that centers the rewards at 0.", ge=0
    )


@dataclass(kw_only=True)
class DPOConfig(Settings, ReferenceModelSettings, CustomLossSettings):
    """The config of `DPOTrainer`, for direct preference optimization and the related losses.

    `loss_type` selects one loss, or several that are summed with `loss_weights`.
    Settings are keyword arguments, and are validated on construction and on assignment.
    """

    _method: ClassVar[str] = "dpo"

    beta: float = setting(0.1, "Set DPO's beta. A higher value keeps the policy closer to the reference model.", gt=0)
    loss_type: list[str] | str = setting("sigmoid", "Choose the loss, or several losses to sum.", *_DPO_LOSSES)
    loss_weights: list[float] | None = setting(None, "Set one weight per loss. The default is 1 for each.")
    label_smoothing: float = setting(0, "Assume that a preference label is wrong with this probability.", ge=0, lt=0.5)
    simpo_gamma: float = setting(0.5, "Set the target reward margin of the SimPO loss.")
    train_on_history: bool = setting(
        False, "Include the assistant's previous turns in the chosen and the rejected answer."
    )
    bco_reward_shift: bool = setting(False, "Subtract the running mean reward in the bco_pair loss.")
    discopop_tau: float = setting(0.05, "Set the temperature of the DiscoPOP loss.", gt=0)
    rpo_alpha: float | None = setting(
        None, "Add an SFT loss of this weight, averaged over all tokens of the chosen answers.", ge=0
    )
    pref_ftx: float = setting(0, "Add an SFT loss of this weight, averaged within each chosen answer first.", ge=0)

    @property
    def _loss_term_weights(self) -> dict[str, float]:
        """Return the weight of each loss term. `ftx` is `sft` averaged within each answer first."""
        weights = dict(zip(self.loss_type, self.loss_weights or [1.0] * len(self.loss_type), strict=True))
        sft_weight = weights.pop("sft", 0) + (self.rpo_alpha or 0)
        if sft_weight:
            weights["sft"] = sft_weight
        if self.pref_ftx:
            weights["ftx"] = self.pref_ftx
        return weights

    def _check_consistency(self) -> None:
        super()._check_consistency()
        if len(set(self.loss_type)) < len(self.loss_type):
            raise ConfigError("'loss_type' names a loss twice. List it once, and set its weight in 'loss_weights'.")
        if self.loss_weights is not None and len(self.loss_weights) != len(self.loss_type):
            raise ConfigError(f"'loss_weights' needs one number for each of {', '.join(self.loss_type)}.")
        if self.label_smoothing and _SMOOTHED_LOSSES.isdisjoint(self.loss_type):
            raise ConfigError(f"'label_smoothing' applies only to the losses {', '.join(sorted(_SMOOTHED_LOSSES))}.")
        if "exo_pair" in self.loss_type and not self.label_smoothing:
            raise ConfigError("The loss exo_pair needs a 'label_smoothing' above 0, such as 0.001.")

    def _iter_warnings(self) -> Iterator[str]:
        yield from super()._iter_warnings()
        if "simpo" not in self.loss_type:
            yield from self._describe_unused("simpo_gamma", because="'loss_type' does not have simpo")
        if "discopop" not in self.loss_type:
            yield from self._describe_unused("discopop_tau", because="'loss_type' does not have discopop")
        if self.bco_reward_shift and "bco_pair" not in self.loss_type:
            yield from self._describe_unused("bco_reward_shift", because="'loss_type' does not have bco_pair")
        if self.loss_type == ["sft"]:
            yield from self._describe_unused("beta", because="'loss_type' is sft")


@dataclass(kw_only=True)
class ORPOConfig(DPOConfig):
    """The config of `ORPOTrainer`, for odds ratio preference optimization.

    As in TRL, the SFT term includes the prompt tokens. No reference model is loaded.
    Settings are keyword arguments, and are validated on construction and on assignment.
    """

    _method: ClassVar[str] = "orpo"

    beta: float = setting(0.1, "Set the weight of the odds-ratio term, relative to the SFT term.", gt=0)
    loss_type: list[str] | str = setting("odds_ratio", "Choose the loss.", "odds_ratio")
    rpo_alpha: float | None = setting(1.0, "Set the weight of the SFT term.", ge=0)


@dataclass(kw_only=True)
class CPOConfig(DPOConfig):
    """The config of `CPOTrainer`, for contrastive preference optimization and SimPO.

    `loss_type` selects between them. No reference model is loaded.
    Settings are keyword arguments, and are validated on construction and on assignment.
    """

    _method: ClassVar[str] = "cpo"

    loss_type: list[str] | str = setting("cpo", "Choose the loss.", "cpo", "simpo", synonyms={"sigmoid": "cpo"})
    rpo_alpha: float | None = setting(1.0, "Set the weight of the SFT term. `cpo_alpha` is an alias.", ge=0)


@dataclass(kw_only=True)
class KTOConfig(Settings, ReferenceModelSettings, CustomLossSettings):
    """The config of `KTOTrainer`, for Kahneman-Tversky optimization.

    Each row is a single answer that is labelled desirable or undesirable.
    Settings are keyword arguments, and are validated on construction and on assignment.
    """

    _method: ClassVar[str] = "kto"

    beta: float = setting(0.1, "Set KTO's beta. A higher value keeps the policy closer to the reference model.", gt=0)
    desirable_weight: float = setting(1.0, "Multiply the loss of desirable answers by this weight.", ge=0)
    undesirable_weight: float = setting(1.0, "Multiply the loss of undesirable answers by this weight.", ge=0)
    pref_ftx: float = setting(0, "Add an SFT loss of this weight on the desirable answers.", ge=0)


@dataclass(kw_only=True)
class PPOConfig(
    Settings,
    ReferenceModelSettings,
    ToolSettings,
    RewardSettings,
    ImportanceSamplingSettings,
    VllmSettings,
    SamplingSettings,
):
    """The config of `PPOTrainer`, for proximal policy optimization with a value head.

    A step is one rollout, which is trained on for `num_ppo_epochs` epochs.
    Settings are keyword arguments, and are validated on construction and on assignment.
    """

    _method: ClassVar[str] = "ppo"

    learning_rate: float = setting(3e-6, "Set the peak learning rate.", ge=0)
    num_ppo_epochs: int = setting(4, "Train on each rollout for this many epochs.", ge=1)
    ppo_buffer_size: int = setting(1, "Collect the rows of this many optimizer steps in each rollout.", ge=1)
    kl_coef: float = setting(0.05, "Set the KL penalty's coefficient, or its initial value if kl_target is set.", ge=0)
    kl_target: float | None = setting(None, "Adapt the KL penalty to reach this KL for each completion.", gt=0)
    kl_horizon: float = setting(10_000, "Adapt the KL penalty over a horizon of this many rows.", gt=0)
    cliprange: float = setting(0.2, "Clip the policy's probability ratio at this distance from 1.", gt=0)
    cliprange_value: float = setting(0.2, "Clip a value estimate at this distance from the rollout's estimate.", gt=0)
    vf_coef: float = setting(0.1, "Multiply the value loss by this weight.", ge=0)
    gamma: float = setting(1.0, "Set the discount factor.", ge=0, le=1)
    lam: float = setting(0.95, "Set the lambda of generalised advantage estimation (GAE).", ge=0, le=1)
    use_score_norm: bool = setting(False, "Standardise rewards by their running mean and standard deviation.")
    whiten_rewards: bool = setting(False, "Scale the per-token rewards to unit variance.")
    missing_eos_penalty: float | None = setting(
        None, "Subtract this penalty from the reward of a completion that has no end-of-sequence token."
    )

    def _check_consistency(self) -> None:
        super()._check_consistency()
        self._check_importance_sampling()

    def _iter_warnings(self) -> Iterator[str]:
        yield from super()._iter_warnings()
        if self.kl_coef == 0:
            yield from self._describe_unused("kl_target", "kl_horizon", because="'kl_coef' is 0")
        elif self.kl_target is None:
            yield from self._describe_unused("kl_horizon", because="'kl_target' is not set")


@dataclass(kw_only=True)
class GRPOConfig(
    Settings,
    ReferenceModelSettings,
    CustomLossSettings,
    ToolSettings,
    RewardSettings,
    ImportanceSamplingSettings,
    VllmSettings,
    SamplingSettings,
):
    """The config of `GRPOTrainer`, for group relative policy optimization and its variants.

    Batch sizes count completions, not prompts. Each prompt has `num_generations` completions.
    Settings are keyword arguments, and are validated on construction and on assignment.
    """

    _method: ClassVar[str] = "grpo"

    num_generations: int = setting(8, "Sample this many completions for each prompt.", ge=2)
    num_iterations: int = setting(1, "Train on each rollout this many times.", ge=1)
    steps_per_generation: int | None = setting(
        None,
        "Generate for this many micro-batches per rank in each rollout. The default is gradient_accumulation_steps.",
        ge=1,
    )
    generation_batch_size: int | None = setting(
        None,
        "Generate this many completions in each rollout. The default is the batch size of one optimizer step.",
        ge=1,
    )
    beta: float = setting(0.0, "Add the KL divergence from the reference model to the loss, with this weight.", ge=0)
    use_bias_correction_kl: bool = setting(True, "Multiply the KL term by the policy's probability ratio.")
    max_token_kl: float | None = setting(None, "Cap each token's KL term in the loss at this value.", gt=0)
    kl_in_reward: bool | None = setting(
        None,
        "Subtract the KL term from the reward, instead of adding it to the loss. "
        "The default is true if baseline is reinforce_plus_plus.",
    )
    epsilon: float = setting(0.2, "Clip the policy's probability ratio at this distance from 1.", gt=0)
    epsilon_high: float | None = setting(
        None,
        "Clip the policy's probability ratio at this distance above 1. The default is epsilon. "
        "For cispo it is the largest ratio itself, and the default is 5.",
        gt=0,
    )
    delta: float | None = setting(
        None, "Cap the policy's probability ratio at this value for negative advantages too.", gt=1
    )
    loss_type: str = setting("dapo", "Choose the loss, and how it is averaged over tokens.", *_GRPO_LOSSES)
    importance_sampling_level: str = setting(
        "token",
        "Compute the probability ratio per token, or per completion as in GSPO.",
        "token",
        "sequence",
        "sequence_token",
    )
    sapo_temperature_pos: float = setting(1.0, "Set the temperature of SAPO's gate for positive advantages.", gt=0)
    sapo_temperature_neg: float = setting(1.05, "Set the temperature of SAPO's gate for negative advantages.", gt=0)
    fipo_decay_rate: float = setting(
        32.0, "Set the half-life, in tokens, of a later token's contribution to FIPO's weight.", gt=0
    )
    fipo_clip_range: float = setting(0.2, "Clip FIPO's weight at this distance from 1. 0 disables clipping.", ge=0)
    fipo_clip_high_only: bool = setting(True, "Set the lower bound of FIPO's weight to 1.")
    fipo_safety_threshold: float = setting(
        4.0,
        "Clip FIPO's weight to [0.8, 1] where the advantage is negative and the ratio exceeds this threshold.",
        gt=0,
    )
    baseline: str = setting(
        "mean",
        "Subtract the group's mean reward, or with rloo that of the other completions. "
        "reinforce_plus_plus subtracts the mean before it takes the standard deviation.",
        "mean",
        "rloo",
        "reinforce_plus_plus",
    )
    scale_rewards: str | None = setting(
        None,
        "Choose the scope of the standard deviation that divides the advantages. "
        "The default is group; none with rloo; batch with reinforce_plus_plus.",
        "group",
        "batch",
        "none",
        synonyms={"true": "group", "false": "none"},  # as in older releases of TRL
    )
    multi_objective_aggregation: str = setting(
        "sum_then_normalize",
        "Compare a group's summed rewards, or standardise each reward within its group first, as in GDPO.",
        "sum_then_normalize",
        "normalize_then_sum",
    )
    normalize_advantages: bool = setting(False, "Standardise the advantages over all completions of a rollout.")
    reward_clip_range: list[float] | None = setting(
        None, "Clip the summed reward to this range: a lower and an upper bound."
    )
    dynamic_sample: bool = setting(False, "Replace prompts whose completions all get the same reward, as in DAPO.")
    max_resample_times: int = setting(
        3, "Resample prompts at most this many times per step, with dynamic_sample.", ge=1
    )
    mask_truncated_completions: bool = setting(False, "Exclude truncated completions from the loss.")
    overlong_filter: bool = setting(
        False,
        "Exclude truncated completions from the loss. dapo and cispo still count their tokens in the denominator.",
    )
    soft_max_length: int | None = setting(
        None, "Set the length from which the `soft_overlong` reward is -1. The default is max_completion_length.", ge=1
    )
    soft_cache_length: int | None = setting(
        None, "Decrease the `soft_overlong` reward from 0 over this many tokens before soft_max_length.", ge=1
    )

    @property
    def _reward_scaling(self) -> str:
        return self.scale_rewards or {"mean": "group", "rloo": "none", "reinforce_plus_plus": "batch"}[self.baseline]

    @property
    def _has_kl_in_reward(self) -> bool:
        is_requested = self.baseline == "reinforce_plus_plus" if self.kl_in_reward is None else self.kl_in_reward
        return is_requested and self.beta > 0

    @property
    def _is_gdpo(self) -> bool:
        return self.multi_objective_aggregation == "normalize_then_sum"

    @property
    def _clip_range(self) -> tuple[float, float]:
        return self.epsilon, self.epsilon_high or (5.0 if self.loss_type == "cispo" else self.epsilon)

    def _check_consistency(self) -> None:
        super()._check_consistency()
        self._check_importance_sampling()
        if self.steps_per_generation and self.generation_batch_size:
            raise ConfigError(
                "'steps_per_generation' and 'generation_batch_size' both set the rollout size. Remove one of them."
            )
        bounds = self.reward_clip_range
        if bounds is not None and (len(bounds) != 2 or bounds[0] > bounds[1]):
            raise ConfigError("'reward_clip_range' must be two numbers, the lower one first.")
        if self._is_gdpo and (self.baseline != "mean" or self._has_kl_in_reward or bounds):
            raise ConfigError(
                "GDPO (normalize_then_sum) never sums the raw rewards. "
                "Remove 'baseline', 'kl_in_reward' and 'reward_clip_range'."
            )
        if self.loss_type == "rloo" and self.importance_sampling_level != "token":
            raise ConfigError("The rloo loss has one ratio for each completion. Remove 'importance_sampling_level'.")
        if self.loss_type == "fipo" and self.importance_sampling_level != "token":
            raise ConfigError(
                "The fipo loss weights each token by a per-token ratio. Remove 'importance_sampling_level'."
            )
        soft_max_length = self.soft_max_length or self.max_completion_length
        if self.soft_cache_length and self.soft_cache_length >= soft_max_length:
            raise ConfigError(f"'soft_cache_length' must be below 'soft_max_length', which is {soft_max_length}.")

    def _iter_warnings(self) -> Iterator[str]:
        yield from super()._iter_warnings()
        yield from self._iter_ratio_warnings()
        if self.beta == 0:
            yield from self._describe_unused(
                "use_bias_correction_kl", "kl_in_reward", "max_token_kl", because="'beta' is 0"
            )
        elif self._has_kl_in_reward:
            yield from self._describe_unused(
                "use_bias_correction_kl", "max_token_kl", because="the KL term is in the reward"
            )
        if self.loss_type != "sapo":
            because = "'loss_type' is not sapo"
            yield from self._describe_unused("sapo_temperature_pos", "sapo_temperature_neg", because=because)
        if self.loss_type != "fipo":
            yield from self._describe_unused(*_FIPO_SETTINGS, because="'loss_type' is not fipo")
        if self._is_gdpo:
            yield from self._describe_unused("scale_rewards", because="GDPO scales by the group and then by the batch")
        if not self.dynamic_sample:
            yield from self._describe_unused("max_resample_times", because="'dynamic_sample' is not true")
        if self.mask_truncated_completions and self.overlong_filter:
            yield from self._describe_unused("overlong_filter", because="'mask_truncated_completions' is true")

    def _iter_ratio_warnings(self) -> Iterator[str]:
        if self.loss_type == "sapo":
            yield from self._describe_unused("epsilon", "epsilon_high", "delta", because="sapo does not clip")
        elif self.loss_type == "cispo":
            yield from self._describe_unused("epsilon", "delta", because="cispo clips only at 'epsilon_high'")
            if self._clip_range[1] < 1:
                yield (
                    f"cispo caps the ratio itself at 'epsilon_high', so {self._clip_range[1]} caps nearly all ratios. "
                    "A typical value is 5."
                )
        if self.importance_sampling_level != "token" and self.loss_type not in ("grpo", "sapo"):
            yield f"the {self.loss_type} loss weights a completion's ratio by its length. For GSPO set loss_type: grpo."
        if not (self.steps_per_generation or self.generation_batch_size):  # else it depends on the number of ranks
            yield from self._iter_single_update_warnings()

    def _iter_single_update_warnings(self) -> Iterator[str]:
        """Yield the warnings that apply if a rollout holds the completions of exactly one optimizer step."""
        if self.num_iterations > 1:
            return
        names = ["epsilon", "epsilon_high", "delta"]
        if self.loss_type == "sapo":
            names = ["sapo_temperature_pos", "sapo_temperature_neg"]
        elif self.loss_type == "fipo":
            names += _FIPO_SETTINGS
        elif self.loss_type == "cispo":
            names = ["epsilon_high"] if self._clip_range[1] >= 1 else []
        yield from self._describe_unused(*names, because="the probability ratio stays at 1 when 'num_iterations' is 1")


@dataclass(kw_only=True)
class RLOOConfig(GRPOConfig):
    """The config of `RLOOTrainer`, for REINFORCE leave-one-out.

    It is `GRPOConfig` with the RLOO loss and baseline, and with TRL's defaults.
    Settings are keyword arguments, and are validated on construction and on assignment.
    """

    _method: ClassVar[str] = "rloo"

    num_generations: int = setting(2, "Sample this many completions for each prompt.", ge=2)
    beta: float = setting(0.05, "Subtract the KL divergence from the reference model, with this weight.", ge=0)
    kl_in_reward: bool | None = setting(True, "Subtract the KL term from the reward, instead of adding it to the loss.")
    loss_type: str = setting("rloo", "Choose the loss.", "rloo")
    baseline: str = setting("rloo", "Subtract the mean reward of the prompt's other completions.", "rloo")


@dataclass(kw_only=True)
class GKDConfig(Settings, VllmSettings, SamplingSettings):
    """The config of `GKDTrainer`, for generalized knowledge distillation.

    `lmbda` is the fraction of answers that the student generates, and `beta` selects the divergence.
    Settings are keyword arguments, and are validated on construction and on assignment.
    """

    _method: ClassVar[str] = "gkd"

    learning_rate: float = setting(2e-5, "Set the peak learning rate.", ge=0)
    max_completion_length: int = setting(128, "Generate at most this many tokens for each completion.", ge=1)
    temperature: float = setting(0.9, "Set the sampling temperature.", gt=0)
    loss_temperature: float = setting(1.0, "Divide both models' logits by this temperature in the loss.", gt=0)
    beta: float = setting(
        0.5, "Interpolate the loss between KL(teacher, student) at 0 and KL(student, teacher) at 1.", ge=0, le=1
    )
    lmbda: float = setting(0.5, "Set the fraction of the answers that the student generates.", ge=0, le=1)
    seq_kd: bool = setting(False, "Generate answers with the teacher, instead of taking them from the dataset.")
    sft_alpha: float = setting(
        0, "Add an SFT loss of this weight on the answers that the student did not generate.", ge=0
    )
    teacher_model_init_kwargs: dict[str, Any] | None = setting(
        None, "Load the teacher with these arguments overriding model_init_kwargs."
    )
    teacher_deepspeed: Any = setting(
        None, "Use this DeepSpeed config for the teacher. The default is the student's config.", path=True
    )
    offload_teacher_model: bool = setting(False, "Keep the teacher's weights on the CPU, sharded by ZeRO-3.")

    def _iter_warnings(self) -> Iterator[str]:
        yield from super()._iter_warnings()
        if self.lmbda == 1:
            enabled = [name for name in ("seq_kd", "sft_alpha") if getattr(self, name)]
            yield from self._describe_unused(*enabled, because="the student generates every answer when 'lmbda' is 1")
        if self.lmbda == 0 and not self.seq_kd:
            sampling = [field.name for field in fields(SamplingSettings)]
            yield from self._describe_unused(*sampling, because="no training answer is generated when 'lmbda' is 0")
        if self.offload_teacher_model and self.teacher_deepspeed:
            stage = deepspeed_config.read_config(self.teacher_deepspeed)["zero_optimization"]["stage"]
            if stage != 3:
                yield f"'offload_teacher_model' runs the teacher at stage 3, not at the {stage} of 'teacher_deepspeed'."


CONFIGS: dict[str, type[Settings]] = {
    "sft": SFTConfig,
    "rm": RewardConfig,
    "dpo": DPOConfig,
    "kto": KTOConfig,
    "ppo": PPOConfig,
    "grpo": GRPOConfig,
    "gkd": GKDConfig,
}
# Each variant is a method of CONFIGS with different defaults.
VARIANTS: dict[str, type[Settings]] = {"orpo": ORPOConfig, "cpo": CPOConfig, "rloo": RLOOConfig}
ALL_CONFIGS = CONFIGS | VARIANTS


def get_base_method(method: str) -> str:
    """Return the method that `method` is a variant of, or `method` itself."""
    return next(name for name, config in CONFIGS.items() if issubclass(ALL_CONFIGS[method], config))
