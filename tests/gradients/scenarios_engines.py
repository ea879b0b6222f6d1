"""Scenarios for engine faults that a standard training loop does not trigger."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

import dscompat
from dscompat.shims import distributed, unwrapped_training
from dscompat.shims.patching import registry
from dscompat.shims.runtime.engines import get_parameter_offload
from dscompat.shims.zero3 import hooks
from tests.contract import models
from tests.gradients.repairs import WRONG_WEIGHTS, reproduces


def create_native_engine(settings, module=None, optimizer=models.create_sgd):
    module = module or models.TinyLM()
    return unwrapped_training.initialize_engine(module, settings, optimizer=optimizer(module))


def is_true_on_all_ranks(condition):
    rank_results = [None] * dist.get_world_size()
    dist.all_gather_object(rank_results, bool(condition))
    return all(rank_results)


def gather_with_deepspeed(params):
    return registry.load_deepspeed().zero.GatheredParameters(list(params))


@reproduces("gloo-gather-race", symptom="weights were read before the all-gather completed")
def gather_large_and_small_parameters(directory):
    with dscompat.zero_init(models.build_config(3)):
        layer = torch.nn.Linear(2_000_000, 2)
    for trial in range(150):  # on a busy machine, 40 trials can all miss the race
        layer.weight.ds_tensor.fill_(trial)
        with gather_with_deepspeed(layer.parameters()):
            is_complete = all(layer.weight.data[row, -1] == trial for row in (0, 1))
        assert is_true_on_all_ranks(is_complete), "weights were read before the all-gather completed"


@reproduces("gather-mixed-dtypes", symptom="same type as input tensor|[Ii]nvalid.*type")
def gather_two_dtypes(directory):
    with dscompat.zero_init(models.build_config(3)):
        layers = torch.nn.ModuleList(torch.nn.Linear(3, 5, dtype=dtype) for dtype in (torch.bfloat16, torch.float32))
    with gather_with_deepspeed(layers.parameters()):
        assert [param.dtype for param in layers.parameters()] == [torch.bfloat16] * 2 + [torch.float32] * 2


@reproduces("gather-in-flight", symptom=r"in flight|do not match: torch.Size\(\[0\]\)")
def gather_during_prefetch(directory):
    engine = create_native_engine(models.build_config(3))
    models.run_steps(engine, "raw")
    models.leave_params_in_flight(engine)
    try:
        with gather_with_deepspeed(engine.module.parameters()):
            torch.testing.assert_close(engine.module.state_dict(), models.build_reference_model(3).state_dict())
    finally:
        dscompat.reset_trace_cache(engine)


@reproduces("all-reduce-fetch", symptom=f"{WRONG_WEIGHTS}|argument 'handle_dependency'")
def fetch_padded_parameters_by_all_reduce(directory):
    has_setting = dscompat.detect().deepspeed.release >= (0, 14, 3)
    # The fault adds a shard's padding to the next weight. This mode fills new memory with NaN, where it may be 0.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        engine = create_native_engine(
            models.build_config(3, **({"stage3_use_all_reduce_for_fetch_params": True} if has_setting else {}))
        )
    finally:
        torch.use_deterministic_algorithms(False)
    models.run_steps(engine, "raw")
    models.assert_same_weights(engine, models.build_reference_model(3))


@contextmanager
def restore_module_classes():
    """Remove the `__init__` methods that an unrepaired `zero.Init` leaves on classes, to isolate later tests."""
    classes = [torch.nn.Module]
    for cls in classes:
        classes.extend(cls.__subclasses__())
    classes_without_init = {cls for cls in classes if "__init__" not in vars(cls)}
    try:
        yield
    finally:
        for cls in classes_without_init:
            if "__init__" in vars(cls):
                del cls.__init__


def create_zero_init_context():
    return registry.load_deepspeed().zero.Init(config_dict_or_path=models.build_config(3))


@reproduces("init-keeps-sharding", symptom="is still sharded")
def build_unsharded_layer_after_zero_init(directory):
    with restore_module_classes(), create_zero_init_context():

        class LinearSubclass(torch.nn.Linear):
            pass

        assert LinearSubclass(2, 2).weight.numel() == 0
    assert LinearSubclass(2, 2).weight.numel() == 4, "the layer is still sharded"


@reproduces("init-drops-mixin", symptom="no attribute 'score'")
def build_classifier_in_second_zero_init(directory):
    class HeadMixin:
        def __init__(self):
            super().__init__()
            self.score = torch.nn.Linear(2, 1)

    class Classifier(HeadMixin, models.TinyLM):
        pass

    with restore_module_classes():
        for _ in range(2):
            with create_zero_init_context():
                assert Classifier().score.weight.numel() == 0
        assert Classifier().score.weight.numel() == 2


def simulate_trl_generation(engine, register_name):
    offload = get_parameter_offload(engine)
    with gather_with_deepspeed(engine.module.parameters()):
        for param in engine.module.parameters():
            param.ds_active_sub_modules.clear()
        for handle in offload.forward_hooks + offload.backward_hooks:
            handle.remove()
        offload.forward_hooks, offload.backward_hooks = [], []
        with torch.no_grad():
            engine.module.layers(engine.module.embed(models.create_tokens()))
        getattr(offload, register_name)(offload.module)


def train_with_rollouts(register_names):
    engine = create_native_engine(models.build_config(3))
    ids = [row[0] for row in models.get_module_state(engine.module)]
    for seed in range(4):
        for name in register_names:
            simulate_trl_generation(engine, name)
        models.train_step(engine, seed)
    assert [row[0] for row in models.get_module_state(engine.module)] == ids, "the modules were renumbered"
    models.assert_same_weights(engine, models.build_reference_model(4))


@reproduces("hooks-renamed", symptom="no attribute '_register_")
def register_hooks_by_both_method_names(directory):
    train_with_rollouts(hooks.REGISTER_METHOD_NAMES)


@reproduces("hooks-renumbered", symptom="pop from an empty deque|the modules were renumbered")
def register_hooks_by_native_method_name(directory):
    train_with_rollouts([hooks.REGISTER_METHOD_NAMES[dscompat.detect().deepspeed.release >= (0, 16, 4)]])


def evaluate_with_and_without_adapter(engine):
    engine.eval()
    with torch.no_grad():
        engine(models.create_tokens())
        with models.disable_adapters(engine.module):
            engine(models.create_tokens())


@reproduces("in-flight-params", symptom="still have inflight params|still in flight")
def skip_traced_module(directory):
    engine = create_native_engine(models.build_config(3))
    models.run_steps(engine, "raw")
    with models.disable_adapters(engine.module):
        models.train_step(engine)
    assert not models.list_in_flight_params(engine.module)


@reproduces("trace-broken", "trace-broken-in-evaluation", symptom="the trace was invalidated")
def alternate_passes_with_and_without_adapter(directory):
    engine = create_native_engine(models.build_config(3))
    with models.record_invalidations() as invalidations:
        for _ in range(5):
            evaluate_with_and_without_adapter(engine)
    assert not invalidations, "the trace was invalidated"
    # A fused loss registers a weight as another module's external parameter, which the recorded traces lack.
    registry.load_deepspeed().zero.register_external_parameter(engine.module, engine.module.layers[1].base.weight)
    evaluate_with_and_without_adapter(engine)


@reproduces("flat-buffer-view", symptom="is a view and is being modified inplace")
def step_at_stage_2(directory):
    engine = create_native_engine(models.build_config(2))
    models.train_step(engine)
    models.assert_same_weights(engine, models.build_reference_model(1))


@reproduces("empty-partition", symptom="list index out of range|on another rank")
def step_single_element_group(directory):
    def create_optimizer(layer):
        return torch.optim.SGD([{"params": [layer.weight]}, {"params": [layer.bias]}], lr=0.5)

    layer = torch.nn.Linear(8, 1)
    torch.nn.init.zeros_(layer.bias)
    engine = create_native_engine(models.build_config(2), layer, create_optimizer)
    error = None
    try:
        engine.backward(engine(torch.ones(1, 8, device=engine.device)).sum())
    except IndexError as raised:  # on the last rank only, and after its collectives
        error = raised
    assert is_true_on_all_ranks(error is None), error or "the backward failed on another rank"
    engine.step()
    assert layer.bias.item() == -0.5


@reproduces("edited-gradient-norm", symptom=WRONG_WEIGHTS)
def clip_after_editing_gradients(directory):
    def build_unpadded_model():  # DeepSpeed's setter does not support a padded parameter
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Embedding(12, 4), torch.nn.Linear(4, 12)).to(distributed.get_device())

    settings = {**models.build_config(3, offload_optimizer={"device": "cpu"}), "gradient_clipping": 0.1}
    engine, oracle, utils = (
        create_native_engine(settings, build_unpadded_model()),
        build_unpadded_model(),
        registry.load_deepspeed().utils,
    )
    engine.backward(models.compute_loss(engine))
    models.compute_loss(oracle).backward()
    if hasattr(utils, "safe_set_full_grad"):
        for param in engine.module.parameters():
            utils.safe_set_full_grad(param, utils.safe_get_full_grad(param) * 10)
    engine.step()
    torch.nn.utils.clip_grad_norm_(oracle.parameters(), 0.1)
    models.create_sgd(oracle).step()
    models.assert_same_weights(engine, oracle)


@reproduces("bf16-fp32-sum-ignored", symptom="no attribute 'fp32_groups_gradients_flat'")
def request_fp32_accumulation(directory):
    engine = create_native_engine(
        {**models.build_config(1), "bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
    )
    assert engine.optimizer.fp32_groups_gradients_flat[0].dtype == torch.float32


@reproduces("rotary-rounded", symptom="the table was rounded")
def initialize_rotary_model_in_bf16(directory):
    module, expected_frequencies = models.TinyLM(), 1 / 10000 ** torch.linspace(0, 1, 8)
    module.register_buffer("inv_freq", expected_frequencies.clone(), persistent=False)
    create_native_engine({**models.build_config(2), "bf16": {"enabled": True}}, module)
    assert torch.equal(module.inv_freq.float().cpu(), expected_frequencies), "the table was rounded"


@reproduces("empty-group-dropped", symptom=f"is longer than argument 1|{WRONG_WEIGHTS}")
def schedule_with_empty_group(directory):
    module = models.TinyLM()
    optimizer = torch.optim.SGD([{"params": [], "lr": 7.0}, {"params": list(module.parameters())}], lr=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    engine = unwrapped_training.initialize_engine(module, models.build_config(2), optimizer=optimizer)
    for seed in range(2):
        models.train_step(engine, seed)
        scheduler.step()
    models.assert_same_weights(engine, models.build_reference_model(2))


@reproduces("warmup-first-step", symptom=WRONG_WEIGHTS)
def run_first_warmup_step(directory):
    params = {"warmup_min_lr": 0, "warmup_max_lr": 0.1, "warmup_num_steps": 10}
    engine = create_native_engine({**models.build_config(2), "scheduler": {"type": "WarmupLR", "params": params}})
    models.train_step(engine)
    models.assert_same_weights(engine, models.build_reference_model(0))


def assert_resumes_exactly(directory, settings):
    def create_adam(module):
        return torch.optim.Adam(module.parameters(), lr=0.01)

    original, resumed = (create_native_engine(settings, optimizer=create_adam) for _ in range(2))
    models.run_steps(original, "raw", 2)
    original.save_checkpoint(str(directory))
    resumed.load_checkpoint(str(directory))
    for engine in (original, resumed):
        models.train_step(engine, 2)
    models.assert_same_weights(resumed, models.gather_weights(original), tolerance=0)


@reproduces("weights-only-load", symptom="Weights only load failed")
def resume_stages_2_and_3(directory):
    for stage in (2, 3):
        assert_resumes_exactly(directory / str(stage), models.build_config(stage))
    assert not any("deepspeed" in str(allowed) for allowed in torch.serialization.get_safe_globals())


@reproduces("stage0-bf16-resume", symptom=f"{WRONG_WEIGHTS}|no attribute 'dp_process_group'")
def resume_stage_0_in_bf16(directory):
    assert_resumes_exactly(directory, {**models.build_config(0), "bf16": {"enabled": True}})


@reproduces("module-only-load", symptom=WRONG_WEIGHTS)
def load_only_weights_of_older_tag(directory):
    original = create_native_engine(models.build_config(3))
    for seed, tag in enumerate(("older", "newer")):
        models.train_step(original, seed)
        original.save_checkpoint(str(directory), tag=tag)
    for load_options in ({"load_module_only": True}, {"load_optimizer_states": False}):
        resumed = create_native_engine(models.build_config(3))
        resumed.load_checkpoint(str(directory), tag="older", **load_options)
        models.train_step(resumed, 1)
        models.assert_same_weights(resumed, models.build_reference_model(2))


@reproduces("hpz-second-init", symptom="intra parallel group is already initialized")
def build_two_models_with_hpz(directory):
    if dist.get_world_size() == 1:
        pytest.skip("hpZ needs two ranks")
    for _ in range(2):
        with registry.load_deepspeed().zero.Init(config_dict_or_path=models.build_config(3, zero_hpz_partition_size=2)):
            assert torch.nn.Linear(3, 5).weight.ds_secondary_tensor is not None
    assert create_native_engine(models.build_config(3)).module.embed.weight.ds_secondary_tensor is None


class DelegatingWrapper(torch.nn.Module):
    """A wrapper that delegates attribute access to its inner module, like PEFT's for `modules_to_save`."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        return self._modules["inner"] if name == "inner" else getattr(self._modules["inner"], name)

    def forward(self, hidden):
        return self.inner(hidden)


@reproduces("wrapper-borrows-state", symptom="no attribute 'ds_grads_remaining'")
def train_with_delegating_wrapper(directory):
    module = models.TinyLM()
    module.layers[1].base = DelegatingWrapper(module.layers[1].base)
    engine = create_native_engine(models.build_config(3), module)
    models.run_steps(engine, "raw")
    actual_weights = {name.replace(".inner", ""): value for name, value in models.gather_weights(engine).items()}
    torch.testing.assert_close(actual_weights, models.build_reference_model(3).state_dict(), check_device=False)


def attach_adapter(engine):
    adapter = torch.nn.Linear(9, 9, bias=False).to(engine.device)
    torch.nn.init.eye_(adapter.weight)
    engine.module.layers.append(adapter)
    return adapter


@reproduces("module-added-late", symptom="no attribute '(_in_forward|ds_active_sub_modules)'")
def attach_frozen_adapter_to_engine(directory):
    engine = create_native_engine(models.build_config(3))
    attach_adapter(engine).requires_grad_(False)
    models.run_steps(engine, "raw")
    del engine.module.layers[2]
    models.assert_same_weights(engine, models.build_reference_model(3))


@reproduces("late-weights-not-trained", symptom="DID NOT RAISE")
def attach_trainable_adapter_to_engine(directory):
    for stage in (2, 3):
        engine = create_native_engine(models.build_config(stage))
        adapter = attach_adapter(engine)
        with pytest.raises(dscompat.ModelError, match=r"'layers\.2\.weight' was added or unfrozen"):
            models.train_step(engine)
    for stage in (2, 3):
        module = models.TinyLM()
        module.layers[0].requires_grad_(False)
        unfrozen = create_native_engine(models.build_config(stage), module)
        models.train_step(unfrozen)
        module.layers[0].requires_grad_(True)
        with pytest.raises(dscompat.ModelError, match=r"'layers\.0\.base\.weight' was added or unfrozen"):
            models.train_step(unfrozen)
    adapter_optimizer = models.create_sgd(adapter)  # with a separate optimizer for the adapter, the program is valid
    engine.step()
    adapter_optimizer.step()
    assert not torch.equal(adapter.weight.cpu(), torch.eye(9))


class HeadlessLM(models.TinyLM):
    def forward(self, tokens):
        return self.layers(self.embed(tokens))


@reproduces("weight-read-outside", symptom=r"vec \(0\)|DID NOT RAISE")
def compute_loss_with_head_weight(directory):
    def compute_fused_loss(engine, seed):
        logits = torch.nn.functional.linear(engine(models.create_tokens(seed)), engine.module.head.weight)
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), models.create_tokens(seed + 1).flatten())

    engine = create_native_engine(models.build_config(3), HeadlessLM())
    with pytest.raises(dscompat.DeepSpeedError, match="gather_params"):
        compute_fused_loss(engine, 0)
    for seed in range(3):
        with dscompat.gather_params(engine.module.head.weight):
            engine.backward(compute_fused_loss(engine, seed))
        engine.step()
    models.assert_same_weights(engine, models.build_reference_model(3))
    assert all(type(param) is torch.nn.Parameter for param in engine.module.parameters())


@reproduces("uneven-experts", symptom=WRONG_WEIGHTS)
def use_different_expert_per_rank(directory):
    def build_mixture_model():
        torch.manual_seed(0)
        module = torch.nn.Sequential(torch.nn.Embedding(models.VOCAB_SIZE, 9), Mixture())
        return module.to(distributed.get_device())

    engine, oracle, world_size = (
        create_native_engine(models.build_config(3), build_mixture_model()),
        build_mixture_model(),
        dist.get_world_size(),
    )
    engine.module[1].expert_index = oracle[1].expert_index = dist.get_rank()
    output = engine(models.create_tokens())
    assert is_true_on_all_ranks(torch.allclose(output, oracle(models.create_tokens()))), (
        "the forward used wrong weights"
    )
    engine.backward(output.square().mean())
    engine.step()
    for oracle[1].expert_index in range(world_size):
        (oracle(models.create_tokens()).square().mean() / world_size).backward()
    models.create_sgd(oracle).step()
    models.assert_same_weights(engine, oracle)


class Mixture(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(9, 9, bias=False) for _ in range(3))

    def forward(self, hidden):
        return self.experts[self.expert_index % 3](hidden)


@reproduces("trial-step", symptom="the weights changed")
def start_with_weight_decay_in_fp16(directory):
    settings = {**models.build_config(0), "fp16": {"enabled": True}}
    engine = create_native_engine(
        settings, optimizer=lambda module: torch.optim.SGD(module.parameters(), 0.5, weight_decay=0.5)
    )
    first_param = engine.basic_optimizer.param_groups[0]["params"][0]
    assert torch.equal(first_param.detach().cpu(), models.TinyLM().embed.weight.detach().half().float()), (
        "the weights changed"
    )
