"""Test two hosts in network namespaces, whose host names resolve to loopback. Needs root, iproute2 and pdsh."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dscompat.cli import run as run_command
from dscompat.shims.release import NEWEST_VERSION
from matrix import overlays
from tests import forked, tiny

pytestmark = [
    pytest.mark.ranks,
    pytest.mark.slow,
    pytest.mark.skipif(
        not (os.geteuid() == 0 and shutil.which("ip") and shutil.which("pdsh")), reason="needs root, iproute2 and pdsh"
    ),
]
BIN_DIRECTORY = Path(sys.executable).parent
MASTER_ADDRESS = "10.213.0.1"
# Replaces ssh with a login on the host, with an empty environment. $HIDDEN names a directory that host 2 lacks.
# The login has a separate PID namespace, because the deepspeed launcher runs pkill on its hosts when it is stopped.
SSH_STUB = """#!/bin/sh
while [ "${{1#dscompat-}}" = "$1" ]; do shift; done
host=$1
shift
[ "${{host##*-}}" = 2 ] && [ -n "$HIDDEN" ] && hide="mount -t tmpfs none $HIDDEN;"
exec ip netns exec "$host" unshare --uts --pid --kill-child --mount-proc \\
    env -i PATH="$PATH" HOME="$HOME" OMP_NUM_THREADS=1 DSCOMPAT_CACHE={cache} \\
    PYTHONPYCACHEPREFIX="$PYTHONPYCACHEPREFIX" bash -c "hostname localhost; $hide $*"
"""


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    names = [f"dscompat-{os.getpid()}-{index}" for index in (1, 2)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"link add net0 netns {names[0]} type veth peer name net0 netns {names[1]}")
    for index, name in enumerate(names, 1):
        commands += [f"-n {name} addr add 10.213.0.{index}/24 dev net0", f"-n {name} link set net0 up"]
        commands.append(f"-n {name} link set lo up")
    (tmp_path / "ssh").write_text(SSH_STUB.format(cache=tmp_path / "cache"))
    (tmp_path / "ssh").chmod(0o755)
    (tmp_path / "hostfile").write_text("".join(f"{name} slots=1\n" for name in names))
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def run_deepspeed_launcher(*arguments, prefix=(), **environment):
    command = [
        *prefix,
        BIN_DIRECTORY / "deepspeed",
        "--hostfile=hostfile",
        f"--master_addr={MASTER_ADDRESS}",
        *arguments,
    ]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env={**os.environ, **environment})


@pytest.mark.parametrize("launch_mode", ["NNODES", "a hostfile"])
def test_two_hosts_match_single_host_weights(launch_mode, hosts, models, tmp_path):
    settings = {
        "method": "dpo",
        "model": models(),
        "dataset": tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows("dpo")),
    }
    settings |= {"deepspeed": "zero3", "per_device_train_batch_size": 2, "max_steps": 3, "learning_rate": 0.01}
    forked.train(**settings, output_dir=tmp_path / "one", nproc=2)
    arguments = ["train", *forked.build_flags(**settings, output_dir=tmp_path / "two")]
    if launch_mode == "a hostfile":
        result = run_deepspeed_launcher("--module", "dscompat", *arguments)
        assert result.returncode == 0, result.stderr
        assert "so gloo uses net0" in result.stderr
    else:
        variables = f"NNODES=2 MASTER_ADDR={MASTER_ADDRESS} NODE_RANK="
        nodes = [
            subprocess.Popen(["ssh", host, f"{variables}{index}", BIN_DIRECTORY / "dscompat", *arguments])
            for index, host in enumerate(hosts)
        ]
        assert [node.wait(300) for node in nodes] == [0, 0]
    assert (tmp_path / "one/model.safetensors").read_bytes() == (tmp_path / "two/model.safetensors").read_bytes()


@pytest.mark.parametrize("release", ["0.14.5", str(NEWEST_VERSION)])
def test_run_repairs_remote_hosts_or_fails_without_dscompat(release, hosts, tmp_path):
    python_path = overlays.build_environment(release)["PYTHONPATH"]
    (tmp_path / ".deepspeed_env").write_text(f"PYTHONPATH={python_path}\n")
    (tmp_path / "job.py").write_text(
        "import sys, deepspeed\nprint('repaired:', 'dscompat.shims.patching.registry' in sys.modules)"
    )
    repair_options = {"prefix": [BIN_DIRECTORY / "dscompat", "run", "--"], "PYTHONPATH": python_path}
    assert run_deepspeed_launcher("job.py", PYTHONPATH=python_path).stdout.count("repaired: False") == 2
    assert run_deepspeed_launcher("job.py", **repair_options).stdout.count("repaired: True") == 2

    package_directory = Path(run_command.__file__).parent
    result = run_deepspeed_launcher("job.py", **repair_options, HIDDEN=str(package_directory))
    assert result.returncode != 0
    assert "repaired: False" not in result.stdout
    assert "so it would run without the repairs" in result.stderr
