"""The data pipeline, from dataset files to micro-batches of token ids."""
