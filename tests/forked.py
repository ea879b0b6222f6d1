"""Helpers that run the real command line in a process forked from one that has done the slow imports."""

import contextlib
import functools
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preloaded"])


def build_flags(**settings):
    def format_value(value):
        return (
            map(str, value)
            if isinstance(value, list)
            else [json.dumps(value) if isinstance(value, dict) else str(value)]
        )

    return [argument for key, value in settings.items() for argument in (f"--{key}", *format_value(value))]


def _main(arguments, log_path, environment, directory, prepare):
    from dscompat.cli import launch, main, nodes

    os.setsid()
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND), stream)
    launch.launch_local_ranks = functools.partial(launch.launch_local_ranks, start_method="fork")
    nodes.launch_node_ranks = functools.partial(nodes.launch_node_ranks, start_method="fork")
    if prepare:
        prepare()
    sys.argv = ["dscompat", *map(str, arguments)]
    status = main.main()
    sys.stdout.flush()
    os._exit(status)


class Command:
    """A running `dscompat` command. `prepare` runs in the launcher process, and the ranks inherit its changes."""

    def __init__(self, *arguments, prepare=None, directory=".", **environment):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = _context.Process(
            target=_main,
            args=(arguments, self._log.name, {**os.environ, **environment}, os.path.abspath(directory), prepare),
        )
        self.process.start()

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    @property
    def ranks(self):
        return sorted(psutil.Process(self.process.pid).children(), key=lambda child: (child.create_time(), child.pid))

    def wait_until(self, condition, timeout=120):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline and self.process.is_alive(), self.output
            time.sleep(0.002)

    def find_remaining_processes(self):
        def is_in_process_group(process):
            with contextlib.suppress(OSError, psutil.Error):
                # A zombie keeps its files open while one of its threads still waits for the disk.
                has_exited = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
                return os.getpgid(process.pid) == self.process.pid and not has_exited

        return [process for process in psutil.process_iter() if is_in_process_group(process)]

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()
        deadline = time.monotonic() + 30
        while self.find_remaining_processes() and time.monotonic() < deadline:
            time.sleep(0.01)

    def wait(self, timeout=240):
        self.process.join(timeout)
        status, remaining_processes = self.process.exitcode, self.find_remaining_processes()
        self.kill()
        assert status is not None, self.output
        assert not remaining_processes, remaining_processes
        return status


def train(*arguments, prepare=None, **settings):
    command = Command("train", *arguments, *build_flags(**settings), prepare=prepare)
    assert command.wait() == 0, command.output
    return command.output


def train_expecting_error(*arguments, prepare=None, **settings):
    """Run a training command that must fail. Return its only error message, which must be the last output line."""
    command = Command("train", *arguments, *build_flags(**settings), prepare=prepare)
    assert command.wait() == 1, command.output
    assert command.output.count("dscompat: error:") == 1, command.output
    assert "Traceback" not in command.output, command.output
    last_line = command.output.strip().splitlines()[-1]
    assert "dscompat: error:" in last_line, command.output
    return last_line


def read_metrics(directory):
    return [json.loads(line) for line in Path(directory, "metrics.jsonl").read_text().splitlines()]
