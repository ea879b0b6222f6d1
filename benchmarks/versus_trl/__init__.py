"""A comparison of dscompat with TRL on the same rows, model and config."""
