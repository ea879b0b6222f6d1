"""The export of live models, checkpoints and adapters in the format of `from_pretrained`."""
