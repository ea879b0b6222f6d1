"""Generation and shrinking of test cases, each of which is a random config and training loop."""

import dataclasses
import random
from dataclasses import dataclass, field

UPDATES = 4
BOOLEANS = (False, True)
OFFLOAD_SECTIONS = ({"device": "cpu"}, {"device": "cpu", "pin_memory": True}, {"device": "none"})

# The keys of `zero_optimization`, with the stages that read them and their values. Weights have 3 to 99 elements.
ZERO_KEYS = {
    "contiguous_gradients": ((1, 2, 3), BOOLEANS),
    "reduce_scatter": ((1, 2, 3), BOOLEANS),
    "reduce_bucket_size": ((1, 2, 3), (2, 30, 100, 250)),
    "use_multi_rank_bucket_allreduce": ((1, 2), BOOLEANS),
    "allgather_partitions": ((1, 2), BOOLEANS),
    "allgather_bucket_size": ((1, 2), (16, 100, 1000)),
    "overlap_comm": ((1, 2, 3), BOOLEANS),
    "compute_grad_norm": ((1, 2), BOOLEANS),
    "retain_gpu_grad_partition_until_step": ((1, 2), BOOLEANS),
    "load_from_fp32_weights": ((1, 2), BOOLEANS),
    "elastic_checkpoint": ((1, 2), BOOLEANS),
    "offload_optimizer": ((1, 2, 3), OFFLOAD_SECTIONS),
    "offload_param": ((3,), OFFLOAD_SECTIONS),
    "cpu_offload": ((1, 2, 3), (True,)),
    "cpu_offload_param": ((3,), (True,)),
    "cpu_offload_use_pin_memory": ((1, 2, 3), BOOLEANS),
    "sub_group_size": ((3,), (1, 40, 200)),
    "stage3_prefetch_bucket_size": ((3,), (0, 20, 200)),
    "stage3_param_persistence_threshold": ((3,), (10, 30, 1000)),
    "stage3_model_persistence_threshold": ((3,), (0, 50)),
    "stage3_max_live_parameters": ((3,), (0, 100, 400)),
    "stage3_max_reuse_distance": ((3,), (0, 100, 600)),
    "stage3_gather_16bit_weights_on_model_save": ((3,), BOOLEANS),
    "stage3_gather_fp16_weights_on_model_save": ((3,), BOOLEANS),
    "stage3_module_granularity_threshold": ((3,), (20, 60)),
    "stage3_use_all_reduce_for_fetch_params": ((3,), BOOLEANS),
    "stage3_allgather_sequential": ((3,), BOOLEANS),
    "ignore_unused_parameters": ((1, 2), (True,)),
    "legacy_stage1": ((1,), (False,)),
    "round_robin_gradients": ((1, 2), BOOLEANS),
    "parameter_alignment": ((1, 2), BOOLEANS),
    "zero_hpz_partition_size": ((3,), (2,)),
    "memory_efficient_linear": ((3,), BOOLEANS),
    "pipeline_loading_checkpoint": ((3,), BOOLEANS),
    "override_module_apply": ((3,), BOOLEANS),
    "log_trace_cache_warnings": ((3,), BOOLEANS),
    "enable_sanity_checks": ((3,), BOOLEANS),
    "save_muon_momentum_buffer_in_memory": ((3,), BOOLEANS),
    "leaf_module": ((3,), ({"classes": ["Block"]}, {"name_suffixes": ["blocks.1"]})),
}
# These need CUDA kernels, a compiled optimizer or several nodes.
EXCLUDED_ZERO_KEYS = {
    "zero_quantized_weights",
    "zero_quantized_nontrainable_weights",
    "zero_quantized_gradients",
    "zeropp_loco_param",
    "zenflow",
    "reflow",
    "mics_shard_size",
    "mics_hierarchical_params_gather",
}
TOP_LEVEL_KEYS = {
    "gradient_clipping": (0.4, 100.0),
    "communication_data_type": ("fp32",),
    "data_types": ({"grad_accum_dtype": "fp32"},),
    "gradient_predivide_factor": (2.0,),
    "prescale_gradients": (True,),
}
# The events of one micro-batch, which loop.py implements.
EVENTS = (
    "drop",
    "drop_by_optimizer",
    "drop_by_own_optimizer",
    "drop_by_module",
    "drop_not_finite",
    "drop_and_step",
    "abandon_forward",
    "fail_in_forward",
    "save",
    "empty_cache",
    "evaluate",
    "evaluate_module",
    "evaluate_gathered",
    "evaluate_before_backward",
    "evaluate_before_step",
    "reference_before_backward",
    "gather",
    "gather_before_backward",
    "gather_before_step",
    "generate",
    "two_forwards",
    "two_backwards",
    "two_passes",
    "retain_graph",
    "idle",
    "not_finite",
)
EVENTS_BETWEEN_UPDATES = ("resume", "roll_back", "write", "load_state", "freeze")
NATIVE_ONLY_EVENTS = ("drop_and_step", "save", "retain_graph")  # an Engine rejects them
CHOICES = {
    "precision": ("fp32", "fp32", "fp32", "bf16", "fp16"),
    "accumulation": (1, 2, 3),
    "optimizer": ("sgd", "momentum", "adam", "muon"),
    "groups": ("one", "two", "with_frozen"),
    "loop_style": ("docs", "docs", "trainer", "plain_backward", "no_sync"),
    "frozen": ("none", "none", "base", "weights", "embedding"),
    "checkpointing": ("none", "none", "reentrant", "non_reentrant"),
    "second_engine": ("none", "none", "none", "frozen", "trained"),
    "head": ("called", "called", "called", "read"),
    "experts": (False, False, False, True),
    "tied": BOOLEANS,
    "repeated_block": (False, False, True),
    "returns_loss": BOOLEANS,
    "zero_init": BOOLEANS,
    "blocks": (False, False, True),
    "keep_resident": (False, False, True),
    "scheduler": ("none", "none", "WarmupLR", "StepLR"),
    "autocast": (False, False, False, True),
}


@dataclass(frozen=True, repr=False)
class Case:
    """A config and training loop. Every default is the simplest value of its field."""

    api: str = "patch"
    stage: int = 0
    zero: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    events: tuple = ()  # (update, micro-batch, name)
    updates: int = 1
    precision: str = "fp32"
    accumulation: int = 1
    optimizer: str = "sgd"
    groups: str = "one"
    loop_style: str = "docs"
    frozen: str = "none"
    checkpointing: str = "none"
    second_engine: str = "none"
    head: str = "called"
    experts: bool = False
    tied: bool = False
    repeated_block: bool = False
    returns_loss: bool = False
    zero_init: bool = False
    blocks: bool = False
    keep_resident: bool = False
    scheduler: str = "none"
    autocast: bool = False

    def get_non_default_fields(self):
        return {name: value for name, value in vars(self).items() if value != getattr(Case(), name)}

    def __repr__(self):
        return f"Case({', '.join(f'{name}={value!r}' for name, value in self.get_non_default_fields().items())})"


def _is_allowed(case):
    """Return False for a combination that DeepSpeed documents as unsupported."""
    zero, config = case.zero, case.config
    has_offload = "offload_optimizer" in zero or "cpu_offload" in zero
    return not (
        ("cpu_offload" in zero and "offload_optimizer" in zero)
        or ("cpu_offload_param" in zero and "offload_param" in zero)
        or sum(key.startswith("stage3_gather") for key in zero) > 1
        or (
            "data_types" in config
            and (case.precision != "bf16" or case.stage == 0 or (case.stage == 1 and has_offload))
        )
        or (case.stage > 0 and ("prescale_gradients" in config or "gradient_predivide_factor" in config))
        or (zero.get("compute_grad_norm") is False and (has_offload or "gradient_clipping" in config))
        or (zero.get("compute_grad_norm") is False and case.stage == 1 and "data_types" in config)
        or (case.api == "engine" and any(event[2] in NATIVE_ONLY_EVENTS for event in case.events))
        # DeepSpeed's sanity check misreports a weight that a forward has freed as modified.
        or (zero.get("enable_sanity_checks") and any(event[2] == "evaluate_gathered" for event in case.events))
        or (case.autocast and (case.precision != "fp32" or "communication_data_type" in config))
        # Orthogonalization amplifies the rounding of 16 bits, and DeepSpeed builds Muon's groups itself.
        or (case.optimizer == "muon" and (case.precision != "fp32" or case.autocast or case.groups != "one"))
        or (case.optimizer == "muon" and case.stage == 3 and zero.get("reduce_scatter", True))
        or (case.optimizer == "muon" and case.stage > 0 and "gradient_clipping" in config)  # `patch()` refuses it
        # A checkpoint does not record which weights were frozen after the engine was created.
        or ("freeze" in (names := {event[2] for event in case.events}) and names & {"resume", "roll_back"})
        or (case.loop_style == "plain_backward" and (case.stage == 0 or case.precision == "fp16"))
    )


def _sample_case(rng):
    stage = rng.choice((0, 1, 1, 2, 2, 3, 3, 3, 3))
    field_values = {name: rng.choice(values) for name, values in CHOICES.items()}
    key_probability = rng.choice((0.1, 0.25, 0.5))
    zero = {
        key: rng.choice(values)
        for key, (stages, values) in ZERO_KEYS.items()
        if stage in stages and rng.random() < key_probability
    }
    config = {key: rng.choice(values) for key, values in TOP_LEVEL_KEYS.items() if rng.random() < 0.3}
    if field_values["optimizer"] == "muon" and stage == 3:
        zero["reduce_scatter"] = False
    events = set()
    for name in rng.choices(EVENTS + EVENTS_BETWEEN_UPDATES, k=rng.randrange(7)):
        micro_batch = 0 if name in EVENTS_BETWEEN_UPDATES else rng.randrange(field_values["accumulation"])
        # A recurring event becomes part of ZeRO-3's trace, and a single event invalidates the trace.
        updates = range(UPDATES) if name in EVENTS and rng.random() < 0.3 else [rng.randrange(UPDATES)]
        events.update((update, micro_batch, name) for update in updates)
    api = rng.choice(("patch", "patch", "engine"))
    return Case(api, stage, zero, config, tuple(sorted(events)), UPDATES, **field_values)


def generate_case(seed):
    rng = random.Random(seed)
    case = _sample_case(rng)
    while not _is_allowed(case):
        # Resample with the same stage, to preserve the distribution of stages.
        case = next(candidate for candidate in iter(lambda: _sample_case(rng), None) if candidate.stage == case.stage)
    return case


def _iter_simplifications(case):
    """Yield functions that each reset one field, remove one key or event, or decrement one count."""

    def make_simplifier(name, transform):
        return lambda case: dataclasses.replace(case, **{name: transform(getattr(case, name))})

    for name in case.get_non_default_fields():
        yield make_simplifier(name, lambda _, name=name: getattr(Case(), name))
    for name in ("zero", "config"):
        for removed in getattr(case, name):
            yield make_simplifier(
                name, lambda keys, removed=removed: {key: value for key, value in keys.items() if key != removed}
            )
    for removed in (*sorted({event[2] for event in case.events}), *case.events):
        yield make_simplifier(
            "events",
            lambda events, removed=removed: tuple(event for event in events if removed not in (event, event[2])),
        )
    for name in ("updates", "accumulation"):
        yield make_simplifier(name, lambda count: max(1, count - 1))


def shrink_case(case, still_fails):
    """Return a minimal case: `still_fails` is true for it, and false after any single simplification."""
    previous = None
    while case != previous:
        previous = case
        for simplify in _iter_simplifications(previous):
            candidate = simplify(case)
            if candidate != case and _is_allowed(candidate) and still_fails(candidate):
                case = candidate
    return case
