"""Test Liger's kernels on a GPU, or else under Triton's interpreter. `tox -e liger` installs them."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch

from tests import ranks
from tests.trainers import attempts, runs
from tests.trainers.test_invariance import NO_REUSE

pytestmark = pytest.mark.ranks
needs_liger = pytest.mark.skipif(find_spec("liger_kernel") is None, reason="needs liger-kernel")


def patch_triton_interpreter():
    """Work around the interpreter's lack of libdevice, and its failure to convert Python floats to tensors."""
    import triton.language as tl
    from liger_kernel.ops import rms_norm
    from triton.runtime import interpreter

    convert = interpreter._implicit_cvt

    def convert_with_floats(value):
        if not isinstance(value, float):
            return convert(value)
        return tl.tensor(interpreter.TensorHandle(np.array([value], dtype=np.float32), tl.float32), tl.float32)

    interpreter._implicit_cvt = convert_with_floats
    rms_norm.rsqrt = lambda value: tl.rsqrt(value)


def train_and_list_kernels(*args, is_interpreted=False, **settings):
    if is_interpreted and not torch.cuda.is_available():
        patch_triton_interpreter()
    kernel_names = []

    def record_and_train(trainer):
        layer = runs.get_components(trainer).policy.wrapper.layers[0]
        kernel_names.extend(module.forward.__qualname__ for module in (layer.mlp, layer.input_layernorm))
        trainer.train()

    return attempts.attempt_on_current_rank(*args, action=record_and_train, **settings), kernel_names


@pytest.fixture
def _new_ranks(monkeypatch):
    """Restart the ranks before and after the test, because Liger patches transformers for the entire process."""
    ranks.close_all()
    monkeypatch.setenv("TRITON_INTERPRET", str(int(not torch.cuda.is_available())))
    yield
    ranks.close_all()


@needs_liger
@pytest.mark.usefixtures("_new_ranks")
def test_liger_kernels_match_default_kernels(models, tmp_path):
    common = {"deepspeed": runs.make_zero_config(3, **NO_REUSE), "max_steps": 1, "gradient_checkpointing": True}
    common |= {
        "max_length": 4,
        "trainer_kwargs": {"eval_dataset": None},
    }  # the interpreter takes a second for a few tokens
    baseline = attempts.complete_training("sft", models(), tmp_path / "plain", **common)
    common |= {"use_liger_kernel": True, "is_interpreted": True}
    outcome, kernel_names = ranks.run(2, train_and_list_kernels, "sft", models(), tmp_path / "liger", **common)
    assert [name.startswith("Liger") for name in kernel_names] == [True, True], outcome.log_text
    runs.assert_same_result(baseline.result, outcome.result)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Liger's kernels can run on this GPU")
def test_unavailable_liger_falls_back_to_default_kernels(models, tmp_path):
    baseline = attempts.complete_training("dpo", models(), tmp_path / "plain", max_steps=1)
    outcome, kernel_names = ranks.run(
        2, train_and_list_kernels, "dpo", models(), tmp_path / "x", max_steps=1, use_liger_kernel=True
    )
    assert kernel_names == ["LlamaMLP.forward", "LlamaRMSNorm.forward"]
    assert (
        "startup check rejected them" if find_spec("liger_kernel") else "pip install liger-kernel"
    ) in outcome.log_text
    runs.assert_same_result(baseline.result, outcome.result, tolerance=0)
