"""Selecting the device of a test's processes: the CPU, a real GPU, or a simulated one.

A simulated GPU is a directory with a `build` script and a module `standin`, which gives a CPU build of torch CUDA
devices with streams. It is not part of this repository.
"""

import functools
import os
import subprocess
import sys
from pathlib import Path

from matrix import cache, environments

_SIMULATOR = Path(os.environ.get("DSCOMPAT_TEST_SIMULATOR", cache.ROOT.parent / "shared/stand-in-gpu"))
# Read before conftest.py hides the GPUs from pytest's own process.
_VISIBLE_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")
_STREAM_ERRORS = ("race", "reuse", "wrong-gpu", "nccl-from-thread")


def get_selected():
    return os.environ.get("DSCOMPAT_TEST_DEVICE", "cpu")


def _build_environment_with_gpus():
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    return environment if _VISIBLE_GPUS is None else environment | {"CUDA_VISIBLE_DEVICES": _VISIBLE_GPUS}


@functools.cache
def count_real_gpus():
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.check_output(command, env=_build_environment_with_gpus()))


@functools.cache
def find_gpu_problem():
    """Return why there is no real or simulated GPU, or None if there is one."""
    if count_real_gpus():
        return None
    if not (_SIMULATOR / "standin.py").exists():
        return "there is no GPU, and no simulated one"
    if environments.find_python(environments.SIMULATOR_PYTHON) is None:
        return f"there is no GPU, and the simulated one needs {environments.SIMULATOR_PYTHON}"
    return None


def uses_simulator():
    return get_selected() == "gpu" and not count_real_gpus()


@functools.cache
def build_simulator():
    """Return the simulated GPU's interpreter and shared library."""
    python = environments.create_for_simulator()

    def build(directory):
        directory.mkdir()
        subprocess.run(["bash", _SIMULATOR / "build", python, directory / "libstandin.so"], check=True)

    digest = cache.get_digest(f"{python} {(_SIMULATOR / 'standin.cpp').read_text()}")
    return python, cache.create_once(f"simulators/{digest}", build) / "libstandin.so"


def build_command(code):
    """Return the command that runs the Python source `code` on the selected device."""
    if uses_simulator():
        return [build_simulator()[0], "-c", f"import standin\n{code}"]
    return [sys.executable, "-c", code]


def build_environment(rank, world_size, port, python_path=()):
    """Return the environment of one rank on the selected device. `python_path` precedes the inherited PYTHONPATH."""
    environment = _build_environment_with_gpus()
    environment.pop("DS_ACCELERATOR", None)
    paths = [*python_path, cache.ROOT, os.environ.get("PYTHONPATH")]
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": 1}
    if get_selected() == "cpu":
        variables |= {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    elif uses_simulator():
        paths.append(_SIMULATOR)
        variables |= {"STANDIN_LIBRARY": build_simulator()[1], "STANDIN_GPUS": world_size}
    elif count_real_gpus() < world_size:
        # NCCL refuses two ranks on one GPU of one host, so each rank is a host, connected through loopback sockets.
        variables |= {"LOCAL_RANK": rank % count_real_gpus(), "LOCAL_WORLD_SIZE": 1, "NCCL_HOSTID": f"rank{rank}"}
        variables |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
    variables["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    return environment | {name: str(value) for name, value in variables.items()}


def get_simulator():
    """Return the simulated GPU's module if this process runs on it, else None."""
    return sys.modules.get("standin")


@functools.cache
def complete_simulator():
    """Give the simulated GPU the operations that some model families need and that it lacks. Return their library."""
    import torch
    from torch.utils._pytree import tree_map_only

    def run_on_cpu(operation):
        def run(first, *arguments):
            result = operation(*tree_map_only(torch.Tensor, torch.Tensor.cpu, (first, *arguments)))
            return tree_map_only(torch.Tensor, lambda tensor: tensor.to(first.device), result)

        return run

    library = torch.library.Library("aten", "IMPL")
    for name in ("convolution", "convolution_backward"):
        library.impl(name, run_on_cpu(getattr(torch.ops.aten, name).default), "CUDA")
    library.impl("mm.dtype", lambda left, right, dtype: left.to(dtype) @ right.to(dtype), "CUDA")
    library.impl("_conj", lambda tensor: torch.complex(tensor.real, -tensor.imag), "CUDA")  # it drops the lazy flag
    return library


def assert_no_stream_errors():
    """Fail if the simulated GPU has recorded a race between streams, or another misuse, since the last call."""
    if simulator := get_simulator():
        errors = [": ".join(event) for event in simulator.events if event[0] in _STREAM_ERRORS]
        simulator.events.clear()
        assert not errors, "\n".join(errors[:10])


if __name__ == "__main__" and not count_real_gpus() and not find_gpu_problem():
    build_simulator()  # so that the first test on it need not wait
