"""The public API for reading, writing and managing checkpoints without an engine. It requires safetensors."""

from dscompat._adapter.checkpoint.deepspeed_format import ZeroCheckpoint, is_deepspeed_checkpoint
from dscompat._adapter.checkpoint.files import (
    MANIFEST_FILE,
    ShardReader,
    delete_checkpoint,
    list_checkpoint_files,
    read_manifest,
    verify_shard,
)
from dscompat._adapter.checkpoint.load import read_state
from dscompat._adapter.checkpoint.replication import NodeReplicas
from dscompat._adapter.checkpoint.save import finish_replacement, get_sibling_path, repair_replicas, write_snapshot
from dscompat._adapter.checkpoint.snapshot import Snapshot
from dscompat._adapter.checkpoint.state_encoding import decode_state

__all__ = [
    "MANIFEST_FILE",
    "NodeReplicas",
    "ShardReader",
    "Snapshot",
    "ZeroCheckpoint",
    "decode_state",
    "delete_checkpoint",
    "finish_replacement",
    "get_sibling_path",
    "is_deepspeed_checkpoint",
    "list_checkpoint_files",
    "read_manifest",
    "read_state",
    "repair_replicas",
    "verify_shard",
    "write_snapshot",
]
