"""Scenarios that reproduce a fault with minimal cases of the differential search in tests/search."""

import pytest
import torch.distributed as dist

from tests.gradients.repairs import WRONG_WEIGHTS, reproduces
from tests.search.cases import Case
from tests.search.loop import compare_with_pytorch

HPZ = {"zero_hpz_partition_size": 2}
CPU_OFFLOAD = {"device": "cpu"}
SHORT_PREFETCH = {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 200}


def build_events(*names, update=0, micro_batch=0):
    return tuple((update, micro_batch, name) for name in names)


def register_cases(fault_id, symptom, *cases):
    """Register a scenario that runs `cases`, at least one of which fails without the repair."""

    @reproduces(fault_id, symptom=symptom)
    def run_cases(directory):
        if dist.get_world_size() == 1 and fault_id.startswith("hpz"):
            pytest.skip("hpZ needs two ranks")
        for index, case in enumerate(cases):
            compare_with_pytorch(case, directory / str(index))


register_cases(
    "zero-grad-ignored",
    WRONG_WEIGHTS,
    Case(stage=2, events=build_events("drop")),
    Case(stage=1, events=build_events("drop_by_module"), zero={"offload_optimizer": CPU_OFFLOAD}),
    Case(stage=2, events=build_events("drop_by_optimizer", micro_batch=1), accumulation=2),
    Case(stage=3, events=build_events("drop_not_finite", "drop_by_own_optimizer")),
    Case(events=build_events("drop_by_own_optimizer"), precision="fp16"),
    Case("engine", stage=3, events=build_events("drop"), zero={"offload_optimizer": CPU_OFFLOAD}),
)
register_cases(
    "nothing-to-clip",
    "list index out of range",
    Case(config={"gradient_clipping": 1.0}, events=build_events("not_finite"), updates=2),
    Case("engine", config={"gradient_clipping": 1.0}, events=build_events("not_finite"), updates=2),
)
register_cases(
    "zero-gradient-asserts",
    "assert all_groups_norm > 0",
    Case(
        stage=1,
        precision="bf16",
        config={"data_types": {"grad_accum_dtype": "fp32"}},
        events=build_events("drop_and_step"),
        updates=2,
    ),
)
register_cases(
    "hpz-stale-copy", WRONG_WEIGHTS, Case(stage=3, zero=HPZ, zero_init=True), Case("engine", 3, HPZ, zero_init=True)
)
register_cases(
    "hpz-stale-after-load",
    WRONG_WEIGHTS,
    Case(stage=3, zero=HPZ, events=build_events("roll_back")),
    Case("engine", stage=3, zero=HPZ, events=build_events("roll_back")),
)
register_cases(
    "hpz-pins-on-cpu",
    "accelerator|pin_memory|synchronize",
    Case(stage=3, zero=HPZ | {"offload_param": CPU_OFFLOAD | {"pin_memory": True}}),
)
register_cases(
    "gather-mid-update",
    "active_sub_modules",
    Case(stage=3, events=build_events("two_forwards", "gather_before_step")),
    Case(stage=3, events=build_events("gather", micro_batch=1), accumulation=2),
)
register_cases("gathered-write-lost", WRONG_WEIGHTS, Case(stage=3, events=build_events("write"), precision="bf16"))
register_cases(
    "cpu-block-device", "Invalid device string", Case(stage=3, zero={"stage3_module_granularity_threshold": 60})
)
register_cases(
    "block-emptied-in-use",
    "size mismatch",
    Case(stage=3, zero={"stage3_module_granularity_threshold": 60}, events=build_events("roll_back")),
    Case(
        stage=3, zero={"stage3_module_granularity_threshold": 20}, frozen="base", checkpointing="reentrant", blocks=True
    ),
)
register_cases("recomputed-shards", "different metadata", Case(stage=3, frozen="base", checkpointing="non_reentrant"))
register_cases("frozen-weight-trained-bias", "local variable 'dim'", Case(stage=3, frozen="weights", zero_init=True))
register_cases(
    "frozen-group-crashes", "non-empty list|list index out of range", Case(stage=2, groups="with_frozen", frozen="base")
)
register_cases("frozen-group-shifts-rates", WRONG_WEIGHTS, Case(stage=3, groups="with_frozen", frozen="base"))
register_cases(
    "evaluation-before-backward",
    "INFLIGHT",
    Case(stage=3, events=build_events("evaluate_before_backward", update=3), updates=4, zero=SHORT_PREFETCH),
)
register_cases(
    "already-reduced",
    "already been reduced",
    Case(stage=2, zero={"reduce_bucket_size": 30}, events=build_events("two_forwards"), checkpointing="reentrant"),
    Case(stage=1, zero={"overlap_comm": True}, repeated_block=True, checkpointing="reentrant"),
)
register_cases(
    "reduced-twice", r"assert len\(set", Case(stage=3, events=build_events("two_forwards"), checkpointing="reentrant")
)
register_cases(
    "two-forwards-released",
    rf"assert len\(set|unknown parameter type|{WRONG_WEIGHTS}",
    Case(stage=3, zero={"reduce_bucket_size": 30}, events=build_events("two_forwards"), blocks=True, updates=2),
    Case("engine", stage=3, events=build_events("two_forwards"), blocks=True),
)
register_cases(
    "two-forwards-plain-backward",
    f"KeyError: 0|already been reduced|not iterable|no attribute 'view'|{WRONG_WEIGHTS}",
    *(
        Case(stage=stage, events=build_events("two_forwards"), loop_style="plain_backward", updates=2)
        for stage in (2, 1, 3)
    ),
    Case(stage=2, loop_style="plain_backward", checkpointing="reentrant", updates=2),
    Case(stage=2, loop_style="plain_backward", events=build_events("retain_graph")),
    Case(
        stage=3,
        loop_style="plain_backward",
        events=build_events("two_forwards"),
        checkpointing="reentrant",
        blocks=True,
        updates=2,
    ),
)
register_cases(
    "communication-dtype",
    "KeyError: torch.bfloat16|exceeds dimension size",
    Case(stage=2, zero={"reduce_bucket_size": 30}, config={"communication_data_type": "fp32"}, precision="bf16"),
)
register_cases(
    "elastic-checkpoint-unloadable",
    "BASE_OPTIMIZER_STATE_STEP",
    Case(stage=2, zero={"elastic_checkpoint": True}, events=build_events("resume", update=1), updates=2),
)
register_cases(
    "retained-graph", r"vec \(0\)|tensor a \(0\)|shape \[0\]", Case(stage=3, events=build_events("retain_graph"))
)
register_cases("graph-not-retained", "a second time", Case(precision="bf16", events=build_events("retain_graph")))
register_cases(
    "sequential-gather",
    r"must be 2-D|vec \(0\)",
    Case(stage=3, zero={"stage3_allgather_sequential": True}, updates=3, second_engine="frozen"),
)
register_cases(
    "nonfinite-without-norm",
    WRONG_WEIGHTS,
    Case(stage=2, zero={"compute_grad_norm": False}, events=build_events("not_finite"), updates=2),
    Case(stage=1, zero={"compute_grad_norm": False}, events=build_events("not_finite"), updates=2, precision="bf16"),
)
register_cases(
    "muon-sum-overwritten", WRONG_WEIGHTS, Case(stage=2, optimizer="muon", events=build_events("two_passes"))
)
register_cases(
    "muon-skipped-momentum",
    WRONG_WEIGHTS,
    Case(
        stage=1,
        zero={"cpu_offload": True},
        events=build_events("not_finite"),
        updates=2,
        optimizer="muon",
        experts=True,
    ),
    Case(
        stage=3,
        zero={"reduce_scatter": False},
        events=build_events("not_finite"),
        updates=2,
        optimizer="muon",
        experts=True,
    ),
)
register_cases(
    "muon-momentum-not-loaded",
    WRONG_WEIGHTS,
    Case(
        stage=3,
        zero={"reduce_scatter": False, "save_muon_momentum_buffer_in_memory": True},
        events=build_events("roll_back"),
        optimizer="muon",
    ),
)
register_cases("zero3-stale-bucket", WRONG_WEIGHTS, Case(stage=3, zero={"reduce_scatter": False}, updates=2))
