"""The repair functions that the fault table names. Each takes an `Edits` and patches DeepSpeed through it."""
