"""The settings that the methods share. Each class is one group in `--help`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from dscompat._support.errors import ConfigError
from dscompat._support.safe_text import parse_byte_size, quote_value
from dscompat.config import rope
from dscompat.config.compat import optimizer_names, trl_keys
from dscompat.config.fields import BaseConfig, setting, was_given
from dscompat.config.freezing import FreezingSettings
from dscompat.config.hub import HubSettings

ADAM_SETTINGS = ("adam_beta1", "adam_beta2", "adam_epsilon")
_SCHEDULERS = (
    "linear",
    "cosine",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "warmup_stable_decay",
)
# Arguments of apply_chat_template itself, which never reach the template as variables.
TEMPLATE_ARGUMENTS = frozenset(
    (
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversation",
        "messages",
        "return_assistant_tokens_mask",
        "return_dict",
        "tokenize",
    )
)
_LOGGERS = ("tensorboard", "wandb", "mlflow", "swanlab", "trackio", "comet_ml", "clearml", "dvclive", "codecarbon")
_STRATEGIES = ("no", "steps", "epoch")
_YAML_NO_SYNONYMS = {"false": "no"}  # YAML reads `no` as false
_DEFAULT_PACK_LENGTH = 1024
_COUNT_OR_FRACTION_SETTINGS = ("val_size", "warmup_steps", "save_steps", "eval_steps", "logging_steps")


@dataclass(kw_only=True)
class DataSettings(BaseConfig):
    """The settings of datasets, tokenization and batching."""

    max_length: int | None = setting(
        None, "Limit a prompt and its answer to this many tokens. The default is the model's context length.", ge=2
    )
    truncation_mode: str = setting(
        "keep_start",
        "Choose how to truncate a row that exceeds the length limit, or drop the row.",
        "keep_start",
        "keep_end",
        "drop",
    )
    max_samples: int | None = setting(None, "Use only the first N rows of each dataset.", ge=1)
    val_size: float = setting(0, "Hold out this many rows for evaluation. A value below 1 is a fraction.", ge=0)
    chat_template_path: str | None = setting(
        None, "Use this Jinja file instead of the tokenizer's chat template.", path=True
    )
    template: str | None = setting(
        None, "Format conversations with this LLaMA-Factory template, if the tokenizer's chat template differs from it."
    )
    chat_template_kwargs: dict[str, Any] | None = setting(
        None, "Pass this JSON object of variables to the chat template. A column of this name overrides them."
    )
    enable_thinking: bool | None = setting(
        None, "Enable or disable the chat template's thinking mode. The default is the template's default."
    )
    ignore_empty_think: bool = setting(
        False, "Exclude an empty <think></think> block at the start of an answer from the loss."
    )
    system: str | None = setting(None, "Add this system message to each conversation that has none.")
    eos_token: str | None = setting(None, "Use this token of the vocabulary as the end-of-sequence token.")
    new_special_tokens: list[str] | None = setting(None, "Add these special tokens to the tokenizer.", verbatim=True)
    rope_scaling: Any = setting(
        None, "Scale the rotary position embeddings to max_length: linear, dynamic, yarn or llama3, or a JSON object."
    )
    stop_words: list[str] | None = setting(
        None, "Stop generation at these tokens or strings, in addition to the end-of-turn token.", verbatim=True
    )
    dataset_encoding: str | None = setting(
        None, "Read CSV, TSV and plain text files in this encoding, such as cp1252 or gbk for Excel's CSV."
    )
    dataset_num_proc: int | None = setting(None, "Tokenize the data in this many processes. The default is 1.", ge=1)
    # Not `streaming`, which is a field of TRL's DatasetMixtureConfig. A parser rejects duplicate names.
    stream_dataset: bool = setting(
        False, "Read and tokenize the training rows lazily. Requires max_steps. `streaming` is an alias."
    )
    shuffle_buffer_size: int = setting(1000, "Shuffle a streamed dataset with a buffer of this many rows.", ge=1)
    packing: bool = setting(
        False,
        "Count batch sizes in packs of max_length tokens (1,024 if unset). "
        "Rows are never split, and never attend to each other.",
    )
    shuffle_dataset: bool = setting(True, "Shuffle the training rows in each epoch.")
    dataloader_drop_last: bool = setting(
        False, "Drop the last training rows of an epoch if they do not fill a micro-batch on all ranks, or a rollout."
    )
    seed: int = setting(
        42, "Seed the data order, the validation split, weight initialization and sampling.", ge=0, lt=2**32
    )
    data_seed: int | None = setting(
        None, "Seed the data order and the validation split separately. The default is seed.", ge=0, lt=2**32
    )
    per_device_train_batch_size: int = setting(8, "Set the training micro-batch size of each rank, in rows.", ge=1)
    per_device_eval_batch_size: int = setting(8, "Set the evaluation micro-batch size of each rank, in rows.", ge=1)
    gradient_accumulation_steps: int = setting(1, "Accumulate this many micro-batches for each optimizer step.", ge=1)
    num_train_epochs: float = setting(3, "Train for this many epochs.", gt=0)
    max_steps: int = setting(-1, "Train for this many steps. -1 uses num_train_epochs.", ge=-1)


@dataclass(kw_only=True)
class ImageSettings(BaseConfig):
    """The settings for rows with images."""

    media_dir: str | None = setting(
        None,
        "Resolve image paths in this directory, before the data file's directory and the working directory.",
        path=True,
    )
    image_max_pixels: int | None = setting(None, "Downscale larger images to this many pixels.", ge=1)
    image_min_pixels: int | None = setting(None, "Upscale smaller images to this many pixels.", ge=1)
    freeze_vision_tower: bool = setting(False, "Freeze the vision tower, and add no adapter to it.")
    freeze_multi_modal_projector: bool = setting(
        False, "Freeze the projector between the vision tower and the language model."
    )
    freeze_language_model: bool = setting(False, "Freeze the language model, and add no adapter to it.")


@dataclass(kw_only=True)
class OptimizerSettings(BaseConfig):
    """The settings of the optimizer and the learning rate scheduler."""

    learning_rate: float = setting(1e-6, "Set the peak learning rate.", ge=0)
    optim: str = setting("adamw_torch", "Choose AdamW, SGD, Adagrad, RMSprop, Lion or AdEMAMix, by transformers' name.")
    optim_args: str | None = setting(None, "Pass these arguments to the optimizer, written as name=value,name=value.")
    loraplus_lr_ratio: float | None = setting(
        None, "Multiply the learning rate of LoRA's B matrices by this factor (LoRA+).", gt=0
    )
    loraplus_lr_embedding: float = setting(
        1e-6, "Set the learning rate of the B matrices of embeddings, with LoRA+.", ge=0
    )
    vit_lr: float | None = setting(None, "Train the vision tower at this learning rate.", ge=0)
    aligner_lr: float | None = setting(None, "Train the multimodal projector at this learning rate.", ge=0)
    weight_decay: float = setting(0, "Apply this weight decay to all weights except biases and norms.", ge=0)
    adam_beta1: float = setting(0.9, "Set the decay rate of AdamW's first moment.", ge=0, lt=1)
    adam_beta2: float = setting(0.999, "Set the decay rate of AdamW's second moment.", ge=0, lt=1)
    adam_epsilon: float = setting(1e-8, "Set the epsilon in AdamW's denominator.", gt=0)
    max_grad_norm: float = setting(1.0, "Clip the gradients to this norm. 0 disables clipping.", ge=0)
    lr_scheduler_type: str = setting("linear", "Choose the learning rate scheduler.", *_SCHEDULERS)
    lr_scheduler_kwargs: dict[str, Any] | None = setting(
        None, "Pass this JSON object of arguments to transformers' learning rate scheduler."
    )
    warmup_steps: float = setting(
        0, "Warm the learning rate up for this many steps. A value below 1 is a fraction of the run.", ge=0
    )
    warmup_ratio: float = setting(
        0, "Warm the learning rate up for this fraction of the run, unless warmup_steps is set.", ge=0, le=1
    )
    max_nonfinite_steps: int = setting(
        5, "Stop after this many consecutive optimizer steps are skipped because of NaN or infinite values.", ge=1
    )
    router_aux_loss_coef: float | None = setting(
        None, "Set the weight of a mixture-of-experts router loss, overriding the value in the model's config.", ge=0
    )


@dataclass(kw_only=True)
class PerformanceSettings(BaseConfig):
    """The settings that determine memory use and speed."""

    deepspeed: Any = setting(
        None,
        "Use this DeepSpeed config: a JSON file, zero0 (the default) to zero3, zero2_offload or zero3_offload.",
        path=True,
    )
    bf16: bool | None = setting(
        None, "Train in bfloat16. The default is bfloat16 on a GPU that supports it, and float32 otherwise."
    )
    fp16: bool | None = setting(None, "Train in float16.")
    gradient_checkpointing: bool = setting(False, "Recompute activations in the backward pass, to save memory.")
    sequence_parallel_size: int = setting(1, "Shard each sequence across this many ranks.", ge=1)
    padding_free: bool = setting(
        True, "Pack rows without padding, compute a shared prompt once, and fuse LoRA's operations."
    )
    keep_weights_resident: bool = setting(
        True, "Keep ZeRO-3 weights gathered between passes, up to stage3_max_live_parameters."
    )
    use_liger_kernel: bool = setting(False, "Use Liger's kernels for norms, rotary embeddings and MLPs.")
    disable_dropout: bool = setting(True, "Disable all dropout, including LoRA's.")
    model_init_kwargs: dict[str, Any] | None = setting(None, "Pass this JSON object of arguments to from_pretrained.")
    ddp_timeout: int = setting(1800, "Set the timeout of collective operations, in seconds.", ge=1)
    stall_seconds: float = setting(
        300, "Report where each rank is blocked if startup or the first step takes more than this many seconds.", gt=0
    )


@dataclass(kw_only=True)
class OutputSettings(BaseConfig):
    """The settings of checkpoints, evaluation and logging."""

    output_dir: str = setting("trainer_output", "Write checkpoints, logs and the model to this directory.", path=True)
    overwrite_output_dir: bool = setting(False, "Overwrite an existing run in output_dir.")
    resume_from_checkpoint: bool | str | None = setting(
        None, "Resume from this checkpoint. With true, resume from the latest valid checkpoint.", path=True
    )
    save_strategy: str = setting("steps", "Choose when to save a checkpoint.", *_STRATEGIES, synonyms=_YAML_NO_SYNONYMS)
    save_steps: float = setting(
        500, "Save a checkpoint at this interval of steps. A value below 1 is a fraction of the run.", gt=0
    )
    save_total_limit: int | None = setting(None, "Keep at most this many checkpoints.", ge=1)
    save_only_model: bool = setting(False, "Save only the model, instead of checkpoints. The run then cannot resume.")
    save_on_each_node: bool = setting(
        False,
        "Keep a full replica of each checkpoint and of the model on every node, for nodes without a shared file "
        "system.",
    )
    async_save: bool = setting(True, "Write checkpoints in the background, from a copy in host memory.")
    max_shard_size: str = setting(
        "1GB", "Save the model in shards of approximately this size, which determines the memory that saving needs."
    )
    save_before_eval: bool = setting(True, "Save a checkpoint before each evaluation, and keep it until the next one.")
    load_best_model_at_end: bool = setting(
        False, "Load the weights with the best evaluation result at the end of the run."
    )
    metric_for_best_model: str | None = setting(
        None, "Rank evaluations by this metric, with or without eval_. The default is reward if there is one, or loss."
    )
    greater_is_better: bool | None = setting(
        None, "Treat a higher metric_for_best_model as better. The default is true unless its name ends in loss."
    )
    early_stopping_patience: int | None = setting(
        None, "Stop after this many consecutive evaluations that do not improve metric_for_best_model.", ge=1
    )
    eval_strategy: str | None = setting(
        None,
        "Choose when to evaluate. The default is every eval_steps, and at the end.",
        *_STRATEGIES,
        synonyms=_YAML_NO_SYNONYMS,
        in_parsers="no",  # TRL's scripts look for a test split otherwise
    )
    eval_steps: float | None = setting(
        None, "Evaluate at this interval of steps. A value below 1 is a fraction of the run.", gt=0
    )
    eval_on_start: bool = setting(False, "Evaluate before the first step.")
    logging_strategy: str = setting(
        "steps", "Choose when to log metrics. The last step is always logged.", *_STRATEGIES, synonyms=_YAML_NO_SYNONYMS
    )
    logging_steps: float = setting(
        10, "Log metrics at this interval of steps. A value below 1 is a fraction of the run.", gt=0
    )
    logging_first_step: bool = setting(False, "Log the metrics of the first step.")
    report_to: list[str] | None = setting(
        None, "Send metrics to these loggers, in addition to metrics.jsonl.", "none", *_LOGGERS
    )
    run_name: str | None = setting(None, "Set the name of the run in the loggers.")
    logging_dir: str | None = setting(
        None, "Write TensorBoard logs to this directory. The default is runs/ in output_dir.", path=True
    )
    plot_loss: bool = setting(False, "Plot the loss and reward curves as PNG files.")
    disable_tqdm: bool = setting(False, "Print log lines instead of a progress bar.")


@dataclass(kw_only=True)
class Settings(
    HubSettings, OutputSettings, PerformanceSettings, OptimizerSettings, FreezingSettings, ImageSettings, DataSettings
):
    """The base class of the trainers' configs, with the settings that all methods have."""

    _method: ClassVar[str] = ""

    @classmethod
    def _get_trl_class_name(cls) -> str:
        """Return the name of the corresponding config class in TRL."""
        return "RewardConfig" if cls._method == "rm" else f"{cls._method.upper()}Config"

    @classmethod
    def _translate(cls, key: str, value: object) -> dict[str, Any] | None:
        table = trl_keys.TABLE.select_method(cls._method)
        if key not in table.keys:
            return None
        return {} if value is None else table.translate(key, value)

    @property
    def _optimizer_state_bytes_per_parameter(self) -> int:
        """Return the size of the optimizer state per parameter, in bytes."""
        return optimizer_names.STATE_BYTES_PER_PARAMETER[optimizer_names.get_optimizer_type(self.optim)]

    @property
    def _best_metric(self) -> str:
        """Return the metric that ranks checkpoints. A policy-gradient loss does not measure progress."""
        return self.metric_for_best_model or ("reward" if isinstance(self, RewardSettings) else "loss")

    @property
    def _is_greater_better(self) -> bool:
        return not self._best_metric.endswith("loss") if self.greater_is_better is None else self.greater_is_better

    @property
    def _pack_length(self) -> int | None:
        return (self.max_length or _DEFAULT_PACK_LENGTH) if self.packing else None

    @property
    def _dialect(self) -> str | None:
        """Return the name of the tool whose defaults the config has, or None for a config built in Python."""
        return self._other_keys.get("dialect")

    @property
    def _has_legacy_defaults(self) -> bool:
        """Return whether the run resumes one that began before version 0.2.0, and keeps its data and step unit."""
        return bool(self._other_keys.get("legacy_defaults"))

    @property
    def _data_seed(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed

    @property
    def _eval_strategy(self) -> str | None:
        """Return `eval_strategy`, or None if `no` is only the default of a parser or a tool.

        Such a default does not disable the evaluation of provided data.
        """
        return None if self.eval_strategy == "no" and not was_given(self, "eval_strategy") else self.eval_strategy

    def _get_compared_values(self) -> dict[str, Any]:
        return super()._get_compared_values() | {"eval_strategy": self._eval_strategy}

    @property
    def _max_shard_bytes(self) -> int:
        return parse_byte_size(self.max_shard_size)

    def _check_consistency(self) -> None:
        if not self._max_shard_bytes:
            raise ConfigError(
                f"'max_shard_size' must be a size such as 500MB or 2GB, not {quote_value(self.max_shard_size)}."
            )
        self._check_patterns()
        optimizer_names.get_optimizer_type(self.optim)
        optimizer_names.parse_optimizer_args(self.optim_args)
        if self.bf16 and self.fp16:
            raise ConfigError("'bf16' and 'fp16' are both true. Set only one of them.")
        if (self.image_min_pixels or 0) > (self.image_max_pixels or math.inf):
            raise ConfigError(
                f"image_min_pixels ({self.image_min_pixels}) must be <= image_max_pixels ({self.image_max_pixels})."
            )
        if self.max_steps == 0:
            raise ConfigError("'max_steps' is 0. Set a positive value, or -1 to use num_train_epochs.")
        if self.rope_scaling:
            rope.parse_rope_scaling(self.rope_scaling)
        if not all(token.strip() for token in self.new_special_tokens or ()):
            raise ConfigError("'new_special_tokens' has an empty token.")
        if "" in (self.stop_words or ()):
            raise ConfigError("'stop_words' has an empty string, which would stop every completion immediately.")
        try:
            "a".encode(self.dataset_encoding or "utf-8")
        except (LookupError, ValueError):
            raise ConfigError(
                "'dataset_encoding' must name an encoding, such as cp1252 or gbk, "
                f"not {quote_value(self.dataset_encoding)}."
            ) from None
        variables = self.chat_template_kwargs or {}
        if reserved := variables.keys() & TEMPLATE_ARGUMENTS:
            raise ConfigError(f"'chat_template_kwargs' has '{min(reserved)}', which is not a variable of the template.")
        if self.enable_thinking not in (None, variables.get("enable_thinking", self.enable_thinking)):
            raise ConfigError(
                f"enable_thinking={self.enable_thinking} conflicts with chat_template_kwargs.enable_thinking. "
                "Remove one of them."
            )
        for name in _COUNT_OR_FRACTION_SETTINGS:
            value = getattr(self, name) or 0
            if value > 1 and value != int(value):
                raise ConfigError(f"'{name}' must be an integer, or a fraction below 1, not {value:g}.")

    def _iter_warnings(self) -> Iterator[str]:
        yield from super()._iter_warnings()
        yield from trl_keys.TABLE.select_method(self._method).iter_warnings(self._other_keys)
        yield from self._iter_freezing_warnings()
        if self.chat_template_path:
            yield from self._describe_unused("template", because="'chat_template_path' is set")
        yield from self._iter_length_warnings()
        yield from self._iter_optimizer_warnings()
        yield from self._iter_precision_warnings()
        yield from self._iter_interval_warnings()
        yield from self._iter_logger_warnings()

    def _iter_length_warnings(self) -> Iterator[str]:
        if self.max_steps > 0:
            yield from self._describe_unused("num_train_epochs", because="'max_steps' is set")
        max_prompt_length = getattr(self, "max_prompt_length", None)
        if max_prompt_length is None and self.max_length is None and was_given(self, "max_length"):
            yield from self._describe_unused("truncation_mode", because="'max_length' sets no limit")
        if max_prompt_length not in (None, self.max_length):
            yield from self._describe_unused("max_length", because="'max_prompt_length' is set")

    def _iter_optimizer_warnings(self) -> Iterator[str]:
        if self.optim.startswith(("sgd", "adagrad", "rmsprop")):
            yield from self._describe_unused(*ADAM_SETTINGS, because=f"'optim' is {self.optim}")
        if self.optim.endswith(("4bit", "8bit", "anyprecision")) or self.optim.startswith("paged_"):
            yield f"'optim' is {self.optim}, but its state stays in 32 bits, unpaged. ZeRO shards or offloads it."
        if self.loraplus_lr_ratio is None:
            yield from self._describe_unused("loraplus_lr_embedding", because="'loraplus_lr_ratio' is not set")
        warmups = [name for name in ("warmup_steps", "warmup_ratio") if getattr(self, name)]
        if self.lr_scheduler_type == "constant":
            yield from self._describe_unused(
                *warmups, because="'lr_scheduler_type' is constant, not constant_with_warmup"
            )
        elif len(warmups) == 2:
            yield from self._describe_unused("warmup_ratio", because="'warmup_steps' is set")
        if self.lr_scheduler_kwargs and self.lr_scheduler_type in ("constant", "constant_with_warmup"):
            yield from self._describe_unused(
                "lr_scheduler_kwargs", because=f"{self.lr_scheduler_type} takes no arguments"
            )

    def _iter_precision_warnings(self) -> Iterator[str]:
        options = self.model_init_kwargs or {}
        dtype = options.get("dtype", options.get("torch_dtype"))
        if dtype in (None, "auto") or (self.bf16 is None and self.fp16 is None):
            return
        dtype = str(dtype).removeprefix("torch.")
        precision = "bfloat16" if self.bf16 else "float16" if self.fp16 else "float32"
        if dtype != precision:
            yield f"the dtype {dtype} in 'model_init_kwargs' has no effect, because bf16 and fp16 select {precision}."

    def _iter_interval_warnings(self) -> Iterator[str]:
        if self.save_strategy != "steps":
            yield from self._describe_unused("save_steps", because=f"'save_strategy' is {self.save_strategy}")
        if self.save_strategy == "no" and self.save_before_eval:
            yield from self._describe_unused("save_before_eval", because="'save_strategy' is no")
        if self._eval_strategy in ("no", "epoch"):
            yield from self._describe_unused("eval_steps", because=f"'eval_strategy' is {self.eval_strategy}")
        evaluates_at_logging_steps = self.eval_strategy == "steps" and self.eval_steps is None
        if self.logging_strategy != "steps" and not evaluates_at_logging_steps:
            yield from self._describe_unused("logging_steps", because=f"'logging_strategy' is {self.logging_strategy}")

    def _iter_logger_warnings(self) -> Iterator[str]:
        loggers = set(self.report_to or ())
        if "tensorboard" not in loggers:
            yield from self._describe_unused("logging_dir", because="'report_to' does not have tensorboard")
        if loggers <= {"none", "tensorboard"}:
            yield from self._describe_unused("run_name", because="'report_to' does not have wandb or a logger like it")
        if "none" in loggers and len(loggers) > 1:
            yield "none in 'report_to' has no effect, because the list also names a logger."


@dataclass(kw_only=True)
class ReferenceModelSettings(BaseConfig):
    """The settings of the methods that may have a reference model."""

    ref_model_init_kwargs: dict[str, Any] | None = setting(
        None, "Load a separate reference model, with these arguments overriding model_init_kwargs."
    )


@dataclass(kw_only=True)
class SamplingSettings(BaseConfig):
    """The settings of generation, for the methods that sample completions."""

    max_completion_length: int = setting(512, "Generate at most this many tokens for each completion.", ge=1)
    temperature: float = setting(1.0, "Set the sampling temperature.", gt=0)
    top_k: int | None = setting(0, "Sample from this many of the most probable tokens. 0 disables the filter.", ge=-1)
    top_p: float = setting(
        1.0, "Sample from the most probable tokens whose cumulative probability reaches this value.", gt=0, le=1
    )
    repetition_penalty: float = setting(
        1.0, "Set the repetition penalty. A value above 1 lowers the probability of tokens that already occurred.", gt=0
    )
    rollout_batch_size: int | None = setting(
        None, "Generate this many sequences per batch on each rank. The default is all of the rank's sequences.", ge=1
    )
    ds3_gather_for_generation: bool = setting(
        True, "Gather ZeRO-3 weights once for each rollout. With false they stay sharded, which is slower."
    )
    log_completions: bool = setting(False, "Write sample completions to completions.jsonl.")


@dataclass(kw_only=True)
class RewardSettings(BaseConfig):
    """The settings of prompts and rewards, for the methods that learn from rewards."""

    max_prompt_length: int | None = setting(
        None, "Limit a prompt to this many tokens. The default is max_length.", ge=1
    )
    reward_weights: list[float] | None = setting(None, "Set one weight per reward. The default is 1 for each.")
    reward_label: str | None = setting(
        None, "Use the score of this classifier label as the reward. The default is the second of two labels."
    )
    reward_model_init_kwargs: dict[str, Any] | None = setting(
        None, "Load reward models with these arguments overriding model_init_kwargs."
    )
    reward_timeout: float = setting(60, "Set the timeout of a request to a reward service, in seconds.", gt=0)
    reward_retries: int = setting(3, "Retry a failed request to a reward service this many times.", ge=0)
    cosine_max_len: int | None = setting(
        None,
        "Set the length at which the `cosine` reward reaches its final value. The default is max_completion_length.",
        ge=1,
    )
    cosine_min_len_value_correct: float = setting(1.0, "Set the `cosine` reward of a correct answer of minimum length.")
    cosine_max_len_value_correct: float = setting(0.5, "Set the `cosine` reward of a correct answer of maximum length.")
    cosine_min_len_value_wrong: float = setting(
        -0.5, "Set the `cosine` reward of an incorrect answer of minimum length."
    )
    cosine_max_len_value_wrong: float = setting(
        0.0, "Set the `cosine` reward of an incorrect answer of maximum length."
    )
    repetition_n_grams: int = setting(3, "Set the n-gram size of the `repetition` reward, in words.", ge=1)
    repetition_max_penalty: float = setting(
        -1.0, "Set the `repetition` reward of a completion that consists only of repetitions.", le=0
    )


@dataclass(kw_only=True)
class CustomLossSettings(BaseConfig):
    """The setting of the methods that accept a custom loss function."""

    loss_func: Any = setting(None, "Train with a custom loss: a function, or file.py:function.", path=True)
