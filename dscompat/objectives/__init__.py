"""Loss functions on tensors.

Per-token tensors are [completions, tokens], with a boolean mask of that shape that need not be contiguous. A loss
returns a `Total`, a sum with its count, which the trainer normalizes over the entire update.
"""
