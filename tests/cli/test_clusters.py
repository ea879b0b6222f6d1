"""Test that the processes of every cluster launch mode join one run."""

import os
import signal

import pytest

from dscompat import DistributedError
from dscompat._support import launcher_environment
from tests import forked, ranks, tiny
from tests.tiers import mark_slow

# The variables that SLURM 22.05 and Open MPI 4.1 set.
SBATCH_ENVIRONMENT = {
    "SLURM_JOB_ID": "7",
    "SLURM_PROCID": "0",
    "SLURM_NTASKS": "16",
    "SLURM_NNODES": "2",
    "ENVIRONMENT": "BATCH",
}
SBATCH_ENVIRONMENT |= {"SLURM_JOB_NODELIST": "gpu[07-08]", "SLURM_LOCALID": "0"}
MPI_ENVIRONMENT = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}
MPI_ENVIRONMENT |= {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}
SINGLE_NODE = (0, 1, "")


def build_srun_environment(task_index, task_count, node_count, node_list="gpu[07-08]"):
    step = {
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NUM_TASKS": task_count,
        "SLURM_STEP_NUM_NODES": node_count,
        "SLURM_PROCID": task_index,
    }
    step |= {"SLURM_LOCALID": task_index % (task_count // node_count), "SLURM_STEP_NODELIST": node_list}
    return SBATCH_ENVIRONMENT | {name: str(value) for name, value in step.items()}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, SINGLE_NODE),
        (SBATCH_ENVIRONMENT, SINGLE_NODE),
        (build_srun_environment(0, 1, 1), SINGLE_NODE),
        (build_srun_environment(0, 8, 1) | {"SLURM_PTY_PORT": "1"}, SINGLE_NODE),
        (build_srun_environment(9, 16, 2), None),
        (build_srun_environment(1, 2, 2), (1, 2, "gpu07")),
        (build_srun_environment(1, 2, 2) | {"NNODES": "2", "NODE_RANK": "0", "MASTER_ADDR": "head"}, (1, 2, "head")),
        (
            build_srun_environment(1, 2, 2)
            | {"RANK": "11", "LOCAL_RANK": "3", "WORLD_SIZE": "16", "NPROC_PER_NODE": "8"},
            None,
        ),
        (SBATCH_ENVIRONMENT | {"NNODES": "2", "NODE_RANK": "1", "MASTER_ADDR": "head"}, (1, 2, "head")),
        (build_srun_environment(0, 1, 1) | MPI_ENVIRONMENT, (1, 2, "gpu07")),
        (MPI_ENVIRONMENT | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, None),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}, None),
        ({"RANK": "3", "WORLD_SIZE": "4", "NPROC_PER_NODE": "8", "MASTER_ADDR": "head"}, (3, 4, "head")),
        ({"RANK": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "head"}, None),
    ],
)
def test_find_node_to_launch_distinguishes_ranks_from_nodes(environment, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", environment)
    node = launcher_environment.find_node_to_launch(None)
    assert (node and (node.rank, node.count, node.master_address)) == expected


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"NNODES": "two"}, "NNODES is 'two'"),
        ({"NNODES": "2", "MASTER_ADDR": "head"}, "NODE_RANK is not set"),
        ({"NNODES": "2", "NODE_RANK": "2", "MASTER_ADDR": "head"}, "NODE_RANK is 2"),
        ({"NNODES": "2", "NODE_RANK": "1"}, "set MASTER_ADDR"),
        (build_srun_environment(1, 2, 2) | {"NNODES": "4"}, "the job has 2 nodes"),
        (MPI_ENVIRONMENT, "mpirun -x MASTER_ADDR"),
    ],
)
def test_node_error_names_the_missing_or_invalid_variable(environment, message, monkeypatch):
    monkeypatch.setattr(os, "environ", environment)
    with pytest.raises(DistributedError, match=message):
        launcher_environment.find_node_to_launch(None).check_complete()


def test_parse_first_host_expands_slurm_node_lists():
    node_lists = ["a1,b[2-3]", "gpu[07-09,12],big1", "rack[2,4]-n[010-011].site", "solo"]
    assert list(map(launcher_environment.parse_first_host, node_lists)) == ["a1", "gpu07", "rack2-n010.site", "solo"]


@pytest.fixture(scope="module")
def baseline_run(models, tmp_path_factory):
    """Return the settings of a run, and its losses on two ranks of one node."""
    directory = tmp_path_factory.mktemp("one-machine")
    settings = {
        "method": "dpo",
        "model": models(),
        "dataset": tiny.write_rows(directory / "rows.jsonl", tiny.make_rows("dpo")),
    }
    settings |= {"deepspeed": "zero3", "per_device_train_batch_size": 2, "max_steps": 3, "learning_rate": 0.01}
    settings |= {"logging_steps": 1}
    forked.train(**settings, output_dir=directory / "out", nproc=2)
    return settings, read_losses(directory / "out")


def read_losses(directory):
    return [entry["loss"] for entry in forked.read_metrics(directory)]


def build_process_environment(launch_mode, process_index, port):
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    return {
        "srun, a task for each rank": build_srun_environment(process_index, 2, 1) | {"MASTER_PORT": str(port)},
        "srun, a task for each node": build_srun_environment(process_index, 2, 2, "localhost,other")
        | {"MASTER_PORT": str(port)},
        "NNODES": rendezvous | {"NNODES": "2", "NODE_RANK": str(process_index)},
        "RANK of a node": rendezvous | {"WORLD_SIZE": "2", "RANK": str(process_index), "NPROC_PER_NODE": "1"},
    }[launch_mode]


def start_commands(launch_mode, output_directories, *, prepare=None, **settings):
    port = ranks.find_free_port()
    return [
        forked.Command(
            "train",
            *forked.build_flags(**settings, output_dir=directory),
            prepare=prepare,
            **build_process_environment(launch_mode, process_index, port),
        )
        for process_index, directory in enumerate(output_directories)
    ]


@pytest.mark.ranks
@pytest.mark.parametrize(
    "launch_mode",
    ["srun, a task for each rank", "srun, a task for each node", *mark_slow(["NNODES", "RANK of a node"])],
)
def test_cluster_launch_matches_single_node_losses(launch_mode, baseline_run, tmp_path):
    settings, expected = baseline_run
    commands = start_commands(launch_mode, [tmp_path, tmp_path], **settings)
    assert [command.wait() for command in commands] == [0, 0], commands[0].output + commands[1].output
    assert read_losses(tmp_path) == expected
    assert "".join(command.output for command in commands).count("Trained for 3 steps") == 1


def pause_in_step_2():
    from tests.trainers import test_fault_injection

    test_fault_injection.install_step_hook(2, test_fault_injection.pause_training)


@pytest.mark.ranks
@pytest.mark.slow
def test_node_local_disks_need_save_on_each_node_and_resume_after_sigterm(baseline_run, tmp_path):
    settings, expected = baseline_run
    output_directories = [tmp_path / "a", tmp_path / "b"]
    for command in start_commands("NNODES", output_directories, **settings):
        assert command.wait() == 1
        assert "save_on_each_node: true" in command.output.strip().splitlines()[-1], command.output
        assert "Traceback" not in command.output

    commands = start_commands("NNODES", output_directories, **settings, save_on_each_node=True, prepare=pause_in_step_2)
    commands[1].wait_until(lambda: (output_directories[1] / "paused").exists())
    os.kill(commands[1].process.pid, signal.SIGTERM)
    assert [command.wait() for command in commands] == [143, 143], commands[0].output

    commands = start_commands(
        "NNODES", output_directories[::-1], **settings, save_on_each_node=True, resume_from_checkpoint=True
    )
    assert [command.wait() for command in commands] == [0, 0], commands[0].output
    assert "after step 2 of 3" in commands[0].output
    assert read_losses(output_directories[0]) == read_losses(output_directories[1]) == expected


@pytest.mark.ranks
def test_rendezvous_timeout_names_the_master_address(baseline_run, tmp_path):
    (command,) = start_commands("NNODES", [tmp_path], **baseline_run[0], ddp_timeout=1)
    assert command.wait(60) == 1
    assert "The rendezvous at 127.0.0.1" in command.output.strip().splitlines()[-1]
