"""The log patterns of DeepSpeed's failures, with causes and remedies, for `doctor --log` and its docs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from dscompat.shims.faults import table

RUN_REMEDY = "Put `dscompat run --` before your command"
# Faults whose repair only reports the cause and the remedy, or rejects the operation. The run does not continue.
DIAGNOSTIC_ONLY_FAULTS = frozenset(
    """stale-build-lock ranks-diverged weight-read-outside late-weights-not-trained matrix-optimizer-sliced muon-wrong
    muon-update-clipped fused-adam-overflows nvme-state-always-loaded universal-fragment-order
    uneven-modules autocast-wrong conversion-stale-files universal-first-group
    evaluate-before-train saved-while-sharded""".split()
)


@dataclass(frozen=True)
class ErrorPattern:
    """The log pattern of one failure."""

    id: str  # the fault id, if the fault table has this failure
    texts: tuple[str, ...]  # substrings, any of which may occur anywhere in a line
    cause: str
    advice: str | None = None  # a remedy other than the repairs; tests/cli/test_doctor_remedies.py verifies it
    effect: Literal["silent", "crash", "slow"] = "crash"
    # Maps an ambiguous text to substrings, one of which must occur in the same line or in its traceback.
    required_context: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    excluded_texts: tuple[str, ...] = ()  # substrings that prevent a match if they occur in the same line

    @property
    def repaired(self) -> bool:
        return self.id not in DIAGNOSTIC_ONLY_FAULTS and any(row.id == self.id and row.repaired for row in table.FAULTS)

    @property
    def remedy(self) -> str:
        """The remedy to show. It recommends `dscompat run` only if the fault table has a repair."""
        if not self.repaired:
            return self.advice or "No fix is known"
        return f"{RUN_REMEDY}. Or: {self.advice[0].lower()}{self.advice[1:]}" if self.advice else RUN_REMEDY

    def matches(self, line: str, frames: str = "") -> bool:
        """Return whether `line` matches. `frames` contains the traceback lines that precede it."""
        for text in self.texts:
            if text in line and any(
                fragment in line or fragment in frames for fragment in self.required_context.get(text, ("",))
            ):
                return not any(fragment in line for fragment in self.excluded_texts)
        return False


_RANK_DIVERGENCE = (
    "disagreement between rank0 and rank",
    "Detected a disagreement",
    "op.preamble.length <= op.nbytes",
    "Watchdog caught collective operation timeout",
)
_DUPLICATE_IN_BUCKET = "assert len(set(p.ds_id for p in"
_REENTRANT_CAUSE = (
    "Reentrant checkpointing reduces a weight twice when a loss has two forwards, or a block is used twice"
)
_NO_GRADIENT = "'NoneType' object has no attribute 'view'"
_EMPTY_WEIGHT = "'weight' must be 2-D"
_NO_TOOLKIT = ("CUDA_HOME does not exist", "bin/nvcc'")
_NO_PATH = "expected str, bytes or os.PathLike object, not NoneType"
_BATCH_SIZE_MISMATCH = "Check batch related parameters"
_EMPTY_SAVED_WEIGHT = "copying a param with shape torch.Size([0])"

# Of two patterns with the same text, the more likely cause comes first.
# fmt: off
ERROR_PATTERNS = (
    ErrorPattern("in-flight-params", ("still have inflight params",),
              "Up to 0.15.2, ZeRO-3 raises when a pass skips weights that it prefetched, as an adapter-off pass does"),
    ErrorPattern("no-sync-asserts", ("no_sync context manager is incompatible with gradient partitioning logic",),
              "From 0.16.0 `no_sync` asserts on stages 2 and 3, and accelerate before 1.9 enters it"),
    ErrorPattern("hooks-renamed", ("has no attribute '_register_hooks_recursively'",
                                "has no attribute '_register_deepspeed_module'"),
              "0.16.4 renamed a private method that the trainer calls after generating"),
    ErrorPattern("trace-broken", ("Invalidate trace cache @ step",),
              "The reference and policy passes call different modules, so prefetching is disabled. It slows a run; "
              "it is not known to hang one", effect="slow"),
    ErrorPattern("hooks-renumbered", ("pop from an empty deque",),
              "The trainer adds the hooks again after generating, which changes the traced module ids"),
    ErrorPattern("gather-in-flight", ("Cannot partition a param in flight",),
              "Weights were gathered while ZeRO-3 was still fetching them"),
    ErrorPattern("gather-mid-update", ("'active_sub_modules': {", "while it is still active in submodules"),
              "Weights were gathered in the middle of an update, while ZeRO-3 still counted them as in use",
              required_context={"'active_sub_modules': {": ("free_param", "'status': 'AVAILABLE'")},
              excluded_texts=("still have inflight params",)),
    ErrorPattern("evaluation-before-backward", ("'status': 'INFLIGHT'",),
              "An evaluation ran between a forward and its backward under ZeRO-3, and left weights in flight",
              required_context={"'status': 'INFLIGHT'": ("fetch_sub_module", "AssertionError: {'id'")},
              excluded_texts=("Cannot partition a param in flight",)),
    ErrorPattern("import-removed-names", ("cannot import name 'log' from 'torch.distributed.elastic",
                                       "cannot import name '_get_socket_with_port'", "cannot import name 'BUFSIZE'"),
              "Releases up to 0.14.3 import names that torch and numpy have dropped"),
    ErrorPattern("import-torchscript", ("module 'torch.jit' has no attribute 'script'",),
              "Releases up to 0.18.5 call `torch.jit.script` at import, which torch 2.16 has removed"),
    ErrorPattern("import-deferred-annotations", ("not found in this layer. Valid targets are []",),
              "Releases up to 0.18.5 read class annotations at import, which Python 3.14 evaluates lazily"),
    ErrorPattern("import-needs-toolkit", _NO_TOOLKIT,
              "From 0.14.1 to 0.19.4, the import runs `nvcc` to list the ops that could be compiled",
              required_context=dict.fromkeys(_NO_TOOLKIT, ("git_version_info.py",))),
    ErrorPattern("adam-needs-toolkit", _NO_TOOLKIT,
              "Adam in the config selects an op that is compiled on first use, and the CUDA toolkit is missing",
              required_context=dict.fromkeys(_NO_TOOLKIT, ("fused_adam.py",))),
    ErrorPattern("cpu-op-needs-toolkit", (*_NO_TOOLKIT, _NO_PATH),
              "On a machine with a GPU, DeepSpeed compiles its CPU optimizer with the CUDA toolkit, which is missing",
              required_context=dict.fromkeys((*_NO_TOOLKIT, _NO_PATH), ("cpu_adam.py",))),
    ErrorPattern("op-cpp-standard", ("C++20 or later compatible compiler is required",),
              "Releases up to 0.19.9 compile ops as C++17, and the headers of torch 2.14 and newer need C++20"),
    ErrorPattern("cpu-needs-intel", ("CPU_Accelerator requires intel_extension_for_pytorch",),
              "0.14.0 starts on a CPU only with Intel's extensions"),
    ErrorPattern("cpu-compiles-at-start", ("module 'deepspeed_shm_comm' has no attribute", "deepspeed_shm_comm.so: ",
                                        "Error building extension 'deepspeed_shm_comm'", "in build_shm_op"),
              "On a CPU, DeepSpeed compiles an op at start-up into `~/.cache/torch_extensions`, which all releases "
              "share. A build from another release crashes it, and the `lock` of a killed build hangs it"),
    ErrorPattern("stale-build-lock", ("file_baton.py",),
              "torch waits indefinitely for the lock file of an op build that was killed",
              "If no job is compiling, delete `lock` in the op's directory under `~/.cache/torch_extensions`"),
    ErrorPattern("gather-mixed-dtypes", ("output tensor must have the same type as input tensor",),
              "Up to 0.19.2 one all-gather cannot combine two dtypes, such as an fp32 adapter on a bf16 model"),
    ErrorPattern("empty-group-dropped", ("zip() argument 2 is longer than argument 1",),
              "DeepSpeed drops an empty parameter group that the scheduler still counts"),
    ErrorPattern("empty-partition", ("list index out of range",),
              "At stages 1 and 2, a parameter group is too small to have a partition on every rank",
              required_context={"list index out of range": ("get_flat_partition",)}),
    ErrorPattern("nothing-to-clip", ("list index out of range",),
              "At stage 0, clipping fails on a step whose gradients were dropped",
              required_context={"list index out of range": ("clip_grad_norm_",)}),
    ErrorPattern("frozen-group-crashes", ("expected a non-empty list of Tensors", "list index out of range"),
              "A parameter group of the optimizer contains only frozen weights",
              required_context={"expected a non-empty list of Tensors": ("flatten_dense_tensors",),
                      "list index out of range": ("self.bit16_groups[i][0]",)}),
    ErrorPattern("elastic-checkpoint-unloadable", ("assert BASE_OPTIMIZER_STATE_STEP in",),
              "With `elastic_checkpoint`, DeepSpeed saved torch's optimizer in a form that it cannot load. The fix "
              "applies to the run that saves it"),
    ErrorPattern("weights-only-load", ("Weights only load failed",),
              "Up to 0.15.4 checkpoints contain classes that torch 2.6 and newer refuse to load"),
    ErrorPattern("flat-buffer-view", ("is a view and is being modified inplace",),
              "0.18.7 to 0.18.9 write to a view of the flat weights at stages 1 and 2 on a CPU"),
    ErrorPattern("init-drops-mixin", ("has no attribute 'all_tied_weights_keys'",),
              "From 0.15.1 to 0.17.5, a classifier built after a `zero.Init` has lost its constructor. Model code "
              "written for transformers 4 raises the same, and that is not repaired"),
    ErrorPattern("init-writes-shards", ("index 0 is out of bounds for dimension 0 with size 0",),
              "If `_init_weights` raised it, the model wrote to a row of a weight that `zero.Init` had sharded"),
    ErrorPattern("hpz-second-init", ("intra parallel group is already initialized",),
              "With `zero_hpz_partition_size`, a second `zero.Init` creates the same process group again"),
    ErrorPattern("module-added-late", ("'dict' object has no attribute '_in_forward'",
                                    "'Parameter' object has no attribute 'ds_active_sub_modules'"),
              "A module, such as an adapter, was attached after the engine was created",
              "Attach it before the engine is created"),
    ErrorPattern("wrapper-borrows-state", ("no attribute 'ds_grads_remaining'",),
              "A wrapper, such as PEFT's for `modules_to_save`, forwards attribute lookups to the wrapped module, "
              "so ZeRO-3 never initializes the wrapper's state"),
    ErrorPattern("frozen-weight-trained-bias", ("local variable 'dim'",),
              "ZeRO-3's linear layer fails in the backward when its weight is frozen and its bias is trained"),
    ErrorPattern("recomputed-shards", ("Recomputed values for the following tensors have different metadata",),
              "Before 0.19.3, non-reentrant checkpointing under ZeRO-3 finds frozen weights sharded again",
              "Set `use_reentrant: true`"),
    ErrorPattern("reduced-twice", ("Gradient computed twice for this partition", _DUPLICATE_IN_BUCKET),
              _REENTRANT_CAUSE, "Set `use_reentrant: false`"),
    ErrorPattern("already-reduced", ("already been reduced",), _REENTRANT_CAUSE, "Set `use_reentrant: false`"),
    ErrorPattern("two-forwards-plain-backward", ("already been reduced", "KeyError: 0", _NO_GRADIENT),
              "A loss has two forwards, and `loss.backward()` is called instead of the engine's `backward`",
              required_context=dict.fromkeys(("KeyError: 0", _NO_GRADIENT), ("stage_1_and_2.py", "stage3.py"))),
    ErrorPattern("two-forwards-released", ("unknown parameter type", _DUPLICATE_IN_BUCKET),
              "A loss has two forwards through a block that ZeRO-3 gathers as one unit, such as a leaf module"),
    ErrorPattern("sharded-without-engine", (_EMPTY_WEIGHT, "Padding_idx must be within num_embeddings"),
              "A reference, reward or teacher model was loaded sharded and has no engine. The message about the "
              "padding index also appears, as the model is built, if `pad_token_id` is outside the vocabulary",
              "Create one: `dscompat.initialize(model, config, trainable=False)`"),
    ErrorPattern("weight-read-outside", (_EMPTY_WEIGHT, "vec (0)", "The size of tensor a (0) must match",
                                      "must match the size of tensor b (0)", "mat2 must be a matrix"),
              "Code such as a fused loss reads `lm_head.weight` without calling the layer, so ZeRO-3 leaves it empty",
              "Compute the loss inside the model's `forward`, or put both the loss and the backward inside "
              "`dscompat.gather_params(weight)`"),
    ErrorPattern("saved-while-sharded", (_EMPTY_SAVED_WEIGHT,),
              "The weights were saved while sharded, so the file does not contain them",
              "Save again, from `dscompat.full_state_dict`"),
    ErrorPattern("adapter-saved-empty", (_EMPTY_SAVED_WEIGHT,),
              "PEFT saved the `modules_to_save` of an adapter while they were sharded. The file lacks them, "
              "so the fix applies to the run that saves it", excluded_texts=(".lora_A.", ".lora_B.")),
    ErrorPattern("loaded-while-sharded", ("the shape in current model is torch.Size([0])",),
              "`load_state_dict` was called on a model that ZeRO-3 has sharded",
              "Call it inside `dscompat.gather_params(model, modifier_rank=0)`"),
    ErrorPattern("weights-missing", ("| MISSING", "were not initialized from the model checkpoint"),
              "transformers did not load these weights, so they are initialized randomly. Under ZeRO-3 it uses "
              "a separate loader, which in some releases skips weights that are in the file",
              "If the file contains them, load the model before ZeRO-3 is set up, and let the engine shard it",
              effect="silent", excluded_texts=("score.", "classifier.", "v_head.", "pooler.")),  # newly added heads
    ErrorPattern("other-world-size", ("Automatic adjustment of ZeRO's optimizer state partitioning",),
              "DeepSpeed's checkpoints resume only on the number of ranks that wrote them",
              "Resume with the same rank count. dscompat's checkpoints resume with any rank count"),
    ErrorPattern("uneven-experts", _RANK_DIVERGENCE,
              "In a mixture of experts, the ranks used different experts, so ZeRO-3 gathered different weights",
              required_context={_RANK_DIVERGENCE[-1]: ("ALLGATHER", "REDUCE_SCATTER", "COALESCED")}),
    ErrorPattern("generate-ends-apart", _RANK_DIVERGENCE,
              "`generate` ended on one rank before the others, which still need its shards",
              required_context=dict.fromkeys(_RANK_DIVERGENCE, ("in generate", "generation/utils.py"))),
    ErrorPattern("ranks-diverged", (*_RANK_DIVERGENCE, "watchdog got stuck", " s for weights from the other ranks"),
              "The ranks ran different passes: generation ended at different steps, or the batch counts differ",
              "Where the ranks generate, pass `synced_gpus=True` to `generate`"),
    ErrorPattern("gradient-check", ("Gradient check failed in optimizer step",),
              "The optimizer did not receive the gradient that autograd computed, or the wrong weights changed",
              "Try another ZeRO stage or DeepSpeed release, and do not skip any repair", effect="silent"),
    ErrorPattern("outer-autocast-asserts", ("torch.autocast is enabled outside DeepSpeed, but not in",),
              "0.17.2 to 0.17.5 refuse `torch.autocast` around an engine's forward"),
    ErrorPattern("torch-scheduler-refused", ("is not an Optimizer",),
              "Up to 0.20.3, a torch scheduler that the config names receives DeepSpeed's optimizer wrapper",
              required_context={"is not an Optimizer": ("_scheduler_from_config",)}),
    ErrorPattern("full-value-not-padded", ("exceeds dimension size",),
              "At stage 3, `safe_set_full_fp32_param` fails unless the number of ranks divides the weight's size",
              required_context={"exceeds dimension size": ("set_full_hp_param", "set_fp32_grad_for_param")}),
    ErrorPattern("init-before-process-group", (_BATCH_SIZE_MISMATCH,),
              "`zero.Init` checked the batch size against one rank, because the process group did not exist yet",
              required_context={_BATCH_SIZE_MISMATCH: ("partition_parameters.py",)}),
    ErrorPattern("batch-size-mismatch", (_BATCH_SIZE_MISMATCH,),
              "`train_batch_size` is not the micro-batch size times the accumulation count times the number of ranks",
              "Remove `train_batch_size`, which is derived from the other values"),
    ErrorPattern("evaluate-before-train", ("ZeRO inference only makes sense with ZeRO Stage 3",),
              "transformers' Trainer evaluated before it trained, so it had no engine yet",
              "Set `eval_on_start=True` and call `train()`"),
    ErrorPattern("no-optimizer-checkpoint", ("Can't find a valid checkpoint",),
              "The directory has no `global_step*`: it was saved with `save_only_model` or without DeepSpeed, or it "
              "is the run's directory and not a checkpoint inside it",
              "Pass a checkpoint that has one, or load the directory as the model of a new run"),
    ErrorPattern("loss-scale-at-minimum", ("Current loss scale already at minimum",),
              "In fp16 every step overflows, as it does for many models that were trained in bf16",
              "Train in bf16"),
    ErrorPattern("cpu-adam-not-built", ("Error building extension 'cpu_adam'",),
              "DeepSpeed's optimizer for offload is compiled on first use, and the compiler failed",
              "Pass torch's AdamW, and set `zero_force_ds_cpu_optimizer: false`"),
    ErrorPattern("fractional-size", ("Input should be a valid integer, got a number with a fractional part",),
              "From 0.15.0 sizes must be integers, and older trainers fill \"auto\" with a fraction",
              "Use integers for the sizes in `zero_optimization`"),
    ErrorPattern("unknown-key", ("Extra inputs are not permitted", "extra fields not permitted"),
              "The DeepSpeed config has a key that is misspelt, or that this release lacks",
              "Correct the key that `dscompat doctor --config FILE` names",
              required_context=dict.fromkeys(("Extra inputs are not permitted", "extra fields not permitted"),
                                   ("for DeepSpeed", "config_utils.py"))),
    ErrorPattern("auto-not-filled", ("'>' not supported between instances of 'str' and 'int'",),
              "An \"auto\" value reached DeepSpeed, often in the config of a frozen model",
              "Create the engine with `dscompat.initialize`, which resolves them"),
    ErrorPattern("mask-mismatch", ("does not match the shape of the indexed tensor",),
              "In distillation, the trainer sliced the token ids and their loss mask differently",
              "Use `dscompat train`"),
    ErrorPattern("no-valid-rows", ("Cannot find valid samples", "KeyError: None"),
              "The rows do not have the fields that the trainer is configured to read",
              "`dscompat train --dry-run` names the file, row and field"),
)
# fmt: on
