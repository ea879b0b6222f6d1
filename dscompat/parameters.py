"""Public API for the parameters of an engine, whether or not they are sharded."""

from dscompat._adapter.fingerprint import (
    Fingerprint,
    compute_fingerprint,
    compute_tensor_fingerprint,
    find_differing_weight,
    sample_elements,
    sum_bits,
)
from dscompat._adapter.offload import offload_optimizer, offload_weights
from dscompat.shims.parameters.fp32_names import find_fp32_tensors
from dscompat.shims.parameters.fp32_weights import get_exact_value
from dscompat.shims.parameters.full_parameters import gather_to_cpu
from dscompat.shims.runtime.engines import is_sharded
from dscompat.shims.runtime.master_weights import has_master_copy
from dscompat.shims.runtime.training_state import get_full_shape
from dscompat.shims.zero3.fetch_plan import FetchPlan, plan_fetching

__all__ = [
    "FetchPlan",
    "Fingerprint",
    "compute_fingerprint",
    "compute_tensor_fingerprint",
    "find_differing_weight",
    "find_fp32_tensors",
    "gather_to_cpu",
    "get_exact_value",
    "get_full_shape",
    "has_master_copy",
    "is_sharded",
    "offload_optimizer",
    "offload_weights",
    "plan_fetching",
    "sample_elements",
    "sum_bits",
]
