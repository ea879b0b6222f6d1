"""The `dscompat export` command, which converts a checkpoint to a model or an adapter for `from_pretrained`."""

from __future__ import annotations

import argparse
import math
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dscompat._support.errors import ConfigError
from dscompat._support.safe_text import escape_control_characters, parse_byte_size

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def _parse_size(text: str) -> int:
    if not parse_byte_size(text):
        raise argparse.ArgumentTypeError(f"must be a size such as 500MB or 2GB; got {text!r}")
    return parse_byte_size(text)


def _parse_alpha(text: str) -> float:
    try:
        alpha = float(text)
    except ValueError:
        alpha = math.nan
    if not 0 < alpha < math.inf:
        raise argparse.ArgumentTypeError(f"must be a finite number above 0; got {text!r}")
    return int(alpha) if alpha.is_integer() else alpha


def _parse_path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return Path(os.path.expanduser(text))


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dscompat export",
        description="Writes a checkpoint as a model or an adapter, with its tokenizer, for from_pretrained. "
        "It needs no DeepSpeed and no GPU, and holds about one output shard in memory.",
        allow_abbrev=False,
    )
    add_argument = parser.add_argument
    add_argument(
        "checkpoint",
        metavar="CHECKPOINT",
        type=_parse_path,
        help="the directory of a checkpoint, an adapter or a model",
    )
    add_argument("output", metavar="OUT", type=_parse_path, help="the directory to write, which must be new or empty")
    add_argument("--merge", action="store_true", help="merge the LoRA adapter into its base, and write a full model")
    add_argument(
        "--dtype",
        choices=[*_DTYPES.values(), *_DTYPES],
        metavar="D",
        help="float32, bfloat16 or float16 (default: the precision of the run)",
    )
    add_argument("--model", metavar="BASE", help="the base model, if it has moved or the checkpoint does not name it")
    add_argument("--revision", help="the branch, tag or commit of the base model on the Hugging Face Hub")
    add_argument(
        "--max_shard_size",
        "--max-shard-size",
        type=_parse_size,
        default="1GB",
        metavar="SIZE",
        help="the size of each weight file, which determines the peak memory (default: 1GB)",
    )
    add_argument(
        "--trust_remote_code", "--trust-remote-code", action="store_true", help="run the model's custom Python code"
    )

    legacy_group = parser.add_argument_group("for LoRA checkpoints that do not store their settings")
    exclusive_group = legacy_group.add_mutually_exclusive_group()
    exclusive_group.add_argument(
        "--lora_alpha", "--lora-alpha", type=_parse_alpha, metavar="ALPHA", help="the run's lora_alpha"
    )
    exclusive_group.add_argument(
        "--adapter_config",
        "--adapter-config",
        type=_parse_path,
        metavar="FILE",
        help="an adapter_config.json with the run's LoRA settings (default: the one in the run's directory)",
    )
    legacy_group.add_argument(
        "--use_rslora", "--use-rslora", action="store_true", help="the run used rank-stabilized LoRA"
    )
    return parser


@contextmanager
def _raise_on_signals() -> Iterator[None]:
    """Raise SystemExit on SIGTERM and SIGHUP, so that an interrupted export removes its incomplete directory.

    Under nohup, SIGHUP stays ignored.
    """
    signal_numbers = [
        signal_number
        for signal_number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(signal_number) == signal.SIG_DFL
    ]
    for signal_number in signal_numbers:
        signal.signal(signal_number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for signal_number in signal_numbers:
            signal.signal(signal_number, signal.SIG_DFL)


def main(arguments: list[str]) -> int:
    parser = _create_parser()
    flags = parser.parse_args(arguments)
    if flags.use_rslora and flags.lora_alpha is None:
        parser.error("--use_rslora needs --lora_alpha")
    try:
        import torch

        from dscompat.export.from_checkpoint import export_checkpoint
        from dscompat.export.inputs import ExportSettings
    except ModuleNotFoundError as error:
        raise ConfigError(f"Exporting needs {error.name}. Run `pip install torch transformers peft`.") from None

    settings = ExportSettings(
        merge=flags.merge,
        dtype=getattr(torch, _DTYPES.get(flags.dtype) or flags.dtype) if flags.dtype else None,
        base=os.path.expanduser(flags.model) if flags.model else None,
        max_shard_bytes=flags.max_shard_size,
        lora_alpha=flags.lora_alpha,
        use_rslora=flags.use_rslora,
        adapter_config=flags.adapter_config,
        options={"trust_remote_code": flags.trust_remote_code, "revision": flags.revision},
    )
    with _raise_on_signals():
        exported = export_checkpoint(flags.checkpoint, flags.output, settings)

    artifact_type = "adapter" if exported.is_adapter else "model"
    dtype = str(exported.dtype).removeprefix("torch.")
    print(escape_control_characters(f"The {artifact_type} is saved in {flags.output}, in {dtype}. Load it with"))
    print(f"    {exported.loading_code}")
    return 0
