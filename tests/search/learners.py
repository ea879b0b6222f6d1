"""Three backends with one interface for the training loop: plain PyTorch, DeepSpeed's engine, and an Engine."""

import copy
import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

import dscompat
from dscompat._support.precision import DTYPES
from dscompat.shims import distributed, unwrapped_training
from dscompat.shims.patching import registry
from dscompat.shims.release import get_installed_version, is_in_range
from tests.search import muon
from tests.search.model import (
    Block,
    Net,
    compute_output_loss,
    create_batch,
    create_optimizer,
    create_state,
    fill_parameter,
)

# Each scheduler's settings, and its learning rate multiplier as a function of the step count.
SCHEDULES = {
    "none": ({}, lambda count: 1.0),
    "WarmupLR": ({"warmup_num_steps": 2, "warmup_type": "linear"}, lambda count: min(max(count - 1, 0) / 2, 1.0)),
    "StepLR": ({"step_size": 1, "gamma": 0.7}, lambda count: 0.7**count),
}


def get_known_zero_keys():
    config = registry.load_deepspeed().runtime.zero.config.DeepSpeedZeroConfig
    fields = getattr(config, "model_fields", None) or config.__fields__
    return {field.alias or name for name, field in fields.items()}


def build_config(case):
    zero = {key: value for key, value in case.zero.items() if key in get_known_zero_keys()}
    if "zero_hpz_partition_size" in zero:
        zero["zero_hpz_partition_size"] = dist.get_world_size()
    sizes = {"reduce_bucket_size": 10_000, "stage3_param_persistence_threshold": 0}
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": case.accumulation,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": case.precision == "bf16"},
        "fp16": {"enabled": case.precision == "fp16", "initial_scale_power": 8, "loss_scale_window": 2},
        "zero_optimization": {"stage": case.stage, **sizes, **zero},
    }
    if case.scheduler != "none":
        config["scheduler"] = {"type": case.scheduler, "params": SCHEDULES[case.scheduler][0]}
    if case.autocast and is_in_range("0.18.0+", get_installed_version()):  # earlier releases ignore or reject it
        config["torch_autocast"] = {"enabled": True, "dtype": "bfloat16"}
    return copy.deepcopy(config | case.config)


class ReferenceLearner:
    """The oracle, which computes the batches of all ranks in one process."""

    def __init__(self, case, seed, trainable=True):
        self.case, self.module = case, Net(case)
        for index, param in enumerate(self.module.parameters()):
            fill_parameter(param, seed + index)
        self.optimizer = create_optimizer(case, self.module)
        self.base_rates, self.step_count = [group["lr"] for group in self.optimizer.param_groups], 0

    def compute_loss(self, batch_index, adapters=(True, True), *, same_batch=False, bypass_engine=False):
        batches = [create_batch(batch_index, rank) for rank in range(1 if same_batch else dist.get_world_size())]
        return sum(compute_output_loss(self.module(*batch, adapters), batch[1]) for batch in batches) / len(batches)

    def make_nonfinite(self, loss):
        return loss * math.inf

    def get_micro_batch_context(self, is_boundary):
        return nullcontext()

    def fail_in_forward(self):
        pass

    def empty_cache(self):
        pass

    def backward(self, loss, **options):
        (loss / self.case.accumulation).backward(**options)

    def zero_grad(self, owner):
        self.module.zero_grad()

    def step(self, is_boundary):
        if not is_boundary:
            return
        trainable_params = [param for param in self.module.parameters() if param.requires_grad]
        if (
            self.case.stage == 0
            and self.case.precision == "fp32"
            and all(param.grad is None for param in trainable_params)
        ):
            self.step_count += 1
            return
        for param in trainable_params:  # ZeRO gives an unused weight a zero gradient, whereas torch skips it
            param.grad = torch.zeros_like(param) if param.grad is None else param.grad
        if torch.nn.utils.clip_grad_norm_(trainable_params, self.case.config.get("gradient_clipping", 1e30)).isfinite():
            for group, base_rate in zip(self.optimizer.param_groups, self.base_rates, strict=True):
                group["lr"] = base_rate * SCHEDULES[self.case.scheduler][1](self.step_count)
            self.optimizer.step()
            self.step_count += 1
        self.module.zero_grad()

    def gather_params(self):
        return nullcontext()

    def unwrap_for_generation(self):
        return nullcontext()

    def write_parameter(self, param, seed):
        fill_parameter(param, seed)

    def load_layer_state(self, seed):
        self.module.blocks[1].up.load_state_dict(create_state(seed))

    def save_checkpoint(self, directory):
        self.saved_state = copy.deepcopy((self.module.state_dict(), self.optimizer.state_dict(), self.step_count))

    def load_checkpoint(self, directory, source):
        self.module.load_state_dict(source.saved_state[0])
        self.optimizer.load_state_dict(source.saved_state[1])
        self.step_count = source.saved_state[2]


class _DistributedLearner:
    def __init__(self, case, seed, trainable=True):
        self.case, config = case, build_config(case)
        with self.create_init_context(config) if case.zero_init and case.stage == 3 else nullcontext():
            self.module = Net(case)
        if not (case.zero_init and case.stage == 3):
            self.module.to(DTYPES[case.precision])
        for index, param in enumerate(self.module.parameters()):  # as `from_pretrained` loads
            with registry.load_deepspeed().zero.GatheredParameters([param], modifier_rank=0):
                fill_parameter(param, seed + index)
        optimizer = None
        if trainable and case.optimizer == "muon":
            config["optimizer"] = copy.deepcopy(muon.CONFIG)
        elif trainable:
            optimizer = create_optimizer(case, self.module)
        self.engine = self.initialize(config, optimizer, trainable)

    def compute_loss(self, batch_index, adapters=(True, True), *, same_batch=False, bypass_engine=False):
        tokens, targets = (
            tensor.to(distributed.get_device())
            for tensor in create_batch(batch_index, 0 if same_batch else dist.get_rank())
        )
        # Only the engine's forward gathers a weight that is read without calling its layer.
        model = self.module if bypass_engine and self.case.head == "called" else self.engine
        return compute_output_loss(model(tokens, targets, adapters), targets)

    def fail_in_forward(self):
        with pytest.raises(MemoryError):
            self.engine(create_batch(0, 0)[0].to(distributed.get_device()), None)

    def empty_cache(self):
        getattr(self.engine, "native", self.engine).empty_partition_cache()

    def make_nonfinite(self, loss):
        return loss * (math.inf if dist.get_rank() == 0 else 1.0)

    def load_layer_state(self, seed):
        layer = self.module.blocks[1].up
        with dscompat.gather_params(layer.parameters(), modifier_rank=0) if self.case.stage == 3 else nullcontext():
            layer.load_state_dict(create_state(seed))

    def unwrap_for_generation(self):
        return dscompat.unwrap_for_generation(self.engine)

    def write_parameter(self, param, seed):
        with dscompat.gather_params(param, modifier_rank=0):
            fill_parameter(param, seed)


class PatchedLearner(_DistributedLearner):
    def create_init_context(self, config):
        return registry.load_deepspeed().zero.Init(config_dict_or_path=config)

    def initialize(self, config, optimizer, trainable):
        if self.case.blocks and self.case.stage == 3:
            registry.load_deepspeed().utils.set_z3_leaf_modules(self.module, [Block])
        if not trainable:
            config.pop("scheduler", None)
        if not trainable and self.case.stage != 3:
            config["zero_optimization"] = {"stage": 0}
            config.pop("data_types", None)
        engine = unwrapped_training.initialize_engine(self.module, config, optimizer=optimizer)
        self.optimizer = optimizer or getattr(engine, "basic_optimizer", None)
        return engine

    def get_micro_batch_context(self, is_boundary):
        self.is_boundary = is_boundary
        return (
            unwrapped_training.get_no_sync_context(self.engine)
            if self.case.loop_style == "no_sync" and not is_boundary
            else nullcontext()
        )

    def backward(self, loss, **options):
        if self.case.loop_style == "trainer":
            self.engine.set_gradient_accumulation_boundary(self.is_boundary)
            self.engine.backward(loss / self.case.accumulation, scale_wrt_gas=False, **options)
        elif self.case.loop_style == "plain_backward" and hasattr(self.engine, "scale"):
            loss.backward(**options)
        else:
            self.engine.backward(loss, **options)

    def zero_grad(self, owner):
        owners = {"optimizer": self.engine.optimizer, "own_optimizer": self.optimizer, "module": self.module}
        owners.get(owner, self.engine).zero_grad()

    def write_parameter(self, param, seed):
        if self.case.stage < 3:
            return super().write_parameter(param, seed)
        with registry.load_deepspeed().zero.GatheredParameters([param], modifier_rank=0):
            return fill_parameter(param, seed)

    def step(self, is_boundary):
        if is_boundary or self.case.loop_style != "trainer":
            self.engine.step()

    def gather_params(self):
        return registry.load_deepspeed().zero.GatheredParameters(list(self.module.parameters()))

    def save_checkpoint(self, directory):
        self.engine.save_checkpoint(str(directory))

    def load_checkpoint(self, directory, source):
        self.engine.load_checkpoint(str(directory))


class EngineLearner(_DistributedLearner):
    def create_init_context(self, config):
        return dscompat.zero_init(config)

    def initialize(self, config, optimizer, trainable):
        gather_options = {
            "blocks": self.module.blocks if self.case.blocks else (),
            "keep_resident": self.case.keep_resident,
        }
        return dscompat.initialize(self.module, config, optimizer=optimizer, trainable=trainable, **gather_options)

    def get_micro_batch_context(self, is_boundary):
        return nullcontext()

    def backward(self, loss):
        self.engine.backward(loss)

    def zero_grad(self, owner):
        (self.module if owner == "module" else self.engine).zero_grad()

    def step(self, is_boundary):
        self.engine.step()

    def gather_params(self):
        return dscompat.gather_params(self.engine)

    def save_checkpoint(self, directory):
        self.engine.save_checkpoint(directory)

    def load_checkpoint(self, directory, source):
        self.engine.load_checkpoint(directory)
