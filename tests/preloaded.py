"""The imports of the fork server in tests/forked.py."""

import gc
import importlib
import os

os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

from dscompat import trainers
from dscompat.shims.patching import registry
from tests.fork_server import TORCH_MODULES

registry.load_deepspeed()
for name in trainers.__all__:
    getattr(trainers, name)
for name in ("dscompat.cli.train.dry_run", "dscompat.cli.nodes", "transformers.models.llama.modeling_llama"):
    importlib.import_module(name)
for name in (*TORCH_MODULES, "datasets", "dscompat.cli.train.execute", "tests.forked", "pytest"):
    importlib.import_module(name)
gc.freeze()
