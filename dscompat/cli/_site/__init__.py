"""The directory that `dscompat run` prepends to PYTHONPATH."""
