"""A fork server that starts ranks from a process that has already imported torch, but never DeepSpeed."""

import atexit
import gc
import importlib
import os
import signal
import socket
import subprocess
import sys
import traceback
from importlib import metadata
from multiprocessing.connection import Connection, Pipe

from tests import devices

TORCH_MODULES = ("torch", "torch._dynamo", "torch._inductor.compile_fx")
_LIBRARY_MODULES = ("transformers.models.llama.modeling_llama", "accelerate", "peft")
# These are read when a process starts or imports torch, so each combination needs its own server.
_STARTUP_VARIABLES = ("MALLOC_MMAP_THRESHOLD_", "THP_MEM_ALLOC_ENABLE", "STANDIN_GPUS", "CUDA_VISIBLE_DEVICES")
_servers = {}


def _open_socket(pipe):
    """Open a socket for passing descriptors. multiprocessing's protocol for that differs between Python versions."""
    return socket.socket(fileno=os.dup(pipe.fileno()))


def _run_child(function_name, descriptor, environment, directory):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    module_name, _, name = function_name.rpartition(".")
    try:
        getattr(importlib.import_module(module_name), name)(Connection(descriptor))
    except EOFError:  # the test process has exited
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def serve(descriptor, module_names):
    """Fork a child for each request on the pipe `descriptor`. It is the main function of a server."""
    gc.disable()  # the imports create almost no garbage, and take a fifth longer with collections
    for name in module_names:
        importlib.import_module(name)
    assert "deepspeed" not in sys.modules
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the children are reaped automatically
    pipe = Connection(descriptor)
    while request := pipe.recv():
        function_name, environment, directory = request
        with _open_socket(pipe) as connection:
            (child_descriptor,) = socket.recv_fds(connection, 1, 1)[1]
        if (pid := os.fork()) == 0:
            pipe.close()
            _run_child(function_name, child_descriptor, environment, directory)
        os.close(child_descriptor)
        pipe.send(pid)


def _select_modules(replaces_libraries):
    if devices.get_selected() == "gpu":  # an import could initialize CUDA, which does not survive a fork
        return ()
    imports_deepspeed = metadata.version("transformers").startswith("4.")
    return TORCH_MODULES if replaces_libraries or imports_deepspeed else TORCH_MODULES + _LIBRARY_MODULES


def start_process(function_name, environment, *, replaces_libraries):
    """Call the named function with a pipe in a new process. Return the process's id and the pipe's other end.

    `replaces_libraries` is true if the PYTHONPATH of `environment` holds other releases of transformers or PEFT.
    """
    module_names = _select_modules(replaces_libraries)
    key = (module_names, *map(environment.get, _STARTUP_VARIABLES))
    if key not in _servers:
        pipe, server_pipe = Pipe()
        code = f"from tests import fork_server; fork_server.serve({server_pipe.fileno()}, {module_names})"
        world_size = int(environment["WORLD_SIZE"])
        with server_pipe:
            process = subprocess.Popen(
                devices.build_command(code),
                env=devices.build_environment(0, world_size, 0),
                pass_fds=[server_pipe.fileno()],
            )
        _servers[key] = process, pipe
    _, pipe = _servers[key]
    parent_pipe, child_pipe = Pipe()
    with child_pipe, _open_socket(pipe) as connection:
        pipe.send((function_name, environment, os.getcwd()))
        socket.send_fds(connection, [b"."], [child_pipe.fileno()])
        return pipe.recv(), parent_pipe


@atexit.register
def _stop_servers():
    for process, _ in _servers.values():
        process.kill()
        process.wait()
