"""The training methods, each an implementation of `Algorithm`."""
