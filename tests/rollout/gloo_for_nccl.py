"""Run vLLM's weight-update calls without a GPU, by replacing only NCCL's broadcast with gloo's.

The server imports this as a worker extension, and rank 0 calls `install`.
"""

from datetime import timedelta

import torch
import torch.distributed as dist


class GlooCommunicator:
    disabled = False
    bytes_sent = ()

    def __init__(self, group, device):
        self.group = group
        store = dist.PrefixStore("gloo", group.store)
        self._gloo = dist.ProcessGroupGloo(store, group.rank, group.world_size, timedelta(seconds=20))

    def broadcast(self, tensor, src, stream=None):
        GlooCommunicator.bytes_sent += (tensor.nbytes,)
        self._gloo.broadcast(tensor, src).wait()

    def destroy(self):
        self._gloo = None


def install():
    from vllm.distributed.device_communicators import pynccl

    if not torch.cuda.is_available():
        pynccl.PyNcclCommunicator = GlooCommunicator
        torch.accelerator.current_device_index = lambda: 0


def __getattr__(name):
    if name != "Extension":
        raise AttributeError(name)
    install()
    if not torch.cuda.is_available():
        torch.cuda.current_stream = lambda: None
        torch.accelerator.synchronize = lambda: None
    return type("Extension", (), {})
