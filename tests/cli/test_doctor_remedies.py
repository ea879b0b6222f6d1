"""Test the doctor's remedies other than the repairs, on real DeepSpeed. tests/gradients tests the repairs."""

import contextlib
import os
import shutil
import signal
import sysconfig
import tempfile
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils import cpp_extension
from torch.utils.checkpoint import checkpoint

import dscompat
from dscompat._adapter.verify.run import BASELINE_REPAIRS
from dscompat.cli.doctor import log_analysis
from dscompat.shims import config_keys, distributed, unwrapped_training
from dscompat.shims.faults.error_patterns import ERROR_PATTERNS
from dscompat.shims.patching import registry
from tests import forked, ranks, tiny
from tests.contract import models as contract_models
from tests.gradients import repairs
from tests.libraries import trainer_runs

OLD_RELEASE = "0.16.3"  # has all these failures; they run on one rank, so that no other rank blocks
SCENARIOS = {}


@pytest.fixture(scope="module", autouse=True)
def _pool_cleanup():
    """Close the rank pool afterwards, because the failures corrupt DeepSpeed's global state."""
    yield
    with contextlib.suppress(KeyError):  # no test has started the pool
        ranks.close(1, OLD_RELEASE)


def register_scenario(*pattern_ids):
    def register(scenario):
        SCENARIOS.update(dict.fromkeys(pattern_ids, scenario))
        return scenario

    return register


def analyze_log_text(text):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "log").write_text(text)
        return log_analysis.analyze_log(f"{directory}/log")


def assert_diagnosed_as(pattern_id, function, *args, **kwargs):
    """Assert that `function` raises, and that the doctor matches its traceback to `pattern_id`."""
    with pytest.raises(Exception) as caught:
        function(*args, **kwargs)
    text = "".join(traceback.format_exception(caught.value))
    assert pattern_id in analyze_log_text(text)["fatal_error"]["ids"], text


def build_engine(settings, module=None):
    module = module or contract_models.TinyLM()
    return unwrapped_training.initialize_engine(module, settings, optimizer=contract_models.create_sgd(module))


def assert_step_matches_pytorch(settings):
    engine = build_engine(settings)
    contract_models.train_step(engine)
    contract_models.assert_same_weights(engine, contract_models.build_reference_model(1))


def assert_step_matches_oracle(engine, oracle, loss):
    engine.backward(loss(engine))
    engine.step()
    loss(oracle.to(distributed.get_device())).backward()
    contract_models.create_sgd(oracle).step()
    contract_models.assert_same_weights(engine, oracle)


@register_scenario("fractional-size")
def use_integer_bucket_size(directory):
    assert_diagnosed_as(
        "fractional-size",
        assert_step_matches_pytorch,
        contract_models.build_config(3, stage3_prefetch_bucket_size=72.9),
    )
    assert_step_matches_pytorch(contract_models.build_config(3, stage3_prefetch_bucket_size=72))


@register_scenario("unknown-key")
def correct_misspelled_key(directory):
    invalid_config = contract_models.build_config(2, contigous_gradients=True)
    assert_diagnosed_as("unknown-key", assert_step_matches_pytorch, invalid_config)
    (problem,) = config_keys.find_config_problems(invalid_config)
    assert_step_matches_pytorch(
        contract_models.build_config(2, **{problem["nearest"].removeprefix("zero_optimization."): True})
    )


@register_scenario("batch-size-mismatch")
def remove_global_batch_size(directory):
    assert_diagnosed_as(
        "batch-size-mismatch", assert_step_matches_pytorch, contract_models.build_config(2) | {"train_batch_size": 7}
    )
    assert_step_matches_pytorch(contract_models.build_config(2))


@register_scenario("loss-scale-at-minimum")
def train_in_bf16(directory):
    def count_skipped_steps(precision):
        engine = build_engine(
            contract_models.build_config(2) | {precision: {"enabled": True, "initial_scale_power": 1, "hysteresis": 1}}
        )
        for _ in range(3):
            engine.backward(contract_models.compute_loss(engine) * 1e7)
            engine.step()
        return engine.skipped_steps

    assert_diagnosed_as("loss-scale-at-minimum", count_skipped_steps, "fp16")
    assert count_skipped_steps("bf16") == 0


@register_scenario("cpu-adam-not-built")
def offload_torch_optimizer(directory):
    settings = contract_models.build_config(2, offload_optimizer={"device": "cpu", "pin_memory": False})
    assert settings["zero_force_ds_cpu_optimizer"] is False
    model, expected = contract_models.TinyLM(), contract_models.build_reference_model()
    engine = unwrapped_training.initialize_engine(
        model, settings, optimizer=torch.optim.AdamW(model.parameters(), eps=1e-3)
    )
    contract_models.train_step(engine)
    contract_models.compute_loss(expected).backward()
    torch.optim.AdamW(expected.parameters(), eps=1e-3).step()
    contract_models.assert_same_weights(engine, expected)


@register_scenario("no-optimizer-checkpoint")
def load_checkpoint_subdirectory(directory):
    from transformers.integrations.deepspeed import deepspeed_load_checkpoint

    saved, resumed = build_engine(contract_models.build_config(2)), build_engine(contract_models.build_config(2))
    contract_models.train_step(saved)
    saved.save_checkpoint(f"{directory}/checkpoint-1")
    assert_diagnosed_as("no-optimizer-checkpoint", deepspeed_load_checkpoint, resumed, str(directory))
    deepspeed_load_checkpoint(resumed, f"{directory}/checkpoint-1")
    contract_models.assert_same_weights(resumed, contract_models.build_reference_model(1))


@register_scenario("gradient-check")
def enable_all_repairs(directory):
    def train_after_direct_write():
        engine = build_engine(contract_models.build_config(2))
        engine.module.load_state_dict(contract_models.build_reference_model(1).state_dict())
        contract_models.train_step(engine, 1)
        contract_models.assert_same_weights(engine, contract_models.build_reference_model(2))

    with (
        registry.restrict_repairs(repairs.list_fault_ids_except("direct-write-lost"), "strict"),
        pytest.raises(dscompat.TrainingError) as caught,
    ):
        train_after_direct_write()
    assert [finding["id"] for finding in analyze_log_text(f"dscompat: {caught.value}")["log"]] == ["gradient-check"]
    train_after_direct_write()


@register_scenario("auto-not-filled")
def resolve_auto_with_initialize(directory):
    settings = {**contract_models.build_config(3), "train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto"}
    assert_diagnosed_as("auto-not-filled", unwrapped_training.initialize_engine, contract_models.TinyLM(), settings)
    frozen = dscompat.initialize(contract_models.TinyLM(), settings, trainable=False)
    torch.testing.assert_close(
        frozen(contract_models.create_tokens()),
        contract_models.build_reference_model()(contract_models.create_tokens()),
    )


@register_scenario("sharded-without-engine")
def initialize_reference_engine(directory):
    with dscompat.zero_init(contract_models.build_config(3)):
        reference = contract_models.TinyLM()
    assert_diagnosed_as("sharded-without-engine", reference, contract_models.create_tokens())
    oracle = contract_models.build_reference_model()
    oracle.load_state_dict(contract_models.gather_weights(reference))
    frozen = dscompat.initialize(reference, contract_models.build_config(3), trainable=False)
    torch.testing.assert_close(frozen(contract_models.create_tokens()), oracle(contract_models.create_tokens()))


@register_scenario("saved-while-sharded")
def save_full_state_dict(directory):
    engine, loaded = build_engine(contract_models.build_config(3)), contract_models.TinyLM()
    contract_models.train_step(engine)
    assert_diagnosed_as("saved-while-sharded", loaded.load_state_dict, engine.module.state_dict())
    loaded.load_state_dict(dscompat.full_state_dict(engine))
    contract_models.assert_same_weights(loaded, contract_models.build_reference_model(1))


@register_scenario("loaded-while-sharded")
def load_inside_gather(directory):
    engine, state = build_engine(contract_models.build_config(3)), contract_models.build_reference_model(1).state_dict()
    assert_diagnosed_as("loaded-while-sharded", engine.module.load_state_dict, state)
    with dscompat.gather_params(engine.module, modifier_rank=0):
        engine.module.load_state_dict(state)
    contract_models.train_step(engine, seed=1)
    contract_models.assert_same_weights(engine, contract_models.build_reference_model(2))


@register_scenario("module-added-late")
def attach_module_before_initialization(directory):
    def attach_layer(module):
        module.layers.append(contract_models.AdapterLayer(9).to(module.embed.weight.device))
        return module

    engine = build_engine(contract_models.build_config(3))
    attach_layer(engine.module)
    assert_diagnosed_as("module-added-late", contract_models.train_step, engine)
    assert_step_matches_oracle(
        build_engine(contract_models.build_config(3), attach_layer(contract_models.TinyLM())),
        attach_layer(contract_models.TinyLM()),
        contract_models.compute_loss,
    )


class Checkpointed(contract_models.TinyLM):
    def __init__(self, reentrant, frozen=False):
        super().__init__()
        self.reentrant = reentrant
        for layer in self.layers:
            layer.base.requires_grad_(not frozen)

    def forward(self, tokens):
        return self.head(checkpoint(self.layers, self.embed(tokens), use_reentrant=self.reentrant))


@register_scenario("recomputed-shards")
def checkpoint_frozen_weights_reentrantly(directory):
    assert_diagnosed_as(
        "recomputed-shards",
        contract_models.train_step,
        build_engine(contract_models.build_config(3), Checkpointed(False, frozen=True)),
    )
    assert_step_matches_oracle(
        build_engine(contract_models.build_config(3), Checkpointed(True, frozen=True)),
        Checkpointed(True, frozen=True),
        contract_models.compute_loss,
    )


@register_scenario("reduced-twice", "already-reduced")
def checkpoint_two_forwards_non_reentrantly(directory):
    def sum_two_losses(model):
        return contract_models.compute_loss(model, 0) + contract_models.compute_loss(model, 2)

    for stage, pattern_id in ((2, "already-reduced"), (3, "reduced-twice")):
        engine = build_engine(contract_models.build_config(stage), Checkpointed(True))
        assert_diagnosed_as(pattern_id, engine.backward, sum_two_losses(engine))
        assert_step_matches_oracle(
            build_engine(contract_models.build_config(stage), Checkpointed(False)), Checkpointed(False), sum_two_losses
        )


class Fused(contract_models.TinyLM):
    def __init__(self):
        super().__init__()
        self.head.weight = torch.nn.Parameter(self.embed.weight.detach().clone())

    def forward(self, tokens, with_loss=False):
        hidden = self.layers(self.embed(tokens))
        return self.loss(hidden) if with_loss else hidden

    def loss(self, hidden):
        return (hidden @ self.head.weight.t()).square().mean()


@register_scenario("weight-read-outside")
def read_head_inside_forward_or_gather(directory):
    def compute_loss_in_forward(model):
        return model(contract_models.create_tokens(), with_loss=True)

    engine = build_engine(contract_models.build_config(3), Fused())
    assert_diagnosed_as("weight-read-outside", engine.module.loss, engine(contract_models.create_tokens()))
    oracle = Fused()
    assert_step_matches_oracle(build_engine(contract_models.build_config(3), Fused()), oracle, compute_loss_in_forward)

    engine = build_engine(contract_models.build_config(3), Fused())
    hidden = engine(contract_models.create_tokens())
    with dscompat.gather_params(engine.module.head.weight):
        engine.backward(engine.module.loss(hidden))
    engine.step()
    contract_models.assert_same_weights(engine, oracle)


EMPTY_OP = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "empty_op"};
PyMODINIT_FUNC PyInit_empty_op() { return PyModule_Create(&definition); }
"""


@register_scenario("stale-build-lock")
def delete_build_lock(directory):
    from deepspeed.ops.op_builder.builder import OpBuilder

    if not hasattr(cpp_extension, "FileBaton"):
        pytest.skip("this torch releases the lock of a killed build")
    if not (shutil.which("c++") and shutil.which("ninja") and Path(sysconfig.get_path("include"), "Python.h").exists()):
        pytest.skip("needs a compiler")

    class Builder(OpBuilder):  # DeepSpeed's real ops take a minute to compile
        def absolute_name(self):
            return "empty_op"

        def sources(self):
            return [str(directory / "op.cpp")]

    def interrupt_lock_wait(signal_number, frame):
        if frame.f_code.co_name == "wait" and "torch" in frame.f_code.co_filename:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise TimeoutError

    (directory / "op.cpp").write_text(EMPTY_OP)
    lock = directory / "empty_op" / "lock"
    lock.parent.mkdir()
    lock.touch()
    os.environ["TORCH_EXTENSIONS_DIR"] = str(directory)
    signal.signal(signal.SIGALRM, interrupt_lock_wait)
    signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
    assert_diagnosed_as("stale-build-lock", Builder("empty_op").jit_load)
    lock.unlink()
    cpp_extension.JIT_EXTENSION_VERSIONER.entries.clear()  # as in a new process
    assert Builder("empty_op").jit_load().__name__ == "empty_op"


def run_with_baseline_repairs(pattern_id, directory):
    with registry.restrict_repairs(BASELINE_REPAIRS):
        SCENARIOS[pattern_id](directory)


@pytest.mark.ranks
@pytest.mark.parametrize("pattern_id", SCENARIOS)
def test_doctor_identifies_the_failure_and_its_remedy_works(pattern_id, tmp_path):
    ranks.run(1, run_with_baseline_repairs, pattern_id, tmp_path, cell=OLD_RELEASE)


def save_in_both_formats(directory):
    native_engine, module = build_engine(contract_models.build_config(2)), contract_models.TinyLM()
    dscompat_engine = dscompat.initialize(
        module, contract_models.build_config(2), optimizer=contract_models.create_sgd(module)
    )
    for engine, name in ((native_engine, "native"), (dscompat_engine, "dscompat")):
        contract_models.train_step(engine)
        engine.save_checkpoint(str(directory / name))


def resume_and_train(directory, name):
    module = contract_models.TinyLM()
    initialize_engine = unwrapped_training.initialize_engine if name == "native" else dscompat.initialize
    engine = initialize_engine(module, contract_models.build_config(2), optimizer=contract_models.create_sgd(module))
    engine.load_checkpoint(str(directory / name))
    contract_models.train_step(engine, seed=1)
    contract_models.assert_same_weights(engine, contract_models.build_reference_model(2))


def resume_on_fewer_ranks(directory):
    assert_diagnosed_as("other-world-size", resume_and_train, directory, "native")
    resume_and_train(directory, "dscompat")


@pytest.mark.ranks
def test_remedy_for_other_world_size(tmp_path):
    ranks.run(2, save_in_both_formats, tmp_path)
    ranks.run(2, resume_and_train, tmp_path, "native")
    ranks.run(1, resume_on_fewer_ranks, tmp_path, cell=OLD_RELEASE)


def load_model(directory):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(directory).to(distributed.get_device())


def generate_to_different_lengths(directory):
    prompt, length = contract_models.create_tokens() + 6, 2 + 3 * dist.get_rank()
    options = {"min_new_tokens": length, "max_new_tokens": length, "do_sample": False}
    expected, model = load_model(directory).generate(prompt, **options), load_model(directory)
    unwrapped_training.initialize_engine(model, contract_models.build_config(3))
    forwards = []
    model.register_forward_hook(lambda *_: forwards.append(1))
    assert torch.equal(model.generate(prompt, synced_gpus=True, **options), expected)
    assert len(forwards) >= 5  # also on rank 0, whose completion ended after 2 tokens


@pytest.mark.ranks
def test_remedy_for_ranks_diverged(models):
    ranks.run(2, generate_to_different_lengths, models())


def load_and_then_shard(directory):
    from safetensors.torch import load_file

    model = load_model(directory)
    engine = unwrapped_training.initialize_engine(
        model, contract_models.build_config(3), optimizer=contract_models.create_sgd(model)
    )
    assert model.lm_head.weight.numel() == 0
    contract_models.assert_same_weights(engine, load_file(f"{directory}/model.safetensors"), tolerance=0)


@pytest.mark.ranks
def test_remedy_for_weights_missing(models):
    ranks.run(2, load_and_then_shard, models())


def distill_long_prompts(student, teacher, directory):
    from tests.trainers import runs

    rows = [row | {"prompt": tiny.make_messages("user", "long " * 20)} for row in tiny.make_rows("gkd")]
    trainer_inputs = {"teacher_model": teacher, "train_dataset": rows, "eval_dataset": None}
    return runs.train(
        "gkd", student, directory, trainer_kwargs=trainer_inputs, max_length=24, max_steps=1, micro_batch_size=3
    ).get_column("loss")


@pytest.mark.ranks
def test_remedy_for_evaluate_before_train(models, tmp_path):
    ranks.run(2, trainer_runs.evaluate_before_training, models(), tmp_path)


@pytest.mark.ranks
def test_remedy_for_mask_mismatch(models, tmp_path):
    (loss,) = ranks.run(2, distill_long_prompts, models(), models(seed=1), tmp_path)
    assert 0 < loss < 1


@pytest.mark.ranks
def test_remedy_for_no_valid_rows(models, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [*tiny.make_rows("dpo", 1), {"prompt": "p", "chosen": "c"}])
    error_text = forked.train_expecting_error(
        "--dry-run", method="dpo", model=models(), dataset=rows, output_dir=tmp_path / "out"
    )
    assert "rows.jsonl, line 2: 'rejected' is missing" in error_text


def test_every_remedy_has_a_test():
    for pattern in ERROR_PATTERNS:
        has_test = pattern.id in SCENARIOS or f"test_remedy_for_{pattern.id.replace('-', '_')}" in globals()
        assert has_test == bool(pattern.advice), pattern.id
