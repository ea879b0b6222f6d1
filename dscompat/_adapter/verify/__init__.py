"""Small training runs that are compared with plain PyTorch, for `doctor --verify` and the tests."""
