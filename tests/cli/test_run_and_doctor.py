import json
import os
import re
import select
import shutil
import signal
import subprocess
import sys

import pytest

from dscompat.shims.faults.error_patterns import DIAGNOSTIC_ONLY_FAULTS
from dscompat.shims.release import NEWEST_VERSION
from matrix import overlays
from tests import ranks
from tests.tiers import mark_slow

pytestmark = pytest.mark.ranks

DSCOMPAT = [sys.executable, "-m", "dscompat"]


def run_dscompat(*arguments, **options):
    return subprocess.run([*DSCOMPAT, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def test_run_repairs_grandchild_process_and_keeps_user_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("IS_USER_MODULE = True")
    (tmp_path / "child.py").write_text(
        "import sys, sitecustomize\nassert sitecustomize.IS_USER_MODULE and 'dscompat' not in sys.modules\n"
        "import deepspeed\nassert deepspeed.__version__ == '0.14.0'\n"
        "assert deepspeed.runtime.zero.parameter_offload.DeepSpeedZeRoOffload._register_deepspeed_module\nsys.exit(7)"
    )
    environment = overlays.build_environment("0.14.0")
    environment["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
    result = run_dscompat("run", "--", "sh", "-c", f"{sys.executable} {tmp_path}/child.py; exit $?", env=environment)
    assert result.returncode == 7, result.stderr
    assert result.stderr.count("dscompat: repairing") == 1


def test_run_forwards_signals_and_exits_127_for_missing_program():
    with subprocess.Popen(
        [*DSCOMPAT, "run", "--", "sh", "-c", "echo up; exec sleep 60"], stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(10) == -signal.SIGTERM
    assert run_dscompat("run", "--", "no-such-program").returncode == 127


ACCUMULATING_PROGRAM = """
import deepspeed, torch
model = torch.nn.Linear(4, 1)
config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2, "zero_optimization": {"stage": 2}}
engine = deepspeed.initialize(model=model, config=config, optimizer=torch.optim.Adam(model.parameters()))[0]
for _ in range(2):
    engine.backward(engine(torch.ones(1, 4, device=engine.device)).sum())
    engine.step()
"""


def test_strict_check_stops_program_when_a_repair_is_skipped():
    environment = overlays.build_environment("0.17.6") | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(ranks.find_free_port()), "DSCOMPAT_CHECK": "off"}
    options = ("--check", "strict", "--skip-repair", "zero2-last-micro-batch")
    result = run_dscompat("run", *options, "--", sys.executable, "-c", ACCUMULATING_PROGRAM, env=environment)
    assert result.returncode == 1
    assert re.search(r"TrainingError: Gradient check failed in optimizer step 1: .*'weight'.* is 0\.5,", result.stderr)
    result = run_dscompat("run", "--skip-repair", "zero2-last-microbatch", "--", "true")
    assert result.returncode and "Did you mean 'zero2-last-micro-batch'?" in result.stderr


def test_old_release_is_importable_after_the_trainers():
    """Import DeepSpeed as accelerate does in `save_pretrained`, which can run before a trainer exists."""
    command = [sys.executable, "-c", "import dscompat.trainers, deepspeed"]
    result = subprocess.run(
        command, env=overlays.build_environment("0.14.0"), capture_output=True, text=True, timeout=200
    )
    assert result.returncode == 0, result.stderr


def test_run_accepts_patch_call_before_deepspeed_import():
    program = "import dscompat; dscompat.patch(); import deepspeed"
    result = run_dscompat("run", "--", sys.executable, "-c", program, env=overlays.build_environment("0.14.0"))
    assert result.returncode == 0, result.stderr


def test_doctor_filters_faults_by_config_and_fails_on_unrepaired_fault(tmp_path):
    config = {"zero_optimization": {"stage": 3}, "gradient_accumulation_steps": 4, "sequence_parallel_size": 2}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    result = run_dscompat(
        "doctor", "--config", tmp_path / "ds.json", "--json", env=overlays.build_environment("0.17.6")
    )
    is_repaired_by_id = {fault["id"]: fault["repaired"] for fault in json.loads(result.stdout)["faults"]}
    assert (
        result.returncode,
        is_repaired_by_id["sequence-parallel-averaged"],
        is_repaired_by_id["no-sync-asserts"],
    ) == (1, False, True)
    assert "zero2-last-micro-batch" not in is_repaired_by_id
    exposed, repaired, explained, unrepaired = json.loads(result.stdout)["verdict"]
    assert f"Your jobs are EXPOSED to {len(is_repaired_by_id)} known faults of DeepSpeed 0.17.6" in exposed
    assert "only under `dscompat run -- COMMAND`" in repaired
    repaired_count = sum(is_repaired_by_id.values()) - len(DIAGNOSTIC_ONLY_FAULTS & is_repaired_by_id.keys())
    assert repaired.endswith(f"{repaired_count} of {len(is_repaired_by_id)}.")
    assert "ranks-diverged" in explained
    assert unrepaired.startswith("NOT REPAIRED") and "sequence-parallel-averaged" in unrepaired


def test_doctor_prints_progress_and_reports_misspelled_key(tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimisation": {"stage": 3}}')
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*DSCOMPAT, "doctor", "--config", "ds.json"], cwd=tmp_path, **pipes) as process:
        assert "importing DeepSpeed" in process.stderr.readline()
        assert not select.select([process.stdout], [], [], 0)[0]
        verdict, problem, *remaining_lines = process.communicate(timeout=300)[0].splitlines()
    assert (process.returncode, verdict) == (1, "ds.json has 1 error, so its faults are not listed.")
    assert "'zero_optimisation' is not a key" in problem and "Did you mean 'zero_optimization'?" in problem
    assert "dscompat run" not in str(remaining_lines)


def create_renumbered_release(directory, version, edit_source=lambda text: text):
    """Install the newest release in `directory` as `version`, and return an environment that imports it."""
    shutil.copytree(
        overlays.install_release(str(NEWEST_VERSION)) / "deepspeed", directory / "deepspeed", copy_function=os.symlink
    )
    engine_path = directory / "deepspeed/runtime/engine.py"
    text = edit_source(engine_path.read_text())
    engine_path.unlink()
    engine_path.write_text(text)
    (directory / f"deepspeed-{version}.dist-info").mkdir()
    (directory / f"deepspeed-{version}.dist-info/METADATA").write_text(f"Name: deepspeed\nVersion: {version}\n")
    return {**os.environ, "PYTHONPATH": f"{directory}{os.pathsep}{overlays.ROOT}"}


def test_untested_release_warns_once(tmp_path):
    program = "import dscompat; dscompat.patch(); import deepspeed; dscompat.patch(); print(dscompat.detect().tested)"
    result = subprocess.run(
        [sys.executable, "-c", program],
        capture_output=True,
        text=True,
        env=create_renumbered_release(tmp_path, "0.99.0"),
    )
    assert (result.stdout.split()[-1], result.stderr.count("UntestedVersionWarning")) == ("False", 1)


def test_doctor_names_attribute_missing_from_untested_release(tmp_path):
    environment = create_renumbered_release(
        tmp_path, "0.99.0", lambda text: text.replace("def was_step_applied", "def other")
    )
    result = run_dscompat("doctor", env=environment)
    assert result.returncode == 1
    assert "fails to import" in result.stdout.splitlines()[0]
    assert "DeepSpeedEngine.was_step_applied" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "status", "expected_text"),
    [
        ("doctor", 1, "DeepSpeed is not installed"),
        ("train dpo --help", 0, "--learning_rate"),
        ("train examples/dpo.yaml", 1, "Install dscompat with the extras [deepspeed,train]"),
        ("export checkpoint out", 1, "Exporting needs torch"),
    ],
)
def test_commands_without_extras_print_no_traceback(arguments, status, expected_text, tmp_path):
    import packaging

    (tmp_path / "packaging").symlink_to(packaging.__path__[0])
    environment = {**os.environ, "PYTHONPATH": f"{tmp_path}{os.pathsep}{overlays.ROOT}"}
    result = subprocess.run(
        [sys.executable, "-S", *DSCOMPAT[1:], *arguments.split()], capture_output=True, text=True, env=environment
    )
    assert "Traceback" not in result.stderr
    assert result.returncode == status
    assert expected_text in (result.stderr if status and arguments != "doctor" else result.stdout)


@pytest.mark.parametrize("release", mark_slow(["0.17.6", str(NEWEST_VERSION)]))
def test_verify_detects_faults_and_confirms_repairs(release):
    result = run_dscompat("doctor", "--verify", "--json", env=overlays.build_environment(release))
    verified = json.loads(result.stdout)["verify"]
    assert verified.keys() >= {"device", "ranks", "cases", "skipped"}
    cases = verified["cases"]
    assert result.returncode == 0
    assert cases["stage2"]["bare"]["right"] == (release != "0.17.6")
    assert all(case["repaired"]["right"] for case in cases.values())
