"""Tests of the import, `detect` and `patch`. Every test starts a process that has not yet loaded DeepSpeed."""

import os
import shutil
import subprocess
import sys
import textwrap
from importlib import metadata

import pytest

import dscompat
from dscompat.shims.faults.error_patterns import ERROR_PATTERNS

pytestmark = pytest.mark.ranks


def run_python(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, env={**os.environ, **environment})


def has_fault(fault_id):
    return any(fault.id == fault_id for fault in dscompat.detect().faults)


def test_import_and_detect_do_not_load_torch_or_deepspeed():
    result = run_python("""
        import sys
        hooks = list(sys.meta_path)
        import dscompat
        print(dscompat.detect().deepspeed, dscompat.detect().tested)
        assert not {"torch", "deepspeed"} & set(sys.modules) and sys.meta_path == hooks
    """)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split()[0] == metadata.version("deepspeed")


def test_patch_works_without_build_tools_and_can_be_undone(tmp_path):
    """Run without a compiler or numactl. PATH has only `df`, which older releases call if triton is installed."""
    tools_directory, extensions_directory = tmp_path / "tools", tmp_path / "extensions"
    tools_directory.mkdir(), extensions_directory.mkdir()
    (tools_directory / "df").symlink_to(shutil.which("df"))
    result = run_python(
        """
        import sys, dscompat
        first, second = dscompat.patch(), dscompat.patch()
        assert "deepspeed" not in sys.modules and first.applied == second.applied
        import deepspeed, torch
        from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload as Offload
        def is_repaired():
            return hasattr(Offload, "_register_hooks_recursively") and hasattr(Offload, "_register_deepspeed_module")
        def list_methods():
            return [dict(vars(owner)) for owner in (Offload, deepspeed.DeepSpeedEngine)]
        original_load = torch.load
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        model = torch.nn.Linear(2, 2)
        config = {"train_batch_size": 1, "zero_optimization": {"stage": 3, "reduce_bucket_size": 100}}
        engine = deepspeed.initialize(model=model, config=config, optimizer=torch.optim.AdamW(model.parameters()))[0]
        engine.backward(engine(torch.ones(2)).sum())
        engine.step()
        first.undo(), first.undo()
        assert is_repaired()
        second.undo()
        assert not is_repaired()
        before = list_methods()
        with dscompat.patch():
            assert is_repaired() and list_methods() != before and torch.load is original_load
        assert list_methods() == before
        """,
        PATH=str(tools_directory),
        TORCH_EXTENSIONS_DIR=str(extensions_directory),
        DS_ACCELERATOR="cpu",
        LOCAL_RANK="0",
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("dscompat: repairing") == 1
    assert not list(extensions_directory.iterdir())


# The other repairs stay active, so that the import reaches the fault `fault_id`.
IMPORT_WITHOUT_REPAIR = """
import dscompat
from dscompat.shims.patching import import_repairs
faults = [fault for fault in import_repairs.get_installed_faults() if fault.id != {fault_id!r}]
import_repairs.get_installed_faults = lambda: faults
dscompat.patch()
import deepspeed
"""


@pytest.mark.parametrize("fault_id", ["import-removed-names", "import-torchscript", "import-deferred-annotations"])
def test_import_fails_unrepaired(fault_id):
    if not has_fault(fault_id):
        pytest.skip("the installed versions do not have the fault")
    assert_doctor_explains(fault_id, run_python(IMPORT_WITHOUT_REPAIR.format(fault_id=fault_id)).stderr)


def assert_doctor_explains(fault_id, log):
    (pattern,) = (pattern for pattern in ERROR_PATTERNS if pattern.id == fault_id)
    assert any(pattern.matches(line, log) for line in log.splitlines()), log


def test_patch_logs_nothing_on_nonzero_rank():
    assert run_python("import dscompat; dscompat.patch()", RANK="1").stderr == ""
