"""DeepSpeed's own unit tests, bare and under `dscompat.patch()`."""
