"""A tiny language model in plain torch, and builders for every engine type that the adapter accepts."""

import gc
import os
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn

import dscompat
from dscompat._adapter.verify.run import BASELINE_REPAIRS
from dscompat.shims import distributed, unwrapped_training
from dscompat.shims.patching import registry
from dscompat.shims.patching.edits import PatchSet
from dscompat.shims.runtime import trace
from dscompat.shims.runtime.engines import get_parameter_offload

VOCAB_SIZE = 11
ENGINE_TYPES = ("engine", "raw", "accelerate", "frozen")


class AdapterLayer(nn.Module):
    """A layer with a low-rank adapter, which PEFT's `_disable_adapters` attribute disables."""

    def __init__(self, width):
        super().__init__()
        self.base, self.down, self.up = nn.Linear(width, width), nn.Linear(width, 3), nn.Linear(3, width)
        self._disable_adapters = False

    def forward(self, hidden):
        output = self.base(hidden)
        return torch.tanh(output if self._disable_adapters else output + self.up(self.down(hidden)))


class TinyLM(nn.Module):
    def __init__(self, width=9):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCAB_SIZE, width)
        self.layers = nn.Sequential(AdapterLayer(width), AdapterLayer(width))
        self.head = nn.Linear(width, VOCAB_SIZE, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("seen", torch.arange(3))

    def forward(self, tokens, fail=False):
        hidden = self.layers(self.embed(tokens))
        if fail:
            raise ValueError("injected failure")
        return self.head(hidden)


@contextmanager
def disable_adapters(module):
    for layer in module.layers:
        layer._disable_adapters = True
    yield
    for layer in module.layers:
        layer._disable_adapters = False


def build_config(stage, accumulation=1, **zero):
    sizes = {"stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1000}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": stage, **sizes, **zero},
    }


def create_sgd(model, learning_rate=0.1):
    return torch.optim.SGD(model.parameters(), lr=learning_rate)


def _prepare_with_accelerate(model, settings):
    from accelerate import Accelerator, DeepSpeedPlugin, PartialState
    from accelerate.state import AcceleratorState

    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    try:
        PartialState(backend=dist.get_backend())
        plugin = DeepSpeedPlugin(hf_ds_config=settings, zero3_init_flag=False)
        engine, _ = Accelerator(deepspeed_plugin=plugin).prepare(model, create_sgd(model))
    finally:
        del os.environ["ACCELERATE_USE_DEEPSPEED"]
        AcceleratorState._reset_state(True)
    assert type(engine).__name__ == "DeepSpeedEngine"
    assert engine.zero_optimization_stage() == settings["zero_optimization"]["stage"]
    assert engine.world_size == dist.get_world_size()
    return engine


@contextmanager
def create_engine(engine_type, settings):
    """Yield an engine for TinyLM. The "raw" and "accelerate" types run unrepaired, as they would for a user."""
    model = TinyLM()
    if engine_type == "engine":
        yield dscompat.initialize(model, settings, optimizer=create_sgd(model))
    elif engine_type == "frozen":
        yield dscompat.initialize(model, settings, trainable=False)
    else:
        with registry.restrict_repairs((*BASELINE_REPAIRS, "flat-buffer-view")):
            if engine_type == "raw":
                yield unwrapped_training.initialize_engine(model, settings, optimizer=create_sgd(model))
            else:
                yield _prepare_with_accelerate(model, settings)


def create_tokens(seed=0):
    return torch.randint(VOCAB_SIZE, (2, 5), generator=torch.Generator().manual_seed(seed)).to(distributed.get_device())


def compute_loss(model, seed=0):
    return nn.functional.cross_entropy(
        model(create_tokens(seed)).float().flatten(0, 1), create_tokens(seed + 1).flatten()
    )


def train_step(engine, seed=0):
    engine.backward(compute_loss(engine, seed))
    return engine.step()


def run_steps(engine, engine_type, step_count=3):
    """Run `step_count` steps. The default is enough for ZeRO-3 to complete its trace and start prefetching."""
    for seed in range(step_count):
        engine(create_tokens(seed)) if engine_type == "frozen" else train_step(engine, seed)


def build_reference_model(step_count=0):
    """Return TinyLM after `step_count` steps in one process, which suffices because all ranks use the same tokens."""
    model = TinyLM().to(distributed.get_device())
    optimizer = create_sgd(model)
    for seed in range(step_count):
        optimizer.zero_grad()
        compute_loss(model, seed).backward()
        optimizer.step()
    return model


def gather_weights(model):
    """Return the full state dict on every rank."""
    state = [dscompat.full_state_dict(model)]
    dist.broadcast_object_list(state)
    return state[0]


def assert_same_weights(model, oracle, tolerance=1e-5):
    expected = oracle if isinstance(oracle, dict) else oracle.state_dict()
    torch.testing.assert_close(
        gather_weights(model), expected, atol=tolerance, rtol=0, check_device=False, check_dtype=False
    )


def get_native_engine(engine):
    return engine.native if isinstance(engine, dscompat.Engine) else engine


def list_in_flight_params(module):
    return [param for param in module.parameters() if param.ds_status.name == "INFLIGHT"]


def leave_params_in_flight(engine):
    """Fetch only the root module under a complete trace, which starts the prefetch of the modules after it."""
    offload = get_parameter_offload(get_native_engine(engine))
    (coordinator,) = [candidate for candidate in trace.list_coordinators(offload) if candidate.is_complete_trace()][-1:]
    offload.empty_partition_cache()
    type(coordinator).reset_step.__dict__.get("__wrapped__", type(coordinator).reset_step)(coordinator)
    coordinator.fetch_sub_module(engine.module, forward=True)
    assert list_in_flight_params(engine.module)


def get_module_state(module):
    """Return the id, forward pre-hooks and forward hooks of every submodule, with the hooks in call order."""
    return [
        (
            vars(submodule).get("ds_id", vars(submodule).get("id")),
            list(submodule._forward_pre_hooks),
            list(submodule._forward_hooks),
        )
        for submodule in module.modules()
    ]


def count_tensor_bytes():
    gc.collect()
    tensors = (obj for obj in gc.get_objects() if issubclass(type(obj), torch.Tensor))
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


@contextmanager
def record_invalidations():
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator

    calls, edits = [], PatchSet()
    edits.wrap(PartitionedParameterCoordinator, "_invalidate_trace")(
        lambda original, self: calls.append(original(self))
    )
    try:
        yield calls
    finally:
        edits.undo()
