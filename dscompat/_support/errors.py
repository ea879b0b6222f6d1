"""The exceptions that dscompat raises, and its warning category."""

from dscompat._support.safe_text import sanitize_text


class CompatError(Exception):
    """The base class of dscompat's exceptions. Secrets and terminal escape codes are removed from the message."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(sanitize_text(arg) if isinstance(arg, str) else arg for arg in args))


class ConfigError(CompatError):
    """A setting, argument or recipe is invalid, or conflicts with another."""


class DataError(CompatError):
    """A dataset, file or row cannot be read or tokenized."""


class ModelError(CompatError):
    """A model, adapter or tokenizer cannot be loaded, or does not support the requested use."""


class CheckpointError(CompatError):
    """A checkpoint, saved model or output directory cannot be read or written, or does not match the run."""


class DeepSpeedError(CompatError):
    """DeepSpeed is missing, or the installed release cannot run this config or this call correctly."""


class DistributedError(CompatError):
    """The ranks cannot start or communicate, or their inputs or operations differ."""


class RolloutError(CompatError):
    """Generation, a tool, an environment or a reward failed."""


class TrainingError(CompatError):
    """Training diverged, the gradient check failed, or a callback raised an exception."""


class UntestedVersionWarning(UserWarning):
    """The installed DeepSpeed is newer than any release that dscompat was tested on."""


def get_error_category(error: BaseException) -> type[CompatError]:
    """Return the most specific class of this module that `error` is an instance of, or else CompatError."""
    return next((cls for cls in type(error).__mro__ if cls.__module__ == __name__), CompatError)
