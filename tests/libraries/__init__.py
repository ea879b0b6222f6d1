"""Tests of repairs that need transformers, PEFT or dedicated processes, and are too slow to run on every release."""

TESTED_WITH_LIBRARIES = {
    "init-writes-shards",
    "adapter-saved-empty",
    "generate-ends-apart",
    "hpz-small-weight",
    "ranks-diverged",
    "stale-build-lock",
    "trainer-clipping-ignored",
    "evaluate-before-train",
    "saved-while-sharded",
    "mismatched-sizes-loaded",
}
