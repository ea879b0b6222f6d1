"""Private code that depends on the DeepSpeed release, imported as `dscompat.shims`."""
