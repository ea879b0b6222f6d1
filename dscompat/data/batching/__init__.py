"""Division of samples into steps, rank shards and micro-batches."""
