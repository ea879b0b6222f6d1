"""Checkpoints that do not depend on the DeepSpeed release, ZeRO stage or world size. See docs/checkpoints.md."""

from importlib.util import find_spec

from dscompat._support.errors import CheckpointError

if not find_spec("safetensors"):
    raise CheckpointError("Checkpoints need safetensors. Run `pip install safetensors`.")
